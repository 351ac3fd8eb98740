"""Chooses the size of each mesh axis, and refuses a mesh that does not divide the model."""

import math
from typing import NamedTuple

from tunix_common.config import RunConfig
from tunix_common.errors import InputError
from tunix_common.models.config import ModelConfig


class MeshShape(NamedTuple):
    """The sizes of the device mesh's axes, whose product is the number of devices.

    `data` replicates the weights and `fsdp` shards them, and both split a batch's rows. `tensor`
    splits each row's heads and MLP units.
    """

    data: int
    fsdp: int
    tensor: int


def trainer_mesh(config: RunConfig, model: ModelConfig, devices: int) -> MeshShape:
    mesh = config.train.mesh
    _check_tensor("train.mesh.tensor", mesh.tensor, model)
    check_axes(config, devices)
    rest = devices // mesh.tensor
    fsdp = mesh.fsdp or (rest // mesh.data if mesh.data else math.gcd(rest, model.width))
    if model.width % fsdp:
        raise InputError(
            f"train.mesh.fsdp: {fsdp} does not divide the model's hidden_size ({model.width}). "
            "Leave `data` and `fsdp` out, and the largest that does is chosen."
        )
    return MeshShape(rest // fsdp, fsdp, mesh.tensor)


def check_axes(config: RunConfig, devices: int) -> None:
    """What can be said of `train.mesh` without the model."""
    mesh = config.train.mesh
    given = (mesh.data or 1) * (mesh.fsdp or 1) * mesh.tensor
    if devices % given or (mesh.data and mesh.fsdp and given != devices):
        axes = " x ".join(f"{k} {n}" for k, n in mesh.model_dump(exclude_none=True).items())
        raise InputError(
            f"train.mesh: {axes} does not fit the trainer's {devices} "
            f"{'device' if devices == 1 else 'devices'}. The three axes must multiply to that number."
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
