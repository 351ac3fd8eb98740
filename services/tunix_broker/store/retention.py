"""Moves the episodes and tasks of old groups out of `run.db`, and finds them again.

Groups leave in three steps, and a kill between any two loses nothing:

1. `export` writes them to a file of the archive. It only reads the log, so another process can do it.
2. `record` logs where they are. Before that, the next export overwrites the same file.
3. `sweep` deletes them from the log, a few at a time. SQLite uses their pages again.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from tunix_broker.store import archive
from tunix_broker.store.blobs import Blobs
from tunix_broker.store.database import Database
from tunix_broker.store.records import Row
from tunix_common.errors import InputError
from tunix_common.protos.episode_pb2 import Episode

FILE_BYTES = 256 * 2**20
_PART_BYTES = 8 * 2**20
"""Both are before compression."""
_GROUPS_IN_A_SWEEP = 32
_DROPPED = 0


class Dropped(InputError):
    """This left the run folder under `episodes.keep_steps`, when the run had no archive."""


@dataclass(frozen=True)
class Export:
    """Groups that may now be deleted from the log."""

    horizon: int
    """None of them belongs to a later step."""
    parts: list[list[int]]
    """Their ids, by row group."""
    file: tuple[str, str] | None
    """The folder and the name of the file that holds them, or None if they are to be dropped."""


class Retention:
    """Read as `RunStore.retention`."""

    def __init__(self, db: Database, bodies: Blobs, tasks: Blobs) -> None:
        self._db = db
        self._bodies = bodies
        self._tasks = tasks
        self._last_read: tuple[tuple[int, int], pa.Table] | None = None

    # Leaving

    def export(self, horizon: int, folder: str | None, enough_steps: int) -> Export | None:
        """Writes one file, of the oldest groups that belong to no step after `horizon`.

        Returns None until there are enough to fill a file, or those of `enough_steps` steps.
        """
        parts: list[list[Row]] = []
        total, in_part = 0, 0
        for group in (groups := self._older_groups(horizon)):
            if not parts or in_part >= _PART_BYTES:
                parts.append([])
                in_part = 0
            parts[-1].append(group)
            size = self._size_of(group)
            total, in_part = total + size, in_part + size
            if total >= FILE_BYTES:
                break
        ids = [[group["id"] for group in part] for part in parts]
        if folder is None:
            return Export(horizon, ids, None) if ids else None
        if total < FILE_BYTES and len({group["step"] for group in groups} - {None}) < enough_steps:
            return None
        number = self._db.value("SELECT coalesce(max(id), 0) + 1 FROM archive_files")
        name = f"{self._db.folder_id()}-{number:06}.parquet"
        archive.write_file(f"{folder.rstrip('/')}/{name}", self._filled(parts))
        return Export(horizon, ids, (folder, name))

    def _older_groups(self, horizon: int) -> list[Row]:
        """A group that joined no step is as old as the first step that closed after it ended."""
        query = """SELECT id, task, step FROM groups INDEXED BY groups_on_disk_by_file
                   WHERE on_disk AND file IS NULL
                   AND state NOT IN ('running', 'scoring', 'finished')
                   AND coalesce(step <= :step, ended <= (SELECT closed FROM steps WHERE step = :step))
                   ORDER BY step, id"""
        return self._db.rows(query, step=horizon)

    def _size_of(self, group: Row) -> int:
        ids = self._db.column("SELECT id FROM episodes WHERE group_id = ?", group["id"])
        return self._tasks.size([group["task"]]) + self._bodies.size(ids)

    def _filled(self, parts: Sequence[Sequence[Row]]) -> Iterator[archive.ArchivePart]:
        query = """SELECT episodes.*, group_id AS "group", idx AS "index", environment, step, evaluation
                   FROM groups JOIN episodes ON group_id = groups.id WHERE group_id = ? ORDER BY idx"""
        for groups in parts:
            part = archive.ArchivePart()
            for group in groups:
                task = self._tasks.get(group["task"])
                for figures in self._db.rows(query, group["id"]):
                    body = self._bodies.get(figures["id"])
                    assert task is not None and body is not None
                    part.add(dict(figures), task, body)
            yield part

    def record(self, export: Export) -> None:
        file = _DROPPED
        if export.file:
            folder, name = export.file
            file = self._db.insert("archive_files", folder=self._db.portable(folder), name=name)
        self._db.execute_many(
            "UPDATE groups SET file = ?, row_group = ? WHERE id = ?",
            [(file, place, group) for place, part in enumerate(export.parts) for group in part],
        )

    def sweep(self) -> bool:
        """Deletes some of what has been recorded as gone. Returns False if there was nothing."""
        query = "SELECT id, task FROM groups WHERE on_disk AND file >= 0 LIMIT ?"
        for group, task in (groups := self._db.rows(query, _GROUPS_IN_A_SWEEP)):
            self._db.execute("UPDATE groups SET on_disk = 0 WHERE id = ?", group)
            self._bodies.delete(
                self._db.column("SELECT id FROM episodes WHERE group_id = ?", group)
            )
            if not self._db.value("SELECT 1 FROM groups WHERE on_disk AND task = ?", task):
                self._tasks.delete([task])
        return bool(groups)

    # What has left

    def last_step_gone(self) -> int:
        """The last step of which a group has been archived or dropped, or 0."""
        return self._last_step("file IS NOT NULL")

    def last_step_dropped(self) -> int:
        return self._last_step(f"file = {_DROPPED}")

    def _last_step(self, condition: str) -> int:
        query = f"SELECT step FROM groups WHERE step IS NOT NULL AND {condition} ORDER BY step DESC"
        return int(self._db.value(query) or 0)

    def episode(self, id: int) -> Episode:
        group = self._db.value("SELECT group_id FROM episodes WHERE id = ?", id)
        return archive.episode_in(self._part_with(group), id)

    def task_json(self, group: int) -> str:
        return archive.task_in(self._part_with(group), group)

    def _part_with(self, group: int) -> pa.Table:
        ((file, row_group),) = self._db.rows(
            "SELECT file, row_group FROM groups WHERE id = ?", group
        )
        if file == _DROPPED:
            raise Dropped(f"Group {group} was dropped, under episodes.keep_steps with no archive.")
        if self._db.is_writer:
            raise RuntimeError(
                f"Group {group} is in the archive, for which the broker never waits."
            )
        if self._last_read is None or self._last_read[0] != (file, row_group):
            self._last_read = (file, row_group), self._read(file, row_group)
        return self._last_read[1]

    def _read(self, file: int, row_group: int) -> pa.Table:
        """Looks where the file was written, and then in the archive that the run file names now."""
        ((folder, name),) = self._db.rows(
            "SELECT folder, name FROM archive_files WHERE id = ?", file
        )
        query = "SELECT json_extract(json, '$.episodes.archive') FROM configs ORDER BY rowid DESC"
        folders = [self._db.located(folder), self._db.value(query)]
        errors = []
        for place in dict.fromkeys(filter(None, folders)):
            try:
                return archive.read_part(f"{place.rstrip('/')}/{name}", row_group)
            except (OSError, pa.ArrowException) as error:
                errors.append(error)
        raise InputError(
            f"{name} cannot be read from the archive {folders[0]}: {errors[0]}\n"
            "If the archive has moved, resume the run once with its new place as episodes.archive."
        )
