"""Gated DeltaNet for one engine step, in which each row goes on from a state in the cache.

The first token of every row is computed at once, and in a step that only decodes that is all. The other
tokens are computed in a loop, a chunk of one row at a time.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tunix_common.models.config import LinearAttention
from tunix_common.models.delta_rule import (
    CHUNK,
    delta_step,
    inverse_of_unit_lower,
    queries_keys_values,
)
from tunix_sampler.engines.embedded.attention.base import padded
from tunix_sampler.engines.embedded.cache_shape import CacheSize
from tunix_sampler.engines.embedded.scheduler import Rows


class LayerStates(NamedTuple):
    """One linear layer's cache."""

    matrices: Any  # float32 [slots, key_heads, group, key_size, value_size]
    tails: Any  # [slots, key_heads, taps - 1, channels], the convolution's latest inputs


class RowStates(NamedTuple):
    """Where each row's tokens and states are. A slot past the last reads as zeros and takes no write."""

    slots: Any  # [rows, 2], of the state before the row and of the one after it
    firsts: Any  # [rows], the index of its first token; past the last token for padding
    counts: Any  # [rows]
    owners: Any  # [tokens], each token's row
    chunks: Any  # [most chunks, 3], each one's row, first token and number of tokens
    chunk_count: Any  # []


def row_states(rows: Rows, tokens: int, size: CacheSize) -> RowStates:
    """For a step that is padded to `tokens`."""
    most, firsts = min(tokens, size.sequences), rows.offsets[:-1]
    chunks = [
        (row, firsts[row] + done, min(rows.counts[row] - done, CHUNK))
        for row in np.flatnonzero(rows.counts > 1)
        for done in range(1, rows.counts[row], CHUNK)
    ]
    slots = np.zeros((0, 2)) if rows.states is None else rows.states
    return RowStates(
        padded(slots, most, size.states),
        padded(firsts, most, tokens),
        padded(rows.counts, most),
        padded(rows.owners, tokens),
        padded(np.array(chunks).reshape(-1, 3), most + tokens // CHUNK),
        np.array(len(chunks), np.int32),
    )


def recur_from_states(
    x: Array,
    taps: Array,
    log_decay: Array,
    strength: Array,
    cache: LayerStates,
    rows: RowStates,
    *,
    sizes: LinearAttention,
) -> tuple[Array, LayerStates]:
    """The first four are a `Recur`'s arguments, for some or all heads. Also returns the new cache."""
    sources, targets = rows.slots.T
    states, tails = (array.at[sources].get(mode="fill", fill_value=0) for array in cache)
    convolved, tails = _convolve(x, taps, tails, rows)
    inputs = (*queries_keys_values(convolved, sizes), log_decay, strength)
    # A chunk may reach past the last token. Padding rows read and write there too.
    inputs = jax.tree.map(lambda a: jnp.pad(a, [(0, CHUNK)] + [(0, 0)] * (a.ndim - 1)), inputs)
    states, read = delta_step(states, *(array[rows.firsts] for array in inputs))
    outputs = jnp.zeros_like(inputs[2]).at[rows.firsts].set(read)

    def add_chunk(number: Array, carried: tuple[Array, Array]) -> tuple[Array, Array]:
        (states, outputs), (row, first, count) = carried, rows.chunks[number]

        def own(array: Array, others: Array | float) -> Array:
            is_own = (jnp.arange(CHUNK) < count).reshape(-1, *[1] * (array.ndim - 1))
            return jnp.where(is_own, array, others)

        *parts, old = (jax.lax.dynamic_slice_in_dim(a, first, CHUNK) for a in (*inputs, outputs))
        # A token of zeros leaves the state as it is. Padding may hold NaN, after a TPU's attention.
        state, read = _delta_chunk(states[row], *(own(part, 0) for part in parts))
        read = own(read, old)
        return (
            jax.lax.dynamic_update_index_in_dim(states, state, row, 0),
            jax.lax.dynamic_update_slice_in_dim(outputs, read, first, 0),
        )

    states, outputs = jax.lax.fori_loop(0, rows.chunk_count, add_chunk, (states, outputs))
    return outputs[: len(x)].astype(x.dtype), LayerStates(
        cache.matrices.at[targets].set(states, mode="drop"),
        cache.tails.at[targets].set(tails, mode="drop"),
    )


def _convolve(x: Array, taps: Array, tails: Array, rows: RowStates) -> tuple[Array, Array]:
    """Returns the convolution's output, and each row's new tail."""
    tokens, kept = len(x), tails.shape[2]
    known = jnp.concatenate([x, tails.swapaxes(1, 2).reshape(-1, *x.shape[1:])])

    def inputs_at(row: Array, offset: Array) -> Array:
        """A negative offset from the row's first token is in its old tail."""
        place = jnp.where(offset < 0, tokens + (row + 1) * kept, rows.firsts[row]) + offset
        return known.at[place].get(mode="clip")

    offsets = jnp.arange(tokens) - rows.firsts[rows.owners]
    total = x.astype(jnp.float32) * taps[-1]
    for lag in range(1, kept + 1):
        total += inputs_at(rows.owners, offsets - lag).astype(jnp.float32) * taps[-1 - lag]
    latest = rows.counts[:, None] + jnp.arange(-kept, 0)
    return total, inputs_at(jnp.arange(len(tails))[:, None], latest).swapaxes(1, 2)


def _delta_chunk(
    state: Array, q: Array, k: Array, v: Array, log_decay: Array, strength: Array
) -> tuple[Array, Array]:
    """`delta_step` for a chunk of successive tokens, which are the first axis of all but the state."""
    q, k = (array.swapaxes(0, 1)[:, None] for array in (q, k))
    v, summed, strength = (
        jnp.moveaxis(array, 0, 2)
        for array in (v, jnp.cumsum(log_decay, 0)[..., None], strength[..., None])
    )
    # Mask before exp: from a later token to an earlier one it may overflow.
    decay = jnp.exp(jnp.where(jnp.tri(CHUNK, dtype=bool), summed - summed.mT, -jnp.inf))
    from_start, at_end = jnp.exp(summed), summed[..., -1:, :]
    solve = inverse_of_unit_lower(strength * (k @ k.mT) * decay)
    corrections = solve @ (strength * (v - from_start * (k @ state)))
    read = from_start * (q @ state) + (q @ k.mT * decay) @ corrections
    state = jnp.exp(at_end) * state + k.mT @ (jnp.exp(at_end - summed) * corrections)
    return state, jnp.moveaxis(read, 2, 0)
