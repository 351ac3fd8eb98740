"""Compares the attention that these devices train with against a plain softmax in float32."""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tunix_common.doctor.findings import REPORT_IT, Finding
from tunix_common.models.config import ModelConfig
from tunix_common.models.decoder import soft_cap
from tunix_common.models.placement import CONTEXT, ROWS, TENSOR, Placement
from tunix_common.prefix_tree import build_tree
from tunix_common.protos.broker_pb2 import Bucket
from tunix_trainer.attention.backends import attention_for, tile_side
from tunix_trainer.learning.batches import Batch, empty_batch

# Rounding stays several times below these. In float32, products that were rounded to bfloat16 or to
# TF32 are several times above.
_LIMITS = {"float32": 2e-4, "bfloat16": 0.06}
# The plain softmax takes this many queries at a time, so that it fits at any length.
_QUERIES = 128


def check_attention(model: ModelConfig, placement: Placement, length: int) -> Iterator[Finding]:
    """With the model's heads, soft cap and window, on a branching row of `length` tokens."""
    batch = _branching_rows(placement.rows, length)
    path = "the Pallas kernel" if placement.on_tpu else "tiles"
    if not placement.on_tpu and length <= tile_side(placement) and placement.size(CONTEXT) == 1:
        path = "one tile"
    shape = f"{model.heads} heads of {model.head_size}, {length:,} tokens"
    yield Finding("attention", "note", f"{path}, at {shape}, against a plain softmax")

    compare = jax.jit(
        functools.partial(_errors, model, placement, batch), out_shardings=placement.replicated
    )
    # In a model with windows, the other layers are given one that is never reached.
    for window in (model.window.size, length) if model.window else (None,):
        with placement.exact():
            values, *gradients = np.asarray(compare(window))
        where = f" in a window of {window:,}" if window and window < length else ""
        limit = _LIMITS[placement.dtype.name]
        cure = f"Do not train on these devices. {REPORT_IT}"
        for what, error in [("values", values), ("gradients", np.max(gradients))]:
            yield Finding.measured("attention", f"error of the {what}{where}", error, limit, cure)


def _branching_rows(rows: int, length: int) -> Batch:
    """Each has a long trunk with three branches, a sequence that shares nothing, and padding."""
    trunk = np.zeros(length * 5 // 8, np.int32)
    cuts = (len(trunk), len(trunk), len(trunk) // 3, 0)
    tree = build_tree(
        [
            np.append(trunk[:cut], np.full(length // 11, n, np.int32))
            for n, cut in enumerate(cuts, 1)
        ]
    )
    batch, used = empty_batch(Bucket(rows=rows, length=length), ()), len(tree.values)
    batch.subtree_end[:] = np.arange(length) + 1
    batch.subtree_end[:, :used], batch.positions[:, :used] = tree.subtree_end, tree.positions
    return batch


def _errors(model: ModelConfig, placement: Placement, batch: Batch, window: Array | None) -> Array:
    """Of the output, and of the gradients of queries, keys and values."""
    keys = (*batch.tokens.shape, model.kv_heads, model.head_size)
    queries = (*keys[:3], model.heads // model.kv_heads, model.head_size)
    # Scores are large enough that a query prefers some keys, and that a soft cap bends them.
    spread = model.attention_cap / 4 if model.attention_cap else 2

    def draw(seed: int, shape: tuple[int, ...], scale: float = 1) -> Array:
        array = scale * jax.random.normal(jax.random.key(seed), shape)
        return placement.constrain(array.astype(placement.dtype), ROWS, CONTEXT, TENSOR)

    q = draw(0, queries, spread * model.head_size**-0.5)
    # Without the barrier, XLA may give the float32 side numbers that it has not rounded.
    inputs = jax.lax.optimization_barrier((q, draw(1, keys), draw(2, keys), draw(3, queries)))
    attend = attention_for(batch, model.attention_cap, placement)
    found = _with_gradients(lambda q, k, v: attend(q, k, v, window), *inputs)
    with jax.default_matmul_precision("highest"):
        plain = functools.partial(_plain, batch, model.attention_cap, window)
        whole_rows = (placement.constrain(array, ROWS, None, TENSOR) for array in inputs)
        expected = _with_gradients(plain, *(array.astype(jnp.float32) for array in whole_rows))
    return jnp.stack([_worst_token(*pair) for pair in zip(found, expected, strict=True)])


def _with_gradients(attend: Callable[..., Array], *inputs: Array) -> tuple[Array, ...]:
    """`inputs` are queries, keys, values and the output's gradient."""
    mixed, backward = jax.vjp(attend, *inputs[:3])
    return mixed, *backward(inputs[3])


def _plain(
    batch: Batch, cap: float | None, window: Array | None, q: Array, k: Array, v: Array
) -> Array:
    """It shares no code with `tunix_trainer.attention`. All of the batch's rows are alike."""
    ends, positions = jnp.asarray(batch.subtree_end[0]), jnp.asarray(batch.positions[0])
    tokens = jnp.arange(len(ends))

    @jax.checkpoint
    def attend_from(query: tuple[Array, Array]) -> Array:
        token, q = query
        visible = (tokens <= token) & (token < ends)
        if window is not None:
            visible &= positions[token] - positions < window
        scores = soft_cap(jnp.einsum("rkgd,rjkd->rkgj", q, k), cap)
        return jnp.einsum("rkgj,rjkd->rkgd", jax.nn.softmax(scores, where=visible), v)

    return jax.lax.map(attend_from, (tokens, q.swapaxes(0, 1)), batch_size=_QUERIES).swapaxes(0, 1)


def _worst_token(found: Array, expected: Array) -> Array:
    """The largest error of any one token, relative to its own size plus the usual size."""

    def size(x: Array) -> Array:
        return jnp.sqrt(jnp.sum(jnp.square(x), axis=range(2, x.ndim)))

    errors = size(found - expected) / (size(expected) + size(expected).mean())
    return jnp.max(jnp.nan_to_num(errors, nan=jnp.inf))
