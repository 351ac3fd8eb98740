"""Chooses the next training task.

The choice depends only on the seed and on how many groups each environment has had, so a resumed
run goes on where it stopped. An environment that is new, has a new weight or was left out for a
while gets its share from then on: it does not catch up, which would starve the others.
"""

import zlib
from collections.abc import Mapping, Sequence

import numpy as np

from tunix_common.config import RunConfig


class Mix:
    """Hands the broker its next training task, sharing the groups between environments by weight.

    Each environment's tasks are shuffled anew for every epoch. `started` is how many groups each
    has had so far, which is all the state that a resumed run needs.
    """

    def __init__(
        self, config: RunConfig, tasks: Mapping[str, Sequence[str]], started: Mapping[str, int]
    ) -> None:
        self._seed = config.seed
        self._epochs = config.train.epochs
        self._weights = {
            environment.name: environment.weight for environment in config.environments
        }
        self._tasks = tasks
        self._started = {name: started.get(name, 0) for name in tasks}
        self._orders: dict[str, tuple[int, np.ndarray]] = {}
        self._skipped: set[str] = set()
        self._counted_from = dict.fromkeys(tasks, 0)
        self.skipped: set[str] = set()
        """Environments to leave out for now."""
        if not self._is_balanced():
            self._counted_from = dict(self._started)

    @property
    def tasks_left(self) -> bool:
        return bool(self._unfinished())

    def next(self) -> tuple[str, str]:
        """Returns the environment that is furthest behind its weight, and its next task."""
        if self._skipped - self.skipped:
            # A skipped environment is back. Count from here, or it would catch up.
            self._counted_from = dict(self._started)
        self._skipped = set(self.skipped)
        name = min(self._unfinished(), key=lambda name: self._share(name, 0.5))
        self._started[name] += 1
        return name, self.task_at(name, self._started[name] - 1)

    def task_at(self, name: str, place: int) -> str:
        """The task at this place in the environment's order, which runs through all epochs."""
        tasks = self._tasks[name]
        epoch, place = divmod(place, len(tasks))
        if name not in self._orders or self._orders[name][0] != epoch:
            generator = np.random.default_rng([self._seed, zlib.crc32(name.encode()), epoch])
            self._orders[name] = epoch, generator.permutation(len(tasks))
        return tasks[int(self._orders[name][1][place])]

    def _share(self, name: str, more: float) -> float:
        """The environment's recent groups, plus `more`, per unit of its weight."""
        return (self._started[name] - self._counted_from[name] + more) / self._weights[name]

    def _is_balanced(self) -> bool:
        """Whether the current weights could have produced these counts."""
        names = self._unfinished()
        return all(self._share(a, -0.5) <= self._share(b, 0.5) for a in names for b in names)

    def _unfinished(self) -> list[str]:
        return [
            name
            for name, tasks in self._tasks.items()
            if name not in self.skipped
            and (self._epochs is None or self._started[name] < self._epochs * len(tasks))
        ]
