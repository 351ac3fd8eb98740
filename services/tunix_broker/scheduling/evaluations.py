"""Schedules evaluations. They are outside admission, with a concurrency limit of their own."""

import logging
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tunix_broker.metrics.evaluations import evaluation_metrics
from tunix_broker.store.records import Group
from tunix_broker.store.run_store import RunStore
from tunix_common.config import RunConfig

_log = logging.getLogger(__name__)


@dataclass
class _Evaluation:
    """How many of its groups have started, by environment, and how many are still running."""

    started: Counter[str]
    running: int


class Evaluations:
    """The evaluations under way. Each plays one group for every held-out task, and trains on none."""

    def __init__(
        self,
        config: RunConfig,
        store: RunStore,
        tasks: Mapping[str, Sequence[str]],
        running: Iterable[Group],
    ) -> None:
        self._config = config
        self._store = store
        self._tasks = tasks
        counts = Counter(group.evaluation for group in running)
        self.open = {
            step: _Evaluation(Counter(store.groups_started(step)), counts[step])
            for step in store.open_evaluations()
        }
        self.ungraded: dict[int, str] = {}
        """By step, why an evaluation that has just ended has no score."""

    def begin(self, step: int) -> None:
        """Starts the evaluation after `step`, unless there has been one."""
        if self._tasks and step not in self.open and self._store.add_evaluation(step):
            self.open[step] = _Evaluation(Counter(), 0)

    def published(self, step: int) -> None:
        every = self._config.eval.every
        if every and step % every == 0:
            if self.open:
                _log.warning("no evaluation after step %d: the one before is still running", step)
            else:
                self.begin(step)

    def next_group(self, group_id: int) -> Group | None:
        size = self._config.eval.samples
        running = size * sum(evaluation.running for evaluation in self.open.values())
        if running and running + size > self._config.eval.max_episodes:
            return None
        for step, evaluation in self.open.items():
            for name, tasks in self._tasks.items():
                if (place := evaluation.started[name]) < len(tasks):
                    evaluation.started[name] += 1
                    evaluation.running += 1
                    # Each evaluation gives a task the same seed, so that their scores compare.
                    seed = zlib.crc32(f"{self._config.seed} {name} {place}".encode()) >> 1
                    return Group(group_id, name, tasks[place], seed, size, step, evaluation=step)
        return None

    def group_ended(self, step: int) -> None:
        self.open[step].running -= 1

    def conclude(self) -> None:
        """Logs the result of each evaluation whose groups have all ended."""
        for step, evaluation in list(self.open.items()):
            unstarted = any(evaluation.started[name] < len(t) for name, t in self._tasks.items())
            if not unstarted and not evaluation.running:
                metrics = evaluation_metrics(self._store, step, self._config.eval)
                self._store.end_evaluation(step, metrics)
                del self.open[step]
                if not metrics["episodes"]:
                    self.ungraded[step] = _explain_ungraded(step, metrics)
                    _log.warning("%s", self.ungraded[step])

    @property
    def progress(self) -> tuple[int, int]:
        """How many groups of the open evaluations have ended, and how many they have in all."""
        ended = sum(e.started.total() - e.running for e in self.open.values())
        return ended, len(self.open) * sum(map(len, self._tasks.values()))


def _explain_ungraded(step: int, metrics: Mapping[str, Any]) -> str:
    causes = metrics["troubles"]["failed_episodes"]
    lines = "".join(f"\n  {count} x {cause}" for cause, count in causes.items())
    which = f"the evaluation after step {step}" if step else "the first evaluation"
    return f"No episode of {which} was graded:{lines}"
