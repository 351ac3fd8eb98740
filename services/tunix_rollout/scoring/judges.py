"""A judge sees a group's graded episodes together, and gives each a reward."""

import asyncio
import functools
import inspect
import numbers
import reprlib
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from tunix_common.config import EnvironmentConfig, RunConfig
from tunix_common.episode_json import Json
from tunix_common.errors import InputError
from tunix_common.rpc.values import MAX_REWARD
from tunix_common.user_code.calls import call
from tunix_common.user_code.loading import load_object


class ScoringFailed(Exception):
    """One attempt at scoring a group has failed. The message says how, for the user."""


class Hopeless(ScoringFailed):
    """Another attempt would fail in the same way."""


class Judge(Protocol):
    """A user's function, or the model that `rubric` asks."""

    async def rewards(
        self, task: Json, episodes: Sequence[Json], random: np.random.Generator
    ) -> list[float]:
        """One for each episode. `random` is seeded by the group and the attempt."""


class FunctionJudge:
    """Calls `rank(task, episodes)`, which may block or be `async`, and checks what it returns."""

    def __init__(self, config: RunConfig, environment: EnvironmentConfig) -> None:
        """Raises InputError if the function cannot be loaded."""
        key, reference = f"environments.{environment.name}.judge", str(environment.judge)
        self._timeout = config.rollout_of(environment).episode_timeout
        try:
            self._function = load_object(reference)
            if inspect.isclass(self._function):
                raise TypeError("it is a class")
            inspect.signature(self._function).bind({}, [])
        except InputError as error:
            raise InputError(f"{key}: {error}") from error
        except (TypeError, ValueError) as error:
            raise InputError(
                f"{key}: {reference} must be a function of a task and a list of episodes: {error}."
            ) from error

    async def rewards(
        self, task: Json, episodes: Sequence[Json], random: np.random.Generator
    ) -> list[float]:
        count = len(episodes)  # The function may change its list.
        try:
            async with asyncio.timeout(self._timeout) as timer:
                answer = await call(functools.partial(self._function, task, episodes))
        except TimeoutError:
            if not timer.expired():
                raise
            raise ScoringFailed(
                f"it had not answered after episode_timeout ({self._timeout:g} s)"
            ) from None
        rewards = answer.tolist() if hasattr(answer, "tolist") else answer
        is_list = isinstance(rewards, list | tuple) and len(rewards) == count
        if not (is_list and all(map(_is_reward, rewards))):
            raise ScoringFailed(
                f"it returned {reprlib.repr(rewards)}, and not a list with a finite number for each "
                f"of the {count} episodes"
            )
        return [float(reward) for reward in rewards]


def _is_reward(value: Any) -> bool:
    is_number = isinstance(value, numbers.Real | np.bool_)
    return is_number and bool(abs(value) <= MAX_REWARD)
