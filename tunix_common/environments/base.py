"""The class that an environment extends."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from tunix_common.user_code.calls import wait


@dataclass
class EnvStepResult:
    observation: Any
    reward: float | Mapping[str, float]
    """A number, or named parts, which are added up and also logged apart."""
    done: bool
    info: dict[str, Any] = field(default_factory=dict)


class BaseTaskEnv:
    """Write `_initial_observation` and `_step_impl`, or `reset` and `step`, plain or `async`.

    A subclass may also have `final_reward_fn()`, whose result is added to the episode's reward, and
    `tool_schemas`, a list of the tools that it answers to.
    """

    seed: int
    """Shared by the episodes of a group. The host sets it before `__init__` runs."""
    _out_of_steps = False

    def __init__(
        self,
        task: dict[str, Any] | None = None,
        *,
        reward_fn: Callable[..., Any] | None = None,
        max_steps: int = 1,
        **kwargs: Any,
    ) -> None:
        self.task = task or {}
        # None would hide a subclass's method of that name, and score every answer 0.
        self.reward_fn: Callable[..., Any] | None = (
            getattr(self, "reward_fn", None) if reward_fn is None else reward_fn
        )
        self.max_steps = max_steps
        self.step_count = 0
        self.extra_kwargs = kwargs
        # Not a class attribute, which would hide a second base class's `seed` method.
        if not hasattr(self, "seed"):
            self.seed = 0

    @classmethod
    def from_dict(cls, env_args: dict[str, Any]) -> Self:
        return cls(**env_args)

    def _initial_observation(self) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define _initial_observation.")

    def _step_impl(self, action: Any) -> EnvStepResult | Awaitable[EnvStepResult]:
        raise NotImplementedError(f"{type(self).__name__} must define _step_impl.")

    def reset(self) -> Any:
        """Returns (observation, info). Await it if `_initial_observation` is `async`."""
        self.step_count = 0
        return _then(self._initial_observation(), lambda observation: (observation, {}))

    def step(self, action: Any) -> Any:
        """Returns (observation, reward, done, info). Await it if `_step_impl` is `async`."""
        self.step_count += 1
        return _then(self._step_impl(action), self._apply_step_limit)

    def close(self) -> Any:
        """Frees what the episode holds. The host calls it once, however the episode ends."""
        inherited = getattr(super(), "close", None)
        return inherited() if inherited else None

    def _apply_step_limit(self, result: EnvStepResult) -> tuple[Any, Any, bool, dict[str, Any]]:
        if not hasattr(result, "done"):
            raise TypeError(f"_step_impl must return an EnvStepResult, not {type(result).__name__}")
        self._out_of_steps = not result.done and self.step_count >= self.max_steps
        return result.observation, result.reward, result.done or self._out_of_steps, result.info


def score(env: BaseTaskEnv, answer: Any) -> Any:
    """Without a `reward_fn`, it is left to a subclass's `final_reward_fn`."""
    return 0.0 if env.reward_fn is None else wait(env.reward_fn(task=env.task, action=answer))


def _then(value: Any, function: Callable[[Any], Any]) -> Any:
    async def later() -> Any:
        return function(await value)

    return later() if inspect.isawaitable(value) else function(value)
