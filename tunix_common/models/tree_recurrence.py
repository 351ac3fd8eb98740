"""Gated DeltaNet over tree rows, in chunks. A shared prefix is computed once, and nothing is padded.

A row holds trees in depth-first order, and is cut into chunks wherever its branches fall. Each
token adds outer(k, u) to its parent's decayed state, where u is its `correction` in `delta_rule.py`.

- Within a chunk, the usual chunked form holds with "is an ancestor of" in place of "comes before".
  All chunks are computed at once.
- A token also needs the state at its *entry*, which is its last ancestor before its chunk. A loop
  makes one *visit* for each distinct entry of each chunk: one for a chunk in the middle of a branch,
  and one more for each branch that starts in it from an earlier chunk.
- Only the ancestors of a chunk's last token can have descendants in later chunks, and those all have
  one entry. So one state is saved for each chunk, however many branches there are, and any later
  entry's state is one product away from it.

So the shapes are static, and only the number of visits depends on the trees. JAX cannot
differentiate such a loop, so the backward pass is a second loop over the same visits.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from tunix_common.models.blocks import repeat
from tunix_common.models.config import LinearAttention
from tunix_common.models.delta_rule import CHUNK, inverse_of_unit_lower, queries_keys_values

# Tokens times value heads. In a longer row the heads take turns, which bounds the working memory.
_MOST_AT_ONCE = 2**18
_SCATTERED_ROWS = 64


class _Forest(NamedTuple):
    """A row's trees, by chunk. A token is named by its index in the row, and -1 names none."""

    parents: Array  # [tokens]
    ancestors: Array  # [chunks, token, other], within the chunk; a token is its own
    entries: Array  # [chunks, token]
    visits: Array  # [tokens], the first token of each visit, then padding
    visit_count: Array  # []


class _Chunks(NamedTuple):
    """What visits read. Each array starts with [chunks, key_heads]."""

    q: Array  # [..., token, key_size]
    k: Array  # [..., token, key_size]
    log_decay: Array  # [..., group, token], summed from the token's entry
    recall: Array  # [..., group, token, other], from `k @ state` to what that takes from u


def tree_recurrence(
    positions: Array,
    x: Array,
    taps: Array,
    log_decay: Array,
    strength: Array,
    *,
    sizes: LinearAttention,
) -> Array:
    """A `Recur`, once it is given the positions, [rows, tokens], and the sizes.

    The positions say all about the trees: a token's parent is the last token before it whose
    position is one less. A plain sequence is such a tree, and so is each padding token at position 0.
    """
    length, heads = x.shape[1:3]
    padded, at_once = length + -length % CHUNK, _heads_at_once(sizes, length)

    def one_row(row: list[Array]) -> Array:
        depths, *by_token = (
            jnp.pad(a, [(0, padded - length)] + [(0, 0)] * (a.ndim - 1)) for a in row
        )
        recur = functools.partial(_recur, _forest(depths), sizes)
        inputs = [taps, *by_token]
        if heads <= at_once:
            return recur(inputs)[:length]
        turns = next(n for n in range(-(-heads // at_once), heads + 1) if heads % n == 0)
        by_turn = [jnp.stack(jnp.split(array, turns, axis=1)) for array in inputs]
        outputs = jax.lax.map(jax.checkpoint(recur), by_turn)
        return jnp.concatenate(list(outputs), axis=1)[:length]

    rows = [positions, x, log_decay, strength]
    return one_row([a[0] for a in rows])[None] if len(x) == 1 else jax.lax.map(one_row, rows)


def _heads_at_once(sizes: LinearAttention, length: int) -> int:
    return max(_MOST_AT_ONCE // ((length + -length % CHUNK) * sizes.group), 1)


def working_bytes(sizes: LinearAttention, length: int, key_heads: int) -> int:
    """About what the backward pass of one row holds in float32, for so many of the model's heads."""
    # For a token of a value head: rows of the chunk's matrices, vectors, and a part of a state.
    state = sizes.key_size * sizes.value_size // CHUNK
    numbers = 4 * CHUNK + 2 * sizes.key_size + 3 * sizes.value_size + state
    heads = min(key_heads, _heads_at_once(sizes, length)) * sizes.group
    return 2 * 4 * numbers * length * heads  # Each has a gradient.


def _forest(depths: Array) -> _Forest:
    index = jnp.arange(len(depths))
    # A first child follows its parent. Any other has the parent of the last token at its depth.
    by_depth = jnp.argsort(depths, stable=True)
    is_first_child = depths == jnp.roll(depths, 1) + 1
    eldest = by_depth[jax.lax.cummax(jnp.where(is_first_child[by_depth], index, 0))]
    parents = jnp.where(depths > 0, eldest[jnp.argsort(by_depth)] - 1, -1)

    # A token's descendants follow it, up to the first token that is no deeper.
    own, place = depths.reshape(-1, CHUNK), jnp.arange(CHUNK)
    has_left = (place[:, None] > place) & (own[:, :, None] <= own[:, None, :])
    ancestors = (place[:, None] >= place) & (jnp.cumsum(has_left, axis=1) == 0)
    entries = jnp.take_along_axis(parents.reshape(own.shape), ancestors.argmax(-1), axis=1)
    # Tokens with one entry are next to each other. With no entry, the state is zero.
    is_new = (entries >= 0) & ((place == 0) | (entries != jnp.roll(entries, 1, axis=1)))
    visits = jnp.flatnonzero(is_new, size=len(depths))
    return _Forest(parents, ancestors, entries, visits, is_new.sum())


def _recur(forest: _Forest, sizes: LinearAttention, inputs: list[Array]) -> Array:
    """For one row, and some or all of its heads."""
    taps, x, log_decay, strength = inputs

    def chunked(array: Array, token_axis: int) -> Array:
        return jnp.moveaxis(array.reshape(-1, CHUNK, *array.shape[1:]), 1, token_axis)

    q, k, v = (chunked(a, -2) for a in queries_keys_values(_convolve(x, taps, forest), sizes))
    strength, ancestors = chunked(strength, -1), forest.ancestors
    summed = jnp.einsum(
        "cij,chgj->chgi", ancestors.astype(jnp.float32), chunked(log_decay, -1), precision="highest"
    )
    decay = _decay(summed[..., :, None], summed[..., None, :], ancestors[:, None, None])

    def decayed_scores(a: Array) -> Array:
        return jnp.einsum("chid,chjd->chij", a, k)[:, :, None] * decay

    # u[i] = strength[i] * (v[i] - k[i] @ state), and that state holds the u of i's ancestors.
    solve = inverse_of_unit_lower(strength[..., None] * decayed_scores(k)) * strength[..., None, :]
    from_entry = jnp.exp(summed)
    chunks = _Chunks(q, k, summed, recall=solve * from_entry[..., None, :])
    u, read = _visit_entries(forest, chunks, solve @ v)
    output = from_entry[..., None] * read + decayed_scores(q) @ u
    return jnp.moveaxis(output.astype(x.dtype), -2, 1).reshape(len(x), *v.shape[1:3], -1)


def _decay(later: Array, earlier: Array, is_ancestor: Array) -> Array:
    # Mask before exp: between other tokens the difference may be positive, and overflow.
    return jnp.exp(jnp.where(is_ancestor, later - earlier, -jnp.inf))


# The convolution


def _convolve(x: Array, taps: Array, forest: _Forest) -> Array:
    total = x.astype(jnp.float32) * taps[-1]
    for tap in taps[-2::-1]:
        x = _of_parents(x, forest.parents)
        total += x.astype(jnp.float32) * tap
    return total


@jax.custom_vjp
def _of_parents(x: Array, parents: Array) -> Array:
    """For each token, its parent's x, or zeros for a root."""
    return x.at[parents].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _sum_over_children(parents: Array, x: Array) -> tuple[Array, None]:
    """A scatter is slow on a TPU. Nearly every token follows its parent, and needs only a shift."""
    length = len(parents)
    follows = (parents >= 0) & (parents == jnp.arange(length) - 1)
    is_branch = (parents >= 0) & ~follows
    branches = jnp.flatnonzero(is_branch, size=length + _SCATTERED_ROWS, fill_value=length)

    def add(block: Array, total: Array) -> Array:
        some = jax.lax.dynamic_slice_in_dim(branches, block * _SCATTERED_ROWS, _SCATTERED_ROWS)
        targets = parents.at[some].get(mode="fill", fill_value=length)
        return total.at[targets].add(x[some], mode="drop")

    shifted = jnp.roll(jnp.where(follows[:, None, None], x, 0), -1, axis=0)
    return repeat(-(-is_branch.sum() // _SCATTERED_ROWS), add, shifted, usually=1), None


_of_parents.defvjp(lambda x, parents: (_of_parents(x, parents), parents), _sum_over_children)


# The visits


class _Visit:
    """Brings the state at one entry, in the chunk `source`, to the tokens of `chunk` that have it."""

    def __init__(self, forest: _Forest, number: Array) -> None:
        first = forest.visits[number]
        self.chunk = first // CHUNK
        entry = forest.entries[self.chunk, first % CHUNK]
        self.source, self._place = jnp.divmod(entry, CHUNK)
        self._path = forest.ancestors[self.source, self._place]
        self._is_own = forest.entries[self.chunk] == entry

    def inputs(self, chunks: _Chunks, u: Array, saved: Array) -> tuple[Array, ...]:
        """Takes what `__call__` needs out of the whole row's arrays."""
        there = (array[self.source] for array in (saved, u, chunks.k, chunks.log_decay))
        return (*there, *(array[self.chunk] for array in (chunks.q, chunks.k, chunks.recall)))

    def __call__(self, *inputs: Array) -> tuple[Array, Array, Array]:
        """Returns what to add to the chunk's u and to its queries' reads, and its state to save."""
        saved, source_u, source_k, log_decay, q, k, recall = inputs
        at_entry = log_decay[..., self._place, None]
        written = _decay(at_entry, log_decay, self._path)[..., None] * source_u
        state = jnp.exp(at_entry)[..., None] * saved + _by_group(source_k.mT, written)
        by_q, by_k = (_by_group(jnp.where(self._is_own[:, None], a, 0), state) for a in (q, k))
        return -recall @ by_k, by_q, jnp.where(self._is_own[-1], state, 0)


def _by_group(shared: Array, each: Array) -> Array:
    """A key head's matrix, times that of each of its value heads."""
    return jnp.broadcast_to(shared[:, None], (*each.shape[:2], *shared.shape[1:])) @ each


def _add(array: Array, index: Array, part: Array) -> Array:
    return jax.lax.dynamic_update_index_in_dim(array, array[index] + part, index, 0)


@jax.custom_vjp
def _visit_entries(forest: _Forest, chunks: _Chunks, u: Array) -> tuple[Array, Array]:
    """Takes u as if every entry's state were zero. Returns the true u, and q @ that state."""
    return _visit_forward(forest, chunks, u)[0]


def _visit_forward(forest: _Forest, chunks: _Chunks, u: Array) -> tuple[tuple[Array, Array], Any]:
    def step(number: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (u, read, saved), visit = sums, _Visit(forest, number)
        to_u, to_read, state = visit(*visit.inputs(chunks, u, saved))
        saved = jax.lax.dynamic_update_index_in_dim(saved, state, visit.chunk, 0)
        return _add(u, visit.chunk, to_u), _add(read, visit.chunk, to_read), saved

    saved = jnp.zeros((*u.shape[:3], chunks.k.shape[-1], u.shape[-1]), u.dtype)
    start = u, jnp.zeros_like(u), saved
    u, read, saved = repeat(forest.visit_count, step, start, usually=len(u) - 1)
    return (u, read), (forest, chunks, u, saved)


def _visit_backward(residuals: Any, gradients: tuple[Array, Array]) -> tuple[None, _Chunks, Array]:
    """A visit reads only chunks that are finished, so their final values are what it saw."""
    (forest, chunks, u, saved), (d_u, d_read) = residuals, gradients

    def step(done: Array, sums: tuple[_Chunks, Array, Array]) -> tuple[_Chunks, Array, Array]:
        (d, d_u, d_saved), visit = sums, _Visit(forest, forest.visit_count - 1 - done)
        chunk, source = visit.chunk, visit.source
        pull_back = jax.vjp(visit, *visit.inputs(chunks, u, saved))[1]
        to_saved, to_u, to_source_k, to_decay, to_q, to_k, to_recall = pull_back(
            (d_u[chunk], d_read[chunk], d_saved[chunk])
        )
        d = _Chunks(
            q=_add(d.q, chunk, to_q),
            k=_add(_add(d.k, chunk, to_k), source, to_source_k),
            log_decay=_add(d.log_decay, source, to_decay),
            recall=_add(d.recall, chunk, to_recall),
        )
        return d, _add(d_u, source, to_u), _add(d_saved, source, to_saved)

    zeros = jax.tree.map(jnp.zeros_like, chunks), d_u, jnp.zeros_like(saved)
    d_chunks, d_u, _ = repeat(forest.visit_count, step, zeros, usually=len(u) - 1)
    return None, d_chunks, d_u


_visit_entries.defvjp(_visit_forward, _visit_backward)
