"""What the ways of computing attention have in common: the cache's layout, and two calls.

A layer's cache is one array, [pages, page_size, 2 * kv_heads, head_size], in which each head's keys
are followed by its values. That is the TPU kernel's layout. Tokens come first in it, so writing a
token or copying a page changes it in place.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Generic, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from tunix_common.models.config import ModelConfig
from tunix_sampler.engines.embedded.cache_shape import (
    Platform,
    cache_size,
    power_of_two,
    stored_heads,
)
from tunix_sampler.engines.embedded.scheduler import Rows

View = TypeVar("View")


class PagedAttention(ABC, Generic[View]):
    """One way to attend to the cache, on one device's share of the heads.

    For each step, `view` describes on the host what each token sees, and `attend` follows that on
    the device. A view's arrays are int32, and their shapes depend only on the step's padded size.
    """

    platform: ClassVar[Platform]
    """The kind of device whose cache it reads."""

    def __init__(
        self,
        config: ModelConfig,
        cache_tokens: int,
        sequences: int,
        sequence_tokens: int,
        states: int = 0,
    ) -> None:
        self.config = config
        self.size = cache_size(self.platform, cache_tokens, sequences, sequence_tokens, states)

    def stored_heads(self, kv_heads: int) -> tuple[int, int]:
        """The number and size of the heads in which a device stores these. The excess is zeros."""
        return stored_heads(self.platform, kv_heads, self.config.head_size)

    @abstractmethod
    def view(self, rows: Rows, tokens: int, window: int | None) -> View:
        """For a step that is padded to `tokens`, and the layers that have this window."""

    @abstractmethod
    def attend(self, q: Array, cache: Array, view: View) -> Array:
        """q is [tokens, kv_heads, group, head_size], with the stored heads, and so is the result."""

    def write_and_attend(
        self, q: Array, k: Array, v: Array, cache: Array, slots: Array, view: View
    ) -> tuple[Array, Array]:
        """Stores the step's keys and values at their slots. Returns the result and the new cache."""
        tokens, kv_heads, group, head_size = q.shape
        heads, size = self.stored_heads(kv_heads)
        new = _zero_padded(jnp.stack([k, v], axis=2), (tokens, heads, 2, size))
        by_slot = cache.reshape(-1, 2 * heads, size)
        cache = by_slot.at[slots].set(new.reshape(tokens, -1, size)).reshape(cache.shape)
        mixed = self.attend(_zero_padded(q, (tokens, heads, group, size)), cache, view)
        return mixed[:, :kv_heads, :, :head_size], cache

    def _is_for_decoding(self, tokens: int) -> bool:
        """Whether this is one of the sizes that a step has when it prefills little or nothing."""
        return tokens <= max(power_of_two(self.size.sequences), 8)


def _zero_padded(x: Array, shape: Sequence[int]) -> Array:
    return jnp.pad(x, [(0, new - old) for new, old in zip(shape, x.shape, strict=True)])


def padded(given: Any, length: int, fill: float = 0, dtype: Any = np.int32) -> np.ndarray:
    """A host array whose first axis is filled up to `length`."""
    values = np.asarray(given, dtype)
    if len(values) == length:
        return values
    result = np.full((length, *values.shape[1:]), fill, dtype)
    result[: len(values)] = values
    return result
