"""Sokoban with a limit on moves, and with rewards on the scale of GRL's."""

from tunix_common.workloads import SokobanEnvironment

MOVE, NO_MOVE, SOLVED = -0.1, -0.1, 11.0


class ScoredSokoban(SokobanEnvironment):
    """Each move has a cost, and so has a reply that names none. Only a solved level ends above 0."""

    def __init__(self, task, *, max_moves=10, **kwargs):
        super().__init__(task, **kwargs)
        self.moves_left = max_moves

    def _make(self, move):
        _, solved = super()._make(move)
        self.moves_left -= 1
        return MOVE + SOLVED * solved, solved or self.moves_left == 0

    def _step_impl(self, action):
        before = self.moves_left
        result = super()._step_impl(action)
        if self.moves_left == before:
            result.reward = NO_MOVE
        return result
