"""The client's end of a bidirectional stream, with every failure raised as the call's own status.

When a write fails because the call has just ended, grpc.aio overwrites the call's status with an
internal error, and a refusal can no longer be told from an outage. So `Stream` saves the real status.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Coroutine
from typing import Any, Generic, TypeVar

import grpc
from google.protobuf.message import Message

from tunix_common.rpc.channels import FAILED_WRITE, PeerLost
from tunix_common.rpc.limits import check_size

Request = TypeVar("Request", bound=Message)
Response = TypeVar("Response")
T = TypeVar("T")


class Stream(Generic[Request, Response]):
    """Wraps a bidirectional call, so that several tasks can send and all failures reach `receive`.

    `receive` raises the call's real status as an AioRpcError, or PeerLost if the server ended the
    stream without an error.
    """

    def __init__(self, call: "grpc.aio.StreamStreamCall[Request, Response]") -> None:
        self._call = call
        # A second write while one is under way would break the call.
        self._writing = asyncio.Lock()
        self._status = _TrueStatus()
        call.add_done_callback(self._status.note)

    async def send(self, request: Request) -> None:
        """Sends one message. If the call has ended, the next `receive` says why."""
        check_size(f"a {request.DESCRIPTOR.name} message", request.ByteSize())
        async with self._writing:
            # Yield once, so that all ready tasks compute first and then all write. Each write wakes
            # the peer process, which evicts this one's data from the CPU's caches.
            await asyncio.sleep(0)
            with contextlib.suppress(asyncio.InvalidStateError, grpc.aio.AioRpcError, PeerLost):
                await _unless_closed(self._call.write(request))

    async def receive(self) -> Response:
        try:
            response = await _unless_closed(self._call.read())
        except grpc.aio.AioRpcError as error:
            if FAILED_WRITE.match(error.details() or ""):
                raise await self._status.error(self._call) from None
            raise
        if response is grpc.aio.EOF:
            raise PeerLost("the stream ended early")
        return response  # type: ignore[return-value]

    async def ask(self, request: Request) -> Response:
        await self.send(request)
        return await self.receive()

    def close(self) -> None:
        self._call.cancel()


class _TrueStatus:
    """The status with which a call ended, saved before a failed write overwrites it."""

    def __init__(self) -> None:
        self._code: grpc.StatusCode | None = None
        self._details = ""

    def note(self, call: grpc.aio.Call) -> None:
        """Reads an ended call's status, before another task can overwrite it."""
        if not FAILED_WRITE.match(details := _at_once(call.details()) or ""):
            self._code, self._details = _at_once(call.code()), details

    async def error(self, call: grpc.aio.Call) -> Exception:
        # If the write failed first, the true status follows it closely.
        for _ in range(25):
            if self._code is not None:
                break
            await asyncio.sleep(0.01)
            self.note(call)
        if self._code is None or self._code == grpc.StatusCode.OK:
            return PeerLost("the stream ended during a write")
        empty = grpc.aio.Metadata()
        return grpc.aio.AioRpcError(self._code, empty, empty, self._details, None)


def _at_once(coroutine: Coroutine[Any, Any, T]) -> T:
    """The result of a coroutine that has nothing to wait for."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("the call has not ended")


async def _unless_closed(operation: Awaitable[T]) -> T:
    """Raises PeerLost for a closed call. grpc.aio's CancelledError would end the task silently."""
    task = asyncio.current_task()
    assert task is not None
    cancellations = task.cancelling()
    try:
        return await operation
    except asyncio.CancelledError:
        if task.cancelling() > cancellations:
            raise
        raise PeerLost("the call was closed") from None
