"""Calls users' code, which may block, be `async`, or raise anything.

Plain functions run in threads and `async` ones on the host's event loop, so that a client or a lock
which episodes share always meets the same loop. With no host, as in a user's own test, a loop is
started for the call.
"""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import CancelledError, Executor, Future
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any, Literal, NamedTuple

Work = Literal["tool", "reward"]

# Exceptions that must not escape from users' code as they are. They would stop the host's event
# loop, be mistaken for the episode's cancellation, or leave a future unresolved.
_UNRULY = (SystemExit, KeyboardInterrupt, asyncio.CancelledError, CancelledError, StopIteration)


_Mailbox = SimpleQueue[tuple[Future[Any], Callable[[], Any]]]


class Threads(Executor):
    """A pool with a thread for every call that is running, so that one which hangs holds up no other.

    It never has many more threads than calls have run at once. An unbounded ThreadPoolExecutor will
    not do: in Python 3.12 it loses count of its idle threads, and starts new ones for ever.
    """

    def __init__(self) -> None:
        self._idle: deque[_Mailbox] = deque()

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        try:
            mailbox = self._idle.pop()
        except IndexError:
            mailbox = SimpleQueue()
            threading.Thread(target=self._work, args=(mailbox,), name="call", daemon=True).start()
        future: Future[Any] = Future()
        mailbox.put((future, functools.partial(function, *args, **kwargs)))
        return future

    def _work(self, mailbox: _Mailbox) -> None:
        while True:
            fulfil(*mailbox.get())
            self._idle.append(mailbox)


def fulfil(future: Future[Any], function: Callable[[], Any]) -> None:
    """Calls the function in this thread, unless its future was cancelled."""
    if future.set_running_or_notify_cancel():
        try:
            result = function()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(result)


THREADS = Threads()


class OwnThread(Executor):
    """The one thread that builds an episode's environment, and runs its methods and method tools.

    An object such as a SQLite connection works only in the thread that made it. A method that waits
    for its tools serves them meanwhile, so they can use such objects too.
    """

    def __init__(self) -> None:
        self._mailbox: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._last: Future[Any] | None = None
        self._abandoned: Future[Any] | None = None

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        if self._abandoned and not self._abandoned.done():
            return THREADS.submit(function, *args, **kwargs)
        self._last = Future()
        self._mailbox.put((self._last, functools.partial(function, *args, **kwargs)))
        return self._last

    def abandon(self) -> None:
        """Stops waiting for the last call. Until it returns, other threads take this one's work."""
        self._abandoned = self._last

    def serve(self, until: Future[Any]) -> None:
        """Makes the calling thread this one, and runs what is submitted until the future is done."""
        self._thread = threading.current_thread()
        until.add_done_callback(lambda _: self._mailbox.put(None))
        while not until.done():
            if work := self._mailbox.get():
                fulfil(*work)

    def is_current(self) -> bool:
        return self._thread is threading.current_thread()


OWN_THREAD: contextvars.ContextVar[OwnThread | None] = contextvars.ContextVar("own", default=None)


class Timed(NamedTuple):
    """One tool or reward call, timed on the monotonic clock, for the episode's timeline."""

    kind: Work
    name: str
    start: float
    end: float
    error: str
    """The class of the exception that ended it, if one did."""


@dataclass
class Scope:
    """Links one episode's code, in whichever thread it runs, to the environment host.

    The host puts it in `SCOPE` around each call. `wait` finds the host's event loop here, and
    `timed` adds to `timings`. `end` cancels whatever the episode's threads are still waiting for.
    """

    loop: asyncio.AbstractEventLoop
    timings: list[Timed] = field(default_factory=list)
    waits: set[Future[Any]] = field(default_factory=set)
    """What the episode's threads are waiting for on the loop."""
    ended: bool = False

    def end(self) -> None:
        self.ended = True
        for future in list(self.waits):
            future.cancel()


SCOPE: contextvars.ContextVar[Scope | None] = contextvars.ContextVar("scope", default=None)


@contextlib.contextmanager
def timed(kind: Work, name: str) -> Iterator[None]:
    """Puts the block on the episode's timeline."""
    start, error = time.monotonic(), ""
    try:
        yield
    except Exception as raised:
        error = type(raised).__name__
        raise
    finally:
        if scope := SCOPE.get():
            scope.timings.append(Timed(kind, name, start, time.monotonic(), error))


def submit(function: Callable[[], Any], threads: Executor = THREADS) -> Future[Any]:
    """Starts a plain function in a thread."""

    def guarded() -> Any:
        try:
            return function()
        except _UNRULY as error:
            raise _harmless(error) from error

    return threads.submit(contextvars.copy_context().run, guarded)


async def call(function: Callable[[], Any]) -> Any:
    """Calls a plain or `async` function without blocking the event loop."""
    if inspect.iscoroutinefunction(function):
        return await settle(function())
    return await settle(await asyncio.wrap_future(submit(function)))


async def call_method(method: Callable[[], Any]) -> Any:
    """Calls a plain method in the episode's own thread, if it has one."""
    if (thread := OWN_THREAD.get()) is None:
        return await call(method)
    if (scope := SCOPE.get()) and scope.ended:
        raise asyncio.CancelledError  # The thread is needed for `close`.
    try:
        returned = await asyncio.wrap_future(submit(method, thread))
    except asyncio.CancelledError:
        thread.abandon()
        raise
    return await settle(returned)


async def settle(value: Any) -> Any:
    """Returns the value, awaited if it is awaitable. Exceptions in `_UNRULY` become RuntimeError."""
    try:
        return await value if inspect.isawaitable(value) else value
    except _UNRULY as error:
        task = asyncio.current_task()
        if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
            raise
        raise _harmless(error) from error


def wait(value: Any) -> Any:
    """The blocking form of `settle`, for plain code. It uses the host's event loop if it can."""
    if not inspect.isawaitable(value):
        return value
    scope = SCOPE.get()
    if scope is None or _on_a_loop():
        return _wait_on_new_loop(value)
    future = asyncio.run_coroutine_threadsafe(settle(value), scope.loop)
    scope.waits.add(future)
    if scope.ended:
        future.cancel()
    try:
        if (thread := OWN_THREAD.get()) and thread.is_current():
            thread.serve(until=future)
        return future.result()
    finally:
        scope.waits.discard(future)


def _wait_on_new_loop(value: Awaitable[Any]) -> Any:
    thread = OwnThread()

    def run() -> Any:
        OWN_THREAD.set(thread)
        return asyncio.run(settle(value))

    thread.serve(until=(future := submit(run)))
    return future.result()


def _on_a_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def _harmless(error: BaseException) -> RuntimeError:
    if isinstance(error, asyncio.CancelledError | CancelledError):
        return RuntimeError("it waited for something that was cancelled")
    return RuntimeError(f"it raised {error!r}")
