"""The decoder with a LoRA adapter, for the trainer.

It multiplies by the merged matrix, rounded as `tunix_common.models.adapters` rounds it for the samplers.
Adding the adapter's output instead would show the trainer updates that bfloat16 hides from them, and
the loss would clip ratios that no staleness had caused.
"""

import zlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.lax import stop_gradient

from tunix_common.config.lora import LoraConfig
from tunix_common.models.config import ModelConfig
from tunix_common.models.decoder import Decoder, Linear, shapes_of


class Factor(nnx.Module):
    """One of an adapter's two low-rank matrices, for all layers."""

    def __init__(self, *shape: int) -> None:
        self.weight: Any = nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32))


class AdaptedLinear(nnx.Module):
    """A frozen linear layer W that computes with W + scale * A B, and trains only A and B."""

    def __init__(self, stacked: Linear, lora: LoraConfig) -> None:
        layers, inputs, outputs = shapes_of(stacked)["weight"].shape
        self.scale = lora.scale
        self.weight, self.bias = stacked.weight, stacked.bias
        self.lora_A = Factor(layers, inputs, lora.rank)
        self.lora_B = Factor(layers, lora.rank, outputs)

    def __call__(self, x: Array) -> Array:
        a, b = (_rounded(factor.weight[...], x.dtype) for factor in (self.lora_A, self.lora_B))
        y = _times_merged(x, *stop_gradient((self.weight[...], a, b)), self.scale)
        # This adds zero. It gives the factors their gradient without forming that of the matrix.
        low_rank = stop_gradient(x) @ a @ b * self.scale
        y = y + (low_rank - stop_gradient(low_rank))
        return y if self.bias is None else y + self.bias[...].astype(x.dtype)


# Merged again in the backward pass, so that no second copy of the model is kept.
@jax.checkpoint
def _times_merged(x: Array, weight: Array, a: Array, b: Array, scale: float) -> Array:
    update = jnp.matmul(a, b, preferred_element_type=jnp.float32)
    return x @ _rounded(weight + scale * update, x.dtype)


def _rounded(array: Array, dtype: Any) -> Array:
    # XLA may drop a bare cast whose result it widens again.
    bits = jnp.finfo(dtype)
    return jax.lax.reduce_precision(array, bits.nexp, bits.nmant).astype(dtype)


def adapted_decoder(model: ModelConfig, lora: LoraConfig | None) -> Decoder:
    decoder = Decoder(model)
    if lora:
        for block in (decoder.layers.self_attn, decoder.layers.mlp):
            for target in set(lora.targets) & vars(block).keys():
                setattr(block, target, AdaptedLinear(getattr(block, target), lora))
    return decoder


def trained_shapes(decoder: Decoder) -> dict[str, Any]:
    """The parameters that training changes: the adapter's if there is one, or else all."""
    shapes = shapes_of(decoder)
    return {name: shape for name, shape in shapes.items() if ".lora_" in name} or shapes


def new_adapter(shapes: Mapping[str, Any], seed: int) -> dict[str, np.ndarray]:
    """One that changes nothing: B is zero, and A is drawn from the distribution that PEFT uses."""

    def factor(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if ".lora_B." in name:
            return np.zeros(shape, np.float32)
        generator = np.random.default_rng([seed, zlib.crc32(name.encode())])
        bound = shape[-2] ** -0.5
        return generator.uniform(-bound, bound, shape).astype(np.float32)

    return {name: factor(name, shape.shape) for name, shape in shapes.items()}
