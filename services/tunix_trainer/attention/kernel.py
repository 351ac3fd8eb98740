"""Tree attention as two Pallas kernels for a TPU, one forward and one backward.

The grid runs over a list of the tiles in which some query sees some key. The list is data, so one
compiled kernel serves every tree, and a masked tile costs neither arithmetic nor a memory transfer.
One tile of scores exists at a time: the backward kernel computes it again from each query's
log-sum-exp, and takes the gradients of queries, keys and values from that one copy.

A tile is [keys, queries]. That makes each per-query statistic a row, which a TPU stores unpadded.

The forward pass is flash attention's online softmax: `peak` is a query's running maximum score,
`total` its running sum of exponentials, and `mixed` the attention output.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from tunix_common.models.decoder import Activation, kept, soft_cap

_LANES = 128
# A core's vector memory is 64 MiB on v5p and tpu7x, and twice that on v5e and v6e.
_VMEM_BYTES = 60 * 2**20
# How much of that may hold the gradients of keys and values, in the backward kernel.
_KEY_SUM_BYTES = 16 * 2**20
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
    needed: Array  # [query blocks, key blocks]: whether any query of the tile sees any key
    clear: Array  # [query blocks, key blocks]: whether every query sees every key


def block_for(dtype: DTypeLike) -> int:
    """The side of a tile. Larger ones spend less on the softmax, and float32 needs more room."""
    return 512 if dtype == jnp.float32 else 1024


def tree_attention(
    q: Array,  # [rows, length, kv_heads, group, head_size], already scaled
    k: Array,  # [rows, length, kv_heads, head_size]
    v: Array,
    subtree_end: Array,  # [rows, length]
    positions: Array,  # [rows, length]
    window: Array | None,  # []
    *,
    cap: float | None = None,
    block: int | None = None,
    interpret: bool = False,
) -> Array:
    rows, length, *_, size = q.shape
    tokens = rows * length
    block = min(block or block_for(q.dtype), tokens + -tokens % _LANES)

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

    key_start = jnp.arange(0, len(ends), block)
    query_start = key_start[:, None]
    key_ends, key_too_far = ends.reshape(-1, block), too_far.reshape(-1, block)
    query_positions = positions.reshape(-1, 1, block)
    needed = (key_start <= query_start) & (query_start < key_ends.max(-1))
    needed &= query_positions.min(-1) < key_too_far.max(-1)
    clear = (key_start < query_start) & (query_start + block <= key_ends.min(-1))
    clear &= query_positions.max(-1) < key_too_far.min(-1)
    return _Mask(jnp.stack([ends, too_far], axis=1), positions[None], needed, clear)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(options: _Options, q: Array, k: Array, v: Array, mask: _Mask) -> Array:
    """q is [heads, tokens, head_size], and k and v are [kv_heads, tokens, head_size]."""
    return _forward(options, q, k, v, mask)[0]


def _forward(options: _Options, q: Array, k: Array, v: Array, mask: _Mask) -> tuple[Array, Any]:
    heads, tokens, size = q.shape
    grid = _Grid(options, q, k, mask, key_blocks=range(len(mask.needed)))
    outputs = grid.call(
        _forward_kernel,
        inputs=[(v, grid.keys)],
        outputs=[
            (ShapeDtypeStruct(q.shape, q.dtype), grid.queries),
            (ShapeDtypeStruct((heads, 1, tokens), jnp.float32), grid.query_figures),
        ],
        sums=[(1, options.block), (1, options.block), (size, options.block)],
        name="tree_attention_forward",
        products=2,
    )
    mixed, log_total = (kept(output, Activation.ATTENTION) for output in outputs)
    return mixed, (q, k, v, mask, mixed, log_total)


def _backward(
    options: _Options, residuals: Any, d_mixed: Array
) -> tuple[Array, Array, Array, None]:
    """The kernel goes by query block, so all of a head's key gradients stay in vector memory.

    If a row has too many keys for that, the kernel is called for one span of them at a time.
    """
    q, k, v, mask, mixed, log_total = residuals
    block, size, blocks = options.block, q.shape[-1], len(mask.needed)
    # The softmax's backward pass subtracts this weighted mean from each weight's gradient.
    mean = jnp.sum(mixed.astype(jnp.float32) * d_mixed, axis=-1)[:, None]
    # Keys and values, in float32, each with the second buffer that Pallas gives an output.
    span = max(_KEY_SUM_BYTES // (2 * 4 * 2 * block * max(size, _LANES)), 1)

    dq_part = ShapeDtypeStruct(q.shape, jnp.float32 if blocks > span else q.dtype)
    dq, dk, dv = jnp.zeros_like(dq_part), [], []
    for first in range(0, blocks, span):
        key_blocks = range(blocks)[first : first + span]
        grid = _Grid(options, q, k, mask, key_blocks)
        key_sums = ShapeDtypeStruct((len(k), len(key_blocks), block, size), jnp.float32)
        own_dq, own_dk, own_dv = grid.call(
            _backward_kernel,
            inputs=[
                (v, grid.keys),
                (d_mixed, grid.queries),
                (log_total, grid.query_figures),
                (mean, grid.query_figures),
            ],
            outputs=[(dq_part, grid.queries), (key_sums, grid.all_keys), (key_sums, grid.all_keys)],
            sums=[(size, block)],
            name="tree_attention_fused",
            products=5,
        )
        dk.append(own_dk.reshape(len(k), -1, size).astype(k.dtype))
        dv.append(own_dv.reshape(len(v), -1, size).astype(v.dtype))
        if blocks <= span:
            dq = own_dq
        else:
            # The kernel never writes a block of queries that sees none of these keys.
            dq += jnp.where(jnp.repeat(grid.needed.any(1), block)[:, None], own_dq, 0)
            # The next call waits for this sum. Otherwise XLA may hold every span's part at once.
            dq, mean = jax.lax.optimization_barrier((dq, mean))
    return dq.astype(q.dtype), jnp.concatenate(dk, axis=1), jnp.concatenate(dv, axis=1), None


_attend.defvjp(_forward, _backward)


class _Tile(NamedTuple):
    q: Array  # [queries, head_size]
    k: Array  # [keys, head_size]
    scores: Array  # [keys, queries], capped
    masked: Callable[[Array], Array]
    """Puts `_MASKED` in an array like the scores, wherever the query does not see the key."""
    cap: float | None
    key_block: Array
    """Counted from the first of the grid's."""
    first_of_keys: Array
    """Whether this is the first tile of its key head."""
    first: Array
    """Whether this is the first tile of its block of queries."""
    last: Array


def _forward_kernel(
    tile: _Tile, v: Ref, mixed: Ref, log_total: Ref, peak: Ref, total: Ref, weighted: Ref
) -> None:
    @pl.when(tile.first)
    def start() -> None:
        peak[...] = jnp.full(peak.shape, _MASKED, jnp.float32)

    scores = tile.masked(tile.scores)
    new_peak = jnp.maximum(peak[...], scores.max(0, keepdims=True))
    weights, rescale = jnp.exp(scores - new_peak), jnp.exp(peak[...] - new_peak)
    peak[...] = new_peak
    total[...] = total[...] * rescale + weights.sum(0, keepdims=True)
    weighted[...] = weighted[...] * rescale + _product(v[...], weights.astype(v.dtype), 0, 0)

    @pl.when(tile.last)
    def finish() -> None:
        mixed[...] = (weighted[...] / total[...]).T.astype(mixed.dtype)
        log_total[...] = peak[...] + jnp.log(total[...])


def _backward_kernel(
    tile: _Tile, v: Ref, d_mixed: Ref, log_total: Ref, mean: Ref, *gradients: Ref
) -> None:
    dq, dk, dv, dq_sum = gradients

    @pl.when(tile.first_of_keys)
    def start() -> None:
        @pl.loop(0, dk.shape[0])
        def clear(block: Array) -> None:
            dk[block] = dv[block] = jnp.zeros(dk.shape[1:], jnp.float32)

    weights = jnp.exp(tile.masked(tile.scores - log_total[...]))
    d_scores = weights * (_product(v[...], d_mixed[...], 1, 1) - mean[...])
    if tile.cap is not None:
        d_scores *= 1 - jnp.square(tile.scores / tile.cap)
    weights, d_scores = weights.astype(v.dtype), d_scores.astype(v.dtype)
    dq_sum[...] += _product(tile.k, d_scores, 0, 0)
    dk[tile.key_block] += _product(d_scores, tile.q, 1, 0)
    dv[tile.key_block] += _product(weights, d_mixed[...], 1, 0)

    @pl.when(tile.last)
    def finish() -> None:
        dq[...] = dq_sum[...].T.astype(dq.dtype)


def _product(a: Array, b: Array, a_axis: int, b_axis: int) -> Array:
    axes = (((a_axis,), (b_axis,)), ((), ()))
    return jax.lax.dot_general(a, b, axes, preferred_element_type=jnp.float32)


class _Grid:
    """A Pallas grid over the needed tiles whose keys are in `key_blocks`.

    It is (key head, query head of its group, tile). The tiles of a block of queries are consecutive.
    """

    def __init__(
        self, options: _Options, q: Array, k: Array, mask: _Mask, key_blocks: range
    ) -> None:
        self._options, self._q, self._k, self._mask = options, q, k, mask
        self._first_key_block = key_blocks.start
        block, size, group = options.block, q.shape[-1], len(q) // len(k)
        blocks = len(mask.needed)
        self.needed = mask.needed[:, key_blocks.start : key_blocks.stop]
        self._most_tiles = sum(blocks - key_block for key_block in key_blocks)
        # One entry more than that, so that a tile can always look at the next.
        rows, columns = jnp.nonzero(self.needed, size=self._most_tiles + 1)
        columns += key_blocks.start
        self._tiles = rows, columns, mask.clear[rows, columns].astype(jnp.int32)
        self._shape = (len(k), group, self.needed.sum(dtype=jnp.int32))

        def spec(shape: tuple[Any, ...], index: Callable[..., Any]) -> pl.BlockSpec:
            """`index` takes a key head, a query head, a query block and a key block."""

            def locate(head: Array, member: Array, tile: Array, i: Ref, j: Ref, _: Ref) -> Any:
                return index(head, head * group + member, i[tile], j[tile])

            return pl.BlockSpec(shape, locate)

        self.queries = spec((None, block, size), lambda kh, qh, i, j: (qh, i, 0))
        self.query_figures = spec((None, 1, block), lambda kh, qh, i, j: (qh, 0, i))
        self.keys = spec((None, block, size), lambda kh, qh, i, j: (kh, j, 0))
        self.all_keys = spec(
            (None, len(key_blocks), block, size), lambda kh, qh, i, j: (kh, 0, 0, 0)
        )
        self._key_limits = spec((block, 2), lambda kh, qh, i, j: (j, 0))
        self._query_positions = spec((1, block), lambda kh, qh, i, j: (0, i))

    def call(
        self,
        kernel: Callable[..., None],
        inputs: Sequence[tuple[Array, pl.BlockSpec]],
        outputs: Sequence[tuple[ShapeDtypeStruct, pl.BlockSpec]],
        sums: Sequence[tuple[int, int]],
        name: str,
        products: int,
    ) -> Any:
        """Calls `kernel` with each tile, its inputs, its outputs, and its query block's sums.

        The sums start at 0. `products` is how many matrix products the kernel makes for a tile.
        """
        inputs = [
            (self._q, self.queries),
            (self._k, self.keys),
            (self._mask.keys, self._key_limits),
            (self._mask.positions, self._query_positions),
            *inputs,
        ]
        arrays, shapes = [array for array, _ in inputs], [shape for shape, _ in outputs]
        moved: list[Any] = [*arrays, *shapes]
        # For XLA, which hides collectives behind the kernel. It is given the most that a row takes.
        scores = len(self._q) * self._most_tiles * self._options.block**2
        cost = pl.CostEstimate(
            flops=products * 2 * scores * self._q.shape[-1],
            transcendentals=scores,
            bytes_accessed=sum(math.prod(x.shape) * x.dtype.itemsize for x in moved),
        )
        return pl.pallas_call(
            functools.partial(self._visit, kernel, len(sums)),
            out_shape=shapes,
            grid_spec=pltpu.PrefetchScalarGridSpec(
                num_scalar_prefetch=len(self._tiles),
                grid=self._shape,
                in_specs=[spec for _, spec in inputs],
                out_specs=[spec for _, spec in outputs],
                scratch_shapes=[pltpu.VMEM(shape, jnp.float32) for shape in sums],
            ),
            compiler_params=pltpu.CompilerParams(
                dimension_semantics=("parallel", "arbitrary", "arbitrary"),
                vmem_limit_bytes=_VMEM_BYTES,
            ),
            cost_estimate=cost,
            interpret=self._options.interpret,
            name=name,
        )(*self._tiles, *arrays)

    def _visit(self, kernel: Callable[..., None], sums: int, *refs: Ref) -> None:
        query_blocks, key_blocks, clear, q, k, limits, positions, *rest = refs
        block, cap = self._options.block, self._options.cap
        member, tile = pl.program_id(1), pl.program_id(2)
        query_block, key_block = query_blocks[tile], key_blocks[tile]
        first = (tile == 0) | (query_blocks[jnp.maximum(tile - 1, 0)] != query_block)
        last = (tile == pl.num_programs(2) - 1) | (query_blocks[tile + 1] != query_block)

        @pl.when(first)
        def start() -> None:
            for running in rest[-sums:]:
                running[...] = jnp.zeros(running.shape, jnp.float32)

        def by_the_tree(scores: Array) -> Array:
            key = key_block * block + jax.lax.broadcasted_iota(jnp.int32, scores.shape, 0)
            query = query_block * block + jax.lax.broadcasted_iota(jnp.int32, scores.shape, 1)
            visible = (key <= query) & (query < limits[:, :1]) & (positions[...] < limits[:, 1:])
            return jnp.where(visible, scores, _MASKED)

        def compute(masked: Callable[[Array], Array]) -> None:
            own = _Tile(
                q[...],
                k[...],
                scores=soft_cap(_product(k[...], q[...], 1, 1), cap),
                masked=masked,
                cap=cap,
                key_block=key_block - self._first_key_block,
                first_of_keys=(member == 0) & (tile == 0),
                first=first,
                last=last,
            )
            kernel(own, *rest)

        # Most tiles of a long sequence need no mask.
        jax.lax.cond(clear[tile] != 0, lambda: compute(lambda x: x), lambda: compute(by_the_tree))
