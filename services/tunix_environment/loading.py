"""Loads a user's environment class with its arguments, and refuses what could never play."""

import functools
import inspect
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunix_common.config import EnvironmentConfig
from tunix_common.config.environments import AgentConfig
from tunix_common.environments import (
    BaseTaskEnv,
    ProgramEnvironment,
    TaskEnvironment,
    ToolEnvironment,
)
from tunix_common.environments.program import host_variables
from tunix_common.errors import InputError
from tunix_common.user_code import calls
from tunix_common.user_code.loading import load_arguments, load_object
from tunix_common.workloads import McpEnvironment, SandboxProgramEnvironment

if TYPE_CHECKING:
    from tunix_environment.endpoint.server import Endpoint

_HOOKS = {"reset": "_initial_observation", "step": "_step_impl"}
_BUILT_IN = (TaskEnvironment, ToolEnvironment, ProgramEnvironment)
_NEEDS_REWARD = (
    "needs `reward_fn: file.py:name` in its `args`, a function whose parameters are named `task` "
    "and `action`"
)


@dataclass(frozen=True)
class EnvironmentClass:
    """A user's environment class with its arguments, from which each episode's instance is built."""

    reference: str
    cls: Any
    args: dict[str, Any]
    """As in the run file. Each episode gets a copy."""
    code: dict[str, Any]
    """The arguments that name functions or tools, loaded."""
    task_style: str
    folder: str
    """The run file's."""

    @property
    def is_program(self) -> bool:
        return issubclass(self.cls, ProgramEnvironment)

    @functools.cached_property
    def endpoint(self) -> "Endpoint":
        """Where this class's programs call the model. Other hosts never load the HTTP library."""
        from tunix_environment.endpoint.server import Endpoint

        return Endpoint()

    async def hook(self, name: str, *first: Any) -> Any:
        """Calls that class method, if there is one. Its last argument is the run file's `args`."""
        if hook := getattr(self.cls, name, None):
            return await calls.call(functools.partial(hook, *first, self.args | self.code))
        return None

    async def close(self) -> None:
        if self.is_program:
            await self.endpoint.stop()


def load_environment(config: EnvironmentConfig) -> EnvironmentClass:
    assert config.cls is not None
    hosted = load_class(config.cls, config.args, config.task_style, str(config.folder))
    if hosted.is_program and config.agent != AgentConfig.model_validate({}):
        raise InputError(f"`{config.name}` has a program for its agent. Leave out `agent`.")
    has_no_reward_of_its_own = hosted.cls in (*_BUILT_IN, McpEnvironment)
    if has_no_reward_of_its_own and config.needs_reward and config.args.get("reward_fn") is None:
        raise InputError(f"{hosted.cls.__name__} {_NEEDS_REWARD}, or else a `judge`.")
    return hosted


def load_class(
    reference: str, args: dict[str, Any], task_style: str, folder: str
) -> EnvironmentClass:
    cls, code = load_object(reference), load_arguments(args)
    if not inspect.isclass(cls):
        raise InputError(f"{reference} is not a class.")
    for method, hook in _HOOKS.items():
        if not hasattr(cls, method):
            raise InputError(f"{cls.__name__} has no `{method}`. Extend BaseTaskEnv.")
        if all(getattr(cls, name, None) is getattr(BaseTaskEnv, name) for name in (method, hook)):
            raise InputError(f"{cls.__name__} must define {hook}.")
    if cls is ProgramEnvironment and "sandbox" in args:
        cls = SandboxProgramEnvironment
    if issubclass(cls, ProgramEnvironment):
        code |= _program_arguments(cls, args, Path(folder))
    if cls in _BUILT_IN:
        _check_built_in(cls, args | code)
    if cls is ProgramEnvironment and args.get("command"):
        _check_command(
            [str(word) for word in args["command"]], code["folder"], args.get("env") or {}
        )
    return EnvironmentClass(reference, cls, args, code, task_style, folder)


def _program_arguments(cls: Any, args: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Loads `function`, and makes `folder` absolute. To other classes those names mean nothing."""
    code: dict[str, Any] = {"folder": folder / str(args.get("folder", "."))}
    if not code["folder"].is_dir():
        raise InputError(f"folder: {code['folder']} does not exist.")
    if issubclass(cls, SandboxProgramEnvironment):
        return code
    if "sandbox" in args:
        raise InputError(
            f"To take `sandbox`, {cls.__name__} must extend "
            "tunix_common.workloads.SandboxProgramEnvironment."
        )
    if args.get("function") and (unused := sorted(args.keys() & {"env", "folder"})):
        raise InputError(
            f"`{unused[0]}` is for a `command`. A `function` runs in the environment host, with "
            "that process's variables and working directory."
        )
    if isinstance(reference := args.get("function"), str) and ":" in reference:
        source, _, name = reference.rpartition(":")
        if source.endswith(".py"):
            source = str((folder / source).resolve())
        code["function"] = function = load_object(f"{source}:{name}")
        try:
            inspect.signature(function).bind({}, base_url="", api_key="")
        except TypeError as error:
            raise InputError(
                f"function: it is called as {name}(task, base_url=..., api_key=...): {error}."
            ) from error
    return code


def _check_command(command: list[str], folder: Path, variables: dict[str, Any]) -> None:
    program, path = command[0], variables.get("PATH") or host_variables()["PATH"]
    if not shutil.which(folder / program if "/" in program else program, path=path):
        raise InputError(
            f"command: there is no program `{program}`. Write each word apart, as in "
            "[python, agent.py]."
        )
    for script in command[1:2]:
        if script.endswith((".py", ".js", ".sh")) and not (folder / script).is_file():
            raise InputError(f"command: {folder / script} does not exist.")


def _check_built_in(cls: Any, args: dict[str, Any]) -> None:
    """Refuses unknown arguments. A subclass might read them, but a built-in class never does."""
    known = {*inspect.signature(cls).parameters} - {"task", "kwargs"}
    if stray := sorted(args.keys() - known):
        more = " With `sandbox`, it takes others." if cls is ProgramEnvironment else ""
        raise InputError(
            f"{cls.__name__} takes {', '.join(sorted(known))}, and not `{stray[0]}`.{more}"
        )
    try:
        if (reward_fn := args.get("reward_fn")) is not None:
            inspect.signature(reward_fn).bind(task={}, action="")
    except TypeError as error:
        if callable(reward_fn):
            raise InputError(
                f"reward_fn: {getattr(reward_fn, '__name__', 'it')} is called with parameters that "
                f"are named `task` and `action`: {error}."
            ) from error
        raise InputError(f"{cls.__name__} {_NEEDS_REWARD}: {error}.") from error
    cls({}, **args)
