"""The decoder for a CPU, which keeps its matrices in Hugging Face's layout: [outputs, inputs].

XLA's CPU matmul repacks its right operand at every call. With few tokens that is a third of its
time, so here the weight matrix is the left operand. New weights then need no transpose either, and
no second copy.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from tunix_common.models.blocks import Linear
from tunix_common.models.config import LayerKind, ModelConfig
from tunix_common.models.decoder import Decoder, Layer, shapes_of
from tunix_common.models.parameters import is_transposed, layer_shapes

_FEW_TOKENS = 64


def _times(x: Array, matrix: Array) -> Array:
    """x is [tokens, inputs]. The result is [tokens, outputs], in float32."""
    if len(x) > _FEW_TOKENS:
        return jnp.matmul(x, matrix.T, preferred_element_type=jnp.float32)
    product = jnp.matmul(matrix, x.T, preferred_element_type=jnp.float32)
    # Without the barrier, XLA swaps the operands back to save this transpose.
    return jax.lax.optimization_barrier(product).T


class _CpuLinear(nnx.Module):
    def __init__(self, linear: Linear) -> None:
        shape = shapes_of(linear)["weight"]
        self.weight: Any = nnx.Param(shape.update(shape=shape.shape[::-1]))
        self.bias = linear.bias

    def __call__(self, x: Array) -> Array:
        y = _times(x, self.weight[...]).astype(x.dtype)
        return y if self.bias is None else y + self.bias[...]


class CpuDecoder(Decoder):
    """A `Decoder` whose output head multiplies with the weight matrix on the left."""

    def project(self, x: Array, head: Array) -> Array:
        # Fused with the transpose, the softmax would not be vectorized.
        return jax.lax.optimization_barrier(_times(x, head))


def cpu_layer(config: ModelConfig, kind: LayerKind) -> tuple[Layer, set[str]]:
    """A `Layer` whose projections take their matrices as [outputs, inputs], and their names."""
    layer, turned = Layer(config, kind), set()
    for name in layer_shapes(config, kind):
        *path, last, _ = name.split(".")
        owner = functools.reduce(getattr, path, layer)
        if is_transposed(name) and isinstance(module := getattr(owner, last), Linear):
            setattr(owner, last, _CpuLinear(module))
            turned.add(name)
    return layer, turned
