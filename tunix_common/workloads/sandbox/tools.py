"""The tools with which a model works in a sandbox."""

import asyncio
import functools
import shlex
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from tunix_common.user_code import calls
from tunix_common.workloads.sandbox.box import CommandResult


class Tools:
    """One episode's shell, Python and file tools. The model reads these methods' docstrings.

    A turn's calls run one at a time, in the order written, since one may need another's file.
    """

    def __init__(self, run: Callable[..., CommandResult], max_output: int) -> None:
        """`run` takes a command, and its input if it has any."""
        self._run = run
        self._show = functools.partial(show, limit=max_output)
        self._queue = ThreadPoolExecutor(1)

    def close(self) -> None:
        self._queue.shutdown(wait=False, cancel_futures=True)

    async def shell(self, command: str) -> str:
        """Runs a bash command. Files are kept, but each command has a new shell."""
        return await self._in_turn(lambda: self._show(self._run(command)))

    async def python(self, code: str) -> str:
        """Runs a Python program, and returns what it prints."""
        return await self._in_turn(lambda: self._show(self._run("python3 -u -", code.encode())))

    async def write_file(self, path: str, content: str) -> str:
        """Creates or replaces a file."""
        return await self._in_turn(functools.partial(self._write, path, content.encode()))

    async def edit_file(self, path: str, old: str, new: str) -> str:
        """Replaces the text `old`, which must be in the file exactly once, with `new`."""
        return await self._in_turn(functools.partial(self._edit, path, old.encode(), new.encode()))

    async def _in_turn(self, work: Callable[[], str]) -> str:
        return str(await asyncio.wrap_future(calls.submit(work, self._queue)))

    def _write(self, path: str, content: bytes) -> str:
        ran = self._run(write_command(path), content)
        return f"Wrote {path}." if ran.status == 0 else f"Error: {self._show(ran)}"

    def _edit(self, path: str, old: bytes, new: bytes) -> str:
        if (ran := self._run(f"cat -- {shlex.quote(path)}")).status != 0:
            return f"Error: {self._show(ran)}"
        if (count := ran.output.count(old)) != 1:
            return f"Error: `old` is in {path} {count} times, and must be there once."
        return self._write(path, ran.output.replace(old, new))


def write_command(path: str) -> str:
    """Shell code that puts its input in a file."""
    quoted = shlex.quote(path)
    return f'mkdir -p -- "$(dirname -- {quoted})" && cat > {quoted}'


def show(ran: CommandResult, limit: int) -> str:
    """Keeps the start and the end of a long output."""
    output = ran.output
    if (excess := len(output) - limit) > 0:
        gap = f"\n[{excess:,} bytes left out]\n".encode()
        output = output[: limit // 2] + gap + output[limit // 2 + excess :]
    return f"{output.decode(errors='replace').rstrip()}\n{ran.fault}".strip("\n") or "No output."
