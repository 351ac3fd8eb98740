"""What the sampler asks of an inference engine.

Every token comes with its logprob and the version of the weights that sampled it. That logprob must
equal what a freshly started engine would compute at that version. So a weight update drops the whole
KV cache. Replies in progress keep the tokens that they have, and continue under the new weights.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np

Tensors = AsyncIterator[tuple[str, np.ndarray]]
"""One version of the weights: whole tensors under Hugging Face's names, in any order."""


@dataclass(frozen=True)
class Request:
    """One reply to generate, in token ids. Engines never see text."""

    prompt: np.ndarray  # int32 [length]
    max_tokens: int
    temperature: float
    """0 takes the likeliest token, and reports logprobs at temperature 1."""
    stop_tokens: frozenset[int]
    seed: int
    top_p: float = 1.0
    top_k: int = 0
    """0 keeps every token. It applies after the temperature, and before `top_p`. With either, the
    logprobs may be from before or after, so the reply must not be trained."""
    routes_from: int | None = None
    """Asks a mixture of experts for the routes of the prompt and the reply, from this position on."""


@dataclass
class Chunk:
    """The next few tokens of a reply, each with its logprob and the version that sampled it.

    Only a reply's last chunk has `finish`.
    """

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    finish: Literal["stop", "length"] | None = None
    queue_seconds: float = 0
    """Set with `finish`: how long the request waited before the engine worked on it."""
    routes: np.ndarray | None = None
    """[tokens, layers with experts, experts per token], going on from the earlier chunks' routes.

    By the reply's end they reach up to its last token, which has not passed through the model. A
    position keeps the route of the request's first pass over it. -1 marks one that is not known.
    """


class EngineDead(Exception):
    """The engine has failed for good. The sampler exits, and its replies continue on another."""


class Engine(Protocol):
    """An inference engine, as the sampler drives it. `registry.make_engine` builds one.

    The sampler awaits `start`, and then keeps `run` going as a task. Meanwhile it calls `generate`
    for many requests at once, and `update` for each new version.
    """

    shapes: Mapping[str, tuple[int, ...]]
    """The tensors that an update must have: with LoRA, the adapter's."""

    @property
    def swap_seconds(self) -> float:
        """What the latest swap cost: from its pause until the interrupted replies had all resumed.

        That includes prefilling them again, and it grows until the last one has resumed.
        """

    async def start(self) -> None:
        """Loads the run's model as version 0, and compiles."""

    async def run(self) -> None:
        """Serves requests for ever. Raises if the engine dies."""

    def generate(self, request: Request) -> AsyncGenerator[Chunk, None]:
        """Yields the reply, stop token included. Closing the generator cancels it."""

    async def update(self, version: int, tensors: Tensors) -> None:
        """Stages each tensor while it serves, and swaps once they end. Returns when they serve.

        The arrays are only read, and are not kept. If `tensors` raises, the call is cancelled, or
        it raises BadWeights, then nothing has changed and what was staged is freed. Only a swap
        that has already begun goes through in spite of a cancellation.
        """
