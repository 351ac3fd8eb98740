"""Makes an engine's arrays from Hugging Face's tensors, on the devices.

The host only uploads: each device gets its own slice of a tensor, as it is. Transposing, fusing,
padding and merging an adapter are compiled programs, because NumPy does them a hundred times more
slowly. All layers share their programs, and none is compiled after the start.
"""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tunix_common.config.lora import LoraConfig
from tunix_common.models.adapters import adapter_shapes, merge_on_device
from tunix_common.models.parameters import factor_names
from tunix_common.weights.pieces import BadWeights

Arrange = Callable[[list[Array], ShapeDtypeStruct], Array]


@dataclass(frozen=True)
class Recipe:
    """How one of an engine's arrays is made from tensors."""

    sources: tuple[str, ...]
    target: ShapeDtypeStruct
    """The array's shape, precision and sharding."""
    transposed: bool
    """Whether the last two axes of the sources are swapped first."""
    arrange: Arrange | None = None
    """Then joins, reshapes or pads them into the target. Without it, the one source is the array."""


def device_bytes(array: Array | ShapeDtypeStruct) -> int:
    """What an array takes up on each of its devices."""
    return math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize


class Assembler:
    """The compiled programs for a set of recipes. It holds no array.

    The constructor raises BadWeights if a recipe's sources do not make its target.
    """

    def __init__(
        self,
        recipes: Collection[Recipe],
        shapes: Mapping[str, tuple[int, ...]],
        dtype: Any,
        lora: LoraConfig | None = None,
    ) -> None:
        self._dtype = dtype
        self._mesh = _mesh_of([recipe.target.sharding for recipe in recipes])
        self._uploads = {
            name: self._placed(shapes[name], self._upload_spec(shapes[name], recipe))
            for recipe in recipes
            for name in recipe.sources
        }
        compile_build = functools.cache(self._compile_build)
        self._builds = {}
        for recipe in recipes:
            sources = tuple(self._uploads[name] for name in recipe.sources)
            try:
                self._builds[recipe] = compile_build(
                    sources, recipe.target, recipe.transposed, recipe.arrange
                )
            except (TypeError, ValueError) as error:
                raise BadWeights(
                    f"{recipe.sources[0]} does not fill its array of the shape "
                    f"{recipe.target.shape} ({error})"
                ) from error
        self._merges = self._compile_merges(lora, shapes) if lora else {}

    def upload(self, name: str, tensor: np.ndarray | Array) -> Array:
        """Starts to copy a tensor, of the model or of the adapter, to all devices at once."""
        return jax.device_put(tensor.astype(self._dtype, copy=False), self._uploads[name].sharding)

    def build(self, recipe: Recipe, uploads: Sequence[Array]) -> Array:
        """The result shares no memory with the uploads, which on a CPU may be the host's arrays."""
        # This moves no data. It gives the array the engine's own mesh, so nothing compiles again.
        return jax.device_put(self._builds[recipe](*uploads), recipe.target.sharding)

    def merge(self, name: str, base: Array, adapter: Mapping[str, Array]) -> Array:
        """An uploaded tensor with the adapter merged in, if that has factors for it."""
        if name not in self._merges:
            return base
        return self._merges[name](base, *(adapter[factor] for factor in factor_names(name)))

    def _compile_build(
        self,
        sources: tuple[ShapeDtypeStruct, ...],
        target: ShapeDtypeStruct,
        transposed: bool,
        arrange: Arrange | None,
    ) -> jax.stages.Compiled:
        def build_weights(*uploads: Array) -> Array:
            parts = [upload.mT if transposed and upload.ndim > 1 else upload for upload in uploads]
            array = arrange(parts, target) if arrange else parts[0]
            if array.shape != target.shape:
                raise ValueError(f"it gives {array.shape}")
            return array.astype(target.dtype).copy()

        sharding = NamedSharding(self._mesh, PartitionSpec(*_spec_of(target)))
        return jax.jit(build_weights, out_shardings=sharding).lower(*sources).compile()

    def _compile_merges(
        self, lora: LoraConfig, shapes: Mapping[str, tuple[int, ...]]
    ) -> dict[str, jax.stages.Compiled]:
        @functools.cache
        def compile_merge(base: ShapeDtypeStruct, *factors: ShapeDtypeStruct) -> Any:
            merge = jax.jit(merge_on_device, static_argnums=3, out_shardings=base.sharding)
            return merge.lower(base, *factors, lora.scale).compile()

        # The factors are small, so each device gets them whole, and merges its slice by itself.
        self._uploads |= {n: self._placed(s, ()) for n, s in adapter_shapes(lora, shapes).items()}
        return {
            name: compile_merge(*(self._uploads[part] for part in (name, *factor_names(name))))
            for name in shapes
            if factor_names(name)[0] in self._uploads
        }

    def _upload_spec(self, shape: tuple[int, ...], recipe: Recipe) -> tuple[Any, ...]:
        """Splits a matrix over all devices, and where it can, as the engine splits its array.

        Each slice then stays on the device that it was uploaded to.
        """
        if len(shape) < 2:
            return ()
        spec = _spec_of(recipe.target)
        if len(shape) > 2:
            if recipe.arrange or len(spec) != len(shape):
                return (self._mesh.axis_names,) if shape[0] % self._mesh.size == 0 else ()
            return (*spec[:-2], spec[-1], spec[-2]) if recipe.transposed else spec
        split = [axis for axis, names in enumerate(spec) if self._devices_along(names) > 1]
        by_columns = bool(split) and (split[0] == 0) == recipe.transposed
        for axis in (1, 0) if by_columns else (0, 1):
            if shape[axis] % self._mesh.size == 0:
                return (*[None] * axis, self._mesh.axis_names)
        return ()

    def _devices_along(self, names: str | tuple[str, ...] | None) -> int:
        axes = (names,) if isinstance(names, str) else names or ()
        return math.prod(self._mesh.shape[axis] for axis in axes)

    def _placed(self, shape: tuple[int, ...], spec: tuple[Any, ...]) -> ShapeDtypeStruct:
        sharding = NamedSharding(self._mesh, PartitionSpec(*spec))
        return ShapeDtypeStruct(shape, self._dtype, sharding=sharding)


def _spec_of(target: ShapeDtypeStruct) -> tuple[Any, ...]:
    return tuple(target.sharding.spec) if isinstance(target.sharding, NamedSharding) else ()


def _mesh_of(shardings: Sequence[Any]) -> Mesh:
    """The engine's mesh, but with automatic axes, so that the compiler may reshape across shards."""
    for sharding in shardings:
        if isinstance(sharding, NamedSharding):
            return Mesh(np.asarray(sharding.mesh.devices), sharding.mesh.axis_names)
    return Mesh(np.array(list(shardings[0].device_set)), ("devices",))
