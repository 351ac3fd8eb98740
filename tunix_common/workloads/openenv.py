"""A client of OpenEnv servers. Each episode is one session, on a WebSocket of its own."""

import asyncio
import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tunix_common.agents.reasoning import split_thought
from tunix_common.environments import BaseTaskEnv, EnvStepResult
from tunix_common.environments.base import ServerFull, score
from tunix_common.environments.tool import calls_by_id
from tunix_common.errors import InputError
from tunix_common.rpc.limits import parse_json
from tunix_common.tools.toolbox import read_arguments
from tunix_common.user_code.conversion import to_json, to_text
from tunix_common.workloads.checks import check_counts, trial_instance

if TYPE_CHECKING:
    import aiohttp

_CONNECT_SECONDS = 30
_CLOSE_SECONDS = 3
_MAX_MESSAGE_BYTES = 2**26
_TOOL_ACTIONS = ("call_tool", "list_tools")
_action_schemas: dict[str, dict[str, Any]] = {}


class OpenEnvEnvironment(BaseTaskEnv):
    """Plays the OpenEnv server at `url`, and takes its rewards.

    The task's columns are the arguments of the server's `reset`, and its `question` is shown first.
    `show` names the fields of an observation that the model sees, by default all but `metadata`.

    If the server's action has one field, a reply is that field's value. If it has several, a reply
    holds them as a JSON object. A server of tools needs `ToolAgent`, and a reply with no call ends the
    episode. `instructions` replaces the text that tells the model how to reply.

    A null reward counts as 0. An action that does not fit the schema is explained to the model, and
    costs a turn. If the server is full, the episode waits. The server is sent no credentials.
    """

    def __init__(
        self,
        task: dict[str, Any] | None = None,
        *,
        url: str | None = None,
        show: Sequence[str] | None = None,
        instructions: str | None = None,
        max_steps: int = 10,
        **kwargs: Any,
    ) -> None:
        if not isinstance(url, str) or not url.startswith(("http://", "https://")):
            raise InputError(f"`url` must be the server's, as in http://localhost:8000: {url!r}")
        if isinstance(show, str):
            raise InputError(f"`show` must be a list, as in [{show}].")
        check_counts(max_steps=max_steps)
        super().__init__(task, max_steps=max_steps, **kwargs)
        self._session = _Session(url.rstrip("/"))
        self._show = show
        self._answer: str | None = None
        self._instructions = instructions
        self.tool_schemas: list[dict[str, Any]] = []

    @classmethod
    async def start_host(cls, args: dict[str, Any]) -> None:
        if trial := trial_instance(cls, args):
            try:
                await trial._session.action_schema()
            finally:
                await trial.close()

    async def close(self) -> None:
        await self._session.close()

    async def _initial_observation(self) -> str:
        self._schema = await self._session.action_schema()
        self._fields = self._schema["properties"]
        await self._session.open()
        # NumPy's older seeding, which servers often use, takes 32 bits.
        first = await self._session.ask("reset", {"seed": self.seed % 2**32, **self.task})
        # A server of tools declares one of MCP's actions, or else the base class, which has no field.
        if not self._fields or self._fields.get("type", {}).get("const") in _TOOL_ACTIONS:
            with contextlib.suppress(_InvalidAction):
                listed = await self._session.ask("step", {"type": "list_tools"})
                self.tool_schemas = [_as_function(tool) for tool in listed["observation"]["tools"]]
        how = self._how_to_reply() if self._instructions is None else self._instructions
        parts = [to_text(self.task.get("question")), self._render(first["observation"]), how]
        if not any(parts):
            raise InputError("The server's first observation is empty. Give the task a `question`.")
        return "\n".join(filter(None, parts))

    async def _step_impl(self, action: Any) -> EnvStepResult:
        if self.tool_schemas:
            return await self._call_tools(action)
        if not isinstance(action, str):
            raise InputError("This OpenEnv server has no tools. Leave `agent.class` out.")
        if (fields := self._read_action(split_thought(action)[1].strip())) is None:
            return EnvStepResult(f"Error: {self._how_to_reply()}", 0.0, False)
        try:
            step = await self._session.ask("step", fields)
        except _InvalidAction as error:
            return EnvStepResult(f"Error: {error}", 0.0, False)
        return EnvStepResult(self._render(step["observation"]), _reward(step), bool(step["done"]))

    async def _call_tools(self, action: Any) -> EnvStepResult:
        """A turn's calls are the server's steps, in order, until one ends the episode."""
        if isinstance(action, str):
            raise InputError(
                'This OpenEnv server has tools. Add `agent: {class: "tunix_common.agents:ToolAgent"}`.'
            )
        names = [schema["function"]["name"] for schema in self.tool_schemas]
        outputs: dict[str, str] = {}
        reward, done = 0.0, False
        for key, (name, written) in calls_by_id(action, self.step_count).items():
            if done:
                outputs[key] = "Error: the episode is over."
            elif (arguments := read_arguments(written)) is None:
                outputs[key] = "Error: a call needs a name, and its arguments as a JSON object."
            elif name == "finish":
                self._answer = to_text(arguments.get("response"))
                return EnvStepResult({}, reward, True)
            elif name not in names:
                outputs[key] = f"Error: there is no tool `{name}`, only {', '.join(names)}."
            else:
                call = {"type": "call_tool", "tool_name": name, "arguments": arguments}
                step = await self._session.ask("step", call)
                outputs[key] = _tool_output(step["observation"])
                reward, done = reward + _reward(step), bool(step["done"])
        return EnvStepResult({"tool_outputs": outputs}, reward, done)

    def final_reward_fn(self) -> Any:
        """Many servers of tools give no reward, so a `reward_fn` may score the final reply."""
        return 0.0 if self._answer is None else score(self, self._answer)

    def _how_to_reply(self) -> str:
        if self.tool_schemas:
            return ""
        match list(self._fields.items()):
            case [(name, {"type": "string", **rest})] if "enum" not in rest:
                return f"Reply with your {name} alone."
            case [(name, field)]:
                return f"Reply with your {name} alone: {to_json(self._with_definitions(field))}"
        schema = {"properties": self._fields, "required": self._schema.get("required", [])}
        return f"Reply with a JSON object of this schema: {to_json(self._with_definitions(schema))}"

    def _with_definitions(self, schema: dict[str, Any]) -> dict[str, Any]:
        return schema | {key: self._schema[key] for key in ["$defs"] if key in self._schema}

    def _read_action(self, reply: str) -> dict[str, Any] | None:
        """The server checks the fields. None if they take a JSON object, and the reply has none."""
        if len(self._fields) == 1:
            ((name, field),) = self._fields.items()
            if "string" not in [kind.get("type") for kind in field.get("anyOf", [field])]:
                with contextlib.suppress(ValueError):
                    return {name: parse_json(reply)}
            return {name: reply}
        with contextlib.suppress(ValueError):
            found = parse_json(reply[reply.index("{") : reply.rindex("}") + 1])
            return {name: value for name, value in found.items() if name != "metadata"}
        return None

    def _render(self, observation: Mapping[str, Any]) -> str:
        if self._show is None:
            names = [name for name in observation if name != "metadata"]
        elif missing := [name for name in self._show if name not in observation]:
            raise InputError(f"show: there is no `{missing[0]}`, only {', '.join(observation)}.")
        else:
            names = list(self._show)
        if len(names) == 1:
            return to_text(observation[names[0]])
        return to_json({name: observation[name] for name in names}) if names else ""


class _InvalidAction(Exception):
    """The action does not fit the server's schema, which is the model's mistake."""


class _Session:
    """One episode's connection to the server."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._open = contextlib.AsyncExitStack()
        self._received: asyncio.Queue[str | None] = asyncio.Queue(1)

    async def action_schema(self) -> dict[str, Any]:
        """Without `metadata`, which every action has. It is fetched once for each server."""
        import aiohttp  # Other environments' hosts never load it.

        if self._url not in _action_schemas:
            try:
                async with self._client() as http, http.get(f"{self._url}/schema") as response:
                    schema = (await response.json())["action"]
                schema.setdefault("properties", {}).pop("metadata", None)
            except (aiohttp.ClientError, TimeoutError, ValueError, KeyError, TypeError) as error:
                raise InputError(
                    f"No OpenEnv server answers at {self._url}/schema ({str(error) or 'in time'}). "
                    "Start it, or correct `url`."
                ) from error
            _action_schemas[self._url] = schema
        return _action_schemas[self._url]

    async def open(self) -> None:
        http = await self._open.enter_async_context(self._client())
        self._socket = await http.ws_connect(f"{self._url}/ws", max_msg_size=_MAX_MESSAGE_BYTES)
        self._open.push_async_callback(self._hang_up, asyncio.create_task(self._read()))

    def _client(self) -> "aiohttp.ClientSession":
        import aiohttp

        limit = aiohttp.ClientTimeout(total=_CONNECT_SECONDS)
        return aiohttp.ClientSession(timeout=limit, raise_for_status=True)

    async def _read(self) -> None:
        """Reads all the time: only then are pings answered, and the model can be slow to reply."""
        async for message in self._socket:
            if isinstance(message.data, str):
                await self._received.put(message.data)
        await self._received.put(None)

    async def ask(self, kind: str, data: dict[str, Any]) -> dict[str, Any]:
        """Returns the `observation`, the `reward` and `done`."""
        # A full server has already said so and hung up, and what it said is yet to be read.
        with contextlib.suppress(ConnectionError):
            await self._socket.send_str(to_json({"type": kind, "data": data}))
        if (text := await self._received.get()) is None:
            raise ConnectionError(f"the OpenEnv server at {self._url} has closed the session")
        match json.loads(text):
            case {"type": "observation", "data": {"observation": dict(), "done": _} as step}:
                return dict(step)
            case {"data": {"code": "CAPACITY_REACHED"}} if kind == "reset":
                raise ServerFull(f"The OpenEnv server at {self._url} has no free session.")
            case {"data": {"code": "VALIDATION_ERROR", "errors": errors}} if kind == "step":
                faults = [f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in errors]
                raise _InvalidAction("; ".join(faults))
        raise RuntimeError(f"the OpenEnv server at {self._url} failed to {kind}: {text[:1000]}")

    async def _hang_up(self, reading: asyncio.Task[None]) -> None:
        """Waits for the server to hang up, which it does once the session's place is free."""
        with contextlib.suppress(ConnectionError):
            await self._socket.send_json({"type": "close"})
        await asyncio.wait([reading], timeout=_CLOSE_SECONDS)
        reading.cancel()

    async def close(self) -> None:
        await self._open.aclose()


def _reward(step: dict[str, Any]) -> float:
    return float(step.get("reward") or 0)


def _as_function(tool: dict[str, Any]) -> dict[str, Any]:
    if tool["name"] == "finish":
        raise InputError("The server has a tool named `finish`, which is reserved. Rename it.")
    function = {"name": tool["name"], "description": tool["description"]}
    return {"type": "function", "function": function | {"parameters": tool["input_schema"]}}


def _tool_output(observation: dict[str, Any]) -> str:
    match observation:
        case {"error": {"message": message}}:
            return f"Error: {message}"
        case {"result": {"content": list(blocks)}}:
            return "\n".join(block.get("text", f"[{block.get('type')}]") for block in blocks)
    return to_text(observation.get("result"))
