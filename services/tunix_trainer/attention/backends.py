"""Attention in tree rows: token i attends to token j when j <= i < subtree_end[j].

A window is measured in positions, which are depths in the tree.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from tunix_common.models.config import LinearAttention
from tunix_common.models.decoder import Attend, soft_cap
from tunix_common.models.delta_rule import Recur
from tunix_common.models.placement import ROWS, TENSOR, Placement
from tunix_common.models.tree_recurrence import tree_recurrence
from tunix_trainer.attention.tiles import CPU_BLOCK, GPU_BLOCK, tiled_attention
from tunix_trainer.learning.batches import Batch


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
    rows, heads = PartitionSpec(ROWS), PartitionSpec(ROWS, None, TENSOR)
    sharded = jax.shard_map(
        attend,
        mesh=placement.mesh,
        in_specs=(heads, heads, heads, rows, rows, PartitionSpec()),
        out_specs=heads,
        check_vma=False,
    )
    return lambda q, k, v, window: sharded(q, k, v, subtree_end, positions, window)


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
    if batch.tokens.shape[1] <= block:
        return plain_attention(*tree, cap)
    tiled = functools.partial(tiled_attention, cap=cap, block=block)
    return _on_each_device(tiled, *tree, placement)


def recurrence_for(batch: Batch, sizes: LinearAttention, placement: Placement) -> Recur:
    """Linear attention, which each device computes for its own rows and heads."""
    heads = PartitionSpec(ROWS, None, TENSOR)
    sharded = jax.shard_map(
        functools.partial(tree_recurrence, sizes=sizes),
        mesh=placement.mesh,
        in_specs=(PartitionSpec(ROWS), heads, PartitionSpec(None, TENSOR), heads, heads),
        out_specs=heads,
        check_vma=False,
    )
    return functools.partial(sharded, batch.positions)
