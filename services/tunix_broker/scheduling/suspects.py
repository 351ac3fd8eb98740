"""Finds the task that keeps killing a service, without blaming the tasks that ran beside it.

A lost process takes all its episodes with it, and cannot say which of them was the cause. So groups
that were under way at several losses become suspects, and are played in trials while nothing else
runs. A trial that ends clears its groups. One that loses a service is split into smaller trials.
Only a group that loses a service again and again, all by itself, is given up.
"""

import logging
import math
from collections import Counter
from collections.abc import Collection, Sequence

from tunix_broker.scheduling.leases import Leases, Loss
from tunix_broker.store.records import Group
from tunix_common.episodes import SUSPECT_LOSSES

# A trial is split in four, not two: that takes as many trials in all, and half as many crashes.
_PARTS = 4
_SHOWN_CHARACTERS = 200
_log = logging.getLogger(__name__)


class Suspects:
    """The groups that may be killing a service, and the order in which they are tried."""

    def __init__(self, leases: Leases) -> None:
        self._leases = leases
        self._untried: set[int] = set()
        """Suspects that are in no trial yet. They wait for the other groups under way to end."""
        self._trials: list[list[int]] = []
        """The first is being played."""
        self._guilty_tasks: set[int] = set()
        self._losses: Counter[int] = Counter()
        self._losses_alone: Counter[int] = Counter()
        self.verdicts: dict[int, str] = {}
        """For each running group that must be given up, the reason."""
        self.lost_trials = 0

    def __len__(self) -> int:
        return len(self._untried) + sum(map(len, self._trials))

    def playable(self) -> Collection[int]:
        """While there are suspects, these are the only groups that may be leased out."""
        if self._untried and not self._trials:
            if len(self._leases.unleased) < len(self._leases.groups):
                return ()
            self._trials, self._untried = _split(sorted(self._untried)), set()
        return self._trials[0] if self._trials else ()

    def group_started(self, group: Group) -> None:
        """A task that was given up in an earlier epoch gets one more try, by itself."""
        if _task_of(group) in self._guilty_tasks:
            self._untried.add(group.id)
            self._losses_alone[group.id] = SUSPECT_LOSSES - 1

    def group_ended(self, group: Group) -> None:
        if self.verdicts.pop(group.id, None):
            self._guilty_tasks.add(_task_of(group))
        elif self._guilty_tasks:
            self._guilty_tasks.discard(_task_of(group))
        del self._losses[group.id], self._losses_alone[group.id]
        self._untried.discard(group.id)
        trials = ([other for other in trial if other != group.id] for trial in self._trials)
        self._trials = [trial for trial in trials if trial]

    def weigh(self, losses: Sequence[Loss]) -> None:
        """Takes the leases that have been lost since the last call."""
        trial = self._trials[0] if self._trials else []
        if in_trial := [loss for loss in losses if loss.group.id in trial]:
            self._lose_trial(in_trial[0])
        for group, service in losses:
            if group.id in self._leases.groups and group.id not in trial:
                self._losses[group.id] += 1
                # A worker reports an environment host only once it has lost that many of them.
                if service == "environment host" or self._losses[group.id] >= SUSPECT_LOSSES:
                    self._untried.add(group.id)

    def _lose_trial(self, loss: Loss) -> None:
        self.lost_trials += 1
        trial, *others = self._trials
        for group in (self._leases.groups[member] for member in trial):
            if group.worker is not None:
                self._leases.release(group, lost=False)
        self._trials = _split(trial) + others
        if len(trial) == 1:
            self._losses_alone[loss.group.id] += 1
            if self._losses_alone[loss.group.id] >= SUSPECT_LOSSES:
                self.verdicts[loss.group.id] = _verdict(loss)
                _log.warning("group %d is given up: %s", loss.group.id, _verdict(loss))
                # Most likely the others are all healthy, so they are tried together.
                self._trials = [trial, [member for other in others for member in other]]


def _split(groups: list[int]) -> list[list[int]]:
    size = math.ceil(len(groups) / _PARTS)
    return [groups[start : start + size] for start in range(0, len(groups), size)]


def _task_of(group: Group) -> int:
    return hash((group.environment, group.task_json))


def _verdict(loss: Loss) -> str:
    task = loss.group.task_json
    if len(task) > _SHOWN_CHARACTERS:
        task = f"{task[:_SHOWN_CHARACTERS]}..."
    if loss.service == "environment host":
        cure = (
            "Remove the task, or play each episode in a process of its own: for a `class`, "
            "`isolation: process`"
        )
    else:
        cure = f"Remove the task, or mend the {'judge' if loss.group.is_played else 'agent'}"
    return (
        f"the task {task} of `{loss.group.environment}` crashes or freezes its {loss.service}, "
        f"even when played alone. {cure}"
    )
