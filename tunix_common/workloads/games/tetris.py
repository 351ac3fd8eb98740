"""Tetris without a clock: a piece stays at the top until it is dropped."""

import random
from typing import Any

from tunix_common.errors import InputError
from tunix_common.workloads.checks import check_counts
from tunix_common.workloads.games.base import Game

Cells = set[tuple[int, int]]

_SHAPES = {
    "I": ["####"],
    "O": ["##", "##"],
    "T": ["###", ".#."],
    "S": [".##", "##."],
    "Z": ["##.", ".##"],
    "J": ["#..", "###"],
    "L": ["..#", "###"],
}


class TetrisEnvironment(Game):
    """Tetris on a small board, with pieces drawn at random from the letters in `pieces`.

    Each cleared row earns 1/`lines`. The game is won after `lines` rows, for a total of 1, and lost
    when a new piece does not fit.
    """

    _moves = ("left", "right", "rotate", "drop")

    def __init__(
        self,
        task: dict[str, Any] | None = None,
        *,
        width: int = 6,
        height: int = 8,
        lines: int = 2,
        pieces: str = "IOTSZJL",
        **kwargs: Any,
    ) -> None:
        check_counts(4, width=width, height=height)
        check_counts(lines=lines)
        if not isinstance(pieces, str) or not pieces or set(pieces) - set(_SHAPES):
            raise InputError(f"`pieces` must be letters of {''.join(_SHAPES)}, found {pieces!r}.")
        super().__init__(task, **kwargs)
        self._width, self._height, self._lines, self._pieces = width, height, lines, pieces
        rows = "rows" if lines > 1 else "row"
        self._rules = (
            f"Play Tetris, and clear {lines} full {rows}. X is your piece, and # has "
            "landed. The piece turns clockwise, and stays at the top until you drop it."
        )

    def _begin(self, seed: int) -> None:
        self._chance = random.Random(seed)
        self._landed: Cells = set()
        self._cleared = 0
        self._deal()

    def _deal(self) -> None:
        rows = _SHAPES[self._chance.choice(self._pieces)]
        cells = {(y, x) for y, row in enumerate(rows) for x, sign in enumerate(row) if sign == "#"}
        self._piece = _shifted(cells, 0, (self._width - len(rows[0])) // 2)

    def _make(self, move: str) -> tuple[float, bool]:
        if move == "drop":
            return self._drop()
        sideways = -1 if move == "left" else 1
        moved = self._turned() if move == "rotate" else _shifted(self._piece, 0, sideways)
        if self._fits(moved):
            self._piece = moved
        return 0.0, False

    def _turned(self) -> Cells:
        """Keeps the piece's left edge, unless the wall on the right is in the way."""
        left, bottom = min(x for _, x in self._piece), max(y for y, _ in self._piece)
        turned = {(x - left, bottom - y) for y, x in self._piece}
        return _shifted(turned, 0, min(left, self._width - 1 - bottom))

    def _drop(self) -> tuple[float, bool]:
        while self._fits(lower := _shifted(self._piece, 1, 0)):
            self._piece = lower
        landed, columns = self._landed | self._piece, range(self._width)
        full = [y for y in range(self._height) if all((y, x) in landed for x in columns)]
        self._landed = {(y + sum(row > y for row in full), x) for y, x in landed if y not in full}
        counted = min(len(full), self._lines - self._cleared)
        self._cleared += counted
        self._deal()
        return counted / self._lines, self._cleared == self._lines or not self._fits(self._piece)

    def _fits(self, cells: Cells) -> bool:
        inside = all(y < self._height and 0 <= x < self._width for y, x in cells)
        return inside and not cells & self._landed

    def _draw(self) -> str:
        signs = dict.fromkeys(self._landed, "#") | dict.fromkeys(self._piece, "X")
        return "\n".join(
            " ".join(signs.get((y, x), "_") for x in range(self._width))
            for y in range(self._height)
        )


def _shifted(cells: Cells, down: int, across: int) -> Cells:
    return {(y + down, x + across) for y, x in cells}
