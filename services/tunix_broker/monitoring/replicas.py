"""What the broker remembers of one replica's reports."""

import math
from collections import deque
from collections.abc import Sequence
from typing import Any

from tunix_broker.monitoring.intervals import Interval, Stretch, clip, explain, gaps
from tunix_common.protos.telemetry_pb2 import ReportRequest
from tunix_common.telemetry.names import Cause, SpanName

_MAX_INTERVALS = 10_000
_MEMORY_SECONDS = 20
_SAMPLER_SPANS = (SpanName.GENERATE, Cause.COMPILE, SpanName.WEIGHTS_LOAD)


class RecentMean:
    """A mean over time, in which the last half minute counts most."""

    def __init__(self) -> None:
        self._sum = self._seconds = 0.0

    def add(self, value: float, seconds: float) -> None:
        kept = math.exp(-seconds / _MEMORY_SECONDS)
        self._sum = self._sum * kept + value * seconds
        self._seconds = self._seconds * kept + seconds

    @property
    def value(self) -> float:
        return self._sum / self._seconds if self._seconds else 0.0


class ReplicaHistory:
    """A replica's latest report, its recent CPU use, and for a sampler the spans not yet counted."""

    def __init__(self, report: ReportRequest) -> None:
        self.report = report
        self.cpu = RecentMean()
        self.accounted = min([report.time, *(span.start for span in report.spans)])
        """A sampler's time up to here is in some step's figures."""
        self._intervals: dict[str, deque[Interval]] = {
            name: deque(maxlen=_MAX_INTERVALS) for name in _SAMPLER_SPANS
        }

    def hear(self, report: ReportRequest) -> None:
        seconds = report.time - self.report.time
        used = report.counters.get("cpu_seconds", 0) - self.report.counters.get("cpu_seconds", 0)
        if seconds > 0 and used >= 0:
            self.cpu.add(used / seconds, seconds)
        self.report = report
        if report.service == "sampler":
            for span in report.spans:
                if span.name in self._intervals:
                    self._intervals[span.name].append((span.start, span.end or report.time))

    def during(self, name: str, cause: str) -> list[Stretch]:
        """When a sampler was in spans of this name, since its time was last accounted for."""
        start, end = self.accounted, self.report.time
        outside = gaps(start, end, self._intervals[name])
        return [Stretch(*interval, cause) for interval in gaps(start, end, outside)]

    def account(self, path: Sequence[Stretch], until: float) -> tuple[float, list[Stretch]]:
        """Moves on to `until`. Returns the seconds that passed, and the idle stretches in them."""
        start, end = self.accounted, max(min(until, self.report.time), self.accounted)
        idle = explain(
            gaps(start, end, self._intervals[SpanName.GENERATE]),
            self.during(Cause.COMPILE, Cause.COMPILE),
            self.during(SpanName.WEIGHTS_LOAD, Cause.WEIGHTS),
            clip(path, start, end),
        )
        self.accounted = end
        for intervals in self._intervals.values():
            while intervals and intervals[0][1] <= end:
                intervals.popleft()
        return end - start, idle

    def describe(self) -> dict[str, Any]:
        report = self.report
        return {
            "service": report.service,
            "environment": report.environment or None,
            "replica": report.replica,
            "address": report.address,
            "metrics_address": report.metrics_address or None,
            "seen": report.time,
            "clock_offset": report.clock_offset,
            "cpu": round(self.cpu.value, 3),
            "doing": sorted({span.name for span in report.spans if not span.end}),
            "gauges": dict(report.gauges),
            "dropped_spans": int(report.counters.get("dropped_spans", 0)),
        }
