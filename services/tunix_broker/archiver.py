"""Applies `episodes.keep_steps` beside the broker's loop, which never waits for it.

A thread with a connection of its own reads old groups and writes them to the archive. Only once a
file is complete is the loop asked to log it, and to delete the groups. While the archive is slow or
absent, episodes simply stay on the broker's disk.
"""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from tunix_broker.run import Run
from tunix_broker.store.retention import Export
from tunix_broker.store.run_store import RunStore

_POLL_SECONDS = 0.2
_RETRY_SECONDS = 10
_log = logging.getLogger(__name__)

InLoop = Callable[[Callable[[], Any]], Awaitable[Any]]
"""Has the broker's loop call a function, and gives its result once that is committed."""


class Archiver:
    """Takes groups off the broker's disk once they are old and no restart needs them."""

    def __init__(self, run: Run, in_loop: InLoop) -> None:
        self._config = run.config
        self._run = run
        self._in_loop = in_loop

    def horizon(self) -> int:
        """The last step whose episodes may leave."""
        if (keep := self._config.episodes.keep_steps) is None:
            return 0
        return max(min(self._run.admission.published - keep, self._run.fencing.restart_step), 0)

    async def run(self) -> None:
        done = 0
        while True:
            while await self._in_loop(self._run.store.retention.sweep):
                pass
            while (horizon := self.horizon()) <= done:
                await asyncio.sleep(_POLL_SECONDS)
            try:
                export = await asyncio.to_thread(self._export, horizon)
            except Exception as error:  # A bucket's client has errors of its own.
                self._report(error)
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            self._run.archive_problem = ""
            if export:
                await self._in_loop(functools.partial(self._record, export))
            else:
                done = horizon

    def _export(self, horizon: int) -> Export | None:
        episodes = self._config.episodes
        with contextlib.closing(RunStore(self._config.run_dir)) as store:
            return store.retention.export(horizon, episodes.archive, episodes.keep_steps or 0)

    def _record(self, export: Export) -> None:
        # Meanwhile, a trainer may have started from an older checkpoint.
        if export.horizon <= self.horizon():
            self._run.store.retention.record(export)

    def _report(self, error: Exception) -> None:
        if not self._run.archive_problem:
            self._run.archive_problem = (
                f"episodes.archive ({self._config.episodes.archive}) cannot be written: {error}. "
                "Episodes stay in the run folder until it can be, and no step waits for it."
            )
            _log.warning("%s", self._run.archive_problem)
