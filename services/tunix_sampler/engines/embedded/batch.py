"""Turns a step's plan into arrays of a few fixed shapes, so that few programs need compiling."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from tunix_sampler.engines.base import Request
from tunix_sampler.engines.embedded.attention.base import PagedAttention, padded
from tunix_sampler.engines.embedded.cache_shape import power_of_two
from tunix_sampler.engines.embedded.recurrence.step import RowStates, row_states
from tunix_sampler.engines.embedded.scheduler import Rows, StepPlan


class LayerInputs(NamedTuple):
    """What the model's layers need."""

    tokens: Any  # [tokens]
    positions: Any  # [tokens]
    slots: Any  # [tokens], where their keys and values go
    views: dict[bool, Any]
    """What each token attends to, by whether the layer has a window."""
    states: RowStates | None
    """For linear attention."""


class Draws(NamedTuple):
    """What sampling needs. Equal sequences with the same settings share their logits."""

    picks: Any  # [sequences], the tokens whose logits are needed
    temperatures: Any  # [logit rows], for the first of those
    top_ps: Any  # [logit rows]
    top_ks: Any  # [logit rows]
    logit_rows: Any  # [sequences], the one that each sequence draws from
    uniforms: Any  # [sequences, 2]


class DecodeBatch(NamedTuple):
    """Everything that one step takes from the host. All arrays are int32 or float32."""

    copies: Any  # [most copies, 2]
    inputs: LayerInputs
    draws: Draws


class Batcher:
    """Pads each step to one of `sizes`, which are the powers of two in a range.

    With `one_shape`, the size also decides the number of logit rows, as it must if the layers and
    the sampling are one program. Otherwise that number is the smallest of `sizes` that will do.
    """

    def __init__(
        self, attention: PagedAttention[Any], smallest: int, largest: int, one_shape: bool
    ) -> None:
        self._attention, self._size, self._one_shape = attention, attention.size, one_shape
        self._draws = max(power_of_two(self._size.sequences), smallest)
        largest = max(largest, 2 * self._draws)
        self.sizes = [smallest << n for n in range((largest // smallest).bit_length())]
        config = attention.config
        self._windows = {
            config.is_windowed(layer): config.window.size
            if config.window and config.is_windowed(layer)
            else None
            for layer in config.attention_layers
        }

    def batch(self, plan: StepPlan) -> DecodeBatch:
        """Uses up the next random numbers of each sequence that samples."""
        requests = [sequence.request for sequence in plan.sampling]
        uniforms = [next(s.uniforms) for s in plan.sampling for _ in (0, 1)]
        return self._padded(plan, requests, uniforms, self.sizes[0])

    def blank(self, size: int) -> DecodeBatch:
        """A step of that size that touches only the spare page."""
        tables = np.full((1, self._size.sequence_pages), self._size.pages)
        rows = Rows(np.array([0]), np.array([1]), np.array([1]), tables)
        return self._padded(StepPlan([], rows, [], []), [], [], size)

    def _padded(
        self, plan: StepPlan, requests: list[Request], uniforms: list[float], least: int
    ) -> DecodeBatch:
        rows, spare = plan.rows, self._size.pages
        distinct: dict[tuple[int, float, float, int], int] = {}
        logit_rows = [
            distinct.setdefault((row, asked.temperature, asked.top_p, asked.top_k), len(distinct))
            for row, asked in zip(plan.sampled_rows, requests, strict=True)
        ]
        size = power_of_two(max(len(rows.tokens), least))
        logits = power_of_two(max(len(distinct), least))
        if self._one_shape:
            size = logits = max(size, logits)
        inputs = LayerInputs(
            padded(rows.tokens, size),
            padded(rows.positions, size),
            padded(rows.slots(self._size.page_size), size, spare * self._size.page_size),
            {key: self._attention.view(rows, size, w) for key, w in self._windows.items()},
            row_states(rows, size, self._size) if self._size.states else None,
        )
        picked = [row for row, *_ in distinct]
        temperatures, top_ps, top_ks = ([key[n] for key in distinct] for n in (1, 2, 3))
        logits = min(logits, self._draws)
        draws = Draws(
            padded(rows.offsets[1:][picked] - 1, self._draws),
            padded(temperatures, logits, 1, np.float32),
            padded(top_ps, logits, 1, np.float32),
            padded(top_ks, logits),
            padded(logit_rows, self._draws),
            padded(uniforms, 2 * self._draws, 1, np.float32).reshape(-1, 2),
        )
        copies = padded(np.reshape(plan.copies, (-1, 2)), self._size.copies, spare)
        return DecodeBatch(copies, inputs, draws)


def pack(batch: DecodeBatch) -> np.ndarray:
    """Joins a batch into one array. An upload costs the host about the same whatever its size."""
    return np.concatenate([leaf.ravel().view(np.int32) for leaf in jax.tree.leaves(batch)])


def unpack(packed: Array, like: DecodeBatch) -> DecodeBatch:
    """Undoes `pack` on the device, given any batch of the same size."""
    leaves, structure = jax.tree.flatten(like)
    parts = jax.lax.split(packed, [math.prod(leaf.shape) for leaf in leaves])
    arrays = [p.view(leaf.dtype).reshape(leaf.shape) for p, leaf in zip(parts, leaves, strict=True)]
    batch: DecodeBatch = jax.tree.unflatten(structure, arrays)
    return batch
