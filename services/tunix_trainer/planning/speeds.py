"""How fast the chips are taken to be, and what follows for training and sampling.

These are models, from data sheets and published dumps. No TPU has checked them.
"""

from dataclasses import dataclass

from tunix_common.models.slices import Slice
from tunix_trainer.planning.sizes import ModelSizes

PRODUCT_SHARE = 0.8
"""The share of a chip's peak that a large matrix product reaches. Assumed."""
PREFILL_MFU = 0.4
"""Assumed."""
DECODE_HOST_SECONDS = 0.002
"""What an engine spends on a decode step beside the chips' time. Assumed."""


@dataclass(frozen=True)
class DeviceSpeed:
    """The rates of one JAX device, each per second."""

    flops: float
    """The peak, in bfloat16."""
    memory_bytes: float
    """About 80% of the data sheet's bandwidth, which a published copy on a v6e reaches."""
    link_bytes: float
    """Over one link of the interconnect, one way."""
    matrix_unit: int
    """The side of the matrix unit. A narrower product leaves a part of it idle."""


SPEEDS = {
    "v5e": DeviceSpeed(197e12, 0.65e12, 45e9, 128),
    "v6e": DeviceSpeed(918e12, 1.29e12, 90e9, 256),
    "v5p": DeviceSpeed(459e12, 1.97e12, 90e9, 128),
    # The two devices of a chip share its links.
    "tpu7x": DeviceSpeed(1153e12, 2.95e12, 45e9, 256),
}


def peak_flops_of(tpu: Slice) -> float:
    return SPEEDS[tpu.chip.name].flops * tpu.devices


def prefill_tokens_per_second(sizes: ModelSizes, tpu: Slice) -> float:
    """For one sampler that has this slice."""
    return PREFILL_MFU * peak_flops_of(tpu) / (2 * sizes.multiplied)


def decode_step_seconds(sizes: ModelSizes, tpu: Slice, sequences: int, context: float) -> float:
    """One sampler's time to add a token to each of its sequences, of `context` tokens on average.

    It reads every weight once, unless multiplying by them takes longer, and then each cached token.
    """
    bandwidth = SPEEDS[tpu.chip.name].memory_bytes * tpu.devices
    reading = sizes.multiplied * sizes.element_bytes / bandwidth
    multiplying = 2 * sizes.multiplied * sequences / (PRODUCT_SHARE * peak_flops_of(tpu))
    attending = sequences * context * sizes.cached_token_bytes / bandwidth
    return max(reading, multiplying) + attending + DECODE_HOST_SECONDS
