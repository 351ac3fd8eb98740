"""Holds the KV cache on the devices, and runs each step's plan in one of a few compiled shapes.

Every shape is compiled by the end of `warm_up`, so that nothing compiles while the engine serves.
"""

import logging
from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any

import jax
import numpy as np
from jax.stages import Compiled

from tunix_common.config import RunConfig
from tunix_common.models.config import ModelConfig
from tunix_common.models.placement import Placement
from tunix_sampler.engines.embedded.attention.base import PagedAttention
from tunix_sampler.engines.embedded.attention.choice import attention_for
from tunix_sampler.engines.embedded.attention.plain import PlainGpuAttention
from tunix_sampler.engines.embedded.batch import Batcher, DecodeBatch, pack
from tunix_sampler.engines.embedded.cache_shape import state_slots
from tunix_sampler.engines.embedded.programs import (
    DecodePrograms,
    DeviceWeights,
    LayerCache,
    StepOutput,
)
from tunix_sampler.engines.embedded.scheduler import StepPlan

_log = logging.getLogger(__name__)


class Runner(ABC):
    """Computes the steps that `Scheduler` plans. `make_runner` builds the one for the devices."""

    def __init__(
        self, placement: Placement, attention: PagedAttention[Any], batcher: Batcher
    ) -> None:
        self.cache_size = attention.size
        self.step_tokens = batcher.sizes[-1]
        self._placement = placement
        self._batcher = batcher
        self._programs = DecodePrograms(placement, attention)
        self.recipes = self._programs.recipes()
        self._cache: list[LayerCache] = []

    def warm_up(self, weights: DeviceWeights) -> None:
        """Allocates the cache, and runs a step of each size."""
        self._cache = self._programs.empty_cache()
        for size in self._batcher.sizes:
            jax.block_until_ready(self._rehearse(weights, self._batcher.blank(size)))

    def run(self, weights: DeviceWeights, plan: StepPlan) -> StepOutput:
        """Returns lists of a token and its logprob for each sequence that the plan samples."""
        count, batch = len(plan.sampling), self._batcher.batch(plan)
        tokens, logprobs, routes = jax.copy_to_host_async(self._launch(weights, batch, plan))
        return StepOutput(
            np.asarray(tokens)[:count].tolist(),
            np.asarray(logprobs)[:count].tolist(),
            None if routes is None else np.asarray(routes),
        )

    @abstractmethod
    def _launch(self, weights: DeviceWeights, batch: DecodeBatch, plan: StepPlan) -> StepOutput:
        """Starts the step."""

    @abstractmethod
    def _rehearse(self, weights: DeviceWeights, blank: DecodeBatch) -> StepOutput:
        """Starts every program that a step of this size may need."""


class WholeStepRunner(Runner):
    """For a TPU or a GPU: a step is one upload and one program, which ends by sampling.

    Below its smallest size, a step's time goes to reading the weights. The largest keeps the matrix
    units busy in a prefill.
    """

    def __init__(self, placement: Placement, attention: PagedAttention[Any]) -> None:
        super().__init__(placement, attention, self.batcher(attention))
        # Each program has all the layers, so they compile side by side. The context carries the
        # service's telemetry, which records each compilation.
        with ThreadPoolExecutor() as threads:
            compiling = {}
            for size in self._batcher.sizes:
                lowered = self._programs.lower_step(self._batcher.blank(size))
                compiling[size] = threads.submit(copy_context().run, lowered.compile)
        self._steps: dict[int, Compiled] = {size: c.result() for size, c in compiling.items()}

    @staticmethod
    def batcher(attention: PagedAttention[Any]) -> Batcher:
        return Batcher(attention, smallest=64, largest=2048, one_shape=True)

    def _rehearse(self, weights: DeviceWeights, blank: DecodeBatch) -> StepOutput:
        return self._dispatch(weights, blank)

    def _launch(self, weights: DeviceWeights, batch: DecodeBatch, plan: StepPlan) -> StepOutput:
        return self._dispatch(weights, batch)

    def _dispatch(self, weights: DeviceWeights, batch: DecodeBatch) -> StepOutput:
        drawn: StepOutput
        drawn, self._cache = self._steps[len(batch.inputs.tokens)](
            weights, self._cache, pack(batch)
        )
        return drawn


class LayerByLayerRunner(Runner):
    """For a CPU: one layer is compiled, and is called for each layer in turn.

    All layers in one program would take several times as long to compile, and on a CPU the calls
    cost little beside their work. Padding does cost there, so the sizes start small.
    """

    def __init__(self, placement: Placement, attention: PagedAttention[Any]) -> None:
        batcher = Batcher(attention, smallest=8, largest=256, one_shape=False)
        super().__init__(placement, attention, batcher)
        # Each kind twice, as the first layer's input comes from another program than the others'.
        self._rehearsed = 1 + max(layers[:2][-1] for layers in attention.config.stacks.values())

    def _rehearse(self, weights: DeviceWeights, blank: DecodeBatch) -> StepOutput:
        few = DeviceWeights(weights.ends, weights.layers[: self._rehearsed])
        return self._compute(few, blank, copies=True, samples=True)

    def _launch(self, weights: DeviceWeights, batch: DecodeBatch, plan: StepPlan) -> StepOutput:
        return self._compute(weights, batch, bool(plan.copies), bool(plan.sampling))

    def _compute(
        self, weights: DeviceWeights, batch: DecodeBatch, copies: bool, samples: bool
    ) -> StepOutput:
        programs, layers = self._programs, len(weights.layers)
        if copies:
            self._cache = programs.copy_pages(self._cache, batch.copies)
        inputs = jax.device_put(batch.inputs, self._placement.replicated)
        hidden, self._cache[:layers], routes = programs.forward(
            weights, self._cache[:layers], inputs
        )
        tokens = logprobs = hidden  # With nothing to sample, it is only waited for.
        if samples:
            picked = programs.pick(hidden, batch.draws.picks)
            tokens, logprobs = programs.sample(weights.ends, picked, batch.draws)
        return StepOutput(tokens, logprobs, np.stack(routes, 1) if routes else None)


def make_attention(
    config: RunConfig, model: ModelConfig, kind: type[PagedAttention[Any]]
) -> PagedAttention[Any]:
    """That kind of attention, over a cache of the size that the run file asks for."""
    longest = config.rollout.max_episode_tokens
    cache_tokens = config.sampler.cache_tokens or 16 * longest
    return kind(
        model, cache_tokens, config.sampler.max_sequences, longest, state_slots(config, model)
    )


def make_runner(config: RunConfig, model: ModelConfig, placement: Placement) -> Runner:
    kind = attention_for(placement)
    attention = make_attention(config, model, kind)
    if placement.on_cpu:
        return LayerByLayerRunner(placement, attention)
    try:
        return WholeStepRunner(placement, attention)
    except Exception as error:
        # Whether Triton compiles a kernel depends on the card, the driver and JAX's release, and
        # its errors have no common type.
        if placement.on_tpu or kind is PlainGpuAttention:
            raise
        _log.warning(
            "the attention kernel did not compile for this GPU, so the sampler uses plain XLA, "
            "which is slower: %s",
            error,
        )
    return WholeStepRunner(placement, make_attention(config, model, PlainGpuAttention))
