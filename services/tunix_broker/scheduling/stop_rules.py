"""Notices a run that can make no progress, so that it does not try new tasks for ever.

There are two such cases: every group of an environment fails, or the filter refuses every group.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from tunix_broker.store.records import Group
from tunix_common.algorithms.advantages import all_equal
from tunix_common.config import RunConfig

MAX_FAILED_GROUPS = 16
"""An environment whose groups fail this often in a row stops the run."""

_Series = tuple[str, int | None]
"""An environment's training groups, or those of one of its evaluations."""


class Streak(NamedTuple):
    """Groups of one environment that all failed: the id of the first, and their counts by cause."""

    first: int
    explanation: str


class FailedGroups:
    """Finds the longest run of failed groups in each environment.

    Groups are taken in the order of their starts. The order of their ends would mislead: a bad task
    fails before its neighbours have had a turn, and those that hang all time out together.
    """

    def __init__(self) -> None:
        self._last_good: dict[_Series, float] = {}
        # The causes of each group that started after the last good one, and has failed.
        self._failed: dict[_Series, dict[int, Counter[str]]] = defaultdict(dict)

    def add(self, group: Group, causes: Counter[str]) -> None:
        # Later evaluations are not watched: they end by themselves, and the first checked their tasks.
        if not group.evaluation and group.id > self._last_good.get(_series(group), -1):
            self._failed[_series(group)][group.id] = causes

    def clear(self, good: Group) -> None:
        if not good.evaluation:
            series = _series(good)
            self._failed.pop(series, None)
            # Held-out tasks are not shuffled, so many bad ones may come in a row. One good group
            # therefore clears an evaluation for good.
            place = good.id if good.evaluation is None else math.inf
            self._last_good[series] = max(self._last_good.get(series, -1), place)

    def find_streak(self, running: Collection[Group], at_least: int) -> Streak | None:
        """So many failures in a row, if any environment has had them."""
        for series, failed in self._failed.items():
            if len(failed) < at_least:
                continue
            started = sorted([*failed, *(g.id for g in running if _series(g) == series)])
            streaks = itertools.groupby(started, failed.__contains__)
            streak = max((list(ids) for have_failed, ids in streaks if have_failed), key=len)
            if len(streak) >= at_least:
                causes = sum((failed[group] for group in streak), Counter()).most_common(5)
                lines = "".join(f"\n  {count} x {cause}" for cause, count in causes)
                kind = "evaluation groups"
                if series[1] is None:
                    kind = "groups"
                    lines += "\nMend the cause, and resume the run: it plays those tasks again."
                text = f"The last {len(streak)} {kind} of `{series[0]}` all failed:{lines}"
                return Streak(streak[0], text)
        return None


def _series(group: Group) -> _Series:
    return group.environment, group.evaluation


class FilteredGroups:
    """The groups that were filtered out since the last one that was kept."""

    def __init__(self, config: RunConfig) -> None:
        self._filter = config.train.filter
        self._patience = config.train.filter_patience or max(
            16 * config.pipeline.groups_per_step, 64
        )
        self._causes: Counter[str] = Counter()

    def add(self, environment: str, rewards: Sequence[float]) -> None:
        equal = all_equal(np.array(rewards))
        cause = f"every reward is {rewards[0]:g}" if equal else "the rewards differ"
        self._causes[f"{environment}: {cause}"] += 1

    def clear(self) -> None:
        self._causes.clear()

    @property
    def too_many(self) -> bool:
        return self._causes.total() >= self._patience

    def explain(self, published: int) -> str | None:
        """Says why a run that has nothing left to train fell short, if the filter is why."""
        if not (self.too_many or (self._causes and published == 0)):
            return None
        lines = "".join(f"\n  {count} x {cause}" for cause, count in self._causes.most_common(5))
        saved = f"The checkpoint of step {published} is saved. " if published else ""
        return (
            f"The last {self._causes.total()} groups were all filtered out by `{self._filter}`:"
            f"{lines}\n{saved}Are the tasks too easy or too hard for the model? "
            "To try for longer, raise train.filter_patience."
        )
