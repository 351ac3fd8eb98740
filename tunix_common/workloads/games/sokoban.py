"""Sokoban. A level is made by playing backwards from a solved one, so it always has a solution."""

import itertools
import random
from typing import Any

from tunix_common.errors import InputError
from tunix_common.workloads.checks import check_counts
from tunix_common.workloads.games.base import Game

Cell = tuple[int, int]

_DIRECTIONS = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
_WALL_SHARE = 0.15
_ATTEMPTS = 10_000


class SokobanEnvironment(Game):
    """Sokoban on a random grid of `size` by `size` cells, walls included.

    The reward is 1 once every box is on a goal, and there is none before. Each level can be solved
    in at most `depth` moves.
    """

    _moves = tuple(_DIRECTIONS)
    _rules = (
        "You are P. Push every box X onto a goal O. # is a wall, * a box on a goal, and S you on a "
        "goal. You cannot pull a box, or push two at once."
    )

    def __init__(
        self,
        task: dict[str, Any] | None = None,
        *,
        size: int = 6,
        boxes: int = 1,
        depth: int = 10,
        **kwargs: Any,
    ) -> None:
        check_counts(5, size=size)
        check_counts(boxes=boxes, depth=depth)
        super().__init__(task, **kwargs)
        self._size, self._box_count, self._depth = size, boxes, depth

    def _begin(self, seed: int) -> None:
        chance = random.Random(seed)
        inside = list(itertools.product(range(1, self._size - 1), range(1, self._size - 1)))
        for _ in range(_ATTEMPTS):
            floor = [cell for cell in inside if chance.random() > _WALL_SHARE]
            if len(floor) <= self._box_count:
                continue
            self._player, *goals = chance.sample(floor, self._box_count + 1)
            self._floor, self._goals, self._boxes = set(floor), set(goals), set(goals)
            for _ in range(self._depth):
                self._pull(chance.choice(self._moves))
            if not self._boxes & self._goals:
                return
        raise InputError(
            f"No level of `size` {self._size} and `depth` {self._depth} has {self._box_count} boxes "
            "off their goals. Raise those two, or lower `boxes`."
        )

    def _pull(self, move: str) -> None:
        """The reverse of a move: a step, which drags along a box that is behind the player."""
        ahead, behind = _beyond(self._player, move), _beyond(self._player, move, -1)
        if self._is_free(ahead):
            if behind in self._boxes:
                self._boxes ^= {behind, self._player}
            self._player = ahead

    def _make(self, move: str) -> tuple[float, bool]:
        ahead, further = _beyond(self._player, move), _beyond(self._player, move, 2)
        if ahead in self._boxes and self._is_free(further):
            self._boxes ^= {ahead, further}
        if self._is_free(ahead):
            self._player = ahead
        solved = self._boxes == self._goals
        return float(solved), solved

    def _is_free(self, cell: Cell) -> bool:
        return cell in self._floor and cell not in self._boxes

    def _draw(self) -> str:
        lines = range(self._size)
        return "\n".join(" ".join(self._sign((row, place)) for place in lines) for row in lines)

    def _sign(self, cell: Cell) -> str:
        if cell not in self._floor:
            return "#"
        on_goal = cell in self._goals
        if cell == self._player:
            return "S" if on_goal else "P"
        if cell in self._boxes:
            return "*" if on_goal else "X"
        return "O" if on_goal else "_"


def _beyond(cell: Cell, move: str, distance: int = 1) -> Cell:
    down, across = _DIRECTIONS[move]
    return cell[0] + down * distance, cell[1] + across * distance
