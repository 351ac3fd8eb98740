"""Models the host memory that each service needs beside a TPU. The manifests request it."""

import math

from tunix_common.config import RunConfig
from tunix_common.config.deploy import quantity
from tunix_common.models.slices import Slice
from tunix_trainer.planning.sizes import ModelSizes

_GIB = 2**30
# Python, the TPU runtime and the compiler at work. Assumed.
_RUNTIME_GIB = 16
_TRAINER_VERSIONS = 3
# A sampler patches the previous version into the new one, and keeps up to half a copy of differences.
_SAMPLER_VERSIONS = 2.5
_TENSORS_IN_FLIGHT = 3
# Orbax copies a host's share off its devices before it writes: a weight and Adam's two moments.
_CHECKPOINT_BYTES = 3 * 4
# These hold no weights, so the model makes no difference to them.
_WITHOUT_WEIGHTS_GIB = {"broker": 2, "rollout": 2, "environment": 1}


def trainer_processes(config: RunConfig, tpu: Slice) -> int:
    """How many share the weights between them. Under Pathways one process drives the whole slice."""
    return 1 if config.deploy.trainer.pathways else tpu.hosts


def _workers_write_checkpoints(config: RunConfig) -> bool:
    """The manifests have Pathways' workers write their own shards, unless the run file says not to."""
    variables = config.deploy.env | config.deploy.trainer.env
    return (
        config.deploy.trainer.pathways and variables.get("ENABLE_PATHWAYS_PERSISTENCE", "1") == "1"
    )


def host_memory_gib(config: RunConfig, sizes: ModelSizes, tpu: Slice) -> dict[str, int]:
    """For one process of each service, by its name under `deploy`. `tpu` is the trainer's."""
    trainer = _TRAINER_VERSIONS * sizes.published_bytes
    if not _workers_write_checkpoints(config):
        trainer += _CHECKPOINT_BYTES * sizes.trained + 4 * sizes.old_critic
    sampler = _SAMPLER_VERSIONS * sizes.published_bytes
    sampler += _TENSORS_IN_FLIGHT * sizes.largest_tensor * sizes.element_bytes
    return {
        "trainer": _RUNTIME_GIB + math.ceil(trainer / trainer_processes(config, tpu) / _GIB),
        "sampler": _RUNTIME_GIB + math.ceil(sampler / _GIB),
        **_WITHOUT_WEIGHTS_GIB,
    }


def teacher_memory_gib(sizes: ModelSizes) -> int:
    """It loads one parameter of all layers at a time, in float32: up to a third of the model."""
    return _RUNTIME_GIB + math.ceil(sizes.weights / 3 * (4 + sizes.element_bytes) / _GIB)


def requested_memory_gib(config: RunConfig) -> dict[str, float]:
    """For each service whose `memory` the `deploy` section gives, what its pods request."""
    roles = ("trainer", "sampler", *_WITHOUT_WEIGHTS_GIB)
    given = {role: getattr(config.deploy, role).memory for role in roles}
    return {role: round(quantity(text) / _GIB, 1) for role, text in given.items() if text}
