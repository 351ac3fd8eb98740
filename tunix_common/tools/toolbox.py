"""Runs a turn's tool calls. Whatever the model wrote, each call gets a text."""

import asyncio
import contextlib
import inspect
import json
import logging
import traceback
from collections.abc import Iterable, Mapping
from typing import Any

from tunix_common.errors import InputError
from tunix_common.terminal import printable
from tunix_common.tools.base import BaseTool, ToolOutput
from tunix_common.tools.function import FunctionTool
from tunix_common.user_code.calls import OWN_THREAD, settle, timed

_log = logging.getLogger(__name__)
_logged: set[tuple[str, type]] = set()


class Toolbox:
    """An episode's tools, by the names that the model calls them.

    It accepts functions, BaseTool instances and BaseTool classes. `ToolEnvironment` runs calls
    through it, and `ToolAgent` uses it only for the schemas.
    """

    def __init__(
        self, tools: Iterable[Any] = (), tool_map: Mapping[str, Any] | None = None
    ) -> None:
        if isinstance(tools, str | Mapping) or not isinstance(tools, Iterable):
            raise InputError(f"`tools` must be a list, found {tools!r}.")
        if not isinstance(tool_map or {}, Mapping):
            raise InputError(f"`tool_map` must map names to tools, found {tool_map!r}.")
        self._tools = {name: _as_tool(tool, name) for name, tool in (tool_map or {}).items()}
        for tool in map(_as_tool, tools):
            schema = tool.get_json_schema()
            name = schema.get("function", schema).get("name") or tool.name
            if name in self._tools:
                raise InputError(f"Two tools are named `{name}`. Rename one in `tool_map`.")
            self._tools[name] = tool

    @property
    def schemas(self) -> list[dict[str, Any]]:
        """The tools' JSON schemas, with any new names from `tool_map` filled in."""
        return [_named(tool.get_json_schema(), name) for name, tool in self._tools.items()]

    async def run(self, calls: list[tuple[str, Any]], timeout: float | None) -> list[str]:
        """Runs (name, arguments) calls concurrently, and returns an output or error text for each."""
        own_thread = asyncio.Lock()

        async def run_in_turn(name: str, arguments: Any) -> str:
            # Plain methods share a thread, and waiting for it does not count against the timeout.
            shares = (
                OWN_THREAD.get() and name in self._tools and self._tools[name]._is_plain_method()
            )
            async with own_thread if shares else contextlib.nullcontext():
                return await self._run(name, arguments, timeout)

        return await asyncio.gather(*(run_in_turn(*call) for call in calls))

    async def _run(self, name: str, arguments: Any, timeout: float | None) -> str:
        if not name:
            return "Error: the call cannot be read. It needs a name and arguments."
        if (arguments := read_arguments(arguments)) is None:
            return "Error: the arguments must be a JSON object."
        if name == "finish":
            return "Error: `finish` takes the answer in `response`."
        if name not in self._tools:
            return f"Error: there is no tool `{name}`. The tools are: {', '.join(self._tools)}."
        limit = asyncio.timeout(timeout)
        try:
            with timed("tool", name):
                async with limit:
                    output = await settle(self._tools[name].apply_async(**arguments))
            return str(output if isinstance(output, ToolOutput) else ToolOutput(name, output))
        except Exception as error:
            if limit.expired():
                return f"Error: `{name}` did not answer within {timeout:g} seconds."
            _log_once(name, error)
            return f"Error: {type(error).__name__}: {error}"


def _log_once(tool: str, error: Exception) -> None:
    """A model may cause an error in every episode, so each tool logs only the first of each type."""
    if (kind := (tool, type(error))) not in _logged:
        _logged.add(kind)
        trace = "".join(traceback.format_exception(error)).rstrip()
        _log.warning("%s", printable(f"the tool `{tool}` raised, and the model is told:\n{trace}"))


def read_arguments(arguments: Any) -> dict[str, Any] | None:
    """Takes an object or its JSON. Returns None for anything else."""
    try:
        arguments = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        return None
    return arguments if isinstance(arguments, dict) else None


def _named(schema: dict[str, Any], name: str) -> dict[str, Any]:
    if "function" in schema:
        return schema | {"function": schema["function"] | {"name": name}}
    return schema | {"name": name}


def _as_tool(tool: Any, name: str | None = None) -> BaseTool:
    if isinstance(tool, BaseTool):
        return tool
    if inspect.isclass(tool) and issubclass(tool, BaseTool):
        if inspect.isabstract(tool):
            raise InputError(f"The tool {tool.__name__} must define get_json_schema.")
        if (tool.apply, tool.apply_async) == (BaseTool.apply, BaseTool.apply_async):
            raise InputError(f"The tool {tool.__name__} must define apply or apply_async.")
        return tool(name=name or tool.__name__, description=tool.__doc__ or "")
    if callable(tool) and not inspect.isclass(tool):
        return FunctionTool(tool, name)
    raise InputError(
        f"{tool!r} is not a tool. Give a function or a BaseTool; in a run file, `file.py:name`."
    )
