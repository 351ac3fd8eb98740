"""The experts' products. Tokens are sorted by expert and multiplied in groups, so none is dropped."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from tunix_common.models.blocks import Activation, kept

_SMALLEST_TILE, _LARGEST_TILE = 8, 512
# Contracts the rows, within each group.
_BY_GROUP = jax.lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], [])


class ExpertWeights(NamedTuple):
    """One layer's experts, in the compute precision."""

    gate: Array  # [experts, width, units]
    up: Array  # [experts, width, units]
    down: Array  # [experts, units, width]


MixExperts = Callable[[Array, Array, Array, ExpertWeights], Array]
"""`mix_experts`, or the same over a mesh."""


def mix_experts(x: Array, routes: Array, gates: Array, weights: ExpertWeights) -> Array:
    """For each token of x, [..., width], the weighted sum of its experts' outputs.

    `routes` names its experts and `gates` weighs them. Both are [..., experts per token].
    """
    flat, per_token = routes.reshape(-1), routes.shape[-1]
    order = jnp.argsort(flat)
    inverse = jnp.argsort(order)
    sizes = jnp.bincount(flat, length=len(weights.gate))
    rows = permuted(jnp.repeat(x.reshape(-1, x.shape[-1]), per_token, axis=0), order, inverse)
    outputs = expert_outputs(rows, permuted(gates.reshape(-1, 1), order, inverse), weights, sizes)
    return permuted(outputs, inverse, order).reshape(*routes.shape, -1).sum(-2)


def expert_outputs(rows: Array, gates: Array, weights: ExpertWeights, sizes: Array) -> Array:
    """For rows that are sorted by expert, each weighed by its gate, [rows, 1]."""
    gate = kept(grouped_product(rows, weights.gate, sizes), Activation.GATE)
    up = kept(grouped_product(rows, weights.up, sizes), Activation.UP)
    # Weighing before the last product spares the backward pass that product's wide output.
    hidden = jax.nn.silu(gate) * up * gates
    return grouped_product(hidden.astype(rows.dtype), weights.down, sizes)


@jax.custom_vjp
def permuted(x: Array, order: Array, inverse: Array) -> Array:
    """Its gradient is a gather too. JAX's own would be a scatter, which is slow on a TPU."""
    return x[order]


permuted.defvjp(
    lambda x, order, inverse: (x[order], inverse),
    lambda inverse, gradient: (gradient[inverse], None, None),
)


@jax.custom_vjp
def grouped_product(rows: Array, matrices: Array, sizes: Array) -> Array:
    """Multiplies the first `sizes[0]` rows by the first matrix, the next by the second, and so on.

    Off a TPU, `ragged_dot` multiplies every row by every matrix, so a loop over tiles replaces it.
    """
    return jax.lax.platform_dependent(
        rows, matrices, sizes, tpu=jax.lax.ragged_dot, default=_product_by_tiles
    )


def _product_gradients(inputs: tuple[Array, Array, Array], gradient: Array) -> tuple[Any, ...]:
    rows, matrices, sizes = inputs
    ragged = functools.partial(jax.lax.ragged_dot_general, ragged_dot_dimension_numbers=_BY_GROUP)
    of_matrices = jax.lax.platform_dependent(
        rows, gradient, sizes, tpu=ragged, default=_outer_products_by_tiles
    )
    return grouped_product(gradient, matrices.swapaxes(1, 2), sizes), of_matrices, None


grouped_product.defvjp(lambda *inputs: (grouped_product(*inputs), inputs), _product_gradients)


def _tiles(rows: int, sizes: Array) -> tuple[int, tuple[Array, Array, Array]]:
    """Covers each group with tiles. Returns their height, and each one's group, start and own rows.

    A group's last tile runs over into the next group. With tiles a quarter as high as the average
    group, that adds at most a quarter to the work.
    """
    height = min(max(rows // (4 * len(sizes)), _SMALLEST_TILE), _LARGEST_TILE)
    counts = -(-sizes // height)
    index = jnp.arange(min(rows // height + len(sizes), rows))
    group = jnp.searchsorted(jnp.cumsum(counts), index, "right", method="compare_all")
    group = jnp.minimum(group, len(sizes) - 1)
    end = jnp.cumsum(sizes)[group]
    start = end - sizes[group] + (index - (jnp.cumsum(counts) - counts)[group]) * height
    start = jnp.minimum(start, end)
    return height, (group, start, (start[:, None] + jnp.arange(height) < end[:, None])[..., None])


def _product_by_tiles(rows: Array, matrices: Array, sizes: Array) -> Array:
    height, tiles = _tiles(len(rows), sizes)
    padded = jnp.pad(rows, [(0, height), (0, 0)])

    def write(result: Array, tile: tuple[Array, Array, Array]) -> tuple[Array, None]:
        group, start, is_own = tile
        part = jax.lax.dynamic_slice_in_dim(padded, start, height) @ matrices[group]
        # The next tile overwrites the rows that this one ran over into.
        part = jnp.where(is_own, part, 0)
        return jax.lax.dynamic_update_slice_in_dim(result, part, start, 0), None

    empty = jnp.zeros((len(padded), matrices.shape[-1]), rows.dtype)
    return jax.lax.scan(write, empty, tiles)[0][: len(rows)]


def _outer_products_by_tiles(left: Array, right: Array, sizes: Array) -> Array:
    height, tiles = _tiles(len(left), sizes)
    padded = [jnp.pad(x, [(0, height), (0, 0)]) for x in (left, right)]

    def add(sums: Array, tile: tuple[Array, Array, Array]) -> tuple[Array, None]:
        group, start, is_own = tile
        a, b = (jax.lax.dynamic_slice_in_dim(x, start, height) for x in padded)
        part = jnp.matmul(jnp.where(is_own, a, 0).T, b, preferred_element_type=jnp.float32)
        return jax.lax.dynamic_update_index_in_dim(sums, sums[group] + part, group, 0), None

    zeros = jnp.zeros((len(sizes), left.shape[1], right.shape[1]), jnp.float32)
    return jax.lax.scan(add, zeros, tiles)[0].astype(left.dtype)
