"""An environment whose agent is a program of the user's, which calls the model over HTTP."""

import asyncio
import contextlib
import functools
import inspect
import json
import logging
import os
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from tunix_common.environments.base import BaseTaskEnv
from tunix_common.errors import InputError
from tunix_common.user_code import calls
from tunix_common.user_code.conversion import to_json
from tunix_common.user_code.processes import ProcessFamily

MAX_OUTPUT_BYTES = 2**20
"""Of what a command prints, the last so many bytes are kept."""
MAX_ERROR_BYTES = 2**14
LIVE_ERRORS = logging.getLogger(f"{__name__}.stderr")
"""Gets a command's standard error as it comes, at the level DEBUG. `tunixctl play` shows it."""

_log = logging.getLogger(__name__)
_EXCEPTION = re.compile(r"^[\w.]*(?:Error|Exception)\b.*", re.MULTILINE)

_starting = asyncio.Lock()


class Tail:
    """Keeps the end of a command's output."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._kept = bytearray()

    def add(self, data: bytes) -> None:
        self._kept += data
        del self._kept[: -self._limit]

    @property
    def text(self) -> str:
        """Without its final line breaks."""
        return self._kept.decode(errors="replace").rstrip("\r\n")


class Printed:
    """The ends of what a command has written so far."""

    def __init__(self) -> None:
        self.output, self.errors = Tail(MAX_OUTPUT_BYTES), Tail(MAX_ERROR_BYTES)

    def add_errors(self, data: bytes) -> None:
        self.errors.add(data)
        if data and LIVE_ERRORS.isEnabledFor(logging.DEBUG):
            LIVE_ERRORS.debug("%s", data.decode(errors="replace"))


class ProgramFailed(Exception):
    """The command has exited with an error. `output` is what it had printed."""

    def __init__(self, status: int, printed: Printed) -> None:
        errors = printed.errors.text.strip()
        # A program may well go on logging after its exception.
        lines = _EXCEPTION.findall(errors)[-1:] or errors.splitlines()[-3:]
        cause = " ".join(lines)[:800] or "It printed no error."
        super().__init__(f"the program exited with status {status}: {cause}")
        self.output = printed.output.text


class ProgramEnvironment(BaseTaskEnv):
    """Trains an agent that was written for OpenAI's or Anthropic's API, with no change to its code.

    Each episode runs `command` or `function` once, with a base URL and a key of its own. Every reply
    that the program gets there is trained. `reward_fn(task=..., action=...)` scores its answer.

    - `command` starts in `folder`, by default the run file's. It reads the task as JSON from its
      standard input, finds the URL and the key in the SDKs' usual variables, and prints its answer.
      `env` gives it further variables.
    - `function` is called as `function(task, base_url=..., api_key=...)`, and returns its answer.

    With `sandbox`, either one runs in a container: see `SandboxProgramEnvironment`.

    A subclass may override `solve` instead, set up in `_initial_observation`, and grade in
    `final_reward_fn`.

    A command's answer is the last MiB that it prints. `tunixctl play` shows its standard error, and
    the host logs the end of that after a failure. With many functions at once, building an SDK's
    client for each costs the most, so let them share an `http_client`.
    """

    def __init__(
        self,
        task: dict[str, Any] | None = None,
        *,
        command: Sequence[str] | None = None,
        function: Callable[..., Any] | None = None,
        reward_fn: Callable[..., Any] | None = None,
        env: Mapping[str, Any] | None = None,
        folder: str | Path = ".",
        **kwargs: Any,
    ) -> None:
        super().__init__(task, reward_fn=reward_fn, **kwargs)
        if type(self).solve is ProgramEnvironment.solve:
            check_program(command, function)
        if not isinstance(env or {}, Mapping):
            raise InputError(f"`env` must be variables' names and values, and is {env!r}.")
        self._command = [str(word) for word in command or ()]
        self._function = function
        self._variables = {name: _as_variable(value) for name, value in (env or {}).items()}
        self._folder = Path(folder)

    def _initial_observation(self) -> None:
        """The program has the task, and needs no observation."""

    def _step_impl(self, action: Any) -> Any:
        raise InputError("This environment's own program calls the model, so it takes no Step.")

    async def solve(self, base_url: str, api_key: str) -> Any:
        """Plays the episode with the model at this URL, and returns the answer."""
        if self._function:
            address = {"base_url": base_url, "api_key": api_key}
            return await call_program(functools.partial(self._function, self.task, **address))
        printed, status = Printed(), None
        try:
            status = await self._run_command(base_url, api_key, printed)
        finally:
            if status != 0 and printed.errors.text and not LIVE_ERRORS.isEnabledFor(logging.DEBUG):
                ending = "was stopped" if status is None else "failed"
                _log.warning(
                    "a program %s. Its standard error ends:\n%s", ending, printed.errors.text
                )
        if status != 0:
            raise ProgramFailed(status, printed)
        return self._answer_in(printed.output.text)

    def _answer_in(self, output: str) -> Any:
        return output

    def _variables_for(self, base_url: str, api_key: str) -> dict[str, str]:
        """What a command is given, in addition to the host's own variables."""
        root = base_url.removesuffix("/v1")
        return {
            # The Agents SDK would send its traces to OpenAI, with this episode's key.
            "OPENAI_AGENTS_DISABLE_TRACING": "1",
            **self._variables,
            **dict.fromkeys(["OPENAI_BASE_URL", "OPENAI_API_BASE"], base_url),
            **dict.fromkeys(["ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE"], root),
            **dict.fromkeys(["OPENAI_API_KEY", "ANTHROPIC_API_KEY"], api_key),
        }

    async def _run_command(self, base_url: str, api_key: str, printed: Printed) -> int:
        """Returns its exit status."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with tempfile.TemporaryFile() as task:
            task.write(f"{to_json(self.task)}\n".encode())
            task.seek(0)
            variables = host_variables() | self._variables_for(base_url, api_key)
            family = ProcessFamily(self._command, variables, cwd=self._folder, stdin=task, **pipes)
        process = family.process
        reading = asyncio.gather(
            _read(process.stdout, printed.output.add), _read(process.stderr, printed.add_errors)
        )
        try:
            status = await calls.call(process.wait)
        finally:
            # Also after an exit, since a child that is left would keep the pipes open.
            await asyncio.shield(calls.call(family.kill))
        await reading
        return int(status)


def host_variables() -> dict[str, str]:
    """The host's own, such that `python` is found, and no proxy is asked for the endpoint."""
    variables = dict(os.environ)
    variables.pop("ANTHROPIC_AUTH_TOKEN", None)
    variables["PATH"] = f"{os.environ.get('PATH', os.defpath)}:{Path(sys.executable).parent}"
    direct = variables.get("no_proxy") or variables.get("NO_PROXY")
    variables["no_proxy"] = variables["NO_PROXY"] = f"{direct},127.0.0.1" if direct else "127.0.0.1"
    return variables


async def call_program(function: Callable[[], Any]) -> Any:
    """Calls a plain function in a thread, and an `async` one on the programs' own event loop.

    The host's loop serves the endpoint. A program that blocked it while it waited for a reply, as a
    plain client in an `async` function does, would wait for ever.
    """
    if inspect.iscoroutinefunction(function):
        returned = function()
    else:
        returned = await asyncio.wrap_future(calls.submit(function))
    if not inspect.isawaitable(returned):
        return returned
    running = asyncio.run_coroutine_threadsafe(_in_turn(returned), _programs_loop())
    return await asyncio.wrap_future(running)


async def _in_turn(program: Awaitable[Any]) -> Any:
    """Starts one program in each pass of the loop.

    An SDK's client takes tens of milliseconds to build. If a thousand were built in one pass, the first
    programs would time out while they connect.
    """
    async with _starting:
        await asyncio.sleep(0)
    return await calls.settle(program)


@functools.cache
def _programs_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="programs", daemon=True).start()
    return loop


async def _read(pipe: IO[bytes] | None, take: Callable[[bytes], None]) -> None:
    reader = asyncio.StreamReader()
    transport, _ = await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(reader), pipe
    )
    with contextlib.closing(transport):
        while data := await reader.read(2**16):
            take(data)


def check_program(command: Any, function: Any) -> None:
    if (command is None) == (function is None):
        raise InputError(
            "ProgramEnvironment needs either `command: [python, agent.py]` or "
            "`function: agent.py:solve` in its `args`."
        )
    if function is None and (not isinstance(command, list | tuple) or not command):
        raise InputError(
            f"`command` must be a list of words, as in [python, agent.py]: {command!r}"
        )
    if command is None and not (callable(function) or ":" in str(function)):
        raise InputError(f"`function` must name one as `file.py:name`, and is {function!r}.")


def _as_variable(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
