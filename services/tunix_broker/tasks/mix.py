"""Chooses the environment of the next training group. Its `TaskOrder` then chooses the task.

The choice depends only on how many groups each environment has had, so a resumed run goes on where
it stopped. An environment that is new, has a new weight or was left out for a while gets its share
from then on: it does not catch up, which would starve the others.
"""

from collections.abc import Mapping, Sequence

from tunix_broker.tasks.order import OrderBySuccess, TaskOrder
from tunix_common.config import RunConfig


class Mix:
    """Hands the broker its next training task, sharing the groups between environments by weight.

    `started` is how many groups each has had so far, and `places` is where each is in its order.
    """

    def __init__(
        self,
        config: RunConfig,
        tasks: Mapping[str, Sequence[str]],
        started: Mapping[str, int],
        places: Mapping[str, int],
    ) -> None:
        self._epochs = config.train.epochs
        self._weights = {
            environment.name: environment.weight for environment in config.environments
        }
        self._tasks = tasks
        self._started = {name: started.get(name, 0) for name in tasks}
        self.orders: dict[str, TaskOrder] = {}
        for name, own in tasks.items():
            order = OrderBySuccess if config.environment(name).draw == "by_success" else TaskOrder
            self.orders[name] = order(own, config.seed, name, places.get(name, 0))
        self._skipped: set[str] = set()
        self._counted_from = dict.fromkeys(tasks, 0)
        self.skipped: set[str] = set()
        """Environments to leave out for now."""
        if not self._is_balanced():
            self._counted_from = dict(self._started)

    @property
    def tasks_left(self) -> bool:
        return bool(self._unfinished())

    def next(self) -> tuple[str, int]:
        """Returns the environment that is furthest behind its weight, and its next task's place."""
        if self._skipped - self.skipped:
            # A skipped environment is back. Count from here, or it would catch up.
            self._counted_from = dict(self._started)
        self._skipped = set(self.skipped)
        name = min(self._unfinished(), key=lambda name: self._share(name, 0.5))
        self._started[name] += 1
        return name, self.orders[name].draw()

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
