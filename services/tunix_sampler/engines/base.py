"""What the sampler asks of an inference engine.

Every token comes with its logprob and its version, and that logprob equals a cold engine's at that
version. So an update drops all cached keys and values, and running replies keep their tokens.
"""

from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np


@dataclass(frozen=True)
class Request:
    prompt: np.ndarray  # int32 [length]
    max_tokens: int
    temperature: float
    """0 takes the likeliest token, and reports logprobs at temperature 1."""
    stop_tokens: frozenset[int]
    seed: int


@dataclass
class Chunk:
    """The next part of a reply."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    finish: Literal["stop", "length"] | None = None
    queue_seconds: float = 0
    """With `finish`: how long the request waited for a place."""


class EngineDead(Exception):
    """The engine has failed for good. Its sampler must end, and its replies go on at another."""


class Engine(Protocol):
    shapes: Mapping[str, tuple[int, ...]]
    """The tensors that an update must have."""

    async def start(self) -> None:
        """Loads the run's model as version 0, and compiles."""

    async def run(self) -> None:
        """Serves requests for ever. Raises if the engine dies."""

    def generate(self, request: Request) -> AsyncGenerator[Chunk, None]:
        """Yields the reply, stop token included. Closing the generator cancels it."""

    async def update(self, version: int, tensors: Mapping[str, np.ndarray]) -> None:
        """Swaps in new weights between two decode steps, and returns once they serve.

        If it raises BadWeights, nothing has changed.
        """
