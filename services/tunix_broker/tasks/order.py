"""The order in which one environment's tasks are played.

The tasks are shuffled anew for every pass, and a *place* counts through all passes: with 100 tasks,
place 250 is the 51st task of the third pass. The log has each group's place and rewards, which is all
that a restarted broker needs to go on with the same choices.

If the number of tasks changes between starts, so does the order. The current pass may then repeat
or miss some tasks, and `draw: by_success` forgets what it knew of them.
"""

import functools
import zlib
from collections.abc import Sequence

import numpy as np

from tunix_common.algorithms.advantages import all_equal

MOST_PASSES_APART = 16
"""Under `draw: by_success`, every task is played at least once in so many passes."""
_SEARCHED_AT_ONCE = 1024


class TaskOrder:
    """`draw: evenly`: every pass has every task once."""

    def __init__(self, tasks: Sequence[str], seed: int, environment: str, next_place: int) -> None:
        self.tasks = tasks
        self._seeds = [seed, zlib.crc32(environment.encode())]
        self._next_place = next_place
        # Around the end of a pass, groups of two passes are under way.
        self._shuffled = functools.lru_cache(maxsize=2)(self._shuffle)

    def draw(self) -> int:
        """The place of the next group's task."""
        self._next_place += 1
        return self._next_place - 1

    def record(self, place: int, rewards: Sequence[float]) -> None:
        """Hears the rewards of the group that played this place. Without any, only that it began."""

    def task_at(self, place: int) -> str:
        return self.tasks[self._row_at(place)]

    def _row_at(self, place: int) -> int:
        number, offset = divmod(place, len(self.tasks))
        return int(self._shuffled(number)[offset])

    def _shuffle(self, number: int) -> np.ndarray:
        generator = np.random.default_rng([*self._seeds, number])
        return generator.permutation(len(self.tasks)).astype(np.uint32)


class OrderBySuccess(TaskOrder):
    """`draw: by_success`: a pass skips the tasks that have lately been too easy or too hard.

    If a task's last n episodes all earned the same reward, the chance that the next one differs is
    about 1/n. So it is played again n passes later. Counting episodes, and not groups, makes one rule
    suit every group size, 1 included.
    """

    def __init__(self, tasks: Sequence[str], seed: int, environment: str, next_place: int) -> None:
        super().__init__(tasks, seed, environment, next_place)
        self._last_pass = np.full(len(tasks), -1, np.int32)
        # For each task, its latest reward, and how many episodes in a row have earned that.
        self._reward = np.zeros(len(tasks))
        self._streak = np.zeros(len(tasks), np.uint8)

    def draw(self) -> int:
        while True:
            number, offset = divmod(self._next_place, len(self.tasks))
            rows = self._shuffled(number)[offset : offset + _SEARCHED_AT_ONCE]
            is_due = self._last_pass[rows] + self._streak[rows] <= number
            if is_due.any():
                self._next_place += int(is_due.argmax())
                self.record(self._next_place, ())
                return super().draw()
            self._next_place += len(rows)

    def record(self, place: int, rewards: Sequence[float]) -> None:
        row = self._row_at(place)
        self._last_pass[row] = max(self._last_pass[row], place // len(self.tasks))
        if not rewards:
            return
        streak = len(rewards)
        if not all_equal(np.array(rewards)):
            streak = 0
        elif all_equal(np.array([rewards[0], self._reward[row]])):
            streak += int(self._streak[row])
        self._reward[row], self._streak[row] = rewards[0], min(streak, MOST_PASSES_APART)
