"""Loads a function that a key under `train` names, and checks what it returns."""

import inspect
import math
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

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


class ConfiguredFunction:
    """A built-in function or a user's own. Whatever goes wrong in it is reported under its key.

    It is loaded when first needed, so the broker never imports a loss, which would import JAX.
    """

    def __init__(self, train: "TrainConfig", key: str) -> None:
        name = getattr(train, key)
        self.label = f"train.{key}: {name}"
        self._key = key
        self._reference = name if ":" in name else f"tunix_common.algorithms.{_MODULES[key]}:{name}"
        self._function: Callable[[Any], Any] | None = None

    def load(self) -> Callable[[Any], Any]:
        if self._function is None:
            try:
                function = load_object(self._reference)
                inspect.signature(function).bind(None)
            except InputError as error:
                raise InputError(f"train.{self._key}: {error}") from error
            except (TypeError, ValueError) as error:
                raise InputError(f"{self.label} must be a function of one argument.") from error
            self._function = function
        return self._function

    def load_without_jax(self) -> None:
        had_jax = "jax" in sys.modules
        self.load()
        if "jax" in sys.modules and not had_jax:
            raise InputError(
                f"{self.label} imports JAX, but it runs in the broker, which must leave the "
                "accelerator to the trainer. Give it a file of its own, or import JAX inside the "
                "functions that use it."
            )

    def __call__(self, argument: Any) -> Any:
        function = self.load()
        try:
            return function(argument)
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
