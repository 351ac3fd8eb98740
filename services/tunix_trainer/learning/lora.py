"""The decoder with a LoRA adapter, for the trainer.

It multiplies by the merged matrix, rounded as `tunix_common.models.adapters` rounds it for the samplers.
Adding the adapter's output instead would show the trainer updates that bfloat16 hides from them, and
the loss would clip ratios that no staleness had caused.
"""

import functools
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
from tunix_common.models.blocks import Linear, Weight, rounded
from tunix_common.models.config import ModelConfig
from tunix_common.models.decoder import Decoder, shapes_of
from tunix_common.models.parameters import parameters


def _factors(matrix: nnx.Module, lora: LoraConfig) -> tuple[Weight, Weight]:
    *leading, inputs, outputs = shapes_of(matrix)["weight"].shape
    shapes = (*leading, inputs, lora.rank), (*leading, lora.rank, outputs)
    return Weight({"weight": shapes[0]}), Weight({"weight": shapes[1]})


class AdaptedLinear(nnx.Module):
    """A frozen linear layer W that computes with W + scale * A B, and trains only A and B."""

    def __init__(self, linear: Linear, lora: LoraConfig) -> None:
        self.scale = lora.scale
        self.weight, self.bias = linear.weight, linear.bias
        self.lora_A, self.lora_B = _factors(linear, lora)

    def __call__(self, x: Array) -> Array:
        a, b = (rounded(factor.weight[...], x.dtype) for factor in (self.lora_A, self.lora_B))
        y = _times_merged(x, *stop_gradient((self.weight[...], a, b)), self.scale)
        # This adds zero. It gives the factors their gradient without forming that of the matrix.
        low_rank = stop_gradient(x) @ a @ b * self.scale
        y = y + (low_rank - stop_gradient(low_rank))
        return y if self.bias is None else y + self.bias[...].astype(x.dtype)


class AdaptedExperts(nnx.Module):
    """One frozen matrix of every expert, each with an A and a B of its own.

    The factors' gradient comes by way of the merged matrices', so the experts' products stay plain.
    """

    def __init__(self, matrices: Weight, lora: LoraConfig) -> None:
        self.scale = lora.scale
        self.weight = matrices.weight
        self.lora_A, self.lora_B = _factors(matrices, lora)

    def read(self, dtype: Any) -> Array:
        a, b = (rounded(factor.weight[...], dtype) for factor in (self.lora_A, self.lora_B))
        return _merged(stop_gradient(self.weight[...]), a, b, self.scale)


# Merged again in the backward pass, so that no second copy of the model is kept.
@jax.checkpoint
def _times_merged(x: Array, weight: Array, a: Array, b: Array, scale: float) -> Array:
    return x @ _merged(weight, a, b, scale)


def _merged(weight: Array, a: Array, b: Array, scale: float) -> Array:
    update = jnp.matmul(a, b, preferred_element_type=jnp.float32)
    return rounded(weight + scale * update, a.dtype)


def adapted_decoder(model: ModelConfig, lora: LoraConfig | None) -> Decoder:
    decoder = Decoder(model)
    for name, parameter in parameters(model).items():
        if lora and parameter.row.target in lora.targets:
            *path, matrix, _ = name.split(".")
            owner = functools.reduce(getattr, path, decoder)
            adapt = AdaptedExperts if "experts" in parameter.row.axes else AdaptedLinear
            setattr(owner, matrix, adapt(getattr(owner, matrix), lora))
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
