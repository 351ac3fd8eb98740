"""Keeps the tasks whose groups failed in what stopped the run, so that a resumed run plays them.

When every group fails, the cause is rarely the tasks: a backend is down, or the code has a bug. A task
is owed by its place in its environment's order, so a mended task file takes effect. It is played by a
new group, which admission starts like any other.
"""

from collections.abc import Collection, Iterable

from tunix_broker.store.records import Group
from tunix_broker.store.run_store import RunStore


class OwedTasks:
    """The tasks to be played again, and the failures that would join them if the run stopped."""

    def __init__(self, store: RunStore, running: Iterable[Group]) -> None:
        self._store = store
        self._owed = store.owed_tasks()
        self._stopped = False
        self._failed: dict[int, int] = {}
        """For each failed group, the newest group that had started when it failed."""
        self._spoilt = {
            group.id
            for group in running
            if any(row["reward"] is None for row in store.outcomes(group.id))
        }
        """The groups that had failed in part when the last broker stopped."""

    def first(self, environments: Collection[str]) -> tuple[str, int] | None:
        """The environment and the place of the next task that is owed in one of these."""
        return next((owed for owed in self._owed if owed[0] in environments), None)

    def group_started(self, group: Group) -> None:
        if group.repeats is not None:
            self._owed.remove((group.environment, group.repeats))
            self._store.repay_task(group.environment, group.repeats)

    def group_failed(self, group: Group, newest: int) -> None:
        if group.evaluation is not None:
            return
        # Workers go on submitting for a while after the run has stopped.
        if self._stopped or group.id in self._spoilt:
            self._owe([group.id])
        else:
            self._failed[group.id] = newest

    def run_stopped(self, since: int) -> None:
        """Owes every task that has failed since the group `since` started, however old its own."""
        self._stopped = True
        self._owe([group for group, newest in self._failed.items() if newest >= since])

    def _owe(self, groups: Iterable[int]) -> None:
        for group in groups:
            self._store.owe_task(group)
        self._owed = self._store.owed_tasks()
