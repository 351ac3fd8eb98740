"""An environment of one turn."""

from collections.abc import Callable
from typing import Any, Self

from tunix_common.agents import Action
from tunix_common.environments.base import BaseTaskEnv, EnvStepResult, score


class TaskEnvironment(BaseTaskEnv):
    """A single-turn environment: the model answers the task, and a function scores the reply.

    It needs no subclass. Name `reward_fn` in the run file's `args`, and it is called as
    `reward_fn(task=..., action=...)`. The observation is the whole task, of which the built-in
    agents show only `question`, `prompt` or `prompts`.
    """

    def __init__(
        self,
        task: dict[str, Any] | None = None,
        *,
        reward_fn: Callable[..., Any] | None = None,
        **kwargs: Any,
    ) -> None:
        # In Tunix this class alone calls its task `single_example`.
        super().__init__(kwargs.pop("single_example", task), reward_fn=reward_fn, **kwargs)

    @classmethod
    def from_dict(cls, env_args: dict[str, Any]) -> Self:
        """The keys other than `reward_fn` and `group_id` are the task."""
        task = dict(env_args)
        options = {key: task.pop(key) for key in ("reward_fn", "group_id") if key in task}
        return cls(task, **options)

    def _initial_observation(self) -> Any:
        return self.task

    def _step_impl(self, action: Any) -> EnvStepResult:
        action = action.action if isinstance(action, Action) else action
        return EnvStepResult({}, score(self, action), True, {"response": action})
