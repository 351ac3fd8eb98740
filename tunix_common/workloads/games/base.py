"""A game that is shown as text and played in words."""

import abc
import re
from collections.abc import Sequence
from typing import Any

from tunix_common.agents.reasoning import split_thought
from tunix_common.environments import BaseTaskEnv, EnvStepResult
from tunix_common.workloads.checks import check_counts, trial_instance


class Game(BaseTaskEnv, abc.ABC):
    """The base class of text games. A reply names moves, which are made in order.

    A subclass sets `_moves` and `_rules`, and writes `_begin`, `_make` and `_draw`. The level comes
    from the task's `seed`, or else from the group's. A turn makes at most `moves_per_turn` moves,
    and earns the sum of their rewards. A reply that names none uses up its turn, and is reminded
    how to reply. `instructions` replaces the rules in the first message.
    """

    _moves: Sequence[str]
    _rules: str

    def __init__(
        self,
        task: dict[str, Any] | None = None,
        *,
        max_steps: int = 10,
        moves_per_turn: int = 10,
        instructions: str | None = None,
        **kwargs: Any,
    ) -> None:
        check_counts(max_steps=max_steps, moves_per_turn=moves_per_turn)
        super().__init__(task, max_steps=max_steps, **kwargs)
        self._moves_per_turn = moves_per_turn
        self._instructions = instructions

    @classmethod
    def start_host(cls, args: dict[str, Any]) -> None:
        if game := trial_instance(cls, args):
            game.reset()
            game.close()

    @abc.abstractmethod
    def _begin(self, seed: int) -> None:
        """Sets up the level for this seed."""

    @abc.abstractmethod
    def _make(self, move: str) -> tuple[float, bool]:
        """Returns the move's reward, and whether the game is over."""

    @abc.abstractmethod
    def _draw(self) -> str:
        """The current position, as the model sees it."""

    def _initial_observation(self) -> str:
        self._begin(int(self.task.get("seed", self.seed)))
        usual = f"{self._rules}\n{self._how_to_reply()}".strip()
        instructions = usual if self._instructions is None else self._instructions
        return f"{instructions}\n{self._draw()}".lstrip("\n")

    def _step_impl(self, action: Any) -> EnvStepResult:
        if not (moves := _read_moves(str(action), self._moves)):
            return EnvStepResult(self._how_to_reply(), 0.0, False)
        total, over = 0.0, False
        for move in moves[: self._moves_per_turn]:
            reward, over = self._make(move)
            total += reward
            if over:
                break
        return EnvStepResult(self._draw(), total, over)

    def _how_to_reply(self) -> str:
        count = "one move" if self._moves_per_turn == 1 else f"up to {self._moves_per_turn} moves"
        return f"Reply with {count}: {', '.join(self._moves)}."


def _read_moves(reply: str, moves: Sequence[str]) -> list[str]:
    """The moves that are named in the last <answer> block, or else outside the think block."""
    said = split_thought(reply)[1].rpartition("<answer>")[2].partition("</answer>")[0]
    names = {move.lower(): move for move in moves}
    choices = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return [names[name] for name in re.findall(rf"(?<!\w)(?:{choices})(?!\w)", said.lower())]
