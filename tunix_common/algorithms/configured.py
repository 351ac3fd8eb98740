"""Loads a function that a key under `train` names, and checks what it returns."""

import inspect
import math
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tunix_common.algorithms.base import Advantage, EpisodeJson
from tunix_common.errors import InputError
from tunix_common.user_code.loading import load_object

if TYPE_CHECKING:
    from tunix_common.config.train import TrainConfig

_MODULES = {
    "advantage": "advantages",
    "filter": "filters",
    "aggregation": "aggregations",
    "loss": "losses",
    "schedule": "schedules",
}
_ABOUT_A_GROUP = ("advantage", "filter")


class ConfiguredFunction:
    """A built-in function or a user's own. Whatever goes wrong in it is reported under its key.

    It is loaded when first needed, so the broker never imports a loss, which would import JAX.
    """

    def __init__(self, train: "TrainConfig", key: str) -> None:
        name = getattr(train, key)
        self.label = f"train.{key}: {name}"
        self._key = key
        self._reference = name if ":" in name else f"tunix_common.algorithms.{_MODULES[key]}:{name}"
        self._function: Callable[..., Any] | None = None
        self._takes_episodes = False

    @property
    def takes_episodes(self) -> bool:
        """Whether it has a parameter `episodes` after its first, to which a group's are passed."""
        self.load()
        return self._takes_episodes

    def load(self) -> Callable[..., Any]:
        if self._function is None:
            try:
                function = load_object(self._reference)
                signature = inspect.signature(function)
                later = list(signature.parameters)[1:]
                self._takes_episodes = self._key in _ABOUT_A_GROUP and "episodes" in later
                signature.bind(None, **self._keywords(()))
            except InputError as error:
                raise InputError(f"train.{self._key}: {error}") from error
            except (TypeError, ValueError) as error:
                other = ", or of that and `episodes`" if self._key in _ABOUT_A_GROUP else ""
                raise InputError(
                    f"{self.label} must be a function of one argument{other}."
                ) from error
            self._function = function
        return self._function

    def _keywords(self, episodes: Sequence[EpisodeJson]) -> dict[str, Any]:
        return {"episodes": list(episodes)} if self._takes_episodes else {}

    def load_without_jax(self) -> None:
        had_jax = "jax" in sys.modules
        self.load()
        if "jax" in sys.modules and not had_jax:
            raise InputError(
                f"{self.label} imports JAX, but it runs in the broker, which must leave the "
                "accelerator to the trainer. Give it a file of its own, or import JAX inside the "
                "functions that use it."
            )

    def __call__(self, argument: Any, episodes: Sequence[EpisodeJson] = ()) -> Any:
        function = self.load()
        try:
            return function(argument, **self._keywords(episodes))
        except Exception as error:
            raise InputError(f"{self.label} raised {type(error).__name__}: {error}") from error

    def numbers(
        self,
        argument: Any,
        shape: tuple[int, ...],
        expected: str,
        least: float = -math.inf,
        episodes: Sequence[EpisodeJson] = (),
    ) -> Any:
        """Calls the function, and returns its result as a float or a list of them."""
        result = self(argument, episodes)
        numbers = _as_numbers(result, [shape], least)
        if numbers is None:
            raise self._wrong(result, argument, expected)
        return numbers

    def advantages(self, rewards: np.ndarray, episodes: Sequence[EpisodeJson]) -> list[Advantage]:
        """Calls the function. If it takes the episodes, it may answer for each of their replies."""
        expected = "a finite number for each reward"
        if not self.takes_episodes:
            return list(self.numbers(rewards, rewards.shape, expected))
        counts = [len(episode["replies"]) for episode in episodes]
        result = self(rewards, episodes)
        is_list = isinstance(result, list | tuple) or getattr(result, "ndim", 0) > 0
        if is_list and len(result) == len(counts):
            found = [_as_numbers(one, [(), (n,)]) for one, n in zip(result, counts, strict=True)]
            if None not in found:
                return found
        expected += f", or in its place a list with one for each reply. The episodes have {counts}"
        raise self._wrong(result, rewards, expected)

    def _wrong(self, result: Any, argument: Any, expected: str) -> InputError:
        return InputError(
            f"{self.label} returned {result} for {argument}. It must return {expected}."
        )


def _as_numbers(result: Any, shapes: Sequence[tuple[int, ...]], least: float = -math.inf) -> Any:
    """A float or a list of them, or None if the result has none of the shapes or is out of range."""
    try:
        array = np.asarray(result, np.float64)
    except (TypeError, ValueError):
        return None
    # The trainer computes in float32.
    in_range = (array >= least) & (np.abs(array) <= np.finfo(np.float32).max)
    return array.tolist() if array.shape in shapes and in_range.all() else None
