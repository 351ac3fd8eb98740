"""The class that an environment extends."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from tunix_common.errors import InputError
from tunix_common.user_code.calls import wait


class ServerFull(InputError):
    """Raised in a reset if a server behind the environment is full. The host then answers `Busy`."""


@dataclass
class EnvStepResult:
    """An environment's answer to one action, as `_step_impl` returns it.

    The agent shows `observation` to the model, and None adds no message. `done` ends the episode.
    `info` reaches the agent, but the built-in agents do not show it to the model. Both values
    travel as JSON.
    """

    observation: Any
    reward: float | Mapping[str, float]
    """A number, or named parts, which are added up and also logged apart."""
    done: bool
    info: dict[str, Any] = field(default_factory=dict)


class BaseTaskEnv:
    """The base class of environments. An instance plays one episode of one task.

    Write `_initial_observation` and `_step_impl`, or override `reset` and `step`. Each may be
    plain, and then runs in a thread and may block, or `async`, and then shares the host's event
    loop with other episodes.

    The environment host builds it as `Class(task, group_id=..., pair_index=..., **args)`, with
    `args` from the run file. `max_steps` is 1 by default, so an environment of several turns must
    pass its own. Draw all randomness from `self.seed`, so that the episodes of a group start alike.

    The episode's reward is the sum of its steps' rewards. An episode whose environment raises is an
    error, and is never trained on as a zero.

    A subclass may also have:

    - `final_reward_fn()`, as a method or an argument. Its result is added to the reward at the end.
    - `tool_schemas`, the tools that the agent should offer the model.
    - The class methods `start_host`, `can_start` and `stop_host`, for what episodes share. See
      `docs/environments.md`.
    """

    seed: int
    """Shared by the episodes of a group. The host sets it before `__init__` runs."""
    _out_of_steps = False

    def __init__(
        self,
        task: dict[str, Any] | None = None,
        *,
        reward_fn: Callable[..., Any] | None = None,
        final_reward_fn: Callable[[], Any] | None = None,
        max_steps: int = 1,
        **kwargs: Any,
    ) -> None:
        self.task = task or {}
        # Keep a subclass's `reward_fn` method. Setting None over it would score every answer 0.
        self.reward_fn: Callable[..., Any] | None = (
            getattr(self, "reward_fn", None) if reward_fn is None else reward_fn
        )
        if final_reward_fn is not None or not hasattr(self, "final_reward_fn"):
            self.final_reward_fn: Any = final_reward_fn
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
        """Sets the episode up, and returns what the model sees first."""
        raise NotImplementedError(f"{type(self).__name__} must define _initial_observation.")

    def _step_impl(self, action: Any) -> EnvStepResult | Awaitable[EnvStepResult]:
        """Answers one action. With the default agent, the action is the text of the reply."""
        raise NotImplementedError(f"{type(self).__name__} must define _step_impl.")

    def reset(self) -> Any:
        """Returns (observation, info). Await it if `_initial_observation` is `async`."""
        self.step_count = 0
        return _then(self._initial_observation(), lambda observation: (observation, {}))

    def step(self, action: Any) -> Any:
        """Returns (observation, reward, done, info). Await it if `_step_impl` is `async`.

        If `max_steps` ends the episode, `info["truncated"]` is True.
        """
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
        info = {**(result.info or {}), "truncated": True} if self._out_of_steps else result.info
        return result.observation, result.reward, result.done or self._out_of_steps, info


def score(env: BaseTaskEnv, answer: Any) -> Any:
    """Scores an answer with the environment's `reward_fn`.

    Without one it returns 0, and grading is left to a subclass's `final_reward_fn`.
    """
    return 0.0 if env.reward_fn is None else wait(env.reward_fn(task=env.task, action=answer))


def _then(value: Any, function: Callable[[Any], Any]) -> Any:
    """Applies `function` to a value, or if that is awaitable, to its result once it is awaited."""

    async def later() -> Any:
        return function(await value)

    return later() if inspect.isawaitable(value) else function(value)
