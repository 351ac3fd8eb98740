"""Ends a service that is stuck, after writing its threads' stacks to its log.

Whatever started the service, `tunixctl train` or Kubernetes, then restarts it as after any crash.
"""

import asyncio
import contextlib
import faulthandler
import logging
import math
import os
import time
from collections.abc import Iterator

from tunix_common.config import RunConfig

# Less than this could be a crowded machine, however short the episodes are.
_LEAST_SECONDS = 30
_STDERR = 2
_log = logging.getLogger(__name__)


def log_fatal_stacks() -> None:
    """From now on, a crash in native code, such as a segfault, logs the thread that it was in."""
    faulthandler.enable(all_threads=False)


def log_stacks() -> None:
    faulthandler.dump_traceback(_STDERR)


def silence_limit(config: RunConfig, service: str) -> float:
    """For how long a service that has been ready may answer nothing."""
    limit = config.faults.stuck_timeout
    if service in ("environment", "rollout"):
        # Once all its episodes have timed out, there is nothing left to wait for.
        longest = max(config.rollout_of(e).episode_timeout for e in config.environments)
        limit = min(limit, max(longest, _LEAST_SECONDS))
    return limit


async def watch_event_loop(seconds: float) -> None:
    """Ends the process if its event loop, which answers every call, stands still for so long.

    faulthandler's timer is a thread in C, so it fires even while some code holds the GIL.
    """
    pause, due = min(seconds / 10, 1), math.inf
    try:
        while time.monotonic() < due:
            faulthandler.dump_traceback_later(seconds + pause, exit=True)
            due = time.monotonic() + seconds + pause
            await asyncio.sleep(pause)
        await asyncio.Future()  # The whole process was stopped, and the timer is firing now.
    finally:
        faulthandler.cancel_dump_traceback_later()


@contextlib.contextmanager
def deadline(seconds: float, what: str) -> Iterator[None]:
    """Ends the process if the block, which awaits work that cannot be cancelled, takes so long."""

    def give_up() -> None:
        _log.error("stuck: %s has taken over %g s. See faults.stuck_timeout.", what, seconds)
        log_stacks()
        os._exit(1)

    timer = asyncio.get_running_loop().call_later(seconds, give_up)
    try:
        yield
    finally:
        timer.cancel()
