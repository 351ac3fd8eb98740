"""Chooses the size of each mesh axis, and refuses a mesh that does not divide the model."""

import math
from typing import NamedTuple

from tunix_common.config import RunConfig
from tunix_common.errors import InputError
from tunix_common.models.config import ModelConfig


class MeshShape(NamedTuple):
    """The sizes of the device mesh's axes, whose product is the number of devices.

    `data` replicates the weights and `fsdp` shards them, and both split a batch's rows. `tensor`
    splits each row's heads and MLP units. `expert` is like `fsdp`, except that the experts' weights
    stay split over it. `context` shards the weights too, and splits each row's tokens.
    """

    data: int
    fsdp: int
    tensor: int
    expert: int = 1
    context: int = 1

    @property
    def width_shards(self) -> int:
        """Into how many parts a matrix is cut, beside the `tensor` axis's."""
        return self.fsdp * self.expert * self.context

    def in_use(self) -> dict[str, int]:
        """The sizes by name. Most runs have neither `expert` nor `context`, which are then left out."""
        return {k: n for k, n in self._asdict().items() if n != self._field_defaults.get(k)}


def trainer_mesh(config: RunConfig, model: ModelConfig, devices: int) -> MeshShape:
    mesh = config.train.mesh
    check_divides(config, model)
    check_axes(config, devices)
    inner = mesh.expert * mesh.context
    if model.width % inner:
        raise InputError(
            f"train.mesh: expert {mesh.expert} x context {mesh.context} does not divide the model's "
            f"hidden_size ({model.width})."
        )
    rest = devices // mesh.tensor // inner
    fsdp = mesh.fsdp or (rest // mesh.data if mesh.data else math.gcd(rest, model.width // inner))
    if model.width % (fsdp * inner):
        times = f", times {inner} for `expert` and `context`," if inner > 1 else ""
        raise InputError(
            f"train.mesh.fsdp: {fsdp}{times} does not divide the model's hidden_size "
            f"({model.width}). Leave `data` and `fsdp` out, and the largest that does is chosen."
        )
    return MeshShape(rest // fsdp, fsdp, mesh.tensor, mesh.expert, mesh.context)


def check_divides(config: RunConfig, model: ModelConfig) -> None:
    """What can be said of `train.mesh` without the devices."""
    mesh = config.train.mesh
    _check_tensor("train.mesh.tensor", mesh.tensor, model)
    _check_expert(mesh.expert, model)
    _check_context(mesh.context, mesh.tensor, model)


def check_axes(config: RunConfig, devices: int) -> None:
    """What can be said of `train.mesh` without the model."""
    mesh = config.train.mesh
    sizes = {name: n for name, n in MeshShape(**mesh.model_dump()).in_use().items() if n}
    given = math.prod(sizes.values())
    if devices % given or (mesh.data and mesh.fsdp and given != devices):
        axes = " x ".join(f"{name} {n}" for name, n in sizes.items())
        raise InputError(
            f"train.mesh: {axes} does not fit the trainer's {devices} "
            f"{'device' if devices == 1 else 'devices'}. The axes must multiply to that number."
        )


def sampler_mesh(config: RunConfig, model: ModelConfig, devices: int) -> MeshShape:
    tensor = config.sampler.tensor_parallel or math.gcd(devices, largest_tensor_axis(model))
    _check_tensor("sampler.tensor_parallel", tensor, model)
    if tensor > devices:
        raise InputError(
            f"sampler.tensor_parallel: {tensor} is more devices than this host has ({devices})."
        )
    return MeshShape(1, 1, tensor)


def teacher_mesh(model: ModelConfig, devices: int) -> MeshShape:
    """As many devices as the model allows compute one row. The weights are split over the rest too."""
    tensor = math.gcd(devices, largest_tensor_axis(model))
    fsdp = math.gcd(devices // tensor, model.width)
    return MeshShape(devices // tensor // fsdp, fsdp, tensor)


def largest_tensor_axis(model: ModelConfig) -> int:
    """The largest `tensor` axis that the model allows. The valid sizes are its divisors."""
    return math.gcd(*_split_by_tensor(model).values())


def _split_by_tensor(model: ModelConfig) -> dict[str, int]:
    """The sizes that the `tensor` axis must divide, by their keys in `config.json`."""
    sizes = {"num_key_value_heads": model.kv_heads, "intermediate_size": model.mlp_width}
    if model.linear:
        sizes["linear_num_key_heads"] = model.linear.key_heads
    if model.experts:
        sizes["moe_intermediate_size"] = model.experts.width
        sizes["shared_expert_intermediate_size"] = model.experts.shared_width
    return sizes


def _check_tensor(key: str, tensor: int, model: ModelConfig) -> None:
    for name, size in _split_by_tensor(model).items():
        if size % tensor:
            raise InputError(
                f"{key}: {tensor} does not divide the model's {name} ({size}). "
                f"Choose a divisor of {largest_tensor_axis(model)}."
            )


def largest_context_axis(model: ModelConfig, tensor: int) -> int:
    """The largest `context` axis beside this `tensor` axis. The valid sizes are its divisors."""
    return math.gcd(*_split_by_context(model).values()) // tensor


def _split_by_context(model: ModelConfig) -> dict[str, int]:
    """Inside attention, the devices of a row trade their tokens for heads."""
    sizes = {"num_attention_heads": model.heads}
    if model.linear:
        sizes["linear_num_key_heads"] = model.linear.key_heads
    return sizes


def _check_context(context: int, tensor: int, model: ModelConfig) -> None:
    for name, size in _split_by_context(model).items():
        if size % (context * tensor):
            times = f", times {tensor} for `tensor`," if tensor > 1 else ""
            raise InputError(
                f"train.mesh.context: {context}{times} does not divide the model's {name} ({size}). "
                f"Choose a divisor of {largest_context_axis(model, tensor)}."
            )


def _check_expert(expert: int, model: ModelConfig) -> None:
    if expert > 1 and not model.experts:
        raise InputError("train.mesh.expert: the model has no experts. Leave this key out.")
    if model.experts and model.experts.count % expert:
        raise InputError(
            f"train.mesh.expert: {expert} does not divide the model's num_experts "
            f"({model.experts.count}). Choose a divisor of that."
        )
