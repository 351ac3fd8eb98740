"""Where each array lives on the mesh, and the precision that it is computed in.

A batch's rows are split over `data`, `fsdp` and `expert`, and a row's tokens over `context`. A matrix
is split over the last three along the model's width, and over `tensor` along its heads, its MLP units
or its vocabulary. In a stack of experts, `expert` splits the stack instead. Vectors are replicated.
"""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.stages import Lowered, Wrapped

from tunix_common.config import RunConfig
from tunix_common.models.config import ModelConfig
from tunix_common.models.gpus import Gpu
from tunix_common.models.mesh import MeshShape, sampler_mesh, teacher_mesh, trainer_mesh
from tunix_common.models.parameters import row_of
from tunix_common.models.slices import CHIPS, Chip

T = TypeVar("T")
DATA, FSDP, TENSOR, EXPERT, CONTEXT = MeshShape._fields
ROWS = (DATA, FSDP, EXPERT)
WIDTH = (FSDP, EXPERT, CONTEXT)
# The later an axis, the nearer its chips are to one another, and the more it has to carry.
_MESH_ORDER = (DATA, FSDP, EXPERT, CONTEXT, TENSOR)

# The mesh axes that split each logical axis of `parameters.py`. The others are not split.
_MESH_AXES: dict[str, tuple[str, ...]] = {
    "width": WIDTH,
    # An adapter's factors are small beside their matrix, so `tensor` does not split them.
    "adapted": WIDTH,
    "experts": (EXPERT,),
    **dict.fromkeys(["vocabulary", "queries", "queries_and_gates", "keys"], (TENSOR,)),
    **dict.fromkeys(["linear_keys", "linear_values", "linear_heads"], (TENSOR,)),
    **dict.fromkeys(["mlp", "expert_mlp", "shared_mlp"], (TENSOR,)),
}
# By the `device_kind` that JAX reports.
_CHIP_NAMES = {
    **dict.fromkeys(["TPU v5e", "TPU v5 lite"], "v5e"),
    **dict.fromkeys(["TPU v6e", "TPU v6 lite"], "v6e"),
    **dict.fromkeys(["TPU v5p", "TPU v5"], "v5p"),
    "TPU7x": "tpu7x",
}


@dataclass(frozen=True)
class Placement:
    """A device mesh and a compute precision, with the rules that shard parameters over it.

    The trainer and the embedded sampler each make one, with `trainer_placement` or
    `sampler_placement`.
    """

    mesh: Mesh
    dtype: np.dtype
    """The precision of the computation, and of the weights that samplers serve."""
    stands_in_for: Chip | Gpu | None = None
    """The mesh is of CPU devices, and programs are made as for this one, as in `tunixctl plan`."""

    @property
    def on_tpu(self) -> bool:
        # By kind and not by backend, which under Pathways is `proxy`.
        kind = self.mesh.devices.flat[0].device_kind
        return isinstance(self.stands_in_for, Chip) or bool(kind.startswith("TPU"))

    @property
    def on_gpu(self) -> bool:
        return isinstance(self.stands_in_for, Gpu) or self.mesh.devices.flat[0].platform == "gpu"

    @property
    def on_cpu(self) -> bool:
        return not (self.on_tpu or self.on_gpu)

    @property
    def chip(self) -> Chip | None:
        """None off a TPU, and for a generation that `slices.py` does not list."""
        if isinstance(self.stands_in_for, Chip):
            return self.stands_in_for
        name = _CHIP_NAMES.get(self.mesh.devices.flat[0].device_kind)
        return next((chip for chip in CHIPS if chip.name == name), None)

    @property
    def gpu(self) -> Gpu | None:
        """None off a GPU. The mesh's cards are taken to be alike."""
        if isinstance(self.stands_in_for, Gpu):
            return self.stands_in_for
        return Gpu.of(self.mesh.local_devices[0]) if self.on_gpu else None

    @property
    def memory_bytes(self) -> float | None:
        """What this process may use of each device. None for a CPU, or if it is not known."""
        if gpu := self.gpu:
            return gpu.memory_bytes
        return self.chip.device_gib * 2**30 if self.chip else None

    @property
    def shape(self) -> MeshShape:
        return MeshShape(**self.mesh.shape)

    def size(self, *axes: str) -> int:
        """How many devices these axes have together."""
        return math.prod(self.mesh.shape[axis] for axis in axes)

    @property
    def rows(self) -> int:
        """How many rows the mesh computes side by side."""
        return self.size(*ROWS)

    @property
    def local_rows(self) -> list[int]:
        """The rows that this process's devices compute, in order."""
        places = self.sharding(ROWS).addressable_devices_indices_map((self.rows,))
        return sorted({index[0].start or 0 for index in places.values() if index})

    @property
    def replicated(self) -> NamedSharding:
        return self.sharding()

    def sharding(self, *axes: Any) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(*axes))

    def constrain(self, x: Array, *axes: Any) -> Array:
        return jax.lax.with_sharding_constraint(x, self.sharding(*axes))

    def gather(self, x: Array, split: Sequence[Any], whole: Sequence[Any]) -> Array:
        """Moves an array from the axes `split` to the fewer axes `whole`.

        Naming both keeps XLA from gathering earlier, while the array is still in float32.
        """
        return self.constrain(self.constrain(x, *split), *whole)

    def place(self, shapes: T, dtype: Any = None) -> T:
        """Gives each shape in a pytree its sharding, chosen by its innermost key, a parameter name.

        An optimizer's moments are keyed by the same names, so they are sharded like their
        parameters.
        """

        def placed(path: tuple[Any, ...], shape: ShapeDtypeStruct) -> ShapeDtypeStruct:
            name = str(getattr(path[-1], "key", ""))
            sharding = self.sharding(*self._axes(name, shape.shape))
            return ShapeDtypeStruct(shape.shape, dtype or shape.dtype, sharding=sharding)

        return jax.tree.map_with_path(placed, shapes)

    def transposed(self, shape: ShapeDtypeStruct) -> ShapeDtypeStruct:
        """A placed shape with its last two axes swapped, so that each shard stays on its device."""
        (*outer, inputs, outputs), (*axes, first, last) = shape.shape, shape.sharding.spec
        return shape.update(
            shape=(*outer, outputs, inputs), sharding=self.sharding(*axes, last, first)
        )

    def exact(self) -> AbstractContextManager[Any]:
        """A context in which float32 matmuls keep full precision.

        By default a TPU rounds their inputs to bfloat16, and a GPU to TF32.
        """
        wide = not self.on_cpu and self.dtype == jnp.float32
        return jax.default_matmul_precision("highest" if wide else None)

    def lower(self, program: Wrapped, *arguments: Any) -> Lowered:
        """Lowers a jitted function for this placement's chips, even if CPUs stand in for them."""
        platforms = ("tpu" if self.on_tpu else "cuda",) if self.stands_in_for else None
        return program.trace(*arguments).lower(lowering_platforms=platforms)

    def _axes(self, name: str, shape: tuple[int, ...]) -> list[tuple[str, ...] | None]:
        axes: list[tuple[str, ...] | None] = [None] * len(shape)
        row = row_of(name)
        if row is None or not 1 < len(row.axes) <= len(shape):
            return axes
        taken: set[str] = set()
        for place, logical in enumerate(row.axes, start=-len(row.axes)):
            own = tuple(axis for axis in _MESH_AXES.get(logical, ()) if axis not in taken)
            taken.update(own)
            # Axes that do not divide the dimension leave it unsharded. That can happen only to
            # a vocabulary or an adapter, since `mesh.py` refuses the other cases.
            if own and shape[place] % self.size(*own) == 0:
                axes[place] = own
        return axes


def shardings_of(shapes: Any) -> Any:
    return jax.tree.map(lambda shape: shape.sharding, shapes)


def device_bytes(shapes: Any) -> int:
    """What the placed shapes of a pytree take on one device."""
    leaves = jax.tree.leaves(shapes)
    return sum(math.prod(s.sharding.shard_shape(s.shape)) * s.dtype.itemsize for s in leaves)


def trainer_placement(
    config: RunConfig,
    model: ModelConfig,
    devices: Sequence[Any],
    stands_in_for: Chip | Gpu | None = None,
) -> Placement:
    return _placement(config, trainer_mesh(config, model, len(devices)), devices, stands_in_for)


def sampler_placement(
    config: RunConfig,
    model: ModelConfig,
    devices: Sequence[Any],
    stands_in_for: Chip | Gpu | None = None,
) -> Placement:
    shape = sampler_mesh(config, model, len(devices))
    return _placement(config, shape, devices[: shape.tensor], stands_in_for)


def teacher_placement(
    config: RunConfig,
    model: ModelConfig,
    devices: Sequence[Any],
    stands_in_for: Chip | Gpu | None = None,
) -> Placement:
    return _placement(config, teacher_mesh(model, len(devices)), devices, stands_in_for)


def _placement(
    config: RunConfig,
    shape: MeshShape,
    devices: Sequence[Any],
    stands_in_for: Chip | Gpu | None = None,
) -> Placement:
    sizes = [getattr(shape, axis) for axis in _MESH_ORDER]
    grid = mesh_utils.create_device_mesh(sizes, devices, allow_split_physical_axes=True)
    wide = Placement(Mesh(grid, _MESH_ORDER), jnp.dtype("float32"), stands_in_for)
    has_bfloat16 = wide.gpu.has_bfloat16 if wide.gpu else wide.on_tpu
    if config.precision == "bfloat16" or (config.precision == "auto" and has_bfloat16):
        return replace(wide, dtype=jnp.dtype("bfloat16"))
    return wide
