"""Puts a run's plan together, as the object that `tunixctl plan --json` prints.

What is under `counted` is exact for the program. What is under `modelled` is not a measurement.
"""

import functools
import math
from dataclasses import asdict
from typing import Any

from tunix_common.config import RunConfig
from tunix_common.models.config import ModelConfig
from tunix_common.models.placement import trainer_placement
from tunix_common.models.slices import Slice, slice_of
from tunix_trainer.hosts.joining import pass_libtpu_flags
from tunix_trainer.learning.programs import TrainPrograms
from tunix_trainer.planning.absent_devices import absent_devices, has_tpu_compiler
from tunix_trainer.planning.cost import Cost, cost_of
from tunix_trainer.planning.device_memory import MemoryPlan, advise, plan_memory
from tunix_trainer.planning.host_memory import (
    host_memory_gib,
    requested_memory_gib,
    trainer_processes,
)
from tunix_trainer.planning.partition import partitioned_hlo, stand_in_placement
from tunix_trainer.planning.sizes import run_sizes
from tunix_trainer.planning.speeds import SPEEDS, peak_flops_of
from tunix_trainer.planning.weights import weight_latency

# For each trained weight, an update reads 16 bytes and writes 12, clears the gradient sum's 4, and
# reads 4 to write the snapshot's 2.
_UPDATE_BYTES = 38
# For a run file that does not say: the samplers' usual VM has four chips.
_SAMPLER_DEVICES = 4


class Planner:
    """Plans one run for one slice. Make it before anything else in the process uses JAX."""

    def __init__(self, config: RunConfig, model: ModelConfig, tpu: Slice) -> None:
        self._config, self._model, self._tpu = config, model, tpu
        self._sizes = run_sizes(model, config.train, config.precision)
        pass_libtpu_flags(config)
        self._placement = stand_in_placement(config, model, tpu)
        self._programs = TrainPrograms(config, model, self._placement)
        self._longest = self._programs.buckets[-1]

    @functools.cached_property
    def hlo(self) -> str:
        """The partitioned program of one micro-batch at the longest row."""
        return partitioned_hlo(self._programs, self._longest)

    @functools.cached_property
    def cost(self) -> Cost:
        """The counts and the modelled times of that program. They need no TPU compiler."""
        return cost_of(self.hlo, SPEEDS[self._tpu.chip.name])

    def report(self) -> dict[str, Any]:
        cost = self.cost
        modelled = self._times(cost) | {
            "weights": self._weights(),
            "host_memory_gib": host_memory_gib(self._config, self._sizes, self._tpu),
            "requested_memory_gib": requested_memory_gib(self._config),
        }
        # The fit comes last, since compiling takes minutes and the rest may refuse the run file.
        return self._fit(self._memory()) | {"counted": self._counts(cost), "modelled": modelled}

    def _memory(self) -> MemoryPlan:
        placement = self._placement
        if compiling := has_tpu_compiler():
            placement = trainer_placement(self._config, self._model, absent_devices(self._tpu))
        return plan_memory(self._config, self._model, self._tpu, placement, compiling)

    def _fit(self, plan: MemoryPlan) -> dict[str, Any]:
        chip, held = self._tpu.chip, sum(plan.held.values())
        if plan.working is None:
            parts = plan.held | {"kept activations": plan.activations}
        else:
            parts = plan.held | {"working memory": plan.working}
        return {
            "slice": self._tpu.name,
            "chips": self._tpu.chips,
            "mesh": plan.mesh.in_use(),
            "parameters": plan.parameters,
            "precision": plan.precision,
            "rows": plan.rows,
            "row_tokens": plan.length,
            "kept_activations": list(self._programs.remat.choose(plan.length)),
            "parts_gib": {name: size * chip.devices for name, size in parts.items()},
            "needed_gib": None if plan.fits is None else plan.total * chip.devices,
            "estimated_gib": plan.estimated_total * chip.devices,
            "available_gib": chip.device_gib * chip.devices,
            "fits": plan.fits,
            "buckets": [
                {
                    "row_tokens": length,
                    "needed_gib": (held + working) * chip.devices,
                    "fits": held + working <= chip.device_gib,
                }
                for length, working in plan.buckets.items()
            ],
            "advice": list(advise(plan, self._config, self._model)) if plan.is_doubtful else [],
        }

    def _counts(self, cost: Cost) -> dict[str, Any]:
        """For one chip and one micro-batch."""
        devices = self._tpu.chip.devices
        return {
            "interconnect_bytes": round(cost.interconnect_bytes * devices),
            "product_flops": cost.product_flops * devices,
            "attention_flops": cost.attention_flops * devices,
            "kernel_calls": {name: n * devices for name, n in cost.kernel_calls.items()},
            "kernel_steps": cost.kernel_steps * devices,
            "left_out": sorted(cost.uncounted),
        }

    def _times(self, cost: Cost) -> dict[str, Any]:
        """A step is taken at its largest: each episode has the most tokens, and shares none."""
        config, tpu, sizes = self._config, self._tpu, self._sizes
        tokens = self._longest.rows * self._longest.length
        episodes = config.pipeline.groups_per_step * config.rollout.group_size
        micro_batches = math.ceil(episodes * config.rollout.max_episode_tokens / tokens)
        shards = tpu.devices // self._placement.mesh.shape["data"]
        update = _UPDATE_BYTES * sizes.trained / shards / SPEEDS[tpu.chip.name].memory_bytes

        def at(seconds: float) -> dict[str, float]:
            return {
                "micro_batch_seconds": seconds,
                "step_seconds": micro_batches * seconds + update,
                "tokens_per_chip_second": tokens / seconds / tpu.chips,
                "mfu": sizes.training_flops * tokens / seconds / peak_flops_of(tpu),
            }

        return {
            "parts_seconds": cost.seconds,
            "step_micro_batches": micro_batches,
            "no_overlap": at(cost.no_overlap),
            "best_overlap": at(cost.best_overlap),
        }

    def _weights(self) -> dict[str, Any]:
        config, pods = self._config, self._config.deploy.sampler
        devices = _SAMPLER_DEVICES
        if pods.tpu and pods.topology:
            devices = slice_of(pods.tpu, pods.topology, "deploy.sampler").devices
        setting = {
            "hosts": trainer_processes(config, self._tpu),
            "trainer_devices": self._tpu.devices,
            "samplers": pods.replicas or config.sampler.replicas,
            "sampler_devices": config.sampler.tensor_parallel or devices,
        }
        # A step changes nearly every element of an adapter, or of weights in float32.
        sparse = self._placement.dtype.name == "bfloat16" and not config.train.lora
        difference = sparse and config.sampler.differences != "never"
        update = weight_latency(self._sizes, **setting, difference=difference)
        joining = weight_latency(self._sizes, **setting, difference=False)
        return setting | {
            "stages_seconds": asdict(update),
            "first_sampler_seconds": update.first_sampler,
            "last_sampler_seconds": update.last_sampler,
            "full_copy_seconds": joining.first_sampler,
        }
