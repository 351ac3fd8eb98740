"""Keeps the replicas' reports, and works out where each step's time went.

Every idle second gets exactly one cause, so busy and idle time add up to the wall clock.
"""

import json
import logging
import math
from collections import Counter, deque
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from tunix_broker.metrics.steps import environment_figures, episode_figures
from tunix_broker.monitoring.critical_path import critical_path
from tunix_broker.monitoring.intervals import Stretch, clip, explain, gaps, seconds_by_cause
from tunix_broker.monitoring.replicas import ReplicaHistory
from tunix_broker.store.run_store import RunStore
from tunix_broker.store.span_store import StoredSpan
from tunix_common.config import RunConfig
from tunix_common.protos.broker_pb2 import StepApplied
from tunix_common.protos.episode_pb2 import Span
from tunix_common.protos.telemetry_pb2 import ReportRequest
from tunix_common.telemetry.names import CAUSES, Cause, Detail, Gauge

_MAX_UNSAVED = 50_000
_MAX_PATH = 10_000
_NAMED_WAITS = 3
# One trainer's steps follow each other with no gap, but for corrections of its clock.
_LEAST_OUTAGE_SECONDS = 1
_log = logging.getLogger(__name__)


class Monitor:
    """Hears every replica's telemetry, and adds the causes of idle time to each step's metrics."""

    def __init__(self, config: RunConfig, store: RunStore) -> None:
        self._config = config
        self._store = store
        self.replicas: dict[str, ReplicaHistory] = {}
        self.unsaved: deque[StoredSpan] = deque(maxlen=_MAX_UNSAVED)
        self._path: list[Stretch] = []
        """The recent critical path, kept until every sampler's idle time is matched to it."""
        self._last_step_end = math.inf

    def hear(self, report: ReportRequest) -> None:
        numbers = [report.time, report.clock_offset, *report.gauges.values()]
        numbers += [*report.counters.values(), *(s.start + s.end for s in report.spans)]
        numbers += [e.start + e.doing.start for e in report.episodes]
        if not all(map(math.isfinite, numbers)):
            return
        if report.replica not in self.replicas:
            self.replicas[report.replica] = ReplicaHistory(report)
        self.replicas[report.replica].hear(report)
        self.unsaved.extend(
            StoredSpan(report.service, report.replica, span.name, span.start, span.end, span.detail)
            for span in report.spans
            if span.end
        )

    def forget_silent(self, since: float) -> None:
        self.replicas = {name: r for name, r in self.replicas.items() if r.report.time > since}

    def of(self, service: str) -> list[ReplicaHistory]:
        return [replica for replica in self.replicas.values() if replica.report.service == service]

    def step_figures(self, applied: StepApplied) -> dict[str, Any]:
        """What the step's line in metrics.jsonl gains. A fault here costs only these figures."""
        try:
            figures = self._step_figures(applied) if self._config.telemetry.enabled else {}
            json.dumps(figures, allow_nan=False)  # Strict readers would refuse the whole line.
            return figures
        except Exception:
            _log.exception("step %d goes without its telemetry", applied.step)
            return {}

    def _step_figures(self, applied: StepApplied) -> dict[str, Any]:
        store, step = self._store, applied.step
        reports = store.reports
        opened, closed = reports.closed_at(step - 1), reports.closed_at(step)
        self._path = self._path[-_MAX_PATH:] + critical_path(store, step, opened, closed)
        seconds, idle = self._trainer_time(applied.spans)
        samplers = self._sampler_time(closed)
        accounted = min((sampler.accounted for sampler in self.of("sampler")), default=closed)
        self._path = clip(self._path, accounted, closed)

        trained = reports.trained_episodes(step)
        generated = reports.generated_since(reports.published_at(step - 1))
        tokens = reports.micro_batch_totals(step)["tokens"]
        # Of a trainer's several hosts, only the first reports its FLOPs.
        first_hosts = [r for r in self.of("trainer") if Gauge.FLOPS_PER_TOKEN in r.report.gauges]
        trainer = max(first_hosts or self.of("trainer"), key=lambda r: r.report.time, default=None)
        gauges = dict(trainer.report.gauges) if trainer else {}
        if trainer:
            self._keep(trainer, idle)

        def rate(amount: float) -> float | None:
            return amount / seconds if seconds else None

        peak, flops = gauges.get(Gauge.PEAK_FLOPS), gauges.get(Gauge.FLOPS_PER_TOKEN)
        # A new trainer's own figure leaves out the time since the last one was lost.
        waited = sum(stretch.end - stretch.start for stretch in idle)
        busy = {"trainer_busy": max(1 - waited / seconds, 0)} if seconds else {}
        return busy | {
            "seconds": seconds,
            "idle": seconds_by_cause(idle),
            "waited_for": _longest_waits(idle),
            "sampler_busy": fmean(s["busy"] for s in samplers.values()) if samplers else None,
            "samplers": samplers,
            "sampled_tokens_per_second": rate(sum(row["sampled"] for row in generated)),
            "trained_tokens_per_second": rate(tokens),
            "mfu": rate(tokens * flops / peak) if peak and flops else None,
            "trainer_duty_cycle": gauges.get(Gauge.DUTY_CYCLE),
            **episode_figures(trained, generated),
            "environments": {
                e.name: environment_figures(e.name, step, trained, generated)
                | self._trainers_figures(applied, e.name)
                | {"idle": seconds_by_cause(s for s in idle if s.environment == e.name)}
                for e in self._config.environments
            },
        }

    def _trainers_figures(self, applied: StepApplied, name: str) -> dict[str, float | None]:
        prefix = f"environments/{name}/" if len(self._config.environments) > 1 else ""
        found = {
            key: applied.metrics.get(prefix + key, math.nan) for key in ("entropy", "logprob_gap")
        }
        return {key: value if math.isfinite(value) else None for key, value in found.items()}

    def _trainer_time(self, spans: Sequence[Span]) -> tuple[float | None, list[Stretch]]:
        """The step's length and its idle stretches. A report that was lost has no spans."""
        if not spans or not all(math.isfinite(span.start + span.end) for span in spans):
            self._last_step_end = math.inf
            return None, []
        whole, *work = spans
        busy = [(span.start, span.end) for span in work if span.name not in CAUSES]
        own = [Stretch(s.start, s.end, s.name, s.detail) for s in work if s.name in CAUSES]
        start, self._last_step_end = min(self._last_step_end, whole.start), whole.end
        if whole.start - start < _LEAST_OUTAGE_SECONDS:
            start = whole.start
        else:
            own.insert(0, Stretch(start, whole.start, Cause.OTHER, Detail.NO_TRAINER))
        # An episode that finds no sampler cannot know that one is still compiling.
        starting = [
            [
                stretch._replace(cause=Cause.COMPILE, detail="sampler")
                for compiling in sampler.during(Cause.COMPILE, Cause.COMPILE)
                for stretch in clip(self._path, compiling.start, compiling.end)
                if stretch.detail == Detail.NO_SAMPLER
            ]
            for sampler in self.of("sampler")
        ]
        idle = explain(gaps(start, whole.end, busy), own, *starting, self._path)
        return whole.end - start, idle

    def _sampler_time(self, until: float) -> dict[str, dict[str, Any]]:
        figures = {}
        for sampler in self.of("sampler"):
            seconds, idle = sampler.account(self._path, until)
            if seconds > 0:
                self._keep(sampler, idle)
                figures[sampler.report.replica] = {
                    "seconds": seconds,
                    "busy": max(1 - sum(s.end - s.start for s in idle) / seconds, 0),
                    "idle": seconds_by_cause(idle),
                    "duty_cycle": sampler.report.gauges.get(Gauge.DUTY_CYCLE),
                }
        return figures

    def _keep(self, replica: ReplicaHistory, idle: Sequence[Stretch]) -> None:
        report = replica.report
        self.unsaved.extend(
            StoredSpan(report.service, report.replica, f"idle: {s.cause}", s.start, s.end, _who(s))
            for s in idle
            if s.end - s.start >= 1e-3
        )


def _who(stretch: Stretch) -> str:
    if stretch.environment is None:
        return stretch.detail
    episode = f"{stretch.environment}, group {stretch.group}, episode {stretch.episode}"
    return f"{stretch.detail} ({episode})" if stretch.detail else episode


def _longest_waits(idle: Sequence[Stretch]) -> list[dict[str, Any]]:
    seconds: Counter[tuple[Any, ...]] = Counter()
    for stretch in idle:
        seconds[stretch[2:]] += stretch.end - stretch.start  # type: ignore[assignment]
    keys = ("cause", "detail", "environment", "group", "index", "seconds")
    return [
        dict(zip(keys, (*wait, round(total, 6)), strict=True))
        for wait, total in seconds.most_common(_NAMED_WAITS)
    ]
