"""What a reader of tasks yields, and what it can report."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import Any, TextIO

from tunix_common.config.tasks import TaskSource
from tunix_common.errors import InputError
from tunix_common.rpc.limits import MAX_TASK_BYTES

Rows = Generator[tuple[int, Any], None, None]
"""Pairs of a line or row number and the value found there, not yet checked to be a task."""
TOO_LARGE = f"the task is larger than the limit of {MAX_TASK_BYTES >> 20} MiB."


@dataclass
class Reading:
    """The state of one pass over a task source, which every reader is given.

    Readers use it to raise errors that name the file and line, and to report what they guessed.
    """

    source: TaskSource
    unit: str = "row"
    """What error messages call a position in this source: "row", "line" or "task"."""
    notes: list[str] = field(default_factory=list)
    """What the reader has had to infer, for the user to check."""

    def error(self, number: int, problem: str) -> InputError:
        return InputError(f"{self.source}, {self.unit} {number}: {problem}")

    def lines(self, file: TextIO) -> Iterator[str]:
        """The file's lines from its start. One that is too long for a task is never read whole."""
        file.seek(0)
        for number, line in enumerate(iter(lambda: file.readline(MAX_TASK_BYTES + 1), ""), 1):
            if len(line) > MAX_TASK_BYTES:
                raise self.error(number, TOO_LARGE)
            yield line
