"""A group, from its first lease until all its episodes have ended."""

from dataclasses import dataclass, field


@dataclass
class Group:
    id: int
    environment: str
    task_json: str
    seed: int
    size: int
    version: int
    """The published version at its first lease. None of its tokens is older."""
    due: int | None = None
    """For a training group: the last step that it may train in."""
    evaluation: int | None = None
    """For an evaluation group: the step after which its evaluation began."""
    lease: int = 0
    worker: str | None = None
    missing: set[int] = field(default_factory=set)
    """The episodes that are not stored yet."""
    losses: int = 0
    """How often this broker has seen a lease of it lost."""
