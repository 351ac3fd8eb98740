"""Decides when a group may start and which step it trains in.

At most size * (depth + 1) groups are started and not yet part of a published version. When
stragglers are waited for, every started group keeps a place in some step no later than its due
step, so a slow group delays training and is never discarded.
"""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Admission:
    """The staleness rule, as pure bookkeeping. A group takes a place from its start until its step is
    published.
    """

    size: int
    """Groups in a step."""
    max_staleness: int
    depth: int
    """How many steps' groups may be started ahead of the next step's."""
    wait_for_stragglers: bool
    last_step: int | None = None
    published: int = 0
    served: int | None = None
    """The version that every sampler has reached, once the trainer has said so."""
    open_step: int = 1
    """The step that finished groups join. Earlier ones are closed, though perhaps not published."""
    joined: int = 0
    """Groups in the open step."""
    due: dict[int, int] = field(default_factory=dict)
    """The due step of each started group that has not joined one."""
    finished: set[int] = field(default_factory=set)
    """Those of them whose episodes have all ended."""

    def __post_init__(self) -> None:
        self._latest_due = max(self.due.values(), default=0)

    @property
    def _places_taken(self) -> int:
        return self.size * (self.open_step - 1 - self.published) + self.joined + len(self.due)

    @property
    def held_by_depth(self) -> bool:
        return self._places_taken >= self.size * (self.depth + 1)

    @property
    def can_start(self) -> bool:
        if self.last_step is None:
            return not self.held_by_depth
        places_left = self.size * (self.last_step - self.published)
        return not self.held_by_depth and self._places_taken < places_left

    def start(self, group: int) -> tuple[int, int]:
        """Starts a group, and returns its version and its due step.

        The version is the one that the samplers have reached, so that the group need not wait for the
        newest weights, unless that would make it due before it can have a place.
        """
        first_with_room = self.published + self._places_taken // self.size + 1
        # No group is due before an older one, which `join_next` relies on.
        earliest_due = max(first_with_room, self._latest_due)
        served = self.published if self.served is None else self.served
        version = min(max(served, earliest_due - self.max_staleness - 1, 0), self.published)
        self.due[group] = self._latest_due = version + self.max_staleness + 1
        return version, self.due[group]

    def finish(self, group: int) -> None:
        self.finished.add(group)

    def give_back(self, group: int) -> None:
        """Frees the place of a group that will not be trained."""
        del self.due[group]

    def join_next(self) -> int | None:
        """Puts into the open step the oldest finished group that may go there, if there is one."""
        if self.joined >= self.size or not self.finished:
            return None
        # An older group is due no later, so if the oldest may not join, no other may.
        group = min(self.finished)
        if self.wait_for_stragglers and not self._others_keep_a_place(group):
            return None
        self.finished.remove(group)
        del self.due[group]
        self.joined += 1
        return group

    def _others_keep_a_place(self, group: int) -> bool:
        """Whether, if this group joins now, all that are due earlier still fit by their due steps."""
        earlier = Counter(due for due in self.due.values() if due < self.due[group])
        needed = 0
        for due in sorted(earlier):
            needed += earlier[due]
            if needed > self.size - self.joined - 1 + self.size * (due - self.open_step):
                return False
        return True

    def can_close(self, tasks_left: bool) -> bool:
        return self.joined >= self.size or (self.joined > 0 and not tasks_left and not self.due)

    def close(self) -> None:
        self.open_step += 1
        self.joined = 0

    def is_over(self, tasks_left: bool) -> bool:
        """Whether the last step has been published."""
        if self.last_step is not None and self.published >= self.last_step:
            return True
        return not tasks_left and self._places_taken == 0


_PATIENCE_SECONDS = 0.5
_ROOM_BELOW_LOAD = 0.75


@dataclass
class AutoDepth:
    """Chooses the depth for `depth: auto`: the least that keeps the trainer fed.

    Depth beyond that buys no speed and costs learning, because it makes the data staler.
    """

    limit: int
    depth: int
    _starved_seconds: float = 0
    _steps_behind: int = 0

    def observe(self, seconds: float, trainer_waits: bool, held: bool, sampler_load: float) -> None:
        """Raises the depth if the trainer waits while samplers have room.

        `held` says that the depth kept groups from starting during these seconds.
        """
        if not trainer_waits:
            return
        self._steps_behind = 0
        if held and sampler_load < _ROOM_BELOW_LOAD:
            self._starved_seconds += seconds
        if self._starved_seconds >= _PATIENCE_SECONDS:
            self._starved_seconds = 0
            self.depth = min(self.depth + 1, self.limit)

    def published(self, whole_step_waits: bool) -> None:
        """Lowers the depth if, step after step, the next one was already closed and waiting."""
        self._steps_behind = self._steps_behind + 1 if whole_step_waits else 0
        # A straggler's end closes up to depth + 1 steps at once. Only a longer backlog is a surplus.
        if self._steps_behind > self.depth + 1:
            self._steps_behind = 0
            self._starved_seconds = 0
            self.depth = max(self.depth - 1, min(1, self.limit))
