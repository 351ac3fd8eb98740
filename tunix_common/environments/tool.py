"""An environment that runs tool calls until the agent gives its answer."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

from tunix_common.agents import Action
from tunix_common.environments.base import BaseTaskEnv, EnvStepResult, score
from tunix_common.errors import InputError
from tunix_common.tools.toolbox import Toolbox, read_arguments
from tunix_common.user_code.calls import wait
from tunix_common.user_code.conversion import to_text


class ToolEnvironment(BaseTaskEnv):
    """A multi-turn environment that runs the model's tool calls, and scores its final answer.

    Use it with `ToolAgent`. A `finish` call or a plain string is the answer: it ends the episode,
    and is scored by `reward_fn(task=..., action=...)`. An episode that reaches `max_steps` without
    one is not scored by it.

    A tool is a typed function with a docstring, or a BaseTool. `tools` lists them under their own
    names, and `tool_map` under the names that it gives them. A turn's calls run concurrently, except
    that plain methods take turns in the thread that built the environment. A call that is malformed,
    raises or outlasts `tool_timeout` gives the model a text that starts with `Error:`, and the episode
    goes on.

    A plain tool that outlasts its limit cannot be killed, so it runs on and its result is ignored.
    This class's own step is plain: from an `async` step in a subclass, call it with
    `await asyncio.to_thread(super()._step_impl, action)`.
    """

    def __init__(
        self,
        task: dict[str, Any] | None = None,
        *,
        tools: Iterable[Any] = (),
        tool_map: Mapping[str, Any] | None = None,
        reward_fn: Callable[..., Any] | None = None,
        max_steps: int = 10,
        tool_timeout: float | None = 60,
        **kwargs: Any,
    ) -> None:
        if isinstance(max_steps, str | None) or max_steps < 1:
            raise InputError(f"`max_steps` must be at least 1, found {max_steps!r}.")
        if tool_timeout is not None and (isinstance(tool_timeout, str) or tool_timeout <= 0):
            raise InputError(
                f"`tool_timeout` must be seconds or None (`null` in YAML), found {tool_timeout!r}."
            )
        super().__init__(task, reward_fn=reward_fn, max_steps=max_steps, **kwargs)
        self._toolbox = Toolbox(tools, tool_map)
        self._tool_timeout = tool_timeout
        self.tool_schemas = self._toolbox.schemas
        # A subclass with a step of its own may give `finish` another meaning.
        if (type(self).step, type(self)._step_impl) == (
            BaseTaskEnv.step,
            ToolEnvironment._step_impl,
        ):
            _check_finish(self.tool_schemas)

    @classmethod
    def from_dict(cls, env_args: dict[str, Any]) -> Self:
        """The keys that are not this class's arguments are the task."""
        task = dict(env_args)
        keys = ("tools", "tool_map", "reward_fn", "max_steps", "tool_timeout")
        options = {key: task.pop(key) for key in keys if key in task}
        return cls(task, **options)

    def _initial_observation(self) -> Any:
        return self.task

    def _step_impl(self, action: Any) -> EnvStepResult:
        action = action.action if isinstance(action, Action) else action
        info = {"response": action}
        if isinstance(action, str):
            return EnvStepResult({}, score(self, action), True, info)
        calls = calls_by_id(action, self.step_count)
        for name, written in calls.values():
            if name != "finish" or (arguments := read_arguments(written)) is None:
                continue
            _check_finish(self.tool_schemas)
            # An answer under another name is not an empty one. The model is told, and may try again.
            if "response" in arguments or not arguments:
                answer = to_text(arguments.get("response"))
                return EnvStepResult({}, score(self, answer), True, info)
        texts = wait(self._toolbox.run(list(calls.values()), self._tool_timeout))
        return EnvStepResult(
            {"tool_outputs": dict(zip(calls, texts, strict=True))}, 0.0, False, info
        )


def _check_finish(schemas: list[dict[str, Any]]) -> None:
    """A tool named `finish` is never run. It can only tell the model how to give its answer."""
    for function in (schema.get("function", schema) for schema in schemas):
        if function.get("name") == "finish":
            parameters = (function.get("parameters") or {}).get("properties") or {}
            if parameters and "response" not in parameters:
                raise InputError(
                    "The name `finish` is reserved: a call of it gives the answer, in `response`, "
                    "and runs no tool. Name the tool's parameter `response`, or rename the tool."
                )


def calls_by_id(action: Any, turn: int) -> dict[str, tuple[str, Any]]:
    """Each call's name and arguments, by its id. An item that is not a call gets an empty name."""
    calls: dict[str, tuple[str, Any]] = {}
    if action is None:
        return calls
    for place, call in enumerate(action if isinstance(action, list) else [action]):
        key = to_text(call.get("id")) if isinstance(call, dict) else ""
        if not key or key in calls:
            key = f"unnamed_{turn}_{place}"
        match call:
            case {"function": {"name": str(name)} as function}:
                calls[key] = name, function.get("arguments", {})
            case _:
                calls[key] = "", None
    return calls
