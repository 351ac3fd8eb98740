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
from jax import Array
from jax.stages import Compiled

from tunix_common.config import RunConfig
from tunix_common.models.config import ModelConfig
from tunix_common.models.placement import Placement
from tunix_sampler.engines.embedded.attention.base import PagedAttention
from tunix_sampler.engines.embedded.attention.choice import attention_for
from tunix_sampler.engines.embedded.attention.plain import PlainGpuAttention
from tunix_sampler.engines.embedded.batch import Batcher, DecodeBatch, pack
from tunix_sampler.engines.embedded.programs import DecodePrograms, DeviceWeights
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
        self._layers = attention.config.layers
        self._cache: list[Array] = []

    def warm_up(self, weights: DeviceWeights) -> None:
        """Allocates the cache, and runs a step of each size."""
        self._cache = [self._programs.empty_cache() for _ in range(self._layers)]
        for size in self._batcher.sizes:
            jax.block_until_ready(self._rehearse(weights, self._batcher.blank(size)))

    def run(self, weights: DeviceWeights, plan: StepPlan) -> tuple[list[int], list[float]]:
        """Returns a token and its logprob for each sequence that the plan samples."""
        count, batch = len(plan.sampling), self._batcher.batch(plan)
        tokens, logprobs = self._launch(weights, batch, plan)
        logprobs.copy_to_host_async()
        return np.asarray(tokens)[:count].tolist(), np.asarray(logprobs)[:count].tolist()

    @abstractmethod
    def _launch(
        self, weights: DeviceWeights, batch: DecodeBatch, plan: StepPlan
    ) -> tuple[Array, Array]:
        """Starts the step, whose result is a token and a logprob for each of the batch's draws."""

    @abstractmethod
    def _rehearse(self, weights: DeviceWeights, blank: DecodeBatch) -> tuple[Array, Array]:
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

    def _rehearse(self, weights: DeviceWeights, blank: DecodeBatch) -> tuple[Array, Array]:
        return self._dispatch(weights, blank)

    def _launch(
        self, weights: DeviceWeights, batch: DecodeBatch, plan: StepPlan
    ) -> tuple[Array, Array]:
        return self._dispatch(weights, batch)

    def _dispatch(self, weights: DeviceWeights, batch: DecodeBatch) -> tuple[Array, Array]:
        drawn: tuple[Array, Array]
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

    def _rehearse(self, weights: DeviceWeights, blank: DecodeBatch) -> tuple[Array, Array]:
        few = DeviceWeights(weights.ends, weights.layers[: self._rehearsed])
        self._copy_pages(blank)
        return self._sample(few, self._forward(few, blank), blank)

    def _launch(
        self, weights: DeviceWeights, batch: DecodeBatch, plan: StepPlan
    ) -> tuple[Array, Array]:
        if plan.copies:
            self._copy_pages(batch)
        hidden = self._forward(weights, batch)
        if not plan.sampling:
            return hidden, hidden
        return self._sample(weights, hidden, batch)

    def _copy_pages(self, batch: DecodeBatch) -> None:
        self._cache = [self._programs.copy_pages(pages, batch.copies) for pages in self._cache]

    def _forward(self, weights: DeviceWeights, batch: DecodeBatch) -> Array:
        inputs = jax.device_put(batch.inputs, self._placement.replicated)
        layers = len(weights.layers)
        hidden, self._cache[:layers] = self._programs.forward(weights, self._cache[:layers], inputs)
        return hidden

    def _sample(
        self, weights: DeviceWeights, hidden: Array, batch: DecodeBatch
    ) -> tuple[Array, Array]:
        picked = self._programs.pick(hidden, batch.draws.picks)
        drawn: tuple[Array, Array] = self._programs.sample(weights.ends, picked, batch.draws)
        return drawn


def make_attention(
    config: RunConfig, model: ModelConfig, kind: type[PagedAttention[Any]]
) -> PagedAttention[Any]:
    """That kind of attention, over a cache of the size that the run file asks for."""
    longest = config.rollout.max_episode_tokens
    cache_tokens = config.sampler.cache_tokens or 16 * longest
    return kind(model, cache_tokens, config.sampler.max_sequences, longest)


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
