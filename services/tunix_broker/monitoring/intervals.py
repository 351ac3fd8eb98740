"""Arithmetic on stretches of time. A list of them is in order, and no two in it overlap."""

import bisect
import heapq
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tunix_common.protos.episode_pb2 import Span
from tunix_common.telemetry.names import CAUSES, Cause, Detail, SpanName

Interval = tuple[float, float]


class Stretch(NamedTuple):
    """An interval with a cause: what was being waited for, and in which episode."""

    start: float
    end: float
    cause: str
    detail: str = ""
    environment: str | None = None
    group: int | None = None
    episode: int | None = None
    """The episode's index in its group."""


def cause_of(span: Span) -> tuple[str, str]:
    """The cause that one of an episode's spans counts under, and the detail."""
    if span.name == SpanName.TOOL:
        return Cause.ENVIRONMENT, Detail.TOOL_PREFIX + span.detail
    return (span.name, span.detail) if span.name in CAUSES else (Cause.OTHER, span.name)


def flatten(spans: Iterable[Span]) -> list[Stretch]:
    """What an episode was doing at each moment. Of overlapping spans, the one begun last counts."""
    waiting = sorted(
        ((span.start, span.end, *cause_of(span)) for span in spans if span.end > span.start),
        reverse=True,
    )
    running: list[tuple[float, float, str, str]] = []
    stretches: list[Stretch] = []
    now = 0.0
    while waiting or running:
        if not running:
            now = waiting[-1][0]
        while waiting and waiting[-1][0] <= now:
            start, end, cause, detail = waiting.pop()
            heapq.heappush(running, (-start, end, cause, detail))
        _, end, cause, detail = running[0]
        if end <= now:
            heapq.heappop(running)
            continue
        until = min(end, waiting[-1][0]) if waiting else end
        stretches.append(Stretch(now, until, cause, detail))
        now = until
    return stretches


def clip(stretches: Sequence[Stretch], start: float, end: float) -> list[Stretch]:
    first = bisect.bisect_right(stretches, start, key=lambda stretch: stretch.end)
    last = bisect.bisect_left(stretches, end, key=lambda stretch: stretch.start)
    return [
        stretch._replace(start=max(stretch.start, start), end=min(stretch.end, end))
        for stretch in stretches[first:last]
        if start < end
    ]


def gaps(start: float, end: float, taken: Iterable[Interval]) -> list[Interval]:
    """The parts of the interval that are not taken. Those may overlap, and come in any order."""
    free = []
    for begins, ends in [*sorted(taken), (end, end)]:
        if start < min(begins, end):
            free.append((start, min(begins, end)))
        start = max(start, ends)
    return free


def explain(idle: Iterable[Interval], *layers: Sequence[Stretch]) -> list[Stretch]:
    """Gives each idle moment the cause of the first layer that covers it, or else `other`."""
    if not layers:
        return [Stretch(start, end, Cause.OTHER) for start, end in idle]
    explained = []
    for start, end in idle:
        covered = clip(layers[0], start, end)
        rest = gaps(start, end, ((stretch.start, stretch.end) for stretch in covered))
        explained += covered + explain(rest, *layers[1:])
    return sorted(explained, key=lambda stretch: stretch.start)


def seconds_by_cause(stretches: Iterable[Stretch]) -> dict[str, float]:
    seconds = dict.fromkeys(CAUSES, 0.0)
    for stretch in stretches:
        seconds[stretch.cause] += stretch.end - stretch.start
    return {cause: round(total, 6) for cause, total in seconds.items()}
