"""Gives this machine's devices to the trainer and the samplers, as the run file's `devices` asks.

Either each gets its own, through variables that its runtime reads as it starts, or the two are one
process on all of them. A process that is given an accelerator is told so in JAX_PLATFORMS, so it fails
if it cannot open it, and never computes on the CPU in silence. A run's teachers take their devices
first, from the end, and the others divide the rest.
"""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from tunix_common.config import RunConfig
from tunix_common.config.devices import DeviceSplit
from tunix_common.errors import InputError
from tunix_common.models.config import ModelConfig, read_model_config
from tunix_common.models.hub import model_folder
from tunix_common.models.mesh import check_divides, largest_tensor_axis, sampler_mesh, trainer_mesh
from tunix_common.models.teacher import check_teacher
from tunix_console.local.accelerators import MEMORY_FRACTION, Machine, Unit
from tunix_console.local.memory_budget import MemoryBudget
from tunix_console.local.ports import reserve_addresses
from tunix_trainer.teacher.sizes import check_teacher_fits, teacher_bytes

Variables = dict[str, str]

# The counts of a VM's chips that libtpu can open as a slice of their own.
_TPU_PARTS = (1, 2, 4)
# Of a card's free memory. CUDA, cuBLAS and NCCL allocate outside XLA's share.
_GPU_SHARE = 0.9
# `auto` splits only if a sampler's cache then holds so many of the longest episodes.
_ROOMY_EPISODES = 16
# A teacher that shares a card cannot take more than it is given, and its need is only an estimate.
_TEACHER_MARGIN = 1.2


@dataclass(frozen=True)
class DeviceLayout:
    """Which processes compute, and the variables and settings that each is started with."""

    summary: str
    """What was chosen, for the user."""
    trainer: Variables = field(default_factory=dict)
    samplers: Sequence[Variables] = ()
    """One for each sampler that is a process of its own."""
    sampler_settings: Mapping[str, int] = field(default_factory=dict)
    """Keys of the `sampler` section, chosen to suit the devices."""
    sampler_bytes: int | None = None
    """If the sampler runs in the trainer's process: what it takes of each device."""
    teachers: Sequence[Variables] = ()
    """One for each teacher."""
    others: Variables = field(default_factory=dict)
    """For every other process, so that a user's code that imports JAX takes no accelerator."""


def choose_devices(
    config: RunConfig, machine: Machine, variables: Mapping[str, str] = os.environ
) -> DeviceLayout:
    """Raises InputError, with the cure, if the machine cannot do what the run file asks."""
    if config.eval.api:
        return DeviceLayout(
            "none, as the model is served elsewhere", others={"JAX_PLATFORMS": "cpu"}
        )
    others = {} if machine.platform == "cpu" else {"JAX_PLATFORMS": "cpu"}
    if config.teacher:
        return replace(_Chooser(config, machine, variables).with_teachers(), others=others)
    return replace(_without_teachers(config, machine, variables), others=others)


def _without_teachers(
    config: RunConfig, machine: Machine, variables: Mapping[str, str]
) -> DeviceLayout:
    if machine.platform == "cpu" and config.devices == "auto":
        if config.train.steps != 0:
            check_divides(config, read_model_config(model_folder(config.model)))
        where = "the CPU, as no TPU or NVIDIA GPU was found"
        if asked := variables.get("JAX_PLATFORMS"):
            where = f"{'the CPU' if asked == 'cpu' else asked}, as JAX_PLATFORMS says"
        replicas = config.sampler.replicas if config.needs_sampler else 0
        return DeviceLayout(where, samplers=[{}] * replicas)
    return _Chooser(config, machine, variables).choose()


def tpu_variables(chips: Sequence[str], port: int) -> Variables:
    """Makes some of a VM's chips a slice of their own. vLLM's tpu-inference sets the same six."""
    return {
        "TPU_VISIBLE_CHIPS": ",".join(chips),
        "TPU_CHIPS_PER_PROCESS_BOUNDS": f"1,{len(chips)},1",
        "TPU_PROCESS_BOUNDS": "1,1,1",
        "TPU_PROCESS_PORT": str(port),
        "TPU_PROCESS_ADDRESSES": f"localhost:{port}",
        "CLOUD_TPU_TASK_ID": "0",
    }


class _Chooser:
    """Each method that lays the devices out raises InputError if the run could not work that way."""

    def __init__(self, config: RunConfig, machine: Machine, variables: Mapping[str, str]) -> None:
        self._config, self._machine, self._variables = config, machine, variables
        self._model = read_model_config(model_folder(config.model))
        self._budget = MemoryBudget(config, self._model, machine)
        self._count = len(machine.units)
        self._is_embedded = config.sampler.engine == "jax"

    def choose(self) -> DeviceLayout:
        config, wanted = self._config, self._config.devices
        if config.train.hosts > 1 and config.train.steps != 0:
            raise InputError(
                "train.hosts: `tunixctl train` gives this machine's devices to one trainer. Set it "
                "to 1, or start each host of the slice with `tunixctl serve`."
            )
        if not config.needs_sampler:
            return self._trainer_alone(
                wanted.trainer if isinstance(wanted, DeviceSplit) else self._count
            )
        if self._machine.platform == "cuda" and not self._is_embedded:
            raise InputError(
                f"sampler.engine: `{config.sampler.engine}` is served for TPUs. On a GPU, use `jax`."
            )
        if config.train.steps == 0:  # An evaluation has no trainer.
            return self._split(
                0, wanted.sampler if isinstance(wanted, DeviceSplit) else self._count
            )
        if isinstance(wanted, DeviceSplit):
            return self._split(wanted.trainer, wanted.sampler)
        if wanted == "shared" or self._count == 1:
            return self._shared()
        return self._best()

    def with_teachers(self) -> DeviceLayout:
        config, machine, wanted = self._config, self._machine, self._config.devices
        replicas, teacher = config.train.teacher_replicas, check_teacher(config)
        if isinstance(wanted, DeviceSplit) and wanted.teacher:
            self._check_enough(wanted.trainer + wanted.sampler + wanted.teacher)
            if wanted.teacher % replicas:
                raise InputError(
                    f"train.teacher_replicas: {replicas} teachers cannot divide "
                    f"{machine.describe(wanted.teacher)} evenly. Change it, or `devices`."
                )
            return self._teachers_apart(teacher, wanted.teacher // replicas)
        if machine.platform == "cpu":
            layout = _without_teachers(config, machine, self._variables)
            return replace(layout, teachers=[{}] * replicas)
        if isinstance(wanted, DeviceSplit):
            raise InputError(
                "devices: add the teacher's, as in {trainer: 4, sampler: 2, teacher: 2}."
            )
        if machine.platform == "cuda" and self._count == 1:
            return self._teachers_on_the_same_card(teacher)
        refusal = InputError(
            f"train.teacher: each teacher needs a device of its own, beside the trainer's, and this "
            f"machine has {machine.describe(self._count)}. Lower train.teacher_replicas, or start "
            "the services with `tunixctl serve`, and the teacher on another machine."
        )
        # A forward pass is a third of the trainer's work, so a quarter of the machine is tried first.
        each = 1
        while 2 * each * replicas <= self._count / 4:
            each *= 2
        while each * replicas < self._count:
            try:
                return self._teachers_apart(teacher, each)
            except InputError as error:
                refusal, each = error, 2 * each
        raise refusal

    def _teachers_apart(self, teacher: ModelConfig, each: int) -> DeviceLayout:
        machine, replicas = self._machine, self._config.train.teacher_replicas
        first = self._count - each * replicas
        parts = [machine.units[start : start + each] for start in range(first, self._count, each)]
        needed = self._teacher_bytes(teacher, each)
        check_teacher_fits(needed, self._capacity(machine.units[first:]), "Give it more devices")
        rest = replace(machine, units=machine.units[:first], is_whole=False)
        layout = _Chooser(self._config, rest, self._variables).choose()
        who = "the teacher" if replicas == 1 else f"{replicas} teachers"
        return replace(
            layout,
            summary=f"{machine.describe(each * replicas)} for {who}. Beside that, {layout.summary}",
            teachers=[self._given(part) for part in parts],
        )

    def _teachers_on_the_same_card(self, teacher: ModelConfig) -> DeviceLayout:
        """Processes can share a GPU, each with a fixed share of its memory."""
        (card,), replicas = self._machine.units, self._config.train.teacher_replicas
        share, whole = self._gpu_share(card), self._capacity([card])
        taken = share / 3
        if whole:
            needed = _TEACHER_MARGIN * replicas * self._teacher_bytes(teacher, 1)
            check_teacher_fits(needed, whole, "Use more devices")
            taken = share * needed / whole
        variables = {**self._variables, MEMORY_FRACTION: str(share - taken)}
        layout = _Chooser(self._config, self._machine, variables).choose()
        own = self._given([card]) | {MEMORY_FRACTION: f"{max(taken / replicas, 0.001):.3f}"}
        summary = f"{layout.summary}. The teacher takes {taken:.0%} of that card's memory"
        return replace(layout, summary=summary, teachers=[own] * replicas)

    def _teacher_bytes(self, teacher: ModelConfig, units: int) -> float:
        devices = units * self._machine.devices_per_unit
        return teacher_bytes(self._config, teacher, devices, self._budget.precision)

    def _trainer_alone(self, count: int) -> DeviceLayout:
        machine, budget = self._machine, self._budget
        self._check_enough(count)
        own = machine.units[:count]
        mesh = trainer_mesh(self._config, self._model, count * machine.devices_per_unit)
        budget.check(
            "the trainer", budget.trainer_holds(mesh, publishes=False), self._capacity(own)
        )
        summary = f"{machine.describe(count)} for the trainer, as nothing is sampled"
        return DeviceLayout(summary, self._given(own))

    def _best(self) -> DeviceLayout:
        """Half each. Failing that, more for the trainer, and failing that, both on all devices."""
        refusals = []
        for trainer in range(math.ceil(self._count / 2), self._count):
            try:
                return self._split(trainer, self._count - trainer)
            except InputError as refusal:
                refusals.append(refusal)
        if not self._is_embedded:
            raise refusals[0]
        shared = self._shared()
        why = str(refusals[0]).partition(". ")[0].removesuffix(".")
        return replace(shared, summary=f"{shared.summary}. They cannot have half each. {why}")

    def _shared(self) -> DeviceLayout:
        config, machine, budget = self._config, self._machine, self._budget
        if not self._is_embedded:
            raise InputError(
                f"sampler.engine: `{config.sampler.engine}` needs chips of its own, and cannot share "
                f"{machine.describe(self._count)} with the trainer. Use `jax`, or split two or more."
            )
        devices = self._count * machine.devices_per_unit
        mesh = trainer_mesh(config, self._model, devices)
        tensor = sampler_mesh(config, self._model, devices).tensor
        capacity = self._capacity(machine.units)
        trainer = budget.trainer_holds(mesh, publishes=False)
        weights = budget.sampler_weights(tensor, stages=False)
        least = weights + budget.cache_bytes(tensor, budget.least_cache_tokens(episodes=1))
        budget.check("the trainer and the sampler", trainer + least, capacity)
        others = trainer + budget.trainer_works_with(mesh) + weights
        cache = budget.cache_tokens(tensor, capacity, others)
        cache_bytes = budget.cache_bytes(tensor, cache)
        summary = f"trainer and sampler share {machine.describe(self._count)}, in one process"
        if capacity:
            summary += f", with a KV cache of {cache:,} tokens"
            if others + cache_bytes > capacity:
                summary += ". By an estimate, that leaves too little room for the activations"
        if config.sampler.replicas > 1:
            summary += ". One sampler runs, whatever sampler.replicas says"
        return DeviceLayout(
            summary,
            self._given(machine.units),
            sampler_settings={"cache_tokens": cache},
            sampler_bytes=round(weights + cache_bytes),
        )

    def _split(self, for_trainer: int, for_samplers: int) -> DeviceLayout:
        config, machine, budget = self._config, self._machine, self._budget
        self._check_enough(for_trainer + for_samplers)
        replicas, each, tensor = self._samplers_on(for_samplers)
        # GPUs can hold several samplers each, and then there are fewer parts than samplers.
        parts = min(replicas, for_samplers)
        own, *theirs = self._cut([for_trainer, *[each] * parts])
        sharers = replicas // parts
        # Then a split that would barely fit is not worth trying.
        can_share_instead = config.devices == "auto" and self._is_embedded and bool(own)

        trainer = {}
        if own:
            mesh = trainer_mesh(config, self._model, for_trainer * machine.devices_per_unit)
            needed = budget.trainer_holds(mesh, publishes=True)
            if can_share_instead:
                needed += budget.trainer_works_with(mesh)
            budget.check("the trainer", needed, self._capacity(own))
            trainer = self._given(own)

        capacity = self._capacity([unit for part in theirs for unit in part], sharers)
        weights = budget.sampler_weights(tensor, stages=self._is_embedded)
        least = budget.least_cache_tokens(_ROOMY_EPISODES if can_share_instead else 1)
        budget.check("a sampler", weights + budget.cache_bytes(tensor, least), capacity)
        settings = {"tensor_parallel": tensor}
        if self._is_embedded:
            settings["cache_tokens"] = budget.cache_tokens(tensor, capacity, weights)

        shares = [f"{for_trainer} for the trainer"] if own else []
        shares.append(
            f"{each * parts} for {'the sampler' if replicas == 1 else f'{replicas} samplers'}"
        )
        summary = f"of {machine.describe(self._count)}, {' and '.join(shares)}"
        if capacity and self._is_embedded:
            summary += f", with a KV cache of {settings['cache_tokens']:,} tokens"
        if tensor <= each * machine.devices_per_unit // 2:
            summary += (
                f". A sampler computes on only {tensor} of its devices: raise sampler.replicas"
            )
        samplers = [self._given(part, sharers) for part in theirs for _ in range(sharers)]
        return DeviceLayout(summary, trainer, samplers, settings)

    def _check_enough(self, count: int) -> None:
        if count <= self._count:
            return
        cure = "Ask for fewer, or write `devices: shared`."
        if self._machine.platform == "cpu":
            cure = f"Write `devices: auto`, or to try the split, set JAX_NUM_CPU_DEVICES={count}."
        raise InputError(
            f"devices: the split takes {count}, and this machine has "
            f"{self._machine.describe(self._count)}. {cure}"
        )

    def _samplers_on(self, units: int) -> tuple[int, int, int]:
        """Returns how many samplers there are, the units of each, and the devices that each uses."""
        config, machine = self._config, self._machine
        replicas = config.sampler.replicas
        can_share = machine.platform == "cuda" and replicas % units == 0
        if units % replicas and not can_share:
            raise InputError(
                f"sampler.replicas: {replicas} samplers cannot divide {machine.describe(units)} "
                "evenly. Change it, or `devices`."
            )
        each = max(units // replicas, 1)
        devices = each * machine.devices_per_unit
        tensor = config.sampler.tensor_parallel or math.gcd(
            devices, largest_tensor_axis(self._model)
        )
        if tensor > devices:
            raise InputError(
                f"sampler.tensor_parallel: {tensor} is more than the {devices} that each sampler is "
                "given. Leave it out, or change `devices`."
            )
        if self._is_embedded:
            sampler_mesh(config, self._model, devices)
        if config.devices == "auto" and "replicas" not in config.sampler.model_fields_set:
            # A model with few key heads cannot be split over all, so more samplers take the rest.
            each = math.ceil(tensor / machine.devices_per_unit)
            replicas = units // each
        return replicas, each, tensor

    def _cut(self, sizes: list[int]) -> list[Sequence[Unit]]:
        """The largest parts come first, so that each begins at a multiple of its size."""
        parts, start = {}, 0
        for index, size in sorted(enumerate(sizes), key=lambda part: -part[1]):
            parts[index] = self._machine.units[start : start + size]
            start += size
        return [parts[index] for index in range(len(sizes))]

    def _given(self, units: Sequence[Unit], sharers: int = 1) -> Variables:
        """The variables of one of `sharers` processes on these units."""
        machine, names = self._machine, [unit.id for unit in units]
        if machine.platform == "cpu":
            return {"JAX_NUM_CPU_DEVICES": str(len(units))}
        # The CPU comes second, for the libraries that keep arrays on the host.
        variables = {"JAX_PLATFORMS": f"{machine.platform},cpu"}
        if machine.platform == "cuda":
            share = min(self._gpu_share(unit) for unit in units) / sharers
            return variables | {
                "CUDA_VISIBLE_DEVICES": ",".join(names),
                MEMORY_FRACTION: f"{share:.3f}",
            }
        if machine.is_whole and len(units) == self._count:
            return variables
        self._check_slice(names)
        port = int(reserve_addresses(1)[0].rpartition(":")[2])
        return variables | tpu_variables(names, port)

    def _check_slice(self, chips: list[str]) -> None:
        first, size = int(chips[0]), len(chips)
        if size not in _TPU_PARTS:
            counts = [str(count) for count in _TPU_PARTS if count < self._count] or ["1"]
            raise InputError(
                f"devices: a process cannot take {size} of a VM's TPU chips. Give the trainer and "
                f"each sampler {' or '.join(counts)}, or write `devices: shared`."
            )
        if first % size or chips != [str(first + n) for n in range(size)]:
            raise InputError(
                f"TPU_VISIBLE_CHIPS: the chips {','.join(chips)} do not make a slice. Name a run of "
                "1, 2 or 4 that begins at a multiple of its length, as in 2,3."
            )

    def _gpu_share(self, unit: Unit) -> float:
        """The share of a card's whole memory that the run takes."""
        if given := self._variables.get(MEMORY_FRACTION):
            try:
                return float(given)
            except ValueError as error:
                raise InputError(
                    f"{MEMORY_FRACTION}: `{given}` is not a number such as 0.5."
                ) from error
        if unit.total_bytes and unit.free_bytes:
            return _GPU_SHARE * unit.free_bytes / unit.total_bytes
        return _GPU_SHARE

    def _capacity(self, units: Sequence[Unit], sharers: int = 1) -> float | None:
        """What one process may use of each device, or None if that is not known."""
        on_gpus = self._machine.platform == "cuda"
        sizes = [
            unit.total_bytes * (self._gpu_share(unit) if on_gpus else 1) / sharers
            for unit in units
            if unit.total_bytes
        ]
        return min(sizes, default=None)
