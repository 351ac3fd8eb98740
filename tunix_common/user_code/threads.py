"""A pool with a thread for every call that is running, so that one which hangs holds up no other.

It never has many more threads than calls have run at once. An unbounded ThreadPoolExecutor will not
do: in Python 3.12 it loses count of its idle threads, and starts new ones for ever.
"""

import functools
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from queue import SimpleQueue
from typing import Any

_Mailbox = SimpleQueue[tuple[Future[Any], Callable[[], Any]]]


class Threads(Executor):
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
