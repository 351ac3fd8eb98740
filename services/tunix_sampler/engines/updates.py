"""What all engines share in taking an update: its stream of tensors, and the cost of its swap."""

import asyncio
import time
from collections.abc import Hashable, Iterable, Mapping

import numpy as np

from tunix_common.weights.pieces import BadWeights
from tunix_sampler.engines.base import Tensors


async def one_by_one(tensors: Mapping[str, np.ndarray]) -> Tensors:
    """A mapping as an update. Each tensor is looked up in a thread, since that may read a file."""
    for name in tensors:
        yield name, await asyncio.to_thread(tensors.__getitem__, name)


async def checked(tensors: Tensors, shapes: Mapping[str, tuple[int, ...]]) -> Tensors:
    """Passes an update on, and raises BadWeights unless it has each of `shapes` exactly once."""
    missing = set(shapes)
    async for name, tensor in tensors:
        if name not in missing:
            raise BadWeights(f"the tensor {name} came twice, or is not the model's")
        if tensor.shape != shapes[name]:
            raise BadWeights(f"the tensor {name} has the shape {tensor.shape}, not {shapes[name]}")
        missing.remove(name)
        yield name, tensor
        del tensor  # The next one may be long in coming.
    if missing:
        raise BadWeights(f"the tensor {min(missing)} is missing")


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
