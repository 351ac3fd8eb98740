"""Attention over the KV cache, by the same rule as in the trainer's tree rows.

A shared prefix is read once for all the queries under it. Only the tiles in which some query sees
some key are visited, and their number is data, so one compiled shape serves every context length.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tunix_common.models.decoder import soft_cap
from tunix_common.prefix_tree import Tree

_ROUND = 32
"""How many queries attend at once. A step with more takes several rounds."""


class TileShape(NamedTuple):
    """How many queries and keys one tile of attention scores covers."""

    queries: int
    keys: int


WIDE = TileShape(_ROUND, 128)
NARROW = TileShape(4, 64)
"""For decoding on a CPU. Most keys then belong to one sequence alone, so in a wide tile the other
queries' scores would be computed only to be masked.
"""


class Tiles(NamedTuple):
    """One step's attention pattern, as arrays of a fixed shape.

    `make_tiles` builds it on the host from the step's prefix tree, and `attend_to_cache` follows it
    on the device.
    """

    nodes: Any  # [rounds, query blocks, queries], each query's node in the tree; -1 for padding
    slots: Any  # [key blocks, keys], each node's slot
    positions: Any  # [key blocks, keys]
    subtree_end: Any  # [key blocks, keys]
    visits: Any  # [rounds, query blocks, key blocks], the key blocks, with the needed ones first
    counts: Any  # [rounds], the most that any of its query blocks needs


def make_tiles(
    tree: Tree, nodes: np.ndarray, queries: int, cache_tokens: int, shape: TileShape = WIDE
) -> Tiles:
    blocks = -(-cache_tokens // shape.keys)
    rounds = max(queries // _ROUND, 1)
    padded = np.full(queries, -1, np.int32).reshape(rounds, -1, min(queries, shape.queries))
    padded.flat[: len(nodes)] = nodes
    keys = np.zeros((3, blocks * shape.keys), np.int32)
    keys[:, : len(tree.values)] = tree.values, tree.positions, tree.subtree_end
    slots, positions, subtree_end = keys.reshape(3, blocks, shape.keys)
    first, end = np.arange(blocks) * shape.keys, subtree_end.max(axis=1)
    needed = ((first <= padded[..., None]) & (padded[..., None] < end)).any(axis=-2)
    visits = np.argsort(~needed, axis=-1, kind="stable").astype(np.int32)
    counts = needed.sum(axis=-1, dtype=np.int32).max(axis=-1)
    return Tiles(padded, slots, positions, subtree_end, visits, counts)


def attend_to_cache(
    q: Array, keys: Array, values: Array, tiles: Tiles, window: Array | None, cap: float | None
) -> Array:
    """q is [queries, kv_heads, group, head_size]; keys and values are [kv_heads, slots, head_size]."""
    _, kv_heads, group, size = q.shape
    width = tiles.slots.shape[1]
    product = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)

    def attend_block(q: Array, nodes: Array, visits: Array, count: Array) -> Array:
        q = q.transpose(1, 0, 2, 3).reshape(kv_heads, -1, size)
        nodes = jnp.repeat(nodes, group)[:, None]

        def visit(turn: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            peak, total, mixed = state
            slots = tiles.slots[visits[turn]]
            index = visits[turn] * width + jnp.arange(width)
            visible = (index <= nodes) & (nodes < tiles.subtree_end[visits[turn]])
            if window is not None:
                visible &= tiles.positions.ravel()[nodes] - tiles.positions[visits[turn]] < window
            scores = soft_cap(product("kid,kjd->kij", q, keys[:, slots]), cap)
            scores = jnp.where(visible, scores, -jnp.inf)
            new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
            weights, rescale = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            return (
                new_peak,
                total * rescale + weights.sum(-1, keepdims=True),
                mixed * rescale
                + product("kij,kjd->kid", weights.astype(q.dtype), values[:, slots]),
            )

        # Online softmax. The running maximum (`peak`) starts finite, so that a query that sees no
        # key in a tile gets 0 and not NaN.
        column = jnp.zeros((*q.shape[:2], 1))
        _, total, mixed = jax.lax.fori_loop(
            0, count, visit, (column - 1e30, column, jnp.zeros(q.shape))
        )
        mixed = (mixed / jnp.maximum(total, 1e-30)).astype(q.dtype)
        return mixed.reshape(kv_heads, -1, group, size).transpose(1, 0, 2, 3)

    attend_round = jax.vmap(attend_block, in_axes=(0, 0, 0, None))
    rounds = (q.reshape(*tiles.nodes.shape, *q.shape[1:]), tiles.nodes, tiles.visits, tiles.counts)
    return jax.lax.map(lambda own: attend_round(*own), rounds).reshape(q.shape)
