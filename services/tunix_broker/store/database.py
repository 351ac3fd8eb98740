"""Opens `run.db`, and brings a run folder of an earlier format up to date.

`migrations/N_name.sql` turns format N - 1 into format N, and a new database is made by applying them
all. Each is one transaction, so a kill leaves the format before it or after it, and nothing between.

Only the broker migrates. A reader changes no byte of an older folder: it sees the tables through the
temporary views of `migrations/read_N.sql`, so every query is written for the current format alone.
"""

import contextlib
import sqlite3
from collections.abc import Iterable, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import xxhash

from tunix_common.errors import InputError

FORMAT_VERSION = 2
DATABASE_FILE = "run.db"
PAGE_BYTES = 16384

_MIGRATIONS = resources.files(__package__) / "migrations"


class NoRun(InputError):
    """No run has begun in this folder."""


class Unreadable(InputError):
    """SQLite refuses the file."""


def digest(content: bytes) -> str:
    """The key under which a task is stored."""
    return xxhash.xxh3_128_hexdigest(content)


def _why_no_run(path: Path) -> str:
    if not path.exists():
        return "it does not exist."
    if not path.is_dir():
        return "it is a file. A run file names its run's folder under `run_dir`."
    problem = f"it has no {DATABASE_FILE}."
    if (path / "checkpoints").is_dir():
        problem += " If that was lost, recover the model: tunixctl export RUN.yaml FOLDER"
    return problem


class Database:
    """A connection to a run's `run.db`. Writes gather in one transaction until `commit`."""

    def __init__(self, run_dir: Path, *, write: bool) -> None:
        self.is_writer = write
        self._run_dir = run_dir
        self._path = run_dir.absolute() / DATABASE_FILE
        self._opened_as: list[tuple[int, int]] | None = None
        """For a reader of an older format: the sizes and times of the files when it connected."""
        if not write and not self._path.is_file():
            raise NoRun(f"{run_dir} is not a run folder: {_why_no_run(run_dir)}")
        try:
            self._connection = self._open_to_write() if write else self._open_to_read()
        except sqlite3.DatabaseError as error:
            raise Unreadable(f"{self._path} cannot be opened: {error}.") from error

    @property
    def is_old(self) -> bool:
        """Whether it is a reader's, on a folder that must stay as an earlier release left it."""
        return self._opened_as is not None

    def folder_id(self) -> str:
        """Tells this run folder from its copies, and from an earlier run in the same place."""
        began = self.value("SELECT min(time) FROM configs")
        return digest(f"{self._path.resolve()} {self._path.stat().st_ino} {began}".encode())[:12]

    def portable(self, location: str) -> str:
        """A place inside the run folder is logged relative to it, so that the run can be moved."""
        path = Path(location)
        inside = path.is_relative_to(self._path.parent)
        return str(path.relative_to(self._path.parent)) if inside else location

    def located(self, logged: str) -> str:
        """The reverse of `portable`."""
        return logged if "://" in logged else str(self._path.parent / logged)

    def _open_to_write(self) -> sqlite3.Connection:
        connection = _connect(self._path, "mode=rwc")
        with _closed_on_error(connection):
            version = self._known_version(connection)
            # Each page costs four system calls on its way to the file, and a long episode has many.
            connection.execute(f"PRAGMA page_size = {PAGE_BYTES}")
            connection.execute("PRAGMA journal_mode = WAL")
            connection.execute("PRAGMA synchronous = FULL")
            # Some builds would overwrite each episode that leaves for the archive with zeros.
            connection.execute("PRAGMA secure_delete = OFF")
            for number in range(version + 1, FORMAT_VERSION + 1):
                _migrate(connection, number)
        return connection

    def _open_to_read(self) -> sqlite3.Connection:
        with contextlib.closing(_connect(self._path, "mode=ro&immutable=1")) as main_file:
            # In the middle of a WAL checkpoint, the header counts pages that the file does not have
            # yet. Without this, SQLite would call it damaged, as it does not look at the WAL here.
            main_file.execute("PRAGMA writable_schema = ON")
            is_old = _version(main_file) < FORMAT_VERSION
        self._opened_as = _file_states(self._path) if is_old else None
        connection = connect_to_read(self._path, untouched=is_old)
        with _closed_on_error(connection):
            version = self._known_version(connection)
            if version == 0:
                raise NoRun(f"{self._run_dir} holds no run yet.")
            if version < FORMAT_VERSION:
                connection.executescript(_script(f"read_{version}."))
        return connection

    def _known_version(self, connection: sqlite3.Connection) -> int:
        if (version := _version(connection)) > FORMAT_VERSION:
            raise InputError(
                f"{self._run_dir} has format version {version}, and this release reads versions up "
                f"to {FORMAT_VERSION}. Upgrade tunix-platform."
            )
        return version

    def execute(self, statement: str, *values: Any, **named: Any) -> sqlite3.Cursor:
        # The run may have been resumed meanwhile, and so written to or migrated.
        if self.is_old and self._opened_as != _file_states(self._path):
            self._connection.close()
            self._connection = self._open_to_read()
        return self._connection.execute(statement, named or values)

    def execute_many(self, statement: str, values: Iterable[Sequence[Any]]) -> None:
        self._connection.executemany(statement, values)

    def rows(self, query: str, *values: Any, **named: Any) -> list[sqlite3.Row]:
        """All of them at once. Behind a query that is left open, a live run's WAL would only grow."""
        return self.execute(query, *values, **named).fetchall()

    def column(self, query: str, *values: Any, **named: Any) -> list[Any]:
        """The first value of each row."""
        return [row[0] for row in self.execute(query, *values, **named)]

    def value(self, query: str, *values: Any, **named: Any) -> Any:
        """The first value of the first row, or None."""
        row = self.execute(query, *values, **named).fetchone()
        return row[0] if row else None

    def insert(self, table: str, **columns: Any) -> int:
        """Returns the new row's id."""
        marks = ", ".join("?" * len(columns))
        statement = f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({marks})"
        return self.execute(statement, *columns.values()).lastrowid or 0

    def commit(self) -> None:
        self._connection.commit()

    def close(self) -> None:
        self._connection.close()


def connect_to_read(path: Path, *, untouched: bool) -> sqlite3.Connection:
    """Even to read, SQLite creates `-wal` and `-shm` files and writes to one, unless `untouched`."""
    if untouched and not Path(f"{path}-wal").exists():
        return _connect(path, "mode=ro&immutable=1")
    if untouched and Path(f"{path}-shm").exists():
        return _connect(path, "mode=ro&readonly_shm=1")
    return _connect(path, "mode=ro")


def _connect(path: Path, options: str) -> sqlite3.Connection:
    connection = sqlite3.connect(f"{path.as_uri()}?{options}", uri=True)
    connection.row_factory = sqlite3.Row
    return connection


def _closed_on_error(connection: sqlite3.Connection) -> contextlib.ExitStack:
    stack = contextlib.ExitStack()
    stack.push(lambda error, *_: connection.close() if error else None)
    return stack


def _version(connection: sqlite3.Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])


def _migrate(connection: sqlite3.Connection, number: int) -> None:
    connection.create_function("digest", 1, digest, deterministic=True)
    script = _script(f"{number}_")
    connection.executescript(f"BEGIN IMMEDIATE;\n{script}\nPRAGMA user_version = {number}; COMMIT;")
    # A reader looks for the format in the main file, before it opens the WAL.
    connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")


def _script(prefix: str) -> str:
    (file,) = (file for file in _MIGRATIONS.iterdir() if file.name.startswith(prefix))
    return file.read_text(encoding="utf-8")


def _file_states(path: Path) -> list[tuple[int, int]]:
    states = []
    for file in (path, Path(f"{path}-wal")):
        with contextlib.suppress(FileNotFoundError):
            state = file.stat()
            states.append((state.st_size, state.st_mtime_ns))
    return states
