"""Continuous batching: decides which tokens each engine step computes.

Prefill and decode are the same thing here: a step computes tokens that lack their keys and values,
each once however many sequences need it. A sequence is admitted only with room for its whole reply,
so none is ever preempted.

The devices wait while a step is planned, so the work for each running sequence must not grow with
its length.
"""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter

import numpy as np

from tunix_sampler.engines.base import Chunk, Request
from tunix_sampler.engines.embedded.cache import Page, Path, PrefixCache
from tunix_sampler.engines.embedded.cache_shape import CacheSize


class Sequence:
    """One request inside the engine: its prompt and its reply so far."""

    path: Path
    """Its tokens and their place in the cache, from its admission on."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.longest = len(request.prompt) + request.max_tokens
        self.chunk = Chunk()
        """The tokens that have been sampled and not yet sent to the caller."""
        self.cancelled = False
        self.arrived = time.monotonic()
        self.queue_seconds = 0.0
        random = np.random.default_rng(request.seed)
        uniforms = (1 - random.random(2 * request.max_tokens)).astype(np.float32)
        self.uniforms: Iterator[float] = iter(uniforms.data)
        """Two random numbers for each token of the reply."""
        self.routed = request.routes_from
        """If it wants its routes through the experts, the position up to which they are collected."""
        self.routes: list[np.ndarray] = []
        """Those that have not yet been sent to the caller."""

    def take_routes(self) -> np.ndarray | None:
        parts, self.routes = self.routes, []
        return np.concatenate(parts) if parts else None


@dataclass(frozen=True)
class Rows:
    """A step's tokens, as rows that lie end to end. A row is a stretch of one sequence.

    A row that decodes has one token. Each token attends to its sequence up to itself, which may
    include tokens that another row computes in the same step.
    """

    tokens: np.ndarray  # [tokens]
    counts: np.ndarray  # [rows], how many tokens each has
    ends: np.ndarray  # [rows], the position after each one's last token
    tables: np.ndarray  # [rows, sequence pages], each one's page table
    states: np.ndarray | None = (
        None  # [rows, 2], the slots of linear attention's state before and after
    )

    @cached_property
    def offsets(self) -> np.ndarray:
        """The index of each row's first token, and then the number of tokens."""
        return np.append(0, np.cumsum(self.counts))

    @cached_property
    def owners(self) -> np.ndarray:
        """Each token's row."""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    @cached_property
    def positions(self) -> np.ndarray:
        """Each token's position in its sequence."""
        return np.arange(len(self.tokens)) + np.repeat(self.ends - self.offsets[1:], self.counts)

    def slots(self, page_size: int) -> np.ndarray:
        """Each token's place in the cache, counted in tokens from the start of page 0."""
        depths, places = np.divmod(self.positions, page_size)
        return self.tables[self.owners, depths] * page_size + places


@dataclass(frozen=True)
class StepPlan:
    """What one engine step computes. `Scheduler` makes it and `Runner` executes it."""

    copies: list[tuple[int, int]]
    """The pages to copy before anything else, as source and target."""
    rows: Rows
    sampling: list[Sequence]
    """The sequences that get their next token."""
    sampled_rows: list[int]
    """For each of those, the row that ends in its last token."""


class Scheduler:
    """Admits waiting sequences in arrival order, and fills each step up to `step_tokens`.

    Sequences with the fewest uncomputed tokens go first, so a long prefill is spread over several
    steps and does not crowd out decoding. The scheduler touches no device.
    """

    def __init__(self, size: CacheSize, step_tokens: int) -> None:
        self.cache = PrefixCache(size)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self._size = size
        self._step_tokens = step_tokens

    def plan(self) -> StepPlan | None:
        """The next step, or None if no sequence is running. The step must then be run."""
        for sequence in [sequence for sequence in self.running if sequence.cancelled]:
            self._retire(sequence)
        self._admit()
        if not self.running:
            return None
        return self._fill_step(self.cache.take_copies(self._size.copies))

    def invalidate(self) -> None:
        """Forgets all that was computed, because the weights have changed."""
        self.cache.invalidate()

    def _fill_step(self, copies: list[tuple[int, int]]) -> StepPlan:
        tokens: list[int] = []
        ends: list[int] = []
        counts, tables, sampling, sampled_rows = [], [], [], []
        # Sequences that end at the same place of the same page are equal, and share a row.
        row_ending_at: dict[tuple[Page, int], int] = {}
        lacking = [len(s.path.tokens) - self.cache.first_lacking(s.path) for s in self.running]
        for count, sequence in sorted(zip(lacking, self.running, strict=True), key=itemgetter(0)):
            path = sequence.path
            length = len(path.tokens)
            ending = path.pages[-1], length
            row = row_ending_at.get(ending)
            if row is None and (room := self._step_tokens - len(tokens)):
                start, end = length - 1, length
                if count > 1:
                    # An earlier row of this step may have taken on a part of it.
                    start = self.cache.first_lacking(path)
                    end = min(length, start + room)
                if end == length:
                    row = row_ending_at[ending] = len(ends)
                self.cache.mark_computed(path, start, end)
                tokens += path.tokens[start:end]
                counts.append(end - start)
                ends.append(end)
                tables.append(path.table)
            if row is not None:
                sampling.append(sequence)
                sampled_rows.append(row)
        rows = Rows(np.array(tokens), np.array(counts), np.array(ends), np.array(tables))
        return StepPlan(copies, rows, sampling, sampled_rows)

    def record(
        self, plan: StepPlan, tokens: list[int], logprobs: list[float], version: int
    ) -> None:
        """Takes in a step's sampled tokens, and retires the sequences that they finish."""
        for sequence, token, logprob in zip(plan.sampling, tokens, logprobs, strict=True):
            chunk, stops = sequence.chunk, token in sequence.request.stop_tokens
            chunk.tokens.append(token)
            chunk.logprobs.append(logprob)
            chunk.versions.append(version)
            if stops or len(sequence.path.tokens) + 1 == sequence.longest:
                chunk.finish = "stop" if stops else "length"
                chunk.queue_seconds = sequence.queue_seconds
                self._retire(sequence)
            else:
                self.cache.append(sequence.path, token)

    def _admit(self) -> None:
        if not self.waiting or len(self.running) == self._size.sequences:
            return
        page_size = self._size.page_size
        promised = sum(map(self._pages_to_come, self.running))
        while self.waiting and len(self.running) < self._size.sequences:
            sequence = self.waiting[0]
            if not sequence.cancelled:
                prompt = sequence.request.prompt.tolist()
                needed = -(-sequence.longest // page_size) - self.cache.shared_pages(prompt)
                if promised + needed > self.cache.available:
                    break
                sequence.path = self.cache.hold(prompt)
                sequence.queue_seconds = time.monotonic() - sequence.arrived
                self.running.append(sequence)
                promised += self._pages_to_come(sequence)
            self.waiting.popleft()
        # With a common prefix side by side, plain attention reads it once for several rows.
        self.running.sort(key=lambda sequence: sequence.path.table.tobytes())

    def _pages_to_come(self, sequence: Sequence) -> int:
        """The most that it may still take. A page that it has not filled counts, as it may fork."""
        page_size = self._size.page_size
        return -(-sequence.longest // page_size) - len(sequence.path.tokens) // page_size

    def _retire(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.cache.release(sequence.path)
