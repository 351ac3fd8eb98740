"""Plays an episode in a fresh process, which is killed with its children when the episode ends."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys

import psutil
import yaml

from tunix_common.protos.environment_pb2 import PlayRequest, PlayResponse
from tunix_common.user_code import calls
from tunix_environment.instance import EnvironmentClass
from tunix_environment.isolation.frames import Kind, read_frame, write_frame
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
        self._processes: list[subprocess.Popen[bytes]] = []
        self._link: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def answer(self, request: PlayRequest) -> PlayResponse:
        try:
            reader, writer = self._link or await self._start()
            await write_frame(writer, Kind.REQUEST, request.SerializeToString())
            kind, body = await read_frame(reader)
        except (EOFError, ConnectionError):
            await asyncio.sleep(0.1)  # Its socket closes a moment before it has a status.
            status = self._processes[-1].poll()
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
            await calls.call(self._kill)

    async def _start(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        # This shell leads the child's process group, and kills it if the host dies. The child could
        # not do that itself while stuck in native code.
        guard = subprocess.Popen(  # noqa: ASYNC220
            ["/bin/sh", "-c", "read _; kill -9 0"], stdin=subprocess.PIPE, process_group=0
        )
        self._processes.append(guard)
        ours, theirs = socket.socketpair()
        with theirs:
            self._processes.append(_start_child(theirs, guard.pid))
        self._link = await asyncio.open_connection(sock=ours)
        hosted = self._hosted
        environment = {
            "path": [str(entry) for entry in sys.path],
            "reference": hosted.reference,
            "args": hosted.args,
            "tunix_style": hosted.tunix_style,
        }
        text = yaml.dump(environment, Dumper=_Dumper, sort_keys=False)
        await write_frame(self._link[1], Kind.ENVIRONMENT, text.encode())
        return self._link

    def _kill(self) -> None:
        if not self._processes:
            return
        guard, last = self._processes[0], self._processes[-1]
        # A descendant that has started a session of its own is not in the group.
        children: list[psutil.Process] = []
        with contextlib.suppress(psutil.Error):
            children = (
                psutil.Process(last.pid).children(recursive=True) if last.poll() is None else []
            )
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(guard.pid, signal.SIGKILL)
        for child in children:
            with contextlib.suppress(psutil.Error):
                child.kill()
        for process in self._processes:
            process.kill()
            process.communicate()


def _start_child(link: socket.socket, group: int) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-u", "-m", "tunix_environment.isolation.child", str(link.fileno())],
        stdin=subprocess.DEVNULL,
        pass_fds=[link.fileno()],
        process_group=group,
    )
