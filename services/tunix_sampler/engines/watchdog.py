"""Notices an engine that has stopped generating or updating, although its process still answers.

A rollout worker cannot tell a hung engine from a long queue, so its episodes would wait for ever.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator

from tunix_common.config import RunConfig
from tunix_common.runtime.watchdog import log_stacks
from tunix_sampler.engines.base import Chunk, Engine, EngineDead, Request, Tensors

# The least time without progress that counts as a hang. An engine may compile in mid-run.
_LEAST_SECONDS = 600.0
_CHECKS = 100


class WatchedEngine:
    """Wraps an `Engine`, and declares it dead if it has work but makes no progress.

    The limit is the longest `episode_timeout` of the run, and at least ten minutes.
    """

    def __init__(self, engine: Engine, config: RunConfig) -> None:
        self.shapes = engine.shapes
        self._engine = engine
        timeouts = [config.rollout_of(e).episode_timeout for e in config.environments]
        self._seconds = max([_LEAST_SECONDS, *timeouts])
        self._requests = 0
        self._updating = False
        self._silent_checks = 0

    @property
    def swap_seconds(self) -> float:
        return self._engine.swap_seconds

    async def start(self) -> None:
        await self._engine.start()

    async def run(self) -> None:
        """Also raises EngineDead once the engine has had work and no progress for too long."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._engine.run())
            # Count checks instead of reading the clock, so that time in which the whole process was
            # frozen does not count against the engine.
            while self._silent_checks < _CHECKS:
                await asyncio.sleep(self._seconds / _CHECKS)
                has_work = self._requests or self._updating
                self._silent_checks = self._silent_checks + 1 if has_work else 0
            log_stacks()
            raise EngineDead(f"it has had work and made no progress for {self._seconds:g} s")

    async def generate(self, request: Request) -> AsyncGenerator[Chunk, None]:
        self._requests += 1
        try:
            async with contextlib.aclosing(self._engine.generate(request)) as chunks:
                async for chunk in chunks:
                    self._silent_checks = 0
                    yield chunk
        finally:
            self._requests -= 1

    async def update(self, version: int, tensors: Tensors) -> None:
        async def arriving() -> Tensors:
            """While the engine waits for a tensor, the update is no work of its own."""
            self._rest()
            async for named in tensors:
                self._updating = True
                yield named
                del named
                self._rest()
            self._updating = True

        self._updating = True
        try:
            await self._engine.update(version, arriving())
        finally:
            self._rest()

    def _rest(self) -> None:
        self._updating = False
        # An update's progress counts only if no request is waiting for tokens.
        if not self._requests:
            self._silent_checks = 0
