"""Continuous batching: decides which tokens each engine step computes.

Prefill and decode are the same thing here: a step computes slots that lack their keys and values,
each once however many sequences need it. A sequence is admitted only with room for its whole reply,
so none is ever preempted.
"""

import time
from collections import deque
from dataclasses import dataclass, field

import numpy as np

from tunix_common.prefix_tree import Tree, build_tree
from tunix_sampler.engines.base import Chunk, Request
from tunix_sampler.engines.embedded.cache import ROOT, PrefixCache


@dataclass(eq=False)
class Sequence:
    """One request inside the engine: its prompt and its reply so far, as cache slots.

    `slots` has room for the longest allowed reply. The first `length` are filled, and are its
    `path` from the root of the cache's prefix tree.
    """

    request: Request
    length: int = 0
    chunk: Chunk = field(default_factory=Chunk)
    """The tokens that have been sampled and not yet sent to the caller."""
    queue_seconds: float = 0
    cancelled: bool = False

    def __post_init__(self) -> None:
        self.slots = np.empty(len(self.request.prompt) + self.request.max_tokens, np.int32)
        self.random = np.random.default_rng(self.request.seed)
        self.arrived = time.monotonic()

    @property
    def path(self) -> np.ndarray:
        return self.slots[: self.length]


@dataclass(frozen=True)
class StepPlan:
    """What one engine step computes. `Scheduler` makes it and `Runner` executes it."""

    tree: Tree
    """The cache slots that this step attends to, as a prefix tree whose values are slots."""
    nodes: np.ndarray
    """The tree's nodes whose keys and values this step computes."""
    tokens: np.ndarray
    """The token at each of those nodes."""
    sampling: list[Sequence]
    """The sequences that get their next token."""
    last: np.ndarray
    """For each sampling sequence, the index in `nodes` of its last token."""


class Scheduler:
    """Admits waiting sequences in arrival order, and fills each step up to `step_tokens`.

    Sequences with the fewest uncomputed tokens go first, so a long prefill is spread over several
    steps and does not crowd out decoding. The scheduler touches no device.
    """

    def __init__(self, cache_tokens: int, max_sequences: int, step_tokens: int) -> None:
        self.cache = PrefixCache(cache_tokens)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self._max_sequences = max_sequences
        self._step_tokens = step_tokens

    def plan(self) -> StepPlan | None:
        """The next step, or None if no sequence is running."""
        for sequence in [sequence for sequence in self.running if sequence.cancelled]:
            self._retire(sequence)
        self._admit()
        if not self.running:
            return None
        planned = np.zeros(self.cache.size, bool)
        room = self._step_tokens
        paths: list[np.ndarray] = []
        sampling: list[Sequence] = []
        # The last token is computed again even if it is cached, for its logits.
        lacking = {s: max(int(np.sum(~self.cache.computed[s.path])), 1) for s in self.running}
        for sequence in sorted(self.running, key=lacking.__getitem__):
            slots = sequence.path[-lacking[sequence] :]
            slots = slots[~planned[slots]]
            taken = slots[:room]
            if len(taken) == len(slots):
                paths.insert(len(sampling), sequence.path)
                sampling.append(sequence)
            elif len(taken):
                paths.append(sequence.path[: len(taken) - len(slots)])
            planned[taken] = True
            room -= len(taken)
        tree = build_tree(paths)
        nodes = np.flatnonzero(planned[tree.values])
        last = np.searchsorted(nodes, [path[-1] for path in tree.paths[: len(sampling)]])
        return StepPlan(tree, nodes, self.cache.tokens[tree.values[nodes]], sampling, last)

    def record(
        self, plan: StepPlan, tokens: list[int], logprobs: list[float], version: int
    ) -> None:
        """Takes in a step's sampled tokens, and retires the sequences that they finish."""
        self.cache.computed[plan.tree.values[plan.nodes]] = True
        for sequence, token, logprob in zip(plan.sampling, tokens, logprobs, strict=True):
            chunk = sequence.chunk
            chunk.tokens.append(token)
            chunk.logprobs.append(logprob)
            chunk.versions.append(version)
            if token in sequence.request.stop_tokens or sequence.length + 1 == len(sequence.slots):
                chunk.finish = "stop" if token in sequence.request.stop_tokens else "length"
                chunk.queue_seconds = sequence.queue_seconds
                self._retire(sequence)
            else:
                self._extend(sequence, [token])

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self._max_sequences:
            sequence = self.waiting[0]
            if not sequence.cancelled:
                prompt = sequence.request.prompt.tolist()
                promised = sum(len(other.slots) - other.length for other in self.running)
                needed = self.cache.cost(prompt) + sequence.request.max_tokens
                if self.cache.held + promised + needed > self.cache.size:
                    return
                self._extend(sequence, prompt)
                sequence.queue_seconds = time.monotonic() - sequence.arrived
                self.running.append(sequence)
            self.waiting.popleft()

    def _extend(self, sequence: Sequence, tokens: list[int]) -> None:
        slot = int(sequence.slots[sequence.length - 1]) if sequence.length else ROOT
        for token in tokens:
            slot = sequence.slots[sequence.length] = self.cache.hold(slot, token)
            sequence.length += 1

    def _retire(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.cache.release(sequence.path)
