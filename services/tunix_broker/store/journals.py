"""Mirrors the log's metrics into JSON Lines files, where each step stands exactly once."""

import contextlib
import json
import logging
from pathlib import Path

from tunix_broker.store.reports import Series
from tunix_broker.store.run_store import RunStore

METRICS_FILE = "metrics.jsonl"
EVALS_FILE = "evals.jsonl"

_log = logging.getLogger(__name__)


class Journal:
    """One of the two files. It is only a copy, so whatever happens to it, the run goes on."""

    def __init__(self, store: RunStore, series: Series, file: str) -> None:
        self._store = store
        self._series = series
        self._path = store.run_dir / file
        self._step = -1
        self._left_as: tuple[int, int] | None = None
        """The file's size and time after the last write."""
        # A crash can fall between the commit and the append, so each start writes the file anew.
        self._write(self._lines_after(-1))

    def update(self) -> None:
        """Adds what has been committed since the last call."""
        if lines := self._lines_after(self._step):
            self._write(lines)

    def _write(self, new_lines: str) -> None:
        """Appends, unless the file is not as it was left. Then all of it is written again."""
        try:
            if self._left_as and self._left_as == self._state():
                with self._path.open("a") as file:
                    file.write(new_lines)
            else:
                draft = self._path.with_suffix(".tmp")
                draft.write_text(self._lines_after(-1))
                draft.replace(self._path)
            self._left_as = self._state()
        except OSError as error:
            self._left_as = None
            _log.warning("%s cannot be written, and training goes on: %s", self._path, error)

    def _state(self) -> tuple[int, int] | None:
        with contextlib.suppress(FileNotFoundError):
            state = self._path.stat()
            return state.st_size, state.st_mtime_ns
        return None

    def _lines_after(self, after: int) -> str:
        lines = []
        for step, metrics in self._store.reports.lines_after(self._series, after):
            self._step = step
            lines.append(metrics + "\n")
        return "".join(lines)


def last_journaled_step(run_dir: Path) -> int:
    """The step of the last line of `metrics.jsonl` that can be read, or 0."""
    step = 0
    with contextlib.suppress(OSError), (run_dir / METRICS_FILE).open("rb") as file:
        for line in file:
            with contextlib.suppress(ValueError, TypeError, KeyError):
                step = int(json.loads(line)["step"])
    return step
