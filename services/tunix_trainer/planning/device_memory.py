"""Adds up what a device must hold. The TPU compiler, if it is there, gives the working memory."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.stages import Lowered

from tunix_common.config import RunConfig
from tunix_common.models.config import ModelConfig
from tunix_common.models.decoder import Decoder, shapes_of
from tunix_common.models.mesh import MeshShape, largest_context_axis, largest_tensor_axis
from tunix_common.models.placement import Placement, device_bytes
from tunix_common.models.slices import Slice
from tunix_trainer.learning.programs import TrainPrograms
from tunix_trainer.learning.remat import Fitted

_GIB = 2**30


@dataclass(frozen=True)
class MemoryPlan:
    """The memory that training needs on each device of a slice, as `tunixctl plan` prints it.

    `rows` and `length` are the shape of the largest bucket.
    """

    tpu: Slice
    mesh: MeshShape
    precision: str
    parameters: int
    rows: int
    length: int
    held: dict[str, float]
    """GiB per device of what stays allocated between steps, by part. More chips shrink all of it."""
    working: float | None
    """GiB per device of temporary memory on top of that, for the program that needs the most.

    It is None if nothing was compiled."""
    buckets: dict[int, float] = field(default_factory=dict)
    """The same for a step on each bucket alone, by the length of its rows."""
    activations: float = 0
    """The part of `working` that the backward pass keeps, which is known without compiling."""
    estimate: float = 0
    """What `working` is taken to be when remat chooses, for the largest bucket."""

    @property
    def total(self) -> float:
        return sum(self.held.values()) + (self.working or self.activations)

    @property
    def estimated_total(self) -> float:
        return sum(self.held.values()) + self.estimate

    @property
    def is_doubtful(self) -> bool:
        """Whether it does not fit, or by the estimate does not where nothing more is known."""
        if self.fits is None:
            return self.estimated_total > self.tpu.chip.device_gib
        return not self.fits

    @property
    def fits(self) -> bool | None:
        """None if only the compiler could tell."""
        if self.total > self.tpu.chip.device_gib:
            return False
        return None if self.working is None else True


def plan_memory(
    config: RunConfig, model: ModelConfig, tpu: Slice, placement: Placement, compiling: bool
) -> MemoryPlan:
    programs = TrainPrograms(config, model, placement)
    state, bucket = programs.state, programs.buckets[-1]
    held = {
        "trained weights": _gib(state.params),
        "frozen weights": _gib(programs.frozen),
        "optimizer": _gib(state.optimizer),
        "gradient sum": _gib(state.params),
        "copy for samplers": _gib(placement.place(programs.policy, placement.dtype)),
    }
    buckets = _working_by_bucket(programs, held["copy for samplers"]) if compiling else {}
    return MemoryPlan(
        tpu,
        placement.shape,
        placement.dtype.name,
        parameters=sum(shape.size for shape in shapes_of(Decoder(model)).values()),
        rows=bucket.rows,
        length=bucket.length,
        held={name: size for name, size in held.items() if size},
        working=max(buckets.values(), default=None),
        buckets=buckets,
        activations=programs.remat.kept_bytes(bucket.length) / _GIB,
        estimate=programs.remat.needed_bytes(bucket.length) / _GIB,
    )


def _working_by_bucket(programs: TrainPrograms, snapshot_gib: float) -> dict[int, float]:
    """Compiles every bucket, since a shorter row need not take less memory than a longer one."""
    state = programs.state
    # The next copy for samplers is made while the last one is still there.
    at_least = max(_working_gib(programs.update(), (state, state.params)), snapshot_gib)
    arguments = (state.params, programs.constants(programs.frozen, state), state.params)
    return {
        bucket.length: max(_working_gib(programs.fitted(bucket), arguments), at_least)
        for bucket in programs.buckets
    }


def advise(plan: MemoryPlan, config: RunConfig, model: ModelConfig) -> Iterator[str]:
    """What to change in a plan that does not fit. These are estimates, and none is compiled."""
    capacity, held, mesh = plan.tpu.chip.device_gib, sum(plan.held.values()), plan.mesh
    if config.train.remat is False:
        yield "Remove `train.remat: false`, which keeps every layer's activations."
    if plan.precision == "float32":
        yield "Remove `precision: float32`, which doubles the activations."
    if mesh.data > 1 and config.train.mesh.data:
        yield f"Remove `train.mesh.data`, which keeps {mesh.data} copies of the weights."
    if held < capacity:
        if largest_tensor_axis(model) % (2 * mesh.tensor) == 0 and plan.rows > 1:
            yield f"Set train.mesh.tensor={2 * mesh.tensor}, which splits each row over more devices."
        if largest_context_axis(model, mesh.tensor) % (2 * mesh.context) == 0 and plan.rows > 1:
            yield f"Set train.mesh.context={2 * mesh.context}, which splits each row's tokens."
        if model.experts and model.experts.count % (2 * mesh.expert) == 0 and mesh.fsdp > 1:
            yield f"Set train.mesh.expert={2 * mesh.expert}, so that a device gathers fewer experts."
        key = "rollout.max_episode_tokens"
        if config.train.buckets:
            key = f"train.buckets and {key}"
        yield f"Lower {key}: activations grow with the {plan.length:,} tokens of a row."
    if config.train.lora is None and held > capacity / 4:
        yield "Set `train.lora`: a frozen weight takes 2 bytes, and a trained one 18."
        if config.train.has_critic and not config.train.critic_lora:
            yield "Set `train.critic_lora`, which does the same for the critic alone."
    working = plan.estimate if plan.fits is None else plan.working or 0
    for larger in plan.tpu.larger:
        if held * plan.tpu.chips / larger.chips + working <= capacity:
            yield f"Plan again for {larger.name}, the smallest slice that may hold it."
            return
    yield f"Plan again for a chip with more memory: no {plan.tpu.chip.name} slice holds it as it is."


def _gib(shapes: Any) -> float:
    return device_bytes(shapes) / _GIB


def _working_gib(program: Lowered | Fitted, arguments: Any) -> float:
    """The GiB per device that a program needs beyond its arguments."""
    try:
        memory: Any = program.compile().memory_analysis()
    except jax.errors.JaxRuntimeError as error:
        # The compiler refuses a program that cannot fit, and says how much it had counted by
        # then. Whatever the message calls that, it includes the arguments.
        if wanted := re.search(r"(?:temporaries \(|Used )([\d.]+)([GT])", str(error)):
            return float(wanted[1]) * (1024 if wanted[2] == "T" else 1) - _gib(arguments)
        raise
    fresh_outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return (memory.temp_size_in_bytes + memory.generated_code_size_in_bytes + fresh_outputs) / _GIB
