"""What all kinds of layer are made of: projections, norms, and the names of saved activations.

A module is built from its part of the table in `parameters.py`, with shapes in place of arrays.
Each computes in the precision of its input, whatever that of its parameters.
"""

import enum
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from tunix_common.models.parameters import Shape

T = TypeVar("T")
Shapes = Mapping[str, Shape]
"""A module's parameters, by their names within it."""


class Activation(enum.StrEnum):
    """What the backward pass can be saved from computing again. The rest is cheap to compute."""

    ATTENTION = enum.auto()
    """The weighted values, and each query's log-sum-exp. In linear attention, its output."""
    BLOCK_OUTPUT = enum.auto()
    """The outputs of `o_proj` and `down_proj`."""
    QKV = enum.auto()
    GATE = enum.auto()
    UP = enum.auto()
    LOGITS = enum.auto()


def soft_cap(x: Array, cap: float | None) -> Array:
    return x if cap is None else cap * jnp.tanh(x / cap)


def kept(x: Array, activation: Activation) -> Array:
    """Names an array, so that it is saved for the backward pass if that activation is to be kept."""
    return checkpoint_name(x, activation.value)


def product(subscripts: str, x: Array, matrix: Array, dtype: DTypeLike) -> Array:
    """An einsum of activations, [..., tokens, features], with a matrix."""
    # Drop a batch axis of size 1. With it, XLA's CPU backend transposes the output's gradient.
    if x.shape[:-2] == (1,):
        return product(subscripts, x[0], matrix, dtype)[None]
    return jnp.einsum(subscripts, x, matrix, preferred_element_type=dtype)


def repeat(count: Array, turn: Callable[[Array, T], T], start: T, *, usually: int) -> T:
    """A loop whose length is data. `tunixctl plan` reads from its name how many turns to count."""
    with jax.named_scope(f"usually_{usually}_turns"):
        return jax.lax.fori_loop(0, count, turn, start)


def rounded(array: Array, dtype: Any) -> Array:
    # XLA may drop a bare cast whose result it widens again.
    bits = jnp.finfo(dtype)
    return jax.lax.reduce_precision(array, bits.nexp, bits.nmant).astype(dtype)


def within(shapes: Shapes, module: str) -> Shapes:
    """A submodule's parameters. There are none if this model lacks it."""
    prefix = f"{module}."
    return {n.removeprefix(prefix): shape for n, shape in shapes.items() if n.startswith(prefix)}


def unbound(shape: Shape) -> Any:
    """A parameter that `bind` has yet to fill."""
    return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32))


class Weight(nnx.Module):
    """Holds an array that its owner computes with, such as an embedding or the experts' matrices."""

    def __init__(self, shapes: Shapes) -> None:
        self.weight = unbound(shapes["weight"])

    def read(self, dtype: DTypeLike) -> Array:
        return self.weight[...].astype(dtype)


class Linear(nnx.Module):
    """A projection. Its weight is [inputs, outputs], the transpose of Hugging Face's."""

    def __init__(self, shapes: Shapes) -> None:
        self.weight = unbound(shapes["weight"])
        self.bias = unbound(shapes["bias"]) if "bias" in shapes else None

    def __call__(self, x: Array) -> Array:
        y = product("...i,io->...o", x, self.weight[...].astype(x.dtype), x.dtype)
        return y if self.bias is None else y + self.bias[...].astype(x.dtype)


class RMSNorm(nnx.Module):
    """RMS normalization, computed in float32. `offset` is added to the weight."""

    def __init__(self, shapes: Shapes, epsilon: float, offset: float) -> None:
        self.epsilon, self.offset = epsilon, offset
        self.weight = unbound(shapes["weight"])

    def __call__(self, x: Array) -> Array:
        # Round the weight to the compute precision first, since a sampler only gets it rounded.
        weight = self.weight[...].astype(x.dtype).astype(jnp.float32) + self.offset
        wide = x.astype(jnp.float32)
        scale = jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + self.epsilon)
        return (wide * scale * weight).astype(x.dtype)
