"""Runs a step's plan on the devices, in one of a fixed set of compiled shapes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import jax
import numpy as np
from jax import Array

from tunix_common.models.config import ModelConfig
from tunix_common.models.decoder import Params
from tunix_common.models.placement import Placement
from tunix_common.prefix_tree import build_tree
from tunix_sampler.engines.embedded.attention import NARROW, WIDE, make_tiles
from tunix_sampler.engines.embedded.programs import DecodePrograms
from tunix_sampler.engines.embedded.scheduler import StepPlan

_SMALLEST = 8
_LEAST_STEP_TOKENS = 256


@dataclass(frozen=True)
class DeviceWeights:
    """One version of the weights, on the devices. An update replaces the whole object."""

    ends: Params
    """The embedding, the last norm and the head."""
    layers: list[Params]

    @classmethod
    def of(cls, arrays: Mapping[tuple[int | None, str], Array]) -> Self:
        """Groups arrays that have the keys of `DecodePrograms.recipes`."""
        groups: dict[int | None, dict[str, Array]] = {}
        for (layer, param), array in arrays.items():
            groups.setdefault(layer, {})[param] = array
        ends = groups.pop(None)
        return cls(ends, [groups[layer] for layer in range(len(groups))])


class Runner:
    """Holds the KV cache on the devices, and computes the steps that `Scheduler` plans.

    Each step is padded to a power of two. `warm_up` compiles every such size, so that nothing
    compiles while the engine serves.
    """

    def __init__(
        self, config: ModelConfig, placement: Placement, cache_tokens: int, max_sequences: int
    ) -> None:
        self._config = config
        self._placement = placement
        self._cache_tokens = cache_tokens
        self._draws = _compiled_size(max_sequences)
        self.step_tokens = max(2 * self._draws, _LEAST_STEP_TOKENS)
        self._programs = DecodePrograms(config, placement, cache_tokens)
        self.recipes = self._programs.recipes()
        self._cache = [self._programs.empty_cache() for _ in range(config.layers)]
        self._windowed = [
            jax.device_put(np.bool_(config.is_windowed(layer)), placement.replicated)
            for layer in range(config.layers)
        ]

    def warm_up(self, weights: DeviceWeights) -> None:
        nothing = np.zeros(0, np.int32)
        plan = StepPlan(build_tree([]), nothing, nothing, [], nothing)
        size = _SMALLEST
        while size <= self.step_tokens:
            hidden = self._forward(DeviceWeights(weights.ends, weights.layers[:2]), plan, size)
            self._draw(weights, hidden, plan, {}, min(size, self._draws))
            size *= 2

    def run(self, weights: DeviceWeights, plan: StepPlan) -> tuple[list[int], list[float]]:
        """Returns a token and its logprob for each sequence that the plan samples."""
        hidden = self._forward(weights, plan, _compiled_size(len(plan.nodes)))
        if not plan.sampling:
            hidden.block_until_ready()
            return [], []
        keys = zip(plan.last.tolist(), (s.request.temperature for s in plan.sampling), strict=True)
        rows = {key: row for row, key in enumerate(dict.fromkeys(keys))}
        return self._draw(weights, hidden, plan, rows, _compiled_size(len(rows)))

    def _forward(self, weights: DeviceWeights, plan: StepPlan, size: int) -> Array:
        tokens, positions, slots = np.zeros((3, size), np.int32)
        count = len(plan.nodes)
        tokens[:count], positions[:count] = plan.tokens, plan.tree.positions[plan.nodes]
        slots[:count], slots[count:] = plan.tree.values[plan.nodes], self._cache_tokens
        shape = WIDE if self._placement.on_tpu or size > self._draws else NARROW
        tiles = make_tiles(plan.tree, plan.nodes, size, self._cache_tokens, shape)
        inputs = jax.device_put((positions, slots, tiles), self._placement.replicated)
        x = self._programs.embed(weights.ends, tokens)
        for index, layer in enumerate(weights.layers):
            x, self._cache[index] = self._programs.apply_layer(
                layer, x, self._cache[index], self._windowed[index], *inputs
            )
        return x

    def _draw(
        self,
        weights: DeviceWeights,
        hidden: Array,
        plan: StepPlan,
        rows: dict[tuple[int, float], int],
        size: int,
    ) -> tuple[list[int], list[float]]:
        """Samples a token for each sequence in `plan.sampling`.

        Sequences with the same last node and temperature share one row of logits. `rows` maps each
        such pair to its row.
        """
        picks, draws = np.zeros((2, self._draws), np.int32)
        temperatures = np.ones(size, np.float32)
        uniforms = np.ones((self._draws, 2), np.float32)
        for (last, temperature), row in rows.items():
            picks[row], temperatures[row] = last, temperature
        for draw, (last, sequence) in enumerate(
            zip(plan.last.tolist(), plan.sampling, strict=True)
        ):
            draws[draw] = rows[last, sequence.request.temperature]
            uniforms[draw] = 1 - sequence.random.random(2)
        tokens, logprobs = self._programs.sample(
            weights.ends, self._programs.pick(hidden, picks), temperatures, draws, uniforms
        )
        count = len(plan.sampling)
        return tokens.tolist()[:count], logprobs.tolist()[:count]


def _compiled_size(count: int) -> int:
    """The smallest compiled size that holds `count`."""
    return max(1 << (count - 1).bit_length(), _SMALLEST)
