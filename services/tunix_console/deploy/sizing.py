"""Fits a model to the slices under `deploy`: what cannot start there, and its pods' host memory."""

from collections.abc import Callable

from tunix_common.config import RunConfig
from tunix_common.models.config import ModelConfig
from tunix_common.models.slices import Slice, slice_of
from tunix_sampler.engines.registry import check_engine
from tunix_trainer.planning.checks import check_slices
from tunix_trainer.planning.host_memory import (
    host_memory_gib,
    requested_memory_gib,
    teacher_memory_gib,
)
from tunix_trainer.planning.sizes import model_sizes, run_sizes
from tunix_trainer.teacher.sizes import check_teacher_fits, teacher_bytes


def check_fit(config: RunConfig, model: ModelConfig, trainer: Slice) -> None:
    """Makes the checks that the trainer and a sampler would make as they start on their slices."""
    check_slices(config, model, trainer)
    if not config.needs_sampler:
        return
    pods, sampler = config.deploy.sampler, config.sampler
    if pods.tpu and pods.topology and not sampler.tensor_parallel:
        devices = slice_of(pods.tpu, pods.topology, "deploy.sampler").devices
        sampler = sampler.model_copy(update={"tensor_parallel": devices})
    precision = "bfloat16" if config.precision == "auto" else config.precision
    check_engine(config.model_copy(update={"sampler": sampler, "precision": precision}))


def memory_requests(
    config: RunConfig, model: ModelConfig, trainer: Slice, note: Callable[[str], None]
) -> dict[str, str]:
    """What `tunixctl plan` models, for each service on TPUs that has no `memory` in the run file."""
    sizes = run_sizes(model, config.train, config.precision)
    needed, given = host_memory_gib(config, sizes, trainer), requested_memory_gib(config)
    requests = {}
    for role in ("trainer", "sampler"):
        if role not in given:
            requests[role] = f"{needed[role]}Gi"
        elif given[role] < needed[role]:
            note(f"deploy.{role}.memory is less than the {needed[role]}Gi that `plan` models.")
    return requests


def fit_teacher(config: RunConfig, teacher: ModelConfig, tpu: Slice) -> dict[str, str]:
    """Refuses a teacher that its slice cannot hold. Returns its memory request, unless it has one."""
    needed = teacher_bytes(config, teacher, tpu.devices, config.precision)
    cure = "Give deploy.teacher a `tpu` and a `topology` with more memory"
    check_teacher_fits(needed, tpu.chip.device_gib * 2**30, cure)
    if config.deploy.teacher.memory:
        return {}
    return {"teacher": f"{teacher_memory_gib(model_sizes(teacher, None, config.precision))}Gi"}
