"""The services' latest spans and the run's live state, in a database of their own.

It is apart from the log because it may be lost: it is never synced, and may be deleted at any time.
"""

import contextlib
import json
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tunix_broker.store.database import connect_to_read
from tunix_broker.store.run_store import RunStore

SPANS_FILE = "telemetry.db"

_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS spans (
    id INTEGER PRIMARY KEY, service TEXT, replica TEXT, name TEXT, start REAL, end REAL, detail TEXT
);
CREATE TABLE IF NOT EXISTS notes (name TEXT PRIMARY KEY, json TEXT);
"""


class StoredSpan(NamedTuple):
    """Something that a replica did from `start` to `end`, on the broker's clock."""

    service: str
    replica: str
    name: str
    start: float
    end: float
    detail: str


class SpanWriter:
    """Writes `telemetry.db`, from one thread. After a failure, the next write opens it anew."""

    def __init__(self, run_dir: Path, max_spans: int) -> None:
        self._path = run_dir / SPANS_FILE
        self._max_spans = max_spans
        self._db: sqlite3.Connection | None = None

    def write(self, spans: Sequence[StoredSpan], **notes: Any) -> None:
        try:
            with self._open() as db:
                db.executemany("INSERT INTO spans VALUES (NULL, ?, ?, ?, ?, ?, ?)", spans)
                oldest = "DELETE FROM spans WHERE id <= (SELECT max(id) FROM spans) - ?"
                db.execute(oldest, [self._max_spans])
                texts = [(name, json.dumps(note)) for name, note in notes.items()]
                db.executemany("INSERT OR REPLACE INTO notes VALUES (?, ?)", texts)
        except sqlite3.Error as error:
            self.close()
            if error.sqlite_errorname in ("SQLITE_NOTADB", "SQLITE_CORRUPT"):
                self._path.unlink()
            raise

    def _open(self) -> sqlite3.Connection:
        if self._db is None or not self._path.exists():
            self.close()
            self._db = sqlite3.connect(self._path, timeout=1)
            self._db.executescript(_SCHEMA)
        return self._db

    def close(self) -> None:
        if self._db:
            self._db.close()
            self._db = None


def read_note(store: RunStore, name: str) -> Any:
    """None if there is no such note."""
    texts = list(_select(store, "SELECT json FROM notes WHERE name = ?", name))
    return json.loads(texts[0][0]) if texts else None


def read_spans(store: RunStore, start: float, end: float, limit: int = -1) -> Iterator[StoredSpan]:
    """The spans that reach into this time, earliest first. With `limit`, only the longest."""
    query = """SELECT * FROM (SELECT service, replica, name, start, end, detail FROM spans
                              WHERE end > ? AND start < ? ORDER BY start - end LIMIT ?)
               ORDER BY start, end DESC"""
    return map(StoredSpan._make, _select(store, query, start, end, limit))


def _select(store: RunStore, query: str, *values: Any) -> Iterator[tuple[Any, ...]]:
    path = store.run_dir.absolute() / SPANS_FILE
    with (
        contextlib.suppress(sqlite3.Error),
        contextlib.closing(connect_to_read(path, untouched=store.db.is_old)) as db,
    ):
        yield from db.execute(query, values)
