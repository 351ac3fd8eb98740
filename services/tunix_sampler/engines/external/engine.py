"""Builds an `Engine` on a backend that cannot change its weights while a request runs.

An update interrupts every request, swaps the weights, drops the cache, and submits each prompt again
with its reply so far. So one attempt at a reply sees one version, and a reply may take several.
"""

import asyncio
import contextlib
import logging
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from tunix_common.config import RunConfig
from tunix_common.errors import InputError
from tunix_common.models.config import read_model_config
from tunix_common.models.hub import model_folder
from tunix_common.models.tensors import StoredTensors, tensor_shapes
from tunix_common.weights.pieces import BadWeights
from tunix_sampler.engines.base import Chunk, Request, Tensors
from tunix_sampler.engines.external.layout import EngineLayout, Parameter
from tunix_sampler.engines.updates import SwapTimer, checked, one_by_one

_CHUNK_TOKENS = 64
_log = logging.getLogger(__name__)

Sampled = tuple[int, float]
"""A token and its logprob."""


class Backend(Protocol):
    """The calls that differ between vLLM and SGLang-Jax. `ExternalEngine` does the rest.

    An attempt is one request to the backend, and runs under one version of the weights.
    """

    async def start(self) -> Sequence[Parameter]:
        """Returns every array in the engine's model."""

    async def watch(self) -> None:
        """Raises EngineDead once the engine has died."""

    def attempt(self, name: str, request: Request) -> AsyncIterator[list[Sampled]]:
        """Yields the reply in parts. It may end early, but never goes past a stop token."""

    async def interrupt(self, names: Collection[str]) -> None:
        """Makes these attempts end soon. One that is only just starting may be missed."""

    def stage(
        self, layout: EngineLayout, tensors: Mapping[str, np.ndarray]
    ) -> AbstractAsyncContextManager[Any]:
        """Prepares new weights while the engine serves."""

    async def swap(self, staged: Any) -> None:
        """With no attempt running: puts the staged weights in place, and drops the cache."""


class ExternalEngine:
    """The `Engine` for vLLM and SGLang-Jax, which joins a backend's attempts into whole replies."""

    def __init__(self, config: RunConfig, backend: Backend) -> None:
        self._config = config
        self._backend = backend
        self._model = read_model_config(model_folder(config.model))
        self.shapes: Mapping[str, tuple[int, ...]] = tensor_shapes(self._model)
        self._layout: EngineLayout
        self._version = 0
        self._serving = asyncio.Event()
        self._attempts: dict[str, asyncio.Task[None]] = {}
        self._swap = SwapTimer()
        self._generating: set[object] = set()
        """The replies that have begun, which a swap would interrupt."""

    @property
    def swap_seconds(self) -> float:
        return self._swap.seconds

    async def start(self) -> None:
        folder = await asyncio.to_thread(model_folder, self._config.model, weights=True)
        tensors = StoredTensors(folder, self._model)
        try:
            self._layout = EngineLayout(await self._backend.start(), self.shapes, self._model)
            # The engine has already loaded these weights itself. Loading them again through
            # `update` means that the join check also tests our mapping of tensors to its arrays.
            await self.update(0, one_by_one(tensors))
        except BadWeights as error:
            raise InputError(
                f"sampler.engine: {self._config.sampler.engine} cannot take this model's weights: "
                f"{error}. Use `jax`, or leave out any option that changes the model."
            ) from error

    async def run(self) -> None:
        await self._backend.watch()

    async def generate(self, request: Request) -> AsyncGenerator[Chunk, None]:
        key = object()
        try:
            async with contextlib.aclosing(self._reply(request, key)) as chunks:
                async for chunk in chunks:
                    yield chunk
        finally:
            self._generating.discard(key)
            self._swap.resumed(key)

    async def _reply(self, request: Request, key: object) -> AsyncGenerator[Chunk, None]:
        reply: list[int] = []
        chunk, waited = Chunk(), 0.0
        while True:
            start = time.monotonic()
            while not self._serving.is_set():
                await self._serving.wait()
            waited += time.monotonic() - start
            prompt = np.concatenate([request.prompt, np.array(reply, np.int32)])
            rest = replace(request, prompt=prompt, max_tokens=request.max_tokens - len(reply))
            version = self._version
            async with contextlib.aclosing(self._attempt(rest, key)) as sampled:
                async for token, logprob in sampled:
                    reply.append(token)
                    chunk.tokens.append(token)
                    chunk.logprobs.append(logprob)
                    chunk.versions.append(version)
                    stopped = token in request.stop_tokens
                    if stopped or len(reply) == request.max_tokens:
                        chunk.finish, chunk.queue_seconds = "stop" if stopped else "length", waited
                        yield chunk
                        return
                    if len(chunk.tokens) == _CHUNK_TOKENS:
                        yield chunk
                        chunk = Chunk()
            if len(prompt) == len(request.prompt) + len(reply) and self._no_update_since(version):
                raise RuntimeError("the engine ended a request without a token")

    def _no_update_since(self, version: int) -> bool:
        """Whether no update has begun since the engine was at this version."""
        return self._serving.is_set() and self._version == version

    async def _attempt(self, request: Request, key: object) -> AsyncGenerator[Sampled, None]:
        """Yields one attempt's tokens.

        A separate task reads from the backend, so a slow caller cannot hold up a weight update.
        """
        name = uuid.uuid4().hex
        parts: asyncio.Queue[list[Sampled] | None] = asyncio.Queue()
        wanted = True

        async def read() -> None:
            try:
                async for part in self._backend.attempt(name, request):
                    parts.put_nowait(part)
                    if part and wanted and self._serving.is_set():
                        self._generating.add(key)
                        self._swap.resumed(key)
                    if not wanted:
                        await self._backend.interrupt([name])
            finally:
                del self._attempts[name]
                parts.put_nowait(None)

        task = self._attempts[name] = asyncio.create_task(read())
        try:
            while (part := await parts.get()) is not None:
                for sampled in part:
                    yield sampled
            await task
        finally:
            wanted = False
            if not task.done():
                await self._backend.interrupt([name])

    async def update(self, version: int, tensors: Tensors) -> None:
        whole = {name: tensor async for name, tensor in checked(tensors, self.shapes)}
        async with self._backend.stage(self._layout, whole) as staged:
            start = time.monotonic()
            self._serving.clear()
            self._swap.paused(self._generating)
            while self._attempts:
                running = dict(self._attempts)
                await self._backend.interrupt(running.keys())
                await asyncio.wait(running.values(), timeout=0.1)
            await self._backend.swap(staged)
            self._version = version
            self._serving.set()
            self._swap.switched()
            _log.info("generation paused for %.2f s", time.monotonic() - start)
