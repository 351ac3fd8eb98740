"""Mirrors the log's metrics into JSON Lines files, where each step stands exactly once."""

from tunix_broker.store.reports import Series
from tunix_broker.store.run_store import RunStore

METRICS_FILE = "metrics.jsonl"
EVALS_FILE = "evals.jsonl"


class Journal:
    """One of the two files. It is only a copy, for people and for other tools."""

    def __init__(self, store: RunStore, series: Series, file: str) -> None:
        self._store = store
        self._series = series
        self._path = store.run_dir / file
        self._step = -1
        # A crash can fall between the commit and the append, so each start writes the file anew.
        draft = self._path.with_suffix(".tmp")
        draft.write_text(self._new_lines())
        draft.replace(self._path)

    def update(self) -> None:
        """Appends what has been committed since the last call."""
        if lines := self._new_lines():
            with self._path.open("a") as file:
                file.write(lines)

    def _new_lines(self) -> str:
        lines = []
        for step, metrics in self._store.reports.lines_after(self._series, self._step):
            self._step = step
            lines.append(metrics + "\n")
        return "".join(lines)
