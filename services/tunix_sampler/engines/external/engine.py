"""Builds an `Engine` on a backend that cannot change its weights while a request runs.

An update interrupts every request, swaps the weights, drops the cache, and submits each prompt again
with its reply so far. So one attempt at a reply sees one version, and a reply may take several.
"""

import asyncio
import contextlib
import itertools
import logging
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Collection, Mapping
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np

from tunix_common.config import RunConfig
from tunix_common.errors import InputError
from tunix_common.models.config import read_model_config
from tunix_common.models.hub import model_folder
from tunix_common.models.routes import RouteFormat
from tunix_common.weights.pieces import BadWeights
from tunix_sampler.engines.base import Chunk, Request, Tensors
from tunix_sampler.engines.updates import Staging, SwapTimer, Updater, update_shapes

_CHUNK_TOKENS = 64
_log = logging.getLogger(__name__)


class AttemptPart(NamedTuple):
    """What a backend has produced since the attempt's previous part."""

    sampled: list[tuple[int, float]]
    """Tokens, each with its logprob."""
    routes: np.ndarray | None = None
    """Only in its last part: all of the attempt's routes, shaped as in `Chunk`."""


class Backend(Protocol):
    """The calls that differ between vLLM and SGLang-Jax. `ExternalEngine` does the rest.

    An attempt is one request to the backend, and runs under one version of the weights.
    """

    late_share: float
    """Once started: the share of the model that it has no room to stage, and uploads in a swap."""

    async def start(self) -> Staging:
        """Starts the engine at version 0. Raises BadWeights if it could not take updates."""

    async def watch(self) -> None:
        """Raises EngineDead once the engine has died."""

    def attempt(self, name: str, request: Request) -> AsyncIterator[AttemptPart]:
        """Yields the reply in parts. It may end early, but never goes past a stop token."""

    async def interrupt(self, names: Collection[str]) -> None:
        """Makes these attempts end soon. One that is only just starting may be missed."""

    async def swap(self) -> None:
        """With no attempt running: puts the staged weights in place, and drops the cache."""


class _ReplyRoutes:
    """Joins the routes of a reply's attempts. Each is asked only for those that are still missing."""

    def __init__(self, start: int | None, route_format: RouteFormat | None) -> None:
        self._format = route_format
        self._parts: list[np.ndarray] = []
        self.missing_from = start if route_format else None
        """The first position without a route, or None if no routes are wanted."""
        self.reported: np.ndarray | None = None
        """What the backend has given for the current attempt."""

    def end_attempt(self, passed: int) -> None:
        """`passed` tokens have now been through the model."""
        if self._format is None or self.missing_from is None:
            return
        shape = (passed - self.missing_from, self._format.layers, self._format.per_token)
        # With too few or too many routes, there is no telling which token each belongs to.
        if self.reported is None or self.reported.shape != shape:
            self.reported = np.full(shape, -1)
        self._parts.append(self.reported.astype(np.int32))
        self.missing_from, self.reported = passed, None

    def joined(self) -> np.ndarray | None:
        return np.concatenate(self._parts) if self._parts else None


class ExternalEngine:
    """The `Engine` for vLLM and SGLang-Jax, which joins a backend's attempts into whole replies."""

    def __init__(self, config: RunConfig, backend: Backend) -> None:
        self._config = config
        self._backend = backend
        self.shapes: Mapping[str, tuple[int, ...]] = update_shapes(config)
        self._route_format = RouteFormat.of(read_model_config(model_folder(config.model)))
        self._updater: Updater
        self._version = 0
        self._attempts: dict[str, asyncio.Task[None]] = {}
        self._arrivals = itertools.count()
        """Numbers the replies."""
        self._begun: set[int] = set()
        """The replies that have a token, as opposed to those in the backend's queue."""
        self._paused = False
        self._held: dict[int, asyncio.Event] = {}
        """The replies that wait for the pause to end."""
        self._swap_timer = SwapTimer()

    @property
    def swap_seconds(self) -> float:
        return self._swap_timer.seconds

    async def start(self) -> None:
        try:
            staging = await self._backend.start()
        except BadWeights as error:
            raise InputError(
                f"sampler.engine: {self._config.sampler.engine} cannot take this model's weights: "
                f"{error}. Use `jax`, or leave out any option that changes the model."
            ) from error
        self._updater = Updater(self.shapes, staging, self._swap)
        if self._backend.late_share:
            _log.warning(
                "the devices have no room for a second copy of the weights, so each update uploads "
                "%.0f%% of the model while generation is paused. To avoid that, give each sampler "
                "more devices (sampler.tensor_parallel)",
                100 * self._backend.late_share,
            )

    async def run(self) -> None:
        await self._backend.watch()

    async def generate(self, request: Request) -> AsyncGenerator[Chunk, None]:
        number = next(self._arrivals)
        try:
            async with contextlib.aclosing(self._reply(request, number)) as chunks:
                async for chunk in chunks:
                    yield chunk
        finally:
            self._begun.discard(number)
            self._swap_timer.resumed(number)

    async def _reply(self, request: Request, number: int) -> AsyncGenerator[Chunk, None]:
        reply: list[int] = []
        chunk, waited = Chunk(), 0.0
        routes = _ReplyRoutes(request.routes_from, self._route_format)
        while True:
            start = time.monotonic()
            while self._paused:
                await self._held.setdefault(number, asyncio.Event()).wait()
            waited += time.monotonic() - start
            prompt = np.concatenate([request.prompt, np.array(reply, np.int32)])
            left, version = request.max_tokens - len(reply), self._version
            rest = replace(request, prompt=prompt, max_tokens=left, routes_from=routes.missing_from)
            async with contextlib.aclosing(self._attempt(rest, number, routes)) as sampled:
                async for token, logprob in sampled:
                    reply.append(token)
                    chunk.tokens.append(token)
                    chunk.logprobs.append(logprob)
                    chunk.versions.append(version)
                    stopped = token in request.stop_tokens
                    if stopped or len(reply) == request.max_tokens:
                        chunk.finish, chunk.queue_seconds = "stop" if stopped else "length", waited
                        routes.end_attempt(len(request.prompt) + len(reply) - 1)
                        chunk.routes = routes.joined()
                        yield chunk
                        return
                    if len(chunk.tokens) == _CHUNK_TOKENS:
                        yield chunk
                        chunk = Chunk()
            if len(prompt) < len(request.prompt) + len(reply):
                routes.end_attempt(len(request.prompt) + len(reply) - 1)
            elif self._no_swap_since(version):
                raise RuntimeError("the engine ended a request without a token")

    def _no_swap_since(self, version: int) -> bool:
        """Whether no swap has begun since the engine was at this version."""
        return not self._paused and self._version == version

    async def _attempt(
        self, request: Request, number: int, routes: _ReplyRoutes
    ) -> AsyncGenerator[tuple[int, float], None]:
        """Yields one attempt's tokens with their logprobs, and reports its routes to `routes`.

        A separate task reads from the backend, so a slow caller cannot hold up a weight update.
        """
        name = uuid.uuid4().hex
        parts: asyncio.Queue[AttemptPart | None] = asyncio.Queue()
        wanted = True

        async def read() -> None:
            try:
                async for part in self._backend.attempt(name, request):
                    parts.put_nowait(part)
                    if part.sampled and wanted and not self._paused:
                        self._begun.add(number)
                        self._swap_timer.resumed(number)
                    if not wanted:
                        await self._backend.interrupt([name])
            finally:
                del self._attempts[name]
                parts.put_nowait(None)

        task = self._attempts[name] = asyncio.create_task(read())
        try:
            while (part := await parts.get()) is not None:
                routes.reported = part.routes
                for sampled in part.sampled:
                    yield sampled
            await task
        finally:
            wanted = False
            if not task.done():
                await self._backend.interrupt([name])

    async def update(self, version: int, tensors: Tensors) -> None:
        await self._updater.update(version, tensors)

    async def _swap(self, version: int) -> None:
        start = time.monotonic()
        self._paused = True
        self._swap_timer.paused(self._begun)
        while self._attempts:
            running = dict(self._attempts)
            await self._backend.interrupt(running.keys())
            await asyncio.wait(running.values(), timeout=0.1)
        await self._backend.swap()
        self._version, self._paused = version, False
        # Oldest first, or replies that were only queued could take the places of interrupted ones.
        for number in sorted(self._held):
            self._held.pop(number).set()
        self._swap_timer.switched()
        _log.info("generation paused for %.2f s", time.monotonic() - start)
