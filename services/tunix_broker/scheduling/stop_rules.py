"""Notices when nothing works in an environment, so that a run cannot try its tasks for ever.

Groups are taken in the order of their starts. The order of their ends would mislead: a bad task
fails before its neighbours have had a turn, and those that hang all time out together.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection

from tunix_broker.store.records import Group

MAX_FAILED_GROUPS = 16
"""An environment whose groups fail this often in a row stops the run."""

_Series = tuple[str, int | None]
"""An environment's training groups, or those of one of its evaluations."""


class FailedGroups:
    def __init__(self) -> None:
        self._last_good: dict[_Series, float] = {}
        # The causes of each group that started after the last good one, and has failed.
        self._failed: dict[_Series, dict[int, Counter[str]]] = defaultdict(dict)

    def add(self, group: Group, causes: Counter[str]) -> None:
        # An evaluation ends by itself, so only the first is watched, as a check on its tasks.
        if not group.evaluation and group.id > self._last_good.get(_series(group), -1):
            self._failed[_series(group)][group.id] = causes

    def clear(self, good: Group) -> None:
        if not good.evaluation:
            series = _series(good)
            self._failed.pop(series, None)
            # Held-out tasks are not shuffled, so the bad ones may all lie together.
            place = good.id if good.evaluation is None else math.inf
            self._last_good[series] = max(self._last_good.get(series, -1), place)

    def explain(self, running: Collection[Group], at_least: int) -> str | None:
        """Says which environment has had so many failures in a row, with counts by cause."""
        for series, failed in self._failed.items():
            if len(failed) < at_least:
                continue
            started = sorted([*failed, *(g.id for g in running if _series(g) == series)])
            rows = itertools.groupby(started, failed.__contains__)
            row = max((list(ids) for have_failed, ids in rows if have_failed), key=len)
            if len(row) >= at_least:
                causes = sum((failed[group] for group in row), Counter()).most_common(5)
                lines = "".join(f"\n  {count} x {cause}" for cause, count in causes)
                kind = "groups" if series[1] is None else "evaluation groups"
                return f"The last {len(row)} {kind} of `{series[0]}` all failed:{lines}"
        return None


def _series(group: Group) -> _Series:
    return group.environment, group.evaluation
