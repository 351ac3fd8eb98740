"""Plays any Gymnasium environment that has a discrete set of actions."""

import re
from collections.abc import Sequence
from typing import Any

from tunix_common.errors import InputError
from tunix_common.user_code.conversion import to_text
from tunix_common.workloads.checks import require
from tunix_common.workloads.games.base import Game

_COLOURED = re.compile(r"\x1b\[[\d;]+m(.*?)(?:\x1b\[0m)+")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


class GymEnvironment(Game):
    """Plays the Gymnasium environment `env_id`, whose actions must be discrete, as a text game.

    `actions` names the actions in Gymnasium's order, and by default they are numbers. The model
    sees the `ansi` rendering if there is one, and otherwise the observation. `options` go to
    `gymnasium.make`, and a task's own `options` override them. Needs the `gym` extra.
    """

    _rules = ""
    _game: Any = None

    def __init__(
        self,
        task: dict[str, Any] | None = None,
        *,
        env_id: str,
        options: dict[str, Any] | None = None,
        actions: Sequence[str] = (),
        moves_per_turn: int = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(task, moves_per_turn=moves_per_turn, **kwargs)
        self._env_id = env_id
        self._options = (options or {}) | (self.task.get("options") or {})
        self._moves = [str(action) for action in actions]

    def _begin(self, seed: int) -> None:
        gymnasium = require("gymnasium", "gym")
        try:
            self._game = gymnasium.make(self._env_id, **self._options)
            if "ansi" in self._game.metadata.get("render_modes", ()):
                self._game.close()
                self._game = gymnasium.make(self._env_id, **self._options | {"render_mode": "ansi"})
        except (gymnasium.error.Error, ImportError, TypeError) as error:
            raise InputError(f"Gymnasium cannot make `{self._env_id}`: {error}") from error
        space = self._game.action_space
        if not isinstance(space, gymnasium.spaces.Discrete):
            raise InputError(f"{self._env_id} must have Discrete actions, and has {space}.")
        self._moves = self._moves or [str(space.start + n) for n in range(space.n)]
        if len({move.lower() for move in self._moves}) != space.n or len(self._moves) != space.n:
            raise InputError(f"`actions` must be {space.n} different names, in Gymnasium's order.")
        self._observation, _ = self._game.reset(seed=seed)

    def _make(self, move: str) -> tuple[float, bool]:
        action = int(self._game.action_space.start) + self._moves.index(move)
        self._observation, reward, terminated, truncated, _ = self._game.step(action)
        return float(reward), bool(terminated or truncated)

    def _draw(self) -> str:
        if self._game.render_mode != "ansi":
            return to_text(self._observation)
        # Gymnasium's text games mark the player by colour alone, so put coloured text in brackets.
        return _COLOUR.sub("", _COLOURED.sub(r"[\1]", self._game.render())).strip("\n")

    def close(self) -> None:
        if self._game is not None:
            self._game.close()
