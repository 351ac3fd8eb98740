"""A LoRA adapter's tensors, and how they are merged into the base model.

A matrix W [outputs, inputs] becomes W + scale * B @ A, with A [rank, inputs] and B [outputs, rank].
Each expert has an A and a B of its own.
W is rounded to the adapter's precision before the sum, which is in float32, and the result after it.
The trainer rounds in the same way, so both compute with the same weights.
"""

from collections.abc import Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from tunix_common.config.lora import LoraConfig
from tunix_common.models.parameters import factor_names, row_of


def adapter_shapes(
    lora: LoraConfig, model: Mapping[str, tuple[int, ...]]
) -> dict[str, tuple[int, ...]]:
    """The adapter's tensors, for a model that has these."""
    shapes: dict[str, tuple[int, ...]] = {}
    for name, shape in model.items():
        if (row := row_of(name)) and row.target in lora.targets:
            (a, b), (*experts, outputs, inputs) = factor_names(name), shape
            shapes[a], shapes[b] = (*experts, lora.rank, inputs), (*experts, outputs, lora.rank)
    return shapes


def merge_on_device(base: jax.Array, a: jax.Array, b: jax.Array, scale: float) -> jax.Array:
    """For the samplers. All three arrays are in the precision that they serve."""
    exact = "highest" if base.dtype == jnp.float32 else None
    update = jnp.matmul(b, a, precision=exact, preferred_element_type=jnp.float32)
    return (base + scale * update).astype(base.dtype)


class Merged(Mapping[str, np.ndarray]):
    """For an export: the base model's tensors with an adapter, each merged when it is read."""

    def __init__(
        self, base: Mapping[str, np.ndarray], adapter: Mapping[str, np.ndarray], lora: LoraConfig
    ) -> None:
        self._base = base
        self._adapter = adapter
        self._scale = lora.scale

    def __getitem__(self, name: str) -> np.ndarray:
        a, b = factor_names(name)
        if a not in self._adapter:
            return self._base[name]
        dtype = self._adapter[a].dtype
        merged = self._adapter[b].astype(np.float32) @ self._adapter[a].astype(np.float32)
        merged *= self._scale
        merged += self._base[name].astype(dtype, copy=False)
        return merged.astype(dtype, copy=False)

    def __iter__(self) -> Iterator[str]:
        return iter(self._base)

    def __len__(self) -> int:
        return len(self._base)
