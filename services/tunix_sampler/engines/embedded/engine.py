"""Drives the scheduler and the runner. Requests and new weights enter between two steps."""

import asyncio
import functools
import math
from collections.abc import AsyncGenerator, Callable, Mapping

import jax

from tunix_common.config import RunConfig
from tunix_common.models.compiles import keep_compilations
from tunix_common.models.config import read_model_config
from tunix_common.models.hub import model_folder
from tunix_common.models.placement import sampler_placement
from tunix_common.models.routes import RouteFormat
from tunix_common.runtime.memory import release_freed_memory
from tunix_common.runtime.sharing import Turns
from tunix_sampler.engines.base import Chunk, Request, Tensors
from tunix_sampler.engines.embedded.programs import DeviceWeights
from tunix_sampler.engines.embedded.recurrence.scheduler import RecurrentScheduler
from tunix_sampler.engines.embedded.routes import RouteRecorder
from tunix_sampler.engines.embedded.runner import make_runner
from tunix_sampler.engines.embedded.scheduler import Scheduler, Sequence
from tunix_sampler.engines.staging import Stager
from tunix_sampler.engines.updates import SwapTimer, Updater, update_shapes

# A reply is streamed in chunks, so that losing the sampler loses only its last few tokens.
_CHUNK_TOKENS = 64


class EmbeddedEngine:
    """The default `Engine`, which runs the trainer's own decoder in the sampler's process.

    Each step, `Scheduler` picks the tokens to compute and `Runner` computes them. The step runs in
    a thread, so the event loop keeps taking requests and downloading weights.
    """

    def __init__(self, config: RunConfig, turns: Turns | None = None) -> None:
        """With `turns`, it shares its devices with the trainer, and gets weights through `take`."""
        self._config = config
        self._is_sharing = turns is not None
        self._model = read_model_config(model_folder(config.model))
        self.shapes: Mapping[str, tuple[int, ...]] = update_shapes(config)
        self._version = 0
        self._weights: DeviceWeights
        self._outboxes: dict[Sequence, asyncio.Queue[Chunk]] = {}
        self._between_steps = (turns or Turns()).for_sampler
        self._work = asyncio.Event()
        self._swap_timer = SwapTimer()

    @property
    def swap_seconds(self) -> float:
        return self._swap_timer.seconds

    async def start(self) -> None:
        async with self._between_steps():
            await asyncio.to_thread(self._load)

    def _load(self) -> None:
        keep_compilations()
        folder = model_folder(self._config.model, weights=True)
        placement = sampler_placement(self._config, self._model, jax.local_devices())
        self._runner = make_runner(self._config, self._model, placement)
        size, routes = self._runner.cache_size, RouteFormat.of(self._model)
        scheduler = RecurrentScheduler if self._model.linear else Scheduler
        self._scheduler = scheduler(size, self._runner.step_tokens)
        self._routes = RouteRecorder(size, routes) if routes else None
        room = 0 if self._is_sharing else math.inf
        self._stager = Stager(
            self._runner.recipes, folder, placement.dtype, self._config.train.lora, room
        )
        self._stager.load({})
        self._updater = Updater(self.shapes, self._stager, self._swap)
        self._weights = DeviceWeights.of(self._stager.arrays)
        self._runner.warm_up(self._weights)
        release_freed_memory()

    async def run(self) -> None:
        while await self._work.wait():
            async with self._between_steps():
                await self._step()

    async def _step(self) -> None:
        plan = self._scheduler.plan()
        if plan is None:
            self._work.clear()
            return
        tokens, logprobs, routes = await asyncio.to_thread(self._runner.run, self._weights, plan)
        if self._routes:
            self._routes.record(plan, routes)
        self._scheduler.record(plan, tokens, logprobs, self._version)
        for sequence in plan.sampling:
            self._swap_timer.resumed(sequence)
            chunk = sequence.chunk
            if not sequence.cancelled and (chunk.finish or len(chunk.tokens) == _CHUNK_TOKENS):
                chunk.routes = sequence.take_routes()
                self._outboxes[sequence].put_nowait(chunk)
                sequence.chunk = Chunk()

    async def generate(self, request: Request) -> AsyncGenerator[Chunk, None]:
        sequence, limit = Sequence(request), self._config.rollout.max_episode_tokens
        if sequence.longest > limit:
            raise ValueError(f"{sequence.longest} tokens exceed max_episode_tokens ({limit}).")
        outbox = self._outboxes[sequence] = asyncio.Queue()
        self._scheduler.waiting.append(sequence)
        self._work.set()
        try:
            while not (chunk := await outbox.get()).finish:
                yield chunk
            yield chunk
        finally:
            sequence.cancelled = True
            self._swap_timer.resumed(sequence)
            del self._outboxes[sequence]

    async def update(self, version: int, tensors: Tensors) -> None:
        await self._updater.update(version, tensors)
        await asyncio.to_thread(release_freed_memory)

    async def take(self, version: int, tensors: Mapping[str, jax.Array]) -> None:
        """Switches to weights that are on the devices already. Call it in the sampler's turn."""
        await self._switch(version, functools.partial(self._stager.rebuild_from, tensors))
        await asyncio.to_thread(release_freed_memory)

    async def _swap(self, version: int) -> None:
        async with self._between_steps():
            await self._switch(version, self._stager.swap)

    async def _switch(self, version: int, replace_arrays: Callable[[], None]) -> None:
        self._swap_timer.paused(s for s in self._scheduler.running if not s.cancelled)
        await asyncio.to_thread(replace_arrays)
        self._weights, self._version = DeviceWeights.of(self._stager.arrays), version
        self._scheduler.invalidate()
        self._swap_timer.switched()
