"""Refuses a run that could not start on its slices, before anyone pays for them. It needs no JAX."""

from tunix_common.config import RunConfig
from tunix_common.errors import InputError
from tunix_common.models.config import ModelConfig, check_context
from tunix_common.models.mesh import largest_tensor_axis, sampler_mesh, trainer_mesh
from tunix_common.models.slices import Slice, slice_of
from tunix_trainer.planning.sizes import model_sizes


def check_slices(config: RunConfig, model: ModelConfig, trainer: Slice) -> None:
    """The samplers are checked if `deploy.sampler` names their slice."""
    check_context(config)
    trainer_mesh(config, model, trainer.devices)
    pods = config.deploy.sampler
    if pods.tpu and pods.topology:
        _check_sampler(config, model, slice_of(pods.tpu, pods.topology, "deploy.sampler"))


def _check_sampler(config: RunConfig, model: ModelConfig, tpu: Slice) -> None:
    engine, devices = config.sampler.engine, config.sampler.tensor_parallel or tpu.devices
    if engine == "jax":
        devices = sampler_mesh(config, model, tpu.devices).tensor
    elif devices > tpu.devices or model.heads % devices:
        raise InputError(
            f"sampler.tensor_parallel: {devices} must divide the model's {model.heads} attention "
            f"heads, and be at most the {tpu.devices} devices of a {tpu.name}."
        )
    sizes = model_sizes(model, config.train.lora, config.precision)
    needed = sizes.weights * sizes.element_bytes
    if engine == "jax":
        needed += sizes.published_bytes  # It stages a whole update beside what it serves.
    if (gib := needed / devices / 2**30) > tpu.chip.device_gib:
        cure = "Choose a larger topology, or a chip with more memory"
        if engine == "jax" and devices == largest_tensor_axis(model):
            cure = (
                f"It can split this model over no more than {devices}, so set `sampler.engine: vllm`, "
                "or choose a chip with more memory"
            )
        raise InputError(
            f"deploy.sampler: on a {tpu.name}, the `{engine}` engine needs {gib:.1f} GiB for weights "
            f"on each device, which has {tpu.chip.device_gib}. {cure}."
        )
