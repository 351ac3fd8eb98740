"""The sampler's gRPC service. It reports ready only once it holds the published weights."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator
from typing import Protocol

import grpc
import numpy as np

from tunix_common.config import RunConfig
from tunix_common.models.config import read_model_config
from tunix_common.models.hub import model_folder
from tunix_common.models.routes import replayed_routes
from tunix_common.protos import sampler_pb2, sampler_pb2_grpc
from tunix_common.protos.sampler_pb2 import GenerateRequest, GenerateResponse
from tunix_common.rpc.arrays import INT, pack_floats, pack_ints, unpack_ints
from tunix_common.rpc.server import Server
from tunix_common.runtime.sharing import SharedDevices
from tunix_common.telemetry import recorder
from tunix_common.telemetry.names import Cause, Gauge, SpanName
from tunix_sampler.engines.base import Engine, EngineDead, Request
from tunix_sampler.engines.registry import make_engine
from tunix_sampler.engines.watchdog import WatchedEngine
from tunix_sampler.weights.follower import WeightFollower
from tunix_sampler.weights.pacing import Pacing

_FINISH = {
    None: GenerateResponse.FINISH_UNSPECIFIED,
    "stop": GenerateResponse.FINISH_STOP,
    "length": GenerateResponse.FINISH_LENGTH,
}


class Sampler(sampler_pb2_grpc.SamplerServiceServicer):
    """Serves `Generate`, on which a rollout worker asks for the replies of one episode.

    A stream remembers its last prompt and reply. Each request says how many of those tokens to
    `keep`, and sends only the new ones. It waits until the engine has the request's `min_version`.
    """

    def __init__(self, config: RunConfig, engine: Engine, pacing: Pacing) -> None:
        self._max_tokens = config.rollout.max_episode_tokens
        model = read_model_config(model_folder(config.model))
        self._vocabulary, self._routes = model.vocabulary, replayed_routes(config, model)
        self._engine = engine
        self._pacing = pacing
        self.accepting = False
        recorder.gauge(Gauge.OPEN_REQUESTS, lambda: pacing.open_requests)

    async def Generate(
        self, requests: AsyncIterator[GenerateRequest], context: grpc.aio.ServicerContext
    ) -> None:
        known = np.zeros(0, INT)
        async for request in requests:
            if not self.accepting:
                await context.abort(grpc.StatusCode.UNAVAILABLE, "This sampler takes no work now.")
            if fault := self._find_fault(request, len(known)):
                await context.abort(grpc.StatusCode.INVALID_ARGUMENT, fault)
            prompt = np.concatenate([known[: request.keep], unpack_ints(request.tokens)])
            self._pacing.open_requests += 1
            try:
                known = np.concatenate([prompt, await self._reply(request, prompt, context)])
            except EngineDead as error:
                await context.abort(grpc.StatusCode.UNAVAILABLE, f"The engine has died: {error}.")
            finally:
                self._pacing.open_requests -= 1

    async def _reply(
        self, request: GenerateRequest, prompt: np.ndarray, context: grpc.aio.ServicerContext
    ) -> np.ndarray:
        """Streams one reply to the caller, and returns its tokens."""
        start = time.monotonic()
        await self._pacing.reach(request.min_version)
        waited = time.monotonic() - start
        stops = frozenset(request.stop_tokens)
        wants_routes = self._routes is not None and request.HasField("routes_from")
        chunks = self._engine.generate(
            Request(
                prompt,
                request.max_tokens,
                request.temperature,
                stops,
                request.seed,
                top_p=request.top_p or 1.0,
                top_k=request.top_k if request.top_k < self._vocabulary else 0,
                routes_from=request.routes_from if wants_routes else None,
            )
        )
        reply: list[int] = []
        with recorder.shared_span(SpanName.GENERATE):
            async with contextlib.aclosing(chunks):
                async for chunk in chunks:
                    reply += chunk.tokens
                    response = GenerateResponse(
                        tokens=pack_ints(chunk.tokens),
                        logprobs=pack_floats(chunk.logprobs),
                        versions=pack_ints(chunk.versions),
                        finish=_FINISH[chunk.finish],
                        weights_seconds=waited,
                        queue_seconds=chunk.queue_seconds,
                    )
                    if self._routes and chunk.routes is not None:
                        response.routes = self._routes.pack(chunk.routes)
                        response.routed = len(chunk.routes)
                    await context.write(response)
        recorder.count("sampled_tokens", len(reply))
        return np.array(reply, INT)

    def _find_fault(self, request: GenerateRequest, known: int) -> str | None:
        """Why the request is invalid, or None. `known` is how many tokens the stream remembers."""
        if len(request.tokens) % INT.itemsize or not 0 <= request.keep <= known:
            return "`tokens` is not an int32 array, or `keep` is outside the stream's context."
        tokens = unpack_ints(request.tokens)
        length = request.keep + len(tokens)
        if not 0 < length < length + request.max_tokens <= self._max_tokens:
            return (
                f"A prompt of {length} tokens and a reply of {request.max_tokens} must each have "
                f"one, and together fit max_episode_tokens ({self._max_tokens})."
            )
        if np.any((tokens < 0) | (tokens >= self._vocabulary)):
            return f"A token id is outside the vocabulary of {self._vocabulary}."
        if not 0 <= request.temperature < math.inf:
            return "The temperature must be finite and not negative."
        if not 0 <= request.top_p <= 1 or request.top_k < 0:
            return "`top_p` must be from 0 to 1, and `top_k` not negative."
        if not 0 <= request.routes_from <= length:
            return "`routes_from` is outside the prompt."
        return None


class Follower(Protocol):
    """Brings the trainer's versions into an engine: over the network, or on shared devices."""

    pacing: Pacing
    joined: asyncio.Event

    async def run(self) -> None: ...


async def serve(config: RunConfig, server: Server, shared: SharedDevices | None = None) -> None:
    """With `shared`, the trainer runs in this process too."""
    if shared is None:
        return await serve_engine(config, server, make_engine(config))
    from tunix_sampler.engines.embedded.engine import EmbeddedEngine
    from tunix_sampler.weights.in_place import InPlaceFollower

    engine = EmbeddedEngine(config, shared.turns)
    follower = InPlaceFollower(config, engine, shared)
    await _serve(config, server, WatchedEngine(engine, config), follower)


async def serve_engine(config: RunConfig, server: Server, engine: Engine) -> None:
    """Serves an engine that fetches its weights from the trainer, or from other samplers."""
    engine = WatchedEngine(engine, config)
    follower = WeightFollower(config, engine, server.address)
    follower.add_to(server)
    await _serve(config, server, engine, follower)


async def _serve(config: RunConfig, server: Server, engine: Engine, follower: Follower) -> None:
    """Serves until the sampler is told to stop.

    If the engine dies, this raises. The server then stops, which fails its open calls and its
    liveness check.
    """
    sampler = Sampler(config, engine, follower.pacing)
    server.add(
        sampler, sampler_pb2_grpc.add_SamplerServiceServicer_to_server, sampler_pb2.DESCRIPTOR
    )

    async def work() -> None:
        with recorder.span(Cause.COMPILE, "engine start"):
            await engine.start()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(engine.run())
            # A run of no steps only evaluates the model, and has no trainer.
            if config.train.steps != 0:
                tasks.create_task(follower.run())
                await follower.joined.wait()
            if not server.draining.is_set():
                sampler.accepting = True
                await server.set_ready(True)

    async def drain() -> None:
        await server.draining.wait()
        sampler.accepting = False
        await server.drained(lambda: not follower.pacing.open_requests)

    async with server.running():
        await server.run(work(), drain())
