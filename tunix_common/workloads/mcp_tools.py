"""Offers the model the tools of MCP servers. Each episode has its own session with each."""

import asyncio
import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tunix_common.environments import ToolEnvironment
from tunix_common.errors import InputError, first_cause
from tunix_common.tools import BaseTool, ToolOutput
from tunix_common.user_code.conversion import to_text
from tunix_common.workloads.checks import require, trial_instance

_CONNECT_SECONDS = 120
_FORMS = "`{command: ..., args: [...], env: {...}, cwd: ...}` or `{url: ..., token_file: ...}`"


class McpEnvironment(ToolEnvironment):
    """A `ToolEnvironment` whose tools come from Model Context Protocol (MCP) servers.

    Each of `servers` is a command to start, `{command: ..., args: [...]}`, or a URL, `{url: ...}`.
    Besides functions, `tools` may list the MCP SDK's server objects, which run in this process.
    Each episode opens its own sessions, so a command is started once for each episode. Needs the
    `mcp` extra.

    A command may have `env` and `cwd`, and a URL a `token_file`. These paths are not relative to
    the run file. The model sees a result's text, and `[image]` for an image.
    """

    def __init__(
        self,
        task: dict[str, Any] | None = None,
        *,
        servers: Sequence[dict[str, Any]] = (),
        tools: Iterable[Any] = (),
        **kwargs: Any,
    ) -> None:
        sdk, tools = require("mcp.server", "mcp"), list(tools)
        inside = [tool for tool in tools if isinstance(tool, sdk.MCPServer | sdk.Server)]
        tools = [tool for tool in tools if tool not in inside]
        with contextlib.ExitStack() as stack:
            # The SDK must open and close a session in one task, which the portal's own loop holds.
            portal = stack.enter_context(
                require("anyio.from_thread", "mcp").start_blocking_portal()
            )
            for server in [*servers, *inside]:
                tools += _connect(server, portal, stack)
            super().__init__(task, tools=tools, **kwargs)
            self._sessions = stack.pop_all()

    @classmethod
    def start_host(cls, args: dict[str, Any]) -> None:
        if trial := trial_instance(cls, args):
            trial.close()
            if not trial.tool_schemas:
                raise InputError(f"McpEnvironment has no tools. List `servers`, each {_FORMS}.")
            if not (trial.reward_fn is None or callable(trial.reward_fn)):
                raise InputError("McpEnvironment's `reward_fn` must be a function: `file.py:name`.")

    def close(self) -> None:
        self._sessions.close()


class _McpTool(BaseTool):
    def __init__(self, listed: Any, client: Any, portal: Any) -> None:
        super().__init__(listed.name, listed.description or "")
        self._parameters = listed.input_schema
        self._start_call = functools.partial(portal.start_task_soon, client.call_tool, self.name)

    def get_json_schema(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description}
        return {"type": "function", "function": function | {"parameters": self._parameters}}

    async def apply_async(self, /, **kwargs: Any) -> ToolOutput:
        result = await asyncio.wrap_future(self._start_call(kwargs))
        text = "\n".join(map(_as_text, result.content)) or to_text(result.structured_content)
        if result.is_error:
            return ToolOutput(self.name, error=text or "the tool failed")
        return ToolOutput(self.name, text)


def _as_text(block: Any) -> str:
    text = getattr(getattr(block, "resource", block), "text", None)
    return f"[{getattr(block, 'uri', block.type)}]" if text is None else str(text)


def _connect(server: Any, portal: Any, stack: contextlib.ExitStack) -> list[_McpTool]:
    client = _client_of(server)
    try:
        session = portal.wrap_async_context_manager(_opened(client))
        listed = session.__enter__()
    except Exception as error:
        cause = first_cause(error)
        name = server.get("url", server.get("command")) if isinstance(server, dict) else server.name
        raise InputError(
            f"The MCP server `{name}` did not list its tools: {cause!r}. Check its command or URL."
        ) from error
    # Exit the session without passing it any exception, which the SDK would wrap in groups.
    stack.callback(session.__exit__, None, None, None)
    return [_McpTool(tool, client, portal) for tool in listed]


@contextlib.asynccontextmanager
async def _opened(client: Any) -> Any:
    """Yields the server's tools."""
    async with asyncio.timeout(_CONNECT_SECONDS) as limit, client:
        page = await client.list_tools()
        tools = list(page.tools)
        while page.next_cursor:
            page = await client.list_tools(cursor=page.next_cursor)
            tools += page.tools
        limit.reschedule(None)
        yield tools


def _client_of(server: Any) -> Any:
    mcp = require("mcp", "mcp")
    with _readable_settings():
        match server:
            case {"command": _} if server.keys() <= {"command", "args", "env", "cwd"}:
                return mcp.Client(mcp.StdioServerParameters(**server))
            case {"url": str(url), **rest} if not rest:
                return mcp.Client(url)
            case {"url": str(url), "token_file": str(path), **rest} if not rest:
                return mcp.Client(url, auth=_bearer(Path(path).read_text().strip()))
            case dict() | str() | list():
                raise InputError(f"`servers` must be a list, each entry {_FORMS}.")
    return mcp.Client(server)


def _bearer(token: str) -> Any:
    def sign(request: Any) -> Any:
        request.headers["Authorization"] = f"Bearer {token}"
        return request

    return require("httpx2", "mcp").FunctionAuth(sign)


@contextlib.contextmanager
def _readable_settings() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise InputError(f"An entry of `servers` cannot be used: {error}") from error
