"""The run's log, in SQLite: the one record from which everything else can be rebuilt.

Writes gather in a transaction until `commit`, and nobody is told of one before that.
"""

import json
import sqlite3
import time
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from tunix_broker.store.records import Group
from tunix_broker.training.packing import BatchLayout
from tunix_common.episodes import NOT_SAMPLED, status_name
from tunix_common.errors import InputError
from tunix_common.protos.broker_pb2 import Bucket
from tunix_common.protos.episode_pb2 import Episode
from tunix_common.rpc.arrays import unpack_ints

FORMAT_VERSION = 1
DATABASE_FILE = "run.db"
PAGE_BYTES = 16384

_GROUP_COLUMNS = "id, environment, task_json, seed, size, version, due, evaluation, lease, worker"


class RunStore:
    def __init__(self, run_dir: Path, *, write: bool = False) -> None:
        self.run_dir = run_dir
        path = run_dir.absolute() / DATABASE_FILE
        if not write and not path.is_file():
            raise InputError(f"{run_dir} is not a run folder: it has no {DATABASE_FILE}.")
        try:
            self.db = sqlite3.connect(f"{path.as_uri()}?mode={'rwc' if write else 'ro'}", uri=True)
            self.db.row_factory = sqlite3.Row
            if write:
                self._prepare()
            version = self.value("PRAGMA user_version")
        except sqlite3.DatabaseError as error:
            raise InputError(f"{path} cannot be opened: {error}.") from error
        if version != FORMAT_VERSION:
            raise InputError(
                f"{run_dir} has format version {version}, and this release reads version "
                f"{FORMAT_VERSION}. Upgrade tunix-platform."
            )

    def _prepare(self) -> None:
        # Each page costs four system calls on its way to the file, and a long episode has many.
        self.db.execute(f"PRAGMA page_size = {PAGE_BYTES}")
        self.db.execute("PRAGMA journal_mode = WAL")
        self.db.execute("PRAGMA synchronous = FULL")
        if self.value("PRAGMA user_version") == 0:
            schema = resources.files(__package__).joinpath("schema.sql").read_text()
            self.db.executescript(
                f"BEGIN; {schema} PRAGMA user_version = {FORMAT_VERSION}; COMMIT;"
            )

    def commit(self) -> None:
        self.db.commit()

    def close(self) -> None:
        self.db.close()

    def rows(self, query: str, *values: Any) -> list[sqlite3.Row]:
        return self.db.execute(query, values).fetchall()

    def value(self, query: str, *values: Any) -> Any:
        """The first column of the first row, or None."""
        row = self.db.execute(query, values).fetchone()
        return row[0] if row else None

    def _insert(self, table: str, **columns: Any) -> int | None:
        marks = ", ".join("?" * len(columns))
        query = f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({marks})"
        return self.db.execute(query, tuple(columns.values())).lastrowid

    # The run file

    def config(self) -> dict[str, Any] | None:
        """The run file as the broker last started with it."""
        text = self.value("SELECT json FROM configs ORDER BY rowid DESC")
        return json.loads(text) if text else None

    # Groups

    def add_group(self, group: Group) -> None:
        columns = {name: getattr(group, name) for name in _GROUP_COLUMNS.split(", ")}
        self._insert("groups", **columns, started=time.time())

    def record_lease(self, group: Group) -> None:
        query = "UPDATE groups SET lease = ?, worker = ? WHERE id = ?"
        self.db.execute(query, (group.lease, group.worker, group.id))

    def end_group(self, group: int, state: str, advantages: dict[int, float]) -> None:
        query = "UPDATE groups SET state = ?, ended = ? WHERE id = ?"
        self.db.execute(query, (state, time.time(), group))
        self.db.executemany(
            "UPDATE episodes SET advantage = ? WHERE group_id = ? AND idx = ?",
            [(advantage, group, index) for index, advantage in advantages.items()],
        )

    def join(self, group: int, step: int) -> None:
        self.db.execute("UPDATE groups SET state = 'joined', step = ? WHERE id = ?", (step, group))

    def groups(self, state: str) -> list[Group]:
        query = f"SELECT {_GROUP_COLUMNS} FROM groups WHERE state = ?"
        groups = [Group(**row) for row in self.rows(query, state)]
        for group in groups:
            stored = self.rows("SELECT idx FROM episodes WHERE group_id = ?", group.id)
            group.missing = set(range(group.size)) - {index for (index,) in stored}
        return groups

    def groups_in(self, step: int) -> list[int]:
        return [
            row[0] for row in self.rows("SELECT id FROM groups WHERE step = ? ORDER BY id", step)
        ]

    def next_group_id(self) -> int:
        return int(self.value("SELECT coalesce(max(id) + 1, 0) FROM groups"))

    def groups_started(self, evaluation: int | None = None) -> dict[str, int]:
        """How many groups each environment has had, in training or in one evaluation."""
        query = (
            "SELECT environment, count(*) FROM groups WHERE evaluation IS ? GROUP BY environment"
        )
        return {row[0]: row[1] for row in self.rows(query, evaluation)}

    # Episodes

    def add_episode(self, episode: Episode) -> None:
        versions = unpack_ints(b"".join(segment.versions for segment in episode.segments))
        sampled = versions[versions != NOT_SAMPLED]
        times = [moment for span in episode.spans for moment in (span.start, span.end)] or [0.0]
        row = self._insert(
            "episodes",
            group_id=episode.group,
            idx=episode.index,
            status=status_name(episode.status),
            reward=episode.reward if episode.HasField("reward") else None,
            reward_parts=json.dumps(dict(episode.reward_parts)),
            counts=json.dumps(dict(episode.counts)),
            error=episode.error,
            turns=episode.turns,
            attempts=episode.attempts,
            tokens=len(versions),
            sampled=len(sampled),
            oldest_version=int(sampled.min()) if len(sampled) else None,
            newest_version=int(sampled.max()) if len(sampled) else None,
            mean_version=float(np.mean(sampled)) if len(sampled) else None,
            seconds=max(times) - min(times),
            ended=time.time(),
        )
        self._insert("bodies", id=row, episode=episode.SerializeToString())

    def has_episode(self, group: int, index: int) -> bool:
        return bool(
            self.value("SELECT 1 FROM episodes WHERE group_id = ? AND idx = ?", group, index)
        )

    def outcomes(self, group: int) -> list[sqlite3.Row]:
        query = "SELECT idx, status, reward, error FROM episodes WHERE group_id = ? ORDER BY idx"
        return self.rows(query, group)

    def episodes_with_signal(self, group: int, *, kl: bool) -> Iterator[tuple[Episode, float]]:
        """The group's episodes that add to the gradient, each with its advantage.

        With a KL term, that is every graded one.
        """
        query = """SELECT episode, advantage FROM episodes JOIN bodies USING (id)
                   WHERE group_id = ? AND (advantage != 0 OR (? AND advantage = 0)) ORDER BY idx"""
        for body, advantage in self.rows(query, group, kl):
            yield Episode.FromString(body), advantage

    # Steps

    def add_layout(self, step: int, layout: BatchLayout, tokens: int, unshared: int) -> None:
        self._insert(
            "micro_batches",
            step=step,
            rows=layout.bucket.rows,
            length=layout.bucket.length,
            targets=layout.bucket.targets,
            layout=json.dumps(layout.rows),
            tokens=tokens,
            unshared=unshared,
        )

    def layouts(self, step: int) -> list[BatchLayout]:
        return [
            BatchLayout(
                Bucket(rows=row["rows"], length=row["length"], targets=row["targets"]),
                [[tuple(key) for key in keys] for keys in json.loads(row["layout"])],
            )
            for row in self.rows("SELECT * FROM micro_batches WHERE step = ? ORDER BY id", step)
        ]

    def forget_layouts(self, step: int) -> None:
        self.db.execute("DELETE FROM micro_batches WHERE step = ?", (step,))

    def trained_episodes(self, step: int) -> list[sqlite3.Row]:
        """The figures of the step's graded episodes."""
        query = """SELECT episodes.*, environment FROM groups JOIN episodes ON group_id = groups.id
                   WHERE step = ? AND advantage IS NOT NULL"""
        return self.rows(query, step)

    def close_step(self, step: int, denominator: float) -> None:
        self._insert("steps", step=step, denominator=denominator, closed=time.time())

    def denominator(self, step: int) -> float | None:
        """None until the step is closed."""
        return self.value("SELECT denominator FROM steps WHERE step = ?", step)

    def open_step(self) -> int:
        return int(self.value("SELECT coalesce(max(step), 0) + 1 FROM steps"))

    def publish(self, step: int, metrics: dict[str, Any]) -> None:
        self.db.execute("UPDATE steps SET metrics = ? WHERE step = ?", (json.dumps(metrics), step))

    def published(self) -> int:
        query = "SELECT step FROM steps WHERE metrics IS NOT NULL ORDER BY step DESC"
        return int(self.value(query) or 0)

    # Evaluations

    def add_evaluation(self, step: int) -> bool:
        """Returns False if this step has had its evaluation."""
        query = "INSERT OR IGNORE INTO evaluations (step) VALUES (?)"
        return bool(self.db.execute(query, (step,)).rowcount)

    def open_evaluations(self) -> list[int]:
        query = "SELECT step FROM evaluations WHERE metrics IS NULL ORDER BY step"
        return [step for (step,) in self.rows(query)]

    def evaluated_episodes(self, step: int) -> list[sqlite3.Row]:
        query = """SELECT episodes.*, environment FROM groups JOIN episodes ON group_id = groups.id
                   WHERE evaluation = ?"""
        return self.rows(query, step)

    def end_evaluation(self, step: int, metrics: dict[str, Any]) -> None:
        query = "UPDATE evaluations SET metrics = ? WHERE step = ?"
        self.db.execute(query, (json.dumps(metrics), step))

    # Checkpoints

    def checkpoints(self) -> list[tuple[int, str]]:
        """Oldest first: each one's step, and the folder that holds the step's own."""
        return [
            (step, folder if "://" in folder else str(self.run_dir.absolute() / folder))
            for step, folder in self.rows("SELECT step, folder FROM checkpoints ORDER BY step")
        ]

    def last_checkpoint(self) -> tuple[int, str] | None:
        return max(self.checkpoints(), default=None)
