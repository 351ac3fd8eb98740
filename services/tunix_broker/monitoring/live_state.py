"""Describes what is going on now, which the log does not know: the replicas and the running episodes."""

from typing import Any

from tunix_broker.monitoring.intervals import cause_of
from tunix_broker.monitoring.monitor import Monitor
from tunix_broker.monitoring.replicas import RecentMean
from tunix_broker.run import Run
from tunix_broker.store.records import Group
from tunix_common.protos.broker_pb2 import WatchResponse
from tunix_common.telemetry.names import Cause, Detail, Gauge

_SILENT_SECONDS = 15
_MAX_EPISODES = 100


class LiveState:
    """Takes the snapshots that `tunixctl status` shows. The latest is kept in `telemetry.db`."""

    def __init__(self, run: Run, monitor: Monitor, now: float) -> None:
        self._monitor = monitor
        self._run = run
        self._before = now
        self._workers_full = RecentMean()

    def describe(self, now: float) -> dict[str, Any]:
        run, admission, progress = self._run, self._run.admission, self._run.progress()
        leases = run.dispatcher.leases
        # The broker starts a group as soon as it may, unless no worker has room.
        full = bool(leases.workers) and admission.can_start and run.dispatcher.tasks_left
        if progress.state == WatchResponse.STATE_RUNNING:
            self._workers_full.add(full, max(now - self._before, 0))
            self._monitor.forget_silent(since=now - _SILENT_SECONDS)
        self._before = now
        replicas = [replica.describe() for replica in self._monitor.replicas.values()]
        return {
            "time": now,
            "state": WatchResponse.State.Name(progress.state).removeprefix("STATE_").lower(),
            "reason": progress.reason or None,
            "open_step": admission.open_step,
            "joined": admission.joined,
            "depth": admission.depth,
            "workers_full": round(self._workers_full.value, 3),
            "trainer_silent_seconds": run.trainer.silent_seconds if run.trainer else 0,
            "needs_sampler": run.config.needs_sampler,
            "suspects": progress.suspects,
            "scoring": sum(group.is_played for group in leases.groups.values()),
            "no_teacher": "teacher" in progress.outages,
            "archive_problem": progress.archive_problem or None,
            "replicas": sorted(replicas, key=lambda r: (r["service"], r["replica"])),
            "waiting_for": self._awaited_episodes(now),
        }

    def _awaited_episodes(self, now: float) -> list[dict[str, Any]]:
        """The episodes and the scoring of the groups that could fill the open step, oldest first."""
        run, admission = self._run, self._run.admission
        groups = run.dispatcher.leases.groups
        versions = [s.report.gauges.get(Gauge.VERSION, 0) for s in self._monitor.of("sampler")]
        running = [e for worker in self._monitor.of("rollout") for e in worker.report.episodes]
        awaited: list[dict[str, Any]] = []
        for episode in sorted(running, key=lambda episode: (episode.group, episode.index)):
            group = groups.get(episode.group)
            if group is None or episode.index not in group.missing or group.evaluation:
                continue
            cause, detail = cause_of(episode.doing)
            # The worker learns only from the reply that its request was held for the weights.
            if cause == Cause.GENERATION and versions and max(versions) < group.version:
                cause = Cause.WEIGHTS
            awaited.append(
                {
                    "environment": group.environment,
                    "group": group.id,
                    "index": episode.index,
                    "due": group.due,
                    "seconds": max(now - episode.start, 0),
                    "cause": cause,
                    "detail": detail,
                    "cause_seconds": max(now - episode.doing.start, 0),
                }
            )
        scored = [g for g in groups.values() if g.is_played and not g.evaluation]
        awaited += [
            self._being_scored(g, now) for g in sorted(scored, key=lambda g: g.id)[:_MAX_EPISODES]
        ]
        awaited.sort(key=lambda entry: entry["group"])
        # If the places that are left are held for the oldest groups, no other could fill them.
        due_now = sum(due <= admission.open_step for due in admission.due.values())
        held = admission.finished or due_now >= admission.size - admission.joined
        if admission.wait_for_stragglers and held and awaited and awaited[0]["due"] is not None:
            awaited = [episode for episode in awaited if episode["due"] == awaited[0]["due"]]
        return awaited[:_MAX_EPISODES]

    def _being_scored(self, group: Group, now: float) -> dict[str, Any]:
        """An entry like an episode's, with no index."""
        dispatcher = self._run.dispatcher
        order, times = dispatcher.scoring_order(group), self._run.store.reports.times_of(group.id)
        asked = {Detail.JUDGE: order.judge, Detail.TEACHER: order.teacher}
        detail = " and ".join(who for who in asked if asked[who])
        if group.worker is None:
            detail = "no rollout worker has room"
        elif order.teacher and dispatcher.leases.workers[group.worker].no_teacher:
            detail = "no teacher is up"
        return {
            "environment": group.environment,
            "group": group.id,
            "index": None,
            "due": group.due,
            "seconds": max(now - times["started"], 0),
            "cause": Cause.SCORING,
            "detail": detail,
            "cause_seconds": max(now - times["played"], 0),
        }
