"""Attention in tree rows: token i attends to token j when j <= i < subtree_end[j].

A window is measured in positions, which are depths in the tree.

Elsewhere in a layer, the `context` axis splits a row's tokens. Here its devices trade them for heads,
so that each has the whole row. Their work is then equal, whatever the trees' shapes, and a recurrence
never crosses from one device to another.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from tunix_common.models.config import LinearAttention
from tunix_common.models.decoder import Attend, soft_cap
from tunix_common.models.delta_rule import Recur
from tunix_common.models.placement import CONTEXT, ROWS, TENSOR, Placement
from tunix_common.models.tree_recurrence import tree_recurrence
from tunix_trainer.attention.tiles import CPU_BLOCK, GPU_BLOCK, tiled_attention
from tunix_trainer.learning.batches import Batch

_BY_HEAD = PartitionSpec(ROWS, CONTEXT, TENSOR)


def plain_attention(subtree_end: Array, positions: Array, cap: float | None) -> Attend:
    """Computes every score, which is the quickest way for a row of one tile."""
    index = jnp.arange(subtree_end.shape[-1])
    ancestors = (index <= index[:, None]) & (index[:, None] < subtree_end[:, None, :])

    # Computed again in the backward pass, so that no layer keeps a length-by-length matrix.
    @jax.checkpoint
    def attend(q: Array, k: Array, v: Array, window: Array | None) -> Array:
        visible = ancestors
        if window is not None:
            visible &= positions[:, :, None] - positions[:, None, :] < window
        scores = jnp.einsum("rikgd,rjkd->rkgij", q, k, preferred_element_type=jnp.float32)
        weights = jax.nn.softmax(jnp.where(visible[:, None, None], soft_cap(scores, cap), -1e30))
        return jnp.einsum("rkgij,rjkd->rikgd", weights.astype(v.dtype), v)

    return attend


def kernel_attention(
    subtree_end: Array, positions: Array, cap: float | None, placement: Placement
) -> Attend:
    """Runs the Pallas kernel. Off a TPU, it is interpreted."""
    from tunix_trainer.attention.kernel import tree_attention

    kernel = functools.partial(tree_attention, cap=cap, interpret=not placement.on_tpu)
    return _on_each_device(kernel, subtree_end, positions, placement)


def _on_each_device(
    attend: Callable[..., Array], subtree_end: Array, positions: Array, placement: Placement
) -> Attend:
    """Each device attends within its own rows and heads."""
    rows, context = PartitionSpec(ROWS), placement.size(CONTEXT)

    def on_whole_rows(q: Array, k: Array, v: Array, *mask: Array | None) -> Array:
        # With too few key heads to go round, several devices share out the queries of one.
        copies = context // math.gcd(context, k.shape[2])
        k, v = (jnp.repeat(array, copies, axis=2) for array in (k, v))
        regrouped = q.reshape(*k.shape[:3], -1, q.shape[-1])
        return _to_tokens(attend(*map(_to_heads, (regrouped, k, v)), *mask)).reshape(q.shape)

    sharded = jax.shard_map(
        on_whole_rows if context > 1 else attend,
        mesh=placement.mesh,
        in_specs=(_BY_HEAD, _BY_HEAD, _BY_HEAD, rows, rows, PartitionSpec()),
        out_specs=_BY_HEAD,
        check_vma=False,
    )
    return lambda q, k, v, window: sharded(q, k, v, subtree_end, positions, window)


def _to_heads(x: Array) -> Array:
    """From [rows, some tokens, heads, ...] to [rows, tokens, some heads, ...]."""
    return jax.lax.all_to_all(x, CONTEXT, split_axis=2, concat_axis=1, tiled=True)


def _to_tokens(x: Array) -> Array:
    return jax.lax.all_to_all(x, CONTEXT, split_axis=1, concat_axis=2, tiled=True)


def tile_side(placement: Placement) -> int:
    """The side of the tiles that `attention_for` visits or skips."""
    if placement.on_tpu:
        from tunix_trainer.attention.kernel import block_for

        return block_for(placement.dtype)
    return GPU_BLOCK if placement.on_gpu else CPU_BLOCK


def attention_for(batch: Batch, cap: float | None, placement: Placement) -> Attend:
    """Chooses the Pallas kernel on a TPU, and otherwise plain or tiled attention by row length."""
    tree = batch.subtree_end, batch.positions
    if placement.on_tpu:
        return kernel_attention(*tree, cap, placement)
    block = tile_side(placement)
    if batch.tokens.shape[1] <= block and placement.size(CONTEXT) == 1:
        return plain_attention(*tree, cap)
    tiled = functools.partial(tiled_attention, cap=cap, block=block)
    return _on_each_device(tiled, *tree, placement)


def recurrence_for(batch: Batch, sizes: LinearAttention, placement: Placement) -> Recur:
    """Linear attention, which each device computes for its own rows and heads."""
    recur = functools.partial(tree_recurrence, sizes=sizes)

    def on_whole_rows(positions: Array, x: Array, taps: Array, *gates: Array) -> Array:
        return _to_tokens(recur(positions, _to_heads(x), taps, *map(_to_heads, gates)))

    taps = PartitionSpec(None, (TENSOR, CONTEXT))
    sharded = jax.shard_map(
        on_whole_rows if placement.size(CONTEXT) > 1 else recur,
        mesh=placement.mesh,
        in_specs=(PartitionSpec(ROWS), _BY_HEAD, taps, _BY_HEAD, _BY_HEAD),
        out_specs=_BY_HEAD,
        check_vma=False,
    )
    return functools.partial(sharded, batch.positions)
