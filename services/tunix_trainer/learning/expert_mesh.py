"""A mixture's experts on a mesh. Each device sorts only the tokens that it has.

With an `expert` axis the weights stay split over it, and the tokens travel. Each device is sent the
tokens of the whole axis, computes its own experts' outputs, and sends their sums back. While the axis
is no longer than a token has experts, that moves no more than sending a copy to each expert would.

How many *slots*, or pairs of a token and one of its experts, fall to a device depends on the routers.
So it works through them in rounds of a fixed size: one if the load is about even, and as many as it
takes if not. None is dropped, and no buffer is sized for the worst case. JAX cannot differentiate such
a loop, so the backward pass is a second one, which computes each round's hidden units again.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from tunix_common.models.blocks import repeat
from tunix_common.models.experts import (
    ExpertWeights,
    MixExperts,
    expert_outputs,
    mix_experts,
    permuted,
)
from tunix_common.models.placement import CONTEXT, EXPERT, FSDP, ROWS, TENSOR, Placement
from tunix_trainer.learning.batches import Batch

ROUND_SHARE = 1.25
"""A round takes this many times the slots that an even load would give a device."""
# The axes that split an expert's matrices along the model's width, and over which they are gathered.
_GATHERED = (FSDP, CONTEXT)


def experts_for(batch: Batch, placement: Placement) -> MixExperts:
    if placement.mesh.size == 1:
        return mix_experts
    tokens, inward = PartitionSpec(ROWS, CONTEXT), PartitionSpec(EXPERT, _GATHERED, TENSOR)
    stored = ExpertWeights._make([inward, inward, PartitionSpec(EXPERT, TENSOR, _GATHERED)])
    by_units = jax.shard_map(
        _on_one_device,
        mesh=placement.mesh,
        in_specs=(tokens, tokens, tokens, tokens, stored),
        out_specs=PartitionSpec(TENSOR, ROWS, CONTEXT),
        check_vma=False,
    )
    is_padding = _is_padding(batch)
    return lambda *inputs: by_units(is_padding, *inputs).sum(0)


def _is_padding(batch: Batch) -> Array:
    """A token that is a tree of its own, and comes after the last that predicts a target."""
    index = jnp.arange(batch.tokens.shape[1])
    is_alone = (batch.positions == 0) & (batch.subtree_end <= index + 1)
    return is_alone & (index > batch.sources.max(1, keepdims=True))


def _on_one_device(
    is_padding: Array, x: Array, routes: Array, gates: Array, stored: ExpertWeights
) -> Array:
    """Returns [1, rows, tokens, width]: what this device's units of the experts add to its tokens."""
    weights = ExpertWeights(
        *(
            jax.lax.all_gather(matrices, _GATHERED, axis=width, tiled=True)
            for matrices, width in zip(stored, (1, 1, 2), strict=True)
        )
    )
    devices, count = jax.lax.axis_size(EXPERT), len(weights.gate)
    if devices == 1:
        return mix_experts(x, routes, gates, weights)[None]
    # All padding is alike, so it would crowd onto a few experts, for which every device would wait.
    routes = jnp.where(is_padding[..., None], -1, routes)
    tokens, routes, gates = (
        jax.lax.all_gather(array.reshape(-1, array.shape[-1]), EXPERT, tiled=True)
        for array in (x, routes, gates)
    )
    own = routes - count * jax.lax.axis_index(EXPERT)
    round_size = math.ceil(ROUND_SHARE * routes.size / devices)
    sums = mix_own_experts(tokens, own, gates, weights, round_size)
    return jax.lax.psum_scatter(sums, EXPERT, tiled=True).reshape(1, *x.shape)


def mix_own_experts(
    x: Array, routes: Array, gates: Array, weights: ExpertWeights, round_size: int
) -> Array:
    """`mix_experts` for x of [tokens, width]. A route to none of these experts adds nothing."""
    count = len(weights.gate)
    experts = jnp.where((routes >= 0) & (routes < count), routes, count).ravel()
    order = jnp.argsort(experts)
    gates = permuted(gates.ravel(), order, jnp.argsort(order))

    def by_round(array: Array) -> Array:
        return jnp.pad(array, (0, -len(array) % round_size)).reshape(-1, round_size)

    bounds = jnp.sum(experts < jnp.arange(count + 1)[:, None], 1)
    slots = _Slots(by_round(order // routes.shape[-1]), bounds)
    return _in_rounds(routes.shape[-1], slots, x, by_round(gates)[..., None], weights)


class _Slots(NamedTuple):
    """Sorted by expert, with those of other devices' experts last."""

    tokens: Array  # [rounds, round_size]
    bounds: Array  # [experts + 1], where each expert's slots start, and where the last one's end

    @property
    def rounds(self) -> Array:
        return -(-self.bounds[-1] // self.tokens.shape[1])

    def of_round(self, number: Array) -> tuple[Array, Array, Array]:
        """Each slot's token, whether the slot is this device's, and how many each expert has."""
        size = self.tokens.shape[1]
        bounds = jnp.clip(self.bounds - number * size, 0, size)
        return self.tokens[number], jnp.arange(size) < bounds[-1], jnp.diff(bounds)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _in_rounds(
    per_token: int, slots: _Slots, x: Array, gates: Array, weights: ExpertWeights
) -> Array:
    def add_round(number: Array, sums: Array) -> Array:
        tokens, is_own, sizes = slots.of_round(number)
        outputs = expert_outputs(x[tokens], gates[number], weights, sizes)
        return sums + _sum_by_token(outputs, tokens, is_own, len(x), per_token)

    return repeat(slots.rounds, add_round, jnp.zeros_like(x), usually=1)


def _backward(per_token: int, inputs: Any, d_sums: Array) -> tuple[Any, ...]:
    slots, x, gates, weights = inputs

    def add_round(number: Array, gradients: Any) -> Any:
        (d_x, d_gates, d_weights), (tokens, is_own, sizes) = gradients, slots.of_round(number)
        outputs = functools.partial(expert_outputs, sizes=sizes)
        pull_back = jax.vjp(outputs, x[tokens], gates[number], weights)[1]
        to_rows, to_gates, to_weights = pull_back(d_sums[tokens])
        to_gates = jnp.where(is_own[:, None], to_gates, 0)
        return (
            d_x + _sum_by_token(to_rows, tokens, is_own, len(x), per_token),
            jax.lax.dynamic_update_index_in_dim(d_gates, to_gates, number, 0),
            jax.tree.map(jnp.add, d_weights, to_weights),
        )

    zeros = jax.tree.map(jnp.zeros_like, (x, gates, weights))
    return None, *repeat(slots.rounds, add_round, zeros, usually=1)


_in_rounds.defvjp(lambda per_token, *inputs: (_in_rounds(per_token, *inputs), inputs), _backward)


def _sum_by_token(rows: Array, tokens: Array, is_own: Array, count: int, per_token: int) -> Array:
    """[count, width]: the sum of each token's own rows. A scatter would be slow on a TPU.

    Sorted, a token's rows are a run of at most `per_token`, which a few shifts add into its first.
    """
    tokens = jnp.where(is_own, tokens, count)
    order = jnp.argsort(tokens)
    tokens, rows = tokens[order], rows[order]
    for doubling in range((min(per_token, len(rows)) - 1).bit_length()):
        shift = 2**doubling
        later = jnp.where((tokens[shift:] == tokens[:-shift])[:, None], rows[shift:], 0)
        rows += jnp.pad(later, [(0, shift), (0, 0)])
    wanted = jnp.arange(count)
    first = jnp.minimum(jnp.searchsorted(tokens, wanted, method="sort"), len(rows) - 1)
    return jnp.where((tokens[first] == wanted)[:, None], rows[first], 0)
