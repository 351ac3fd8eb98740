"""Records a service's spans, counters and gauges, in microseconds and without blocking or raising.

The functions here write to the recorder of the service in whose task or thread they run. Nothing in
a recorder grows without bound: when nobody takes its spans, the oldest are dropped and counted.
"""

import contextlib
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

from tunix_common.protos.episode_pb2 import Span
from tunix_common.telemetry.timeline import Timeline

_MAX_SPANS = 10_000


class Recorder:
    """One service's telemetry, held in memory for `Reporter` and Prometheus to read.

    Code writes to it through this module's functions, such as `span`, `count` and `gauge`. They
    find it in the context variable `current`, so several services can share a process in tests.
    """

    def __init__(self) -> None:
        self.ended: deque[Span] = deque(maxlen=_MAX_SPANS)
        self.open: dict[int, Span] = {}
        self.counters: Counter[str] = Counter()
        self.span_seconds: dict[str, float] = {}
        self.gauges: dict[str, Callable[[], float | None]] = {}
        self.episodes: dict[tuple[int, int], Timeline] = {}
        self.clock_offset = 0.0
        """The broker's clock minus this process's."""
        self.annotate: Callable[[str, str], Any] | None = None
        """While a profiler runs: makes the context manager that shows a span in its capture."""
        self.shared: dict[str, tuple[int, contextlib.ExitStack]] = {}
        self.collectors: list[Any] = []
        """Further sources of Prometheus metrics, each with a `collect` method."""
        self.report_soon: Callable[[], object] = lambda: None

    def add(self, span: Span) -> None:
        if len(self.ended) == _MAX_SPANS:
            self.counters["dropped_spans"] += 1
        self.ended.append(span)
        self.span_seconds[span.name] = self.span_seconds.get(span.name, 0) + span.end - span.start
        # A run ends right after its last checkpoint, before the next report is due.
        if span.name == "checkpoint_write":
            self.report_soon()

    def read_gauges(self) -> dict[str, float]:
        values = {}
        for name, read in list(self.gauges.items()):
            with contextlib.suppress(Exception):
                if (value := read()) is not None and math.isfinite(value):
                    values[name] = float(value)
        return values


current: ContextVar[Recorder] = ContextVar("recorder", default=Recorder())  # noqa: B039


@contextlib.contextmanager
def span(name: str, detail: object = "") -> Iterator[Span]:
    """Records the block as a span."""
    recorder = current.get()
    entry = Span(name=name, start=time.time(), detail=str(detail))
    recorder.open[id(entry)] = entry
    try:
        with (recorder.annotate or _no_annotation)(name, entry.detail):
            yield entry
    finally:
        del recorder.open[id(entry)]
        entry.end = time.time()
        recorder.add(entry)


def _no_annotation(name: str, detail: str) -> contextlib.nullcontext[None]:
    return contextlib.nullcontext()


@contextlib.contextmanager
def shared_span(name: str) -> Iterator[None]:
    """Records one span for as long as any task of the event loop is in such a block."""
    shared = current.get().shared
    users, stack = shared.get(name) or (0, contextlib.ExitStack())
    if not users:
        stack.enter_context(span(name))
    shared[name] = users + 1, stack
    try:
        yield
    finally:
        users, stack = shared.pop(name)
        if users > 1:
            shared[name] = users - 1, stack
        else:
            stack.close()


def count(name: str, amount: int = 1) -> None:
    current.get().counters[name] += amount


def gauge(name: str, read: Callable[[], float | None]) -> None:
    """Registers a gauge. `read` is called at each report or scrape, and None means unknown."""
    current.get().gauges[name] = read


@contextlib.contextmanager
def episode(group: int, index: int) -> Iterator[Timeline]:
    """A new timeline, which `tunixctl status` can see for as long as the block runs."""
    episodes = current.get().episodes
    timeline = episodes[group, index] = Timeline()
    try:
        yield timeline
    finally:
        if episodes.get((group, index)) is timeline:
            del episodes[group, index]


def to_broker_clock(spans: Iterable[Span]) -> None:
    """Shifts spans that were timed in this process to the broker's clock, in place."""
    offset = current.get().clock_offset
    for entry in spans:
        entry.start += offset
        if entry.end:  # An open span has no end yet.
            entry.end += offset
