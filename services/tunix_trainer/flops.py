"""The two inputs of model FLOPs utilisation (MFU): FLOPs per token, and the chips' peak rate."""

import contextlib

import jax

from tunix_common.config.train import TrainConfig
from tunix_common.models.config import ModelConfig
from tunix_common.models.gpus import Gpu
from tunix_common.models.parameters import active_weights
from tunix_common.telemetry import recorder
from tunix_common.telemetry.names import Gauge
from tunix_trainer.planning.sizes import run_sizes


def flops_per_token(model: ModelConfig, frozen: bool) -> int:
    """Counts the matrices that a token passes through, not attention's scores or recomputation."""
    # Each weight costs a multiply and an add in the forward pass, in the input's gradient and,
    # unless it is frozen, in its own gradient.
    return (4 if frozen else 6) * active_weights(model)


def trained_token_flops(model: ModelConfig, train: TrainConfig) -> int:
    """The policy's, and those of the critic if the run has one."""
    return flops_per_token(model, train.lora is not None) + run_sizes(model, train).critic_flops


def peak_flops() -> float | None:
    """Over all devices. None unless they are TPUs that JAX knows, or GPUs that `gpus.py` lists."""
    if jax.default_backend() == "gpu":
        peak = Gpu.of(jax.local_devices()[0]).peak_flops
        return peak and peak * jax.device_count()
    if jax.default_backend() == "tpu":
        from jax.experimental.pallas import tpu

        with contextlib.suppress(ValueError):
            chip = tpu.get_tpu_info()
            return float(chip.bf16_ops_per_second * chip.num_cores * jax.device_count())
    return None


def report_flops(model: ModelConfig, train: TrainConfig) -> None:
    """Reports both as gauges."""
    flops, peak = trained_token_flops(model, train), peak_flops()
    recorder.gauge(Gauge.FLOPS_PER_TOKEN, lambda: flops)
    recorder.gauge(Gauge.PEAK_FLOPS, lambda: peak)
