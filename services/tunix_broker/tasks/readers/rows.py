"""What a reader of tasks yields, and what it can report."""

from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any

from tunix_common.config.tasks import TaskSource
from tunix_common.errors import InputError

Rows = Generator[tuple[int, Any], None, None]
"""Each value that should be a task, after the number of its line or row."""


@dataclass
class Reading:
    source: TaskSource
    unit: str = "row"
    """What the numbers of the rows count."""
    notes: list[str] = field(default_factory=list)
    """What the reader has had to infer, for the user to check."""

    def error(self, number: int, problem: str) -> InputError:
        return InputError(f"{self.source}, {self.unit} {number}: {problem}")
