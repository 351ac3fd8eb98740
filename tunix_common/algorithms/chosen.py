"""Finds the functions that a run file chose, and checks what they return."""

import inspect
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from tunix_common.config.train import TrainConfig
from tunix_common.errors import InputError
from tunix_common.user_code.loading import load_object

_MODULES = {
    "advantage": "advantages",
    "filter": "filters",
    "aggregation": "aggregations",
    "loss": "losses",
    "schedule": "schedules",
}


class Chosen:
    """The function that a key of `train` names. Whatever goes wrong in it is the key's error."""

    def __init__(self, train: TrainConfig, key: str) -> None:
        name = getattr(train, key)
        self.label = f"train.{key}: {name}"
        reference = name if ":" in name else f"tunix_common.algorithms.{_MODULES[key]}:{name}"
        try:
            self._function = load_object(reference)
            inspect.signature(self._function).bind(None)
        except InputError as error:
            raise InputError(f"train.{key}: {error}") from error
        except (TypeError, ValueError) as error:
            raise InputError(f"{self.label} must be a function of one argument.") from error

    def __call__(self, argument: Any) -> Any:
        try:
            return self._function(argument)
        except Exception as error:
            raise InputError(f"{self.label} raised {type(error).__name__}: {error}") from error

    def numbers(
        self, argument: Any, shape: tuple[int, ...], expected: str, least: float = -math.inf
    ) -> Any:
        """Calls the function, and returns its result as a float or a list of them."""
        result = self(argument)
        try:
            array = np.asarray(result, np.float64)
        except (TypeError, ValueError):
            array = np.array(np.nan)
        # The trainer computes in float32.
        in_range = (array >= least) & (np.abs(array) <= np.finfo(np.float32).max)
        if array.shape != shape or not in_range.all():
            raise InputError(
                f"{self.label} returned {result} for {argument}. It must return {expected}."
            )
        return array.tolist()


class Grading:
    """The broker's part of the algorithm."""

    def __init__(self, train: TrainConfig) -> None:
        self._advantage, self._filter, self._aggregation = (
            _without_jax(train, key) for key in ("advantage", "filter", "aggregation")
        )

    def keeps(self, rewards: Sequence[float]) -> bool:
        return bool(self._filter.numbers(np.array(rewards, np.float64), (), "True or False"))

    def advantages(self, rewards: Sequence[float]) -> list[float]:
        array = np.array(rewards, np.float64)
        return self._advantage.numbers(array, array.shape, "a finite number for each reward")

    def weight(self, tokens: int) -> float:
        """The weight of each sampled token in an episode that has this many."""
        return self._aggregate(tokens)[0]

    def denominator(self, tokens: Sequence[int]) -> float:
        """What a step's loss is divided by, given the sampled tokens in each of its episodes."""
        return sum(self._aggregate(count)[1] for count in tokens) or 1

    def _aggregate(self, tokens: int) -> list[float]:
        return self._aggregation.numbers(tokens, (2,), "two finite numbers, neither negative", 0)


def _without_jax(train: TrainConfig, key: str) -> Chosen:
    had_jax = "jax" in sys.modules
    chosen = Chosen(train, key)
    if "jax" in sys.modules and not had_jax:
        raise InputError(
            f"{chosen.label} imports JAX, but it runs in the broker, which must leave the "
            "accelerator to the trainer. Give it a file of its own, or import JAX inside the "
            "functions that use it."
        )
    return chosen
