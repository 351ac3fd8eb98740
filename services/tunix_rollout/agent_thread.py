"""Runs a user's agent beside the worker's event loop, so that a slow or hung one holds up no other."""

import asyncio
import contextvars
import ctypes
import logging
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from typing import Protocol, TypeVar

from tunix_common.user_code.calls import OwnThread

T = TypeVar("T")
_log = logging.getLogger(__name__)


class CallAgent(Protocol):
    """Makes a call that runs the agent's code."""

    async def __call__(self, function: Callable[[], T], /) -> T: ...


async def call_directly(function: Callable[[], T], /) -> T:
    """For an agent that is known to be quick, as the built-in ones are."""
    return function()


class AgentHung(Exception):
    """A call of the agent has outlasted its time."""


class AgentThread:
    """The one thread that builds an attempt's agent and makes all its calls."""

    def __init__(self, seconds: float) -> None:
        """Each call may take so many `seconds`."""
        self._seconds = seconds
        self._context = contextvars.copy_context()
        self._calls = OwnThread()
        self._closed: Future[None] = Future()
        self._thread = threading.Thread(
            target=self._calls.serve, args=[self._closed], name="agent", daemon=True
        )
        self._running: Future[object] | None = None
        self._due = 0.0

    async def call(self, function: Callable[[], T], /) -> T:
        if self._running is None:
            self._thread.start()
        elif not self._running.done():
            raise AgentHung
        self._running = running = self._calls.submit(self._context.run, _guarded, function)
        self._due = asyncio.get_running_loop().time() + self._seconds
        try:
            async with asyncio.timeout_at(self._due) as limit:
                result: T = await asyncio.wrap_future(running)
        except TimeoutError:
            if not limit.expired():
                raise
            raise AgentHung(self._where()) from None
        return result

    def close(self) -> None:
        self._closed.cancel()
        if self._running and not self._running.done():
            asyncio.get_running_loop().call_at(self._due, self._interrupt)

    def _interrupt(self) -> None:
        """Raises SystemExit in an overdue call: an endless loop would slow the worker for good."""
        if self._running and not self._running.done() and self._thread.ident:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(self._thread.ident), ctypes.py_object(SystemExit)
            )

    def _where(self) -> str:
        """Logs the thread's stack, and returns its innermost function."""
        frame = sys._current_frames()[self._thread.ident or 0]
        _log.warning("an agent has not returned:\n%s", "".join(traceback.format_stack(frame)))
        return frame.f_code.co_qualname


def _guarded(function: Callable[[], T]) -> T:
    """As they are, these exceptions would end the worker, or pass for the episode's cancellation."""
    try:
        return function()
    except BaseException as error:
        if isinstance(error, Exception) and not isinstance(error, CancelledError | StopIteration):
            raise
        raise RuntimeError(f"the agent raised {error!r}") from error
