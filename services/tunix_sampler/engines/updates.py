"""How every engine takes an update: it stages the tensors as they arrive, and then swaps."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Coroutine, Hashable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import numpy as np

from tunix_common.config import RunConfig
from tunix_common.models.adapters import adapter_shapes
from tunix_common.models.config import read_model_config
from tunix_common.models.hub import model_folder
from tunix_common.models.tensors import tensor_shapes
from tunix_common.weights.pieces import BadWeights
from tunix_sampler.engines.base import EngineDead, Tensors

STAGING_THREADS = 4
# If the devices hang, discarding does too, and the sampler must still be able to exit.
_DISCARD_SECONDS = 10


class Staging(Protocol):
    """Where an update's tensors go: a `Stager`, in this process or in the engine's. Both calls block."""

    def stage(self, number: int, name: str, tensor: np.ndarray) -> None: ...

    def discard(self, number: int) -> None: ...


def update_shapes(config: RunConfig) -> dict[str, tuple[int, ...]]:
    """The tensors of this run's updates: with LoRA the adapter's, and otherwise the model's."""
    shapes = tensor_shapes(read_model_config(model_folder(config.model)))
    return adapter_shapes(config.train.lora, shapes) if config.train.lora else shapes


async def one_by_one(tensors: Mapping[str, np.ndarray]) -> Tensors:
    """A mapping as an update. Each tensor is looked up in a thread, since that may read a file."""
    for name in tensors:
        yield name, await asyncio.to_thread(tensors.__getitem__, name)


class Updater:
    """Carries out an engine's `update`, one call at a time, given its `Staging` and its swap."""

    def __init__(
        self,
        shapes: Mapping[str, tuple[int, ...]],
        staging: Staging,
        swap: Callable[[int], Coroutine[None, None, None]],
    ) -> None:
        self._shapes = shapes
        self._staging = staging
        self._swap = swap
        self._threads = ThreadPoolExecutor(STAGING_THREADS, "staging")
        self._number = 0
        self._swapping: asyncio.Task[None] | None = None

    async def update(self, version: int, tensors: Tensors) -> None:
        if self._swapping:
            await asyncio.shield(self._swapping)
        self._number += 1
        try:
            await self._stage(tensors)
        except BaseException:
            await self._discard()
            raise
        # Half a swap would leave the engine paused, or with the weights of two versions.
        self._swapping = asyncio.create_task(self._swap(version))
        await asyncio.shield(self._swapping)

    async def _stage(self, tensors: Tensors) -> None:
        missing = set(self._shapes)
        running: set[asyncio.Future[None]] = set()

        async def wait_until_at_most(count: int) -> None:
            while len(running) > count:
                done, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                running.difference_update(done)
                await asyncio.gather(*done)

        try:
            async for name, tensor in tensors:
                self._check(name, tensor, missing)
                missing.remove(name)
                running.add(self._in_thread(self._staging.stage, self._number, name, tensor))
                del tensor  # The next one may be long in coming.
                await wait_until_at_most(STAGING_THREADS - 1)
            await wait_until_at_most(0)
        finally:
            for call in running:
                call.cancel()
        if missing:
            raise BadWeights(f"the tensor {min(missing)} is missing")

    def _check(self, name: str, tensor: np.ndarray, missing: set[str]) -> None:
        if name not in missing:
            raise BadWeights(f"the tensor {name} came twice, or is not the model's")
        if tensor.shape != (shape := self._shapes[name]):
            raise BadWeights(f"the tensor {name} has the shape {tensor.shape}, not {shape}")

    async def _discard(self) -> None:
        discarding = self._in_thread(self._staging.discard, self._number)
        with contextlib.suppress(TimeoutError, EngineDead):
            await asyncio.wait_for(discarding, _DISCARD_SECONDS)

    def _in_thread(self, call: Callable[..., None], *arguments: object) -> asyncio.Future[None]:
        return asyncio.wrap_future(self._threads.submit(call, *arguments))


class SwapTimer:
    """Times the latest swap, from its pause until every reply that it interrupted has resumed.

    A swap drops the KV cache, so most of its cost is in prefilling those replies again.
    """

    def __init__(self) -> None:
        self._start = self._end = 0.0
        self._awaited: set[Hashable] = set()

    @property
    def seconds(self) -> float:
        return (time.monotonic() if self._awaited else self._end) - self._start

    def paused(self, replies: Iterable[Hashable]) -> None:
        self._start = time.monotonic()
        self._awaited = {self, *replies}

    def switched(self) -> None:
        """The new weights serve."""
        self.resumed(self)

    def resumed(self, reply: Hashable) -> None:
        """A reply has got a token from the new weights, or has ended."""
        if reply in self._awaited:
            self._awaited.remove(reply)
            self._end = time.monotonic()
