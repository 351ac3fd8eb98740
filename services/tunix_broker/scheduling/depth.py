"""Chooses the depth for `depth: auto`: the least that keeps the trainer fed.

Depth beyond that buys no speed and costs learning, because it makes the data staler.
"""

from dataclasses import dataclass

_PATIENCE_SECONDS = 0.5
_ROOM_BELOW_LOAD = 0.75


@dataclass
class AutoDepth:
    limit: int
    depth: int
    _starved_seconds: float = 0
    _steps_behind: int = 0

    def observe(self, seconds: float, trainer_waits: bool, held: bool, sampler_load: float) -> None:
        """Accounts for a stretch of time. `held` says that the depth kept groups from starting."""
        if not trainer_waits:
            return
        self._steps_behind = 0
        if held and sampler_load < _ROOM_BELOW_LOAD:
            self._starved_seconds += seconds
        if self._starved_seconds >= _PATIENCE_SECONDS:
            self._starved_seconds = 0
            self.depth = min(self.depth + 1, self.limit)

    def published(self, whole_step_waits: bool) -> None:
        """Accounts for a step. `whole_step_waits` says that the next one was closed already."""
        self._steps_behind = self._steps_behind + 1 if whole_step_waits else 0
        # A straggler's end closes up to depth + 1 steps at once. Only a longer backlog is a surplus.
        if self._steps_behind > self.depth + 1:
            self._steps_behind = 0
            self._starved_seconds = 0
            self.depth = max(self.depth - 1, min(1, self.limit))
