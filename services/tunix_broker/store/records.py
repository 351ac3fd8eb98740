"""What the store keeps of a group and of a micro-batch, as the rest of the broker handles them."""

import sqlite3
from dataclasses import dataclass, field
from typing import NamedTuple

from tunix_common.protos.broker_pb2 import Bucket

Row = sqlite3.Row
"""A result of a query, whose values are read by column name. `migrations/` describes the columns."""


@dataclass
class Group:
    """The episodes of one task that are compared with each other, until they are played and scored."""

    id: int
    environment: str
    task_json: str
    seed: int
    size: int
    version: int
    """None of its tokens is older. It is the published version at its start, or an earlier one."""
    due: int | None = None
    """For a training group: the last step that it may train in."""
    evaluation: int | None = None
    """For an evaluation group: the step after which its evaluation began."""
    place: int | None = None
    """For a training group: its task's place in its environment's order. Format 1 kept none."""
    repeats: int | None = None
    """If it plays a failed group's task again: that task's place in its environment's order."""
    is_scored: bool = False
    """Whether a judge or a teacher is to see it, once it is played."""
    lease: int = 0
    """The number of its latest lease."""
    worker: str | None = None
    """The rollout worker that holds that lease, if it is still valid."""
    missing: set[int] = field(default_factory=set)
    """The episodes that are not stored yet."""
    refusals: int = 0
    """How many of its episodes this broker process has refused as malformed."""

    @property
    def is_played(self) -> bool:
        """Whether all of its episodes are stored, so that a lease is one to score it."""
        return not self.missing

    @property
    def load(self) -> int:
        """How many episodes its lease puts into a worker's memory."""
        return self.size if self.is_played else len(self.missing)


class SegmentKey(NamedTuple):
    """Names one segment of a stored episode."""

    group: int
    episode: int
    """The episode's index in its group."""
    segment: int


@dataclass(frozen=True)
class BatchLayout:
    """Which segments are in which row of a micro-batch. Its arrays can be built again from this."""

    bucket: Bucket
    rows: list[list[SegmentKey]]
