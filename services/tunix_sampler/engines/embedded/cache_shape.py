"""The KV cache's dimensions on each kind of device, which suit the attention kernel there.

This imports no JAX, so that `tunixctl train` can budget a device's memory before it opens one.
"""

from dataclasses import dataclass
from typing import Literal

from tunix_common.config import RunConfig
from tunix_common.models.config import ModelConfig

Platform = Literal["tpu", "cuda", "cpu"]

_PAGE_SIZES = {"tpu": 64, "cuda": 32, "cpu": 8}
_TPU_TABLE_ENTRIES = 2**16
"""The page tables must fit a core's 1 MiB of scalar memory. These take a quarter of it."""
_TPU_SUBLANES, _TPU_LANES = 8, 128
COPIES_PER_STEP = 32
LEAST_GPU_SIDE = 16
"""Triton multiplies matrices whose sides are powers of two, and at least this long."""


@dataclass(frozen=True)
class CacheSize:
    """The cache's dimensions, on which the scheduler and the compiled programs agree."""

    page_size: int
    """The tokens in a page."""
    pages: int
    """The devices have one more, with this number, to which padding writes."""
    sequences: int
    """How many sequences may run at once."""
    sequence_pages: int
    """The pages of the longest sequence, and so the length of a page table."""
    states: int = 0
    """The slots for linear attention's states: one for each sequence, and those that are saved."""

    @property
    def copies(self) -> int:
        """How many forks a step copies a page for. Any others compute that page's tokens again.

        With linear attention they would have to go back to an earlier state, so there are no others.
        """
        return self.sequences if self.states else COPIES_PER_STEP

    @property
    def slots(self) -> int:
        """How many tokens the devices have room for."""
        return (self.pages + 1) * self.page_size


def cache_size(
    platform: Platform, tokens: int, sequences: int, longest: int, states: int = 0
) -> CacheSize:
    """A cache that holds `tokens`, of so many `sequences` of up to `longest` tokens."""
    page_size = _PAGE_SIZES[platform]
    if platform == "tpu":
        page_size = max(page_size, power_of_two(-(-sequences * longest // _TPU_TABLE_ENTRIES)))
    # Each sequence's last page is partly empty, so each gets one more.
    pages = -(-tokens // page_size) + sequences
    return CacheSize(page_size, pages, sequences, -(-longest // page_size), states)


def state_slots(config: RunConfig, model: ModelConfig) -> int:
    """How many states of linear attention the cache has room for."""
    sampler = config.sampler
    saved = sampler.saved_states or sampler.max_sequences
    return sampler.max_sequences + saved if model.linear else 0


def stored_heads(platform: Platform, kv_heads: int, head_size: int) -> tuple[int, int]:
    """The number and size of the heads in which one device stores these. The excess is zeros."""
    if platform == "tpu":
        heads = min(power_of_two(kv_heads), -(-kv_heads // _TPU_SUBLANES) * _TPU_SUBLANES)
        return heads, -(-head_size // _TPU_LANES) * _TPU_LANES
    if platform == "cuda":
        return kv_heads, max(power_of_two(head_size), LEAST_GPU_SIDE)
    return kv_heads, head_size


def power_of_two(count: int) -> int:
    """The smallest that is at least `count`."""
    return 1 << (count - 1).bit_length()
