"""Models how long new weights take from the end of a step to each sampler.

Each trainer host copies its own share off its devices, and checksums and differences it in pieces.
A sampler then fetches, patches, assembles and uploads at once, so the slowest of those sets its pace.
Samplers form a chain, and each passes a piece on as it arrives.

Rates are in bytes a second. Those that were measured come from one CPU core, not from a TPU's host.
"""

from dataclasses import dataclass

from tunix_common.weights.pieces import MAX_PIECE_BYTES
from tunix_trainer.planning.sizes import ModelSizes

COPY_OFF_RATE = 10e9
"""From a host's devices to its memory. Assumed."""
CHECKSUM_RATE = 12.1e9
"""For each thread."""
DIFFERENCE_RATE = 743e6
"""For each thread, in bytes of weights compared."""
FETCH_RATE = 1.5e9
"""What one Python process takes in over gRPC, from however many peers."""
PATCH_RATE = 658e6
"""For each thread, in bytes of weights made."""
FURTHER_PATCH_RATE = 3.4e9
"""For each version that was skipped. Its patch is applied to a copy that is already made."""
ASSEMBLE_RATE = 2e9
"""For each thread, in bytes of tensors put together from their pieces."""
UPLOAD_RATE = 3.6e9
"""To each device. It was measured on CPU devices."""
THREADS = 32
"""For checksums, differences and patches, which are assumed to scale perfectly."""
DIFFERENCE_RATIO = 38
"""How many times smaller than a full copy one step's difference is, in bfloat16."""


@dataclass(frozen=True)
class WeightLatency:
    """The modelled seconds of each stage of one update. None of them pauses generation."""

    copy_off: float
    digest: float
    """A trainer host's checksums and differences."""
    fetch: float
    patch: float
    """A sampler's patches and checksums."""
    assemble: float
    """Putting its tensors together, with a thread for each of a tensor's pieces."""
    upload: float
    tail: float
    """What cannot overlap: one piece's fetch and patch, and the largest tensor's way up."""
    relay: float
    """How far the last sampler of the chain is behind the first."""

    @property
    def first_sampler(self) -> float:
        slowest = max(self.fetch, self.patch, self.assemble, self.upload)
        return self.copy_off + self.digest + slowest + self.tail

    @property
    def last_sampler(self) -> float:
        return self.first_sampler + self.relay


def weight_latency(
    sizes: ModelSizes,
    *,
    hosts: int,
    trainer_devices: int,
    samplers: int,
    sampler_devices: int,
    difference: bool,
) -> WeightLatency:
    """Without `difference` a full copy travels, as it does to a sampler that has just joined."""
    whole = sizes.published_bytes
    share, piece = whole / hosts, min(whole, MAX_PIECE_BYTES)
    # Each of these is in seconds for one byte of weights.
    digesting = patching = 1 / CHECKSUM_RATE
    assembling = 1 / (ASSEMBLE_RATE * min(trainer_devices, THREADS))
    fetching = 1 / FETCH_RATE
    uploading = 1 / (UPLOAD_RATE * sampler_devices)
    if difference:
        digesting += 1 / DIFFERENCE_RATE
        patching += 1 / PATCH_RATE
        fetching /= DIFFERENCE_RATIO
    largest = min(whole, sizes.largest_tensor * sizes.element_bytes)
    return WeightLatency(
        copy_off=share / COPY_OFF_RATE,
        digest=share * digesting / THREADS,
        fetch=whole * fetching,
        patch=whole * patching / THREADS,
        assemble=whole * assembling,
        upload=whole * uploading,
        tail=piece * (fetching + patching) + largest * (assembling + uploading),
        # A relay takes a whole piece in, and then sends it out.
        relay=(samplers - 1) * 2 * piece * fetching,
    )
