"""Tree attention as Pallas kernels for a TPU, forward and backward.

The grid runs over a list of the tiles in which some query sees some key. The list is data, so one
compiled kernel serves every tree, and a masked tile costs neither arithmetic nor a memory transfer.
One tile of scores exists at a time: the backward kernels compute it again from each query's
log-sum-exp.

A tile is [keys, queries]. That makes each per-query statistic a row, which a TPU stores unpadded.

The forward pass is flash attention's online softmax: `peak` is a query's running maximum score,
`total` its running sum of exponentials, and `mixed` the attention output.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from tunix_common.models.decoder import soft_cap

_LANES = 128
# The score of a masked key. It is finite, so that a query that sees no key in its first tiles gets
# no NaN. When it reaches a visible key, the rescaling turns what it summed before into 0.
_MASKED = -1e30
Ref = Any


class _Options(NamedTuple):
    block: int
    cap: float | None
    interpret: bool


class _Mask(NamedTuple):
    """The attention mask of all the rows, concatenated into one sequence."""

    keys: Array  # [tokens, 2]: each key's subtree end, and the first position past its window
    positions: Array  # [1, tokens]
    needed: Array  # [query blocks, key blocks]


def tree_attention(
    q: Array,  # [rows, length, kv_heads, group, head_size], already scaled
    k: Array,  # [rows, length, kv_heads, head_size]
    v: Array,
    subtree_end: Array,  # [rows, length]
    positions: Array,  # [rows, length]
    window: Array | None,  # []
    *,
    cap: float | None = None,
    block: int = 512,
    interpret: bool = False,
) -> Array:
    rows, length, *_, size = q.shape
    tokens = rows * length
    block = min(block, tokens + -tokens % _LANES)

    def by_head(x: Array) -> Array:
        x = x.reshape(tokens, -1, size).swapaxes(0, 1)
        return jnp.pad(x, [(0, 0), (0, -tokens % block), (0, 0)])

    mask = make_mask(subtree_end, positions, window, block)
    mixed = _attend(_Options(block, cap, interpret), by_head(q), by_head(k), by_head(v), mask)
    return mixed[:, :tokens].swapaxes(0, 1).reshape(q.shape)


def make_mask(subtree_end: Array, positions: Array, window: Array | None, block: int) -> _Mask:
    rows, length = subtree_end.shape
    ends = subtree_end + length * jnp.arange(rows)[:, None]
    ends, positions = (jnp.pad(x.ravel(), (0, -x.size % block)) for x in (ends, positions))
    # Padding sees itself too, so every block has a tile and every output is written.
    ends = jnp.maximum(ends, jnp.arange(len(ends)) + 1)
    too_far = positions + (len(ends) if window is None else window)

    starts = jnp.arange(0, len(ends), block)
    needed = (starts <= starts[:, None]) & (starts[:, None] < ends.reshape(-1, block).max(1))
    needed &= positions.reshape(-1, block).min(1)[:, None] < too_far.reshape(-1, block).max(1)
    return _Mask(jnp.stack([ends, too_far], axis=1), positions[None], needed)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(options: _Options, q: Array, k: Array, v: Array, mask: _Mask) -> Array:
    """q is [heads, tokens, head_size], and k and v are [kv_heads, tokens, head_size]."""
    return _forward(options, q, k, v, mask)[0]


def _forward(options: _Options, q: Array, k: Array, v: Array, mask: _Mask) -> tuple[Array, Any]:
    heads, tokens, size = q.shape
    grid = _Grid(options, q, k, mask, by_key=False)
    mixed, log_total = grid.call(
        _forward_kernel,
        inputs=[(v, grid.keys)],
        outputs=[
            (ShapeDtypeStruct(q.shape, q.dtype), grid.queries),
            (ShapeDtypeStruct((heads, 1, tokens), jnp.float32), grid.query_figures),
        ],
        sums=[(1, options.block), (1, options.block), (size, options.block)],
    )
    return mixed, (q, k, v, mask, mixed, log_total)


def _backward(options: _Options, kept: Any, d_mixed: Array) -> tuple[Array, Array, Array, None]:
    q, k, v, mask, mixed, log_total = kept
    block, size = options.block, q.shape[-1]
    # The softmax's backward pass subtracts this weighted mean from each weight's gradient.
    mean = jnp.sum(mixed.astype(jnp.float32) * d_mixed, axis=-1)[:, None]

    def inputs(grid: _Grid) -> list[tuple[Array, pl.BlockSpec]]:
        figures = grid.query_figures
        return [(v, grid.keys), (d_mixed, grid.queries), (log_total, figures), (mean, figures)]

    grid = _Grid(options, q, k, mask, by_key=False)
    outputs = [(ShapeDtypeStruct(q.shape, q.dtype), grid.queries)]
    (dq,) = grid.call(_query_kernel, inputs(grid), outputs, sums=[(size, block)])
    grid = _Grid(options, q, k, mask, by_key=True)
    outputs = [(ShapeDtypeStruct(k.shape, k.dtype), grid.keys)] * 2
    dk, dv = grid.call(_key_kernel, inputs(grid), outputs, sums=[(block, size)] * 2)
    return dq, dk, dv, None


_attend.defvjp(_forward, _backward)


class _Tile(NamedTuple):
    q: Array  # [queries, head_size]
    k: Array  # [keys, head_size]
    scores: Array  # [keys, queries], capped
    visible: Array  # [keys, queries]
    cap: float | None
    first: Array
    """Whether this tile starts the sums of its output block."""
    last: Array


def _forward_kernel(
    tile: _Tile, v: Ref, mixed: Ref, log_total: Ref, peak: Ref, total: Ref, weighted: Ref
) -> None:
    @pl.when(tile.first)
    def start() -> None:
        peak[...] = jnp.full(peak.shape, _MASKED, jnp.float32)

    scores = jnp.where(tile.visible, tile.scores, _MASKED)
    new_peak = jnp.maximum(peak[...], scores.max(0, keepdims=True))
    weights, rescale = jnp.exp(scores - new_peak), jnp.exp(peak[...] - new_peak)
    peak[...] = new_peak
    total[...] = total[...] * rescale + weights.sum(0, keepdims=True)
    weighted[...] = weighted[...] * rescale + _product(v[...], weights.astype(v.dtype), 0, 0)

    @pl.when(tile.last)
    def finish() -> None:
        mixed[...] = (weighted[...] / total[...]).T.astype(mixed.dtype)
        log_total[...] = peak[...] + jnp.log(total[...])


def _query_kernel(
    tile: _Tile, v: Ref, d_mixed: Ref, log_total: Ref, mean: Ref, dq: Ref, dq_sum: Ref
) -> None:
    _, d_scores = _tile_gradient(tile, v, d_mixed, log_total, mean)
    dq_sum[...] += _product(tile.k, d_scores, 0, 0)

    @pl.when(tile.last)
    def finish() -> None:
        dq[...] = dq_sum[...].T.astype(dq.dtype)


def _key_kernel(tile: _Tile, v: Ref, d_mixed: Ref, log_total: Ref, mean: Ref, *out: Ref) -> None:
    dk, dv, dk_sum, dv_sum = out
    weights, d_scores = _tile_gradient(tile, v, d_mixed, log_total, mean)
    dk_sum[...] += _product(d_scores, tile.q, 1, 0)
    dv_sum[...] += _product(weights, d_mixed[...], 1, 0)

    @pl.when(tile.last)
    def finish() -> None:
        dk[...], dv[...] = dk_sum[...].astype(dk.dtype), dv_sum[...].astype(dv.dtype)


def _tile_gradient(
    tile: _Tile, v: Ref, d_mixed: Ref, log_total: Ref, mean: Ref
) -> tuple[Array, Array]:
    """The attention weights, and the gradient of the scores before their cap."""
    weights = jnp.exp(jnp.where(tile.visible, tile.scores - log_total[...], _MASKED))
    d_scores = weights * (_product(v[...], d_mixed[...], 1, 1) - mean[...])
    if tile.cap is not None:
        d_scores *= 1 - jnp.square(tile.scores / tile.cap)
    return weights.astype(v.dtype), d_scores.astype(v.dtype)


def _product(a: Array, b: Array, a_axis: int, b_axis: int) -> Array:
    axes = (((a_axis,), (b_axis,)), ((), ()))
    return jax.lax.dot_general(a, b, axes, preferred_element_type=jnp.float32)


class _Grid:
    """A Pallas grid over the needed tiles. Tiles that add to one output block are consecutive.

    The outputs are blocks of queries, and the grid is (head, tile, 1). With `by_key` they are blocks
    of keys, and it is (kv head, tile, head of its group).
    """

    def __init__(self, options: _Options, q: Array, k: Array, mask: _Mask, by_key: bool) -> None:
        self._options, self._q, self._k, self._mask, self._by_key = options, q, k, mask, by_key
        block, size, group = options.block, q.shape[-1], len(q) // len(k)
        blocks = len(mask.needed)
        # One entry more than the most tiles possible, so that `_tile` can always look at the next.
        self._tiles = jnp.nonzero(
            mask.needed.T if by_key else mask.needed,
            size=blocks * (blocks + 1) // 2 + 1,
            fill_value=blocks - 1,
        )
        self._count = mask.needed.sum(dtype=jnp.int32)
        self._shape = (len(k), self._count, group) if by_key else (len(q), self._count, 1)

        def spec(shape: tuple[Any, ...], index: Callable[..., Any]) -> pl.BlockSpec:
            """`index` takes a head, a query block and a key block."""

            def locate(head: Array, tile: Array, member: Array, outer: Ref, inner: Ref) -> Any:
                if by_key:
                    return index(head * group + member, inner[tile], outer[tile])
                return index(head, outer[tile], inner[tile])

            return pl.BlockSpec(shape, locate)

        self.queries = spec((None, block, size), lambda h, i, j: (h, i, 0))
        self.query_figures = spec((None, 1, block), lambda h, i, j: (h, 0, i))
        self.keys = spec((None, block, size), lambda h, i, j: (jax.lax.div(h, group), j, 0))
        self._key_limits = spec((block, 2), lambda h, i, j: (j, 0))
        self._query_positions = spec((1, block), lambda h, i, j: (0, i))

    def call(
        self,
        kernel: Callable[..., None],
        inputs: Sequence[tuple[Array, pl.BlockSpec]],
        outputs: Sequence[tuple[ShapeDtypeStruct, pl.BlockSpec]],
        sums: Sequence[tuple[int, int]],
    ) -> Any:
        """Calls `kernel` with each tile, its inputs, its outputs, and sums that start at 0."""

        def visit(outer: Ref, inner: Ref, q: Ref, k: Ref, keys: Ref, at: Ref, *rest: Ref) -> None:
            tile = self._tile(outer, inner, q[...], k[...], keys, at)

            @pl.when(tile.first)
            def start() -> None:
                for running in rest[-len(sums) :]:
                    running[...] = jnp.zeros(running.shape, jnp.float32)

            kernel(tile, *rest)

        inputs = [
            (self._q, self.queries),
            (self._k, self.keys),
            (self._mask.keys, self._key_limits),
            (self._mask.positions, self._query_positions),
            *inputs,
        ]
        return pl.pallas_call(
            visit,
            out_shape=[shape for shape, _ in outputs],
            grid_spec=pltpu.PrefetchScalarGridSpec(
                num_scalar_prefetch=2,
                grid=self._shape,
                in_specs=[spec for _, spec in inputs],
                out_specs=[spec for _, spec in outputs],
                scratch_shapes=[pltpu.VMEM(shape, jnp.float32) for shape in sums],
            ),
            compiler_params=pltpu.CompilerParams(
                dimension_semantics=("parallel", "arbitrary", "arbitrary")
            ),
            interpret=self._options.interpret,
            name=f"tree_attention{kernel.__name__.removesuffix('_kernel')}",
        )(*self._tiles, *(array for array, _ in inputs))

    def _tile(self, outer: Ref, inner: Ref, q: Array, k: Array, keys: Ref, at: Ref) -> _Tile:
        block, cap = self._options.block, self._options.cap
        tile, member = pl.program_id(1), pl.program_id(2)
        own = outer[tile]
        first = (tile == 0) | (outer[jnp.maximum(tile - 1, 0)] != own)
        last = (tile == pl.num_programs(1) - 1) | (outer[tile + 1] != own)

        key_block, query_block = (own, inner[tile]) if self._by_key else (inner[tile], own)
        key = key_block * block + jax.lax.broadcasted_iota(jnp.int32, (block, block), 0)
        query = query_block * block + jax.lax.broadcasted_iota(jnp.int32, (block, block), 1)
        return _Tile(
            q,
            k,
            scores=soft_cap(_product(k, q, 1, 1), cap),
            visible=(key <= query) & (query < keys[:, :1]) & (at[...] < keys[:, 1:]),
            cap=cap,
            first=first & (member == 0),
            last=last & (member == self._shape[2] - 1),
        )
