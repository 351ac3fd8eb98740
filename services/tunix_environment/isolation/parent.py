"""Plays an episode in a fresh process, which is killed with its children when the episode ends."""

import asyncio
import contextlib
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncGenerator

import yaml

from tunix_common.protos.environment_pb2 import ModelReply, PlayRequest, PlayResponse, Run
from tunix_common.user_code import calls
from tunix_common.user_code.processes import ProcessFamily
from tunix_environment.isolation.frames import Kind, read_frame, write_frame
from tunix_environment.loading import EnvironmentClass
from tunix_environment.outcomes import Described

CLOSE_SECONDS = 15.0
"""How long a child has to close its environment before it is killed."""


class _Dumper(yaml.SafeDumper):
    """Takes subclasses of str too, which is what values from the command line are."""


_Dumper.add_multi_representer(str, lambda dumper, text: dumper.represent_str(str(text)))


class IsolatedInstance:
    """Stands in for an `Instance`, and passes each request to the one in a child process."""

    def __init__(self, hosted: EnvironmentClass) -> None:
        self._hosted = hosted
        self._family: ProcessFamily | None = None
        self._link: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def answer(self, request: PlayRequest) -> PlayResponse:
        await self._send(request)
        return await self._receive()

    async def run(self) -> AsyncGenerator[PlayResponse, None]:
        await self._send(PlayRequest(run=Run()))
        while (response := await self._receive()).HasField("model_call"):
            yield response
        yield response

    async def deliver(self, reply: ModelReply) -> None:
        await self._send(PlayRequest(model_reply=reply))

    async def _send(self, request: PlayRequest) -> None:
        """If the child has died, the next `_receive` says how."""
        with contextlib.suppress(ConnectionError):
            _, writer = self._link or await self._start()
            await write_frame(writer, Kind.REQUEST, request.SerializeToString())

    async def _receive(self) -> PlayResponse:
        assert self._link and self._family
        try:
            kind, body = await read_frame(self._link[0])
        except (EOFError, ConnectionError):
            await asyncio.sleep(0.1)  # Its socket closes a moment before it has a status.
            status = self._family.process.poll()
            how = f"with status {status}"
            if status and status < 0:
                how = f"of signal {-status} ({signal.strsignal(-status)})"
            raise Described(f"the episode's process died, {how}") from None
        if kind == Kind.FAILURE:
            raise Described(body.decode())
        return PlayResponse.FromString(body)

    async def close(self) -> None:
        try:
            if self._link:
                reader, writer = self._link
                with contextlib.closing(writer), contextlib.suppress(OSError):
                    writer.write_eof()
                    async with asyncio.timeout(CLOSE_SECONDS):
                        while await reader.read(2**16):
                            pass
        finally:
            if self._family:
                await calls.call(self._family.kill)

    async def _start(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        ours, theirs = socket.socketpair()
        with theirs:
            child = ["-m", "tunix_environment.isolation.child", str(theirs.fileno())]
            self._family = ProcessFamily(
                [sys.executable, "-P", "-u", *child],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        self._link = await asyncio.open_connection(sock=ours)
        hosted = self._hosted
        environment = {
            "path": [str(entry) for entry in sys.path],
            "reference": hosted.reference,
            "args": hosted.args,
            "task_style": hosted.task_style,
            "folder": hosted.folder,
        }
        text = yaml.dump(environment, Dumper=_Dumper, sort_keys=False)
        await write_frame(self._link[1], Kind.ENVIRONMENT, text.encode())
        return self._link
