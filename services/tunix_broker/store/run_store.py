"""The run's log: the one record from which everything else can be rebuilt.

These are the reads and writes that training depends on. Queries that only serve figures and views
are in `reports`. Writes gather in a transaction, and no peer is told of one before `commit`.
"""

import itertools
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tunix_broker.store.blobs import Blobs, TableBlobs
from tunix_broker.store.database import Database, digest
from tunix_broker.store.records import BatchLayout, Group, Row, SegmentKey
from tunix_broker.store.reports import Reports
from tunix_broker.store.retention import Dropped, Retention
from tunix_common.algorithms.base import Advantage
from tunix_common.episodes import NOT_SAMPLED, duration, status_name
from tunix_common.models.hub import STARTING_MODEL
from tunix_common.protos.broker_pb2 import Bucket
from tunix_common.protos.episode_pb2 import Episode, Reply, Span
from tunix_common.rpc.arrays import unpack_ints

_GROUP_FIELDS = (
    *("id", "environment", "place", "seed", "size", "version"),
    *("due", "evaluation", "repeats", "is_scored", "lease", "worker"),
)


class RunStore:
    """A run folder's database. The broker opens it to write, and anyone else only to read."""

    def __init__(self, run_dir: Path, *, write: bool = False) -> None:
        self.run_dir = run_dir
        self.db = Database(run_dir, write=write)
        """For this package alone."""
        self.reports = Reports(self.db)
        self._bodies: Blobs = TableBlobs(self.db, "bodies", "id", "episode")
        self._tasks: Blobs = TableBlobs(self.db, "tasks", "digest", "json")
        self.retention = Retention(self.db, self._bodies, self._tasks)

    def commit(self) -> None:
        self.db.commit()

    def close(self) -> None:
        self.db.close()

    # Versions of the run file

    def add_config(self, keys: Mapping[str, Any], model: str, first_step: int) -> None:
        """`model` is the model's fingerprint. The keys govern `first_step` and the steps after it."""
        self.db.insert(
            "configs", time=time.time(), first_step=first_step, model=model, json=json.dumps(keys)
        )

    def config(self) -> dict[str, Any] | None:
        """The run file as the broker last started with it."""
        text = self.db.value("SELECT json FROM configs ORDER BY rowid DESC")
        keys = json.loads(text) if text else None
        # The folder may have been renamed, and another run's copy of a model be where its own was.
        if keys and Path(keys["model"]) == Path(keys["run_dir"], STARTING_MODEL):
            keys["model"] = str(self.run_dir.resolve() / STARTING_MODEL)
        return keys

    def config_at(self, step: int) -> dict[str, Any]:
        """The version of the run file that governs this step."""
        query = "SELECT json FROM configs WHERE first_step <= ? ORDER BY rowid DESC"
        return dict(json.loads(self.db.value(query, step)))

    def config_changes(self, after: int) -> list[int]:
        """The steps after this one with which a version of the run file came into force."""
        return self.db.column("SELECT first_step FROM configs WHERE first_step > ?", after)

    def model_fingerprint(self) -> str | None:
        return self.db.value("SELECT model FROM configs ORDER BY rowid DESC")

    # Groups

    def add_group(self, group: Group) -> None:
        task = group.task_json.encode()
        self._tasks.put(key := digest(task), task)
        fields = {name: getattr(group, name) for name in _GROUP_FIELDS}
        self.db.insert("groups", **fields, task=key, started=time.time())

    def task_json(self, group: int) -> str:
        """Like `episode`, it reads through the archive, and may raise `Dropped`."""
        task = self._tasks.get(self.db.value("SELECT task FROM groups WHERE id = ?", group))
        return self.retention.task_json(group) if task is None else task.decode()

    def environment_of(self, group: int) -> str:
        return str(self.db.value("SELECT environment FROM groups WHERE id = ?", group))

    def record_lease(self, group: Group) -> None:
        statement = "UPDATE groups SET lease = ?, worker = ? WHERE id = ?"
        self.db.execute(statement, group.lease, group.worker, group.id)

    def begin_scoring(self, group: int) -> None:
        statement = "UPDATE groups SET state = 'scoring', is_scored = 1, worker = NULL WHERE id = ?"
        self.db.execute(statement, group)

    def end_group(self, group: int, state: str, advantages: Mapping[int, Advantage | None]) -> None:
        """`advantages` are by the episode's index. None leaves an episode out of the loss."""
        statement = "UPDATE groups SET state = ?, ended = ? WHERE id = ?"
        self.db.execute(statement, state, time.time(), group)
        self.db.execute_many(
            """UPDATE episodes SET advantage = ?, reply_advantages = ?, left_out = ?
               WHERE group_id = ? AND idx = ?""",
            [(*_advantage_columns(one), group, index) for index, one in advantages.items()],
        )

    def leave_out(self, groups: Sequence[int]) -> None:
        """Takes these groups' episodes out of the loss. They stay in their step's figures."""
        statement = "UPDATE episodes SET left_out = 1 WHERE group_id = ? AND advantage IS NOT NULL"
        self.db.execute_many(statement, [(group,) for group in groups])

    def advantages(self, group: int) -> dict[int, Advantage]:
        """By row id, in the order of their indices: those of the group's episodes in the loss."""
        query = """SELECT id, advantage, reply_advantages FROM episodes
                   WHERE group_id = ? AND advantage IS NOT NULL AND NOT left_out ORDER BY idx"""
        return {
            id: json.loads(by_reply) if by_reply else advantage
            for id, advantage, by_reply in self.db.rows(query, group)
        }

    def join(self, group: int, step: int) -> None:
        self.db.execute("UPDATE groups SET state = 'joined', step = ? WHERE id = ?", step, group)

    def running_groups(self) -> list[Group]:
        """Those that are being played or scored."""
        query = (
            f"SELECT {', '.join(_GROUP_FIELDS)} FROM groups WHERE state IN ('running', 'scoring')"
        )
        groups = [Group(**row, task_json=self.task_json(row["id"])) for row in self.db.rows(query)]
        for group in groups:
            stored = self.db.column("SELECT idx FROM episodes WHERE group_id = ?", group.id)
            group.missing = set(range(group.size)) - set(stored)
        return groups

    def due_steps(self) -> dict[int, int]:
        """By id, the due step of each training group that has yet to join a step."""
        query = """SELECT id, due FROM groups
                   WHERE state IN ('running', 'scoring', 'finished') AND due IS NOT NULL"""
        return {row["id"]: row["due"] for row in self.db.rows(query)}

    def finished_groups(self) -> set[int]:
        """Those that have their advantages, and wait to join a step."""
        return set(self.db.column("SELECT id FROM groups WHERE state = 'finished'"))

    def groups_in(self, step: int) -> list[int]:
        return self.db.column("SELECT id FROM groups WHERE step = ? ORDER BY id", step)

    def next_group_id(self) -> int:
        return int(self.db.value("SELECT coalesce(max(id) + 1, 0) FROM groups"))

    def groups_started(self, evaluation: int | None = None) -> dict[str, int]:
        """How many groups each environment has had, in training or in one evaluation, repeats apart."""
        query = """SELECT environment, count(*) FROM groups
                   WHERE evaluation IS ? AND repeats IS NULL GROUP BY environment"""
        return {row[0]: row[1] for row in self.db.rows(query, evaluation)}

    def next_places(self) -> dict[str, int]:
        """Where each environment is in the order of its tasks."""
        query = """SELECT environment, coalesce(max(place) + 1, count(*)) FROM groups
                   WHERE evaluation IS NULL AND repeats IS NULL GROUP BY environment"""
        return {row[0]: row[1] for row in self.db.rows(query)}

    def drawn_tasks(self, environment: str) -> Iterator[tuple[int, str, list[float]]]:
        """Each training group's place, its task's digest and its rewards, in the order of their ends.

        One that has failed, or is still under way, has no rewards.
        """
        query = """SELECT groups.id, place, task, reward FROM groups LEFT JOIN episodes
                   ON group_id = groups.id AND state IN ('finished', 'joined', 'filtered')
                   WHERE environment = ? AND place IS NOT NULL
                   ORDER BY groups.ended, groups.id, idx"""
        rows = self.db.execute(query, environment)
        for (_, place, task), episodes in itertools.groupby(rows, lambda row: row[:3]):
            yield place, task, [row["reward"] for row in episodes if row["reward"] is not None]

    # Tasks to be played again, each as its environment and its place in that one's order

    def owe_task(self, group: int) -> None:
        """Owes the task of this training group. In format 1, the nth group had place n."""
        earlier = """SELECT count(*) FROM groups WHERE id < failed.id AND evaluation IS NULL
                     AND environment = failed.environment AND repeats IS NULL"""
        statement = f"""INSERT OR IGNORE INTO owed_tasks
                        SELECT environment, coalesce(place, ({earlier}))
                        FROM groups AS failed WHERE id = ?"""
        self.db.execute(statement, group)

    def owed_tasks(self) -> list[tuple[str, int]]:
        query = "SELECT environment, place FROM owed_tasks ORDER BY place"
        return [(environment, place) for environment, place in self.db.rows(query)]

    def repay_task(self, environment: str, place: int) -> None:
        statement = "DELETE FROM owed_tasks WHERE environment = ? AND place = ?"
        self.db.execute(statement, environment, place)

    # Episodes

    def add_episode(self, episode: Episode) -> None:
        id = self.db.insert(
            "episodes",
            group_id=episode.group,
            idx=episode.index,
            **_episode_figures(episode),
            ended=time.time(),
        )
        self._bodies.put(id, episode.SerializeToString())

    def replace_episode(self, id: int, episode: Episode) -> None:
        """Stores an episode again, with its scores. Its other figures stay those of its play."""
        statement = """UPDATE episodes SET status = :status, reward = :reward,
                       reward_parts = :reward_parts, error = :error WHERE id = :id"""
        self.db.execute(statement, **_outcome_figures(episode), id=id)
        self._bodies.replace(id, episode.SerializeToString())

    def graded_episodes(self, group: int) -> dict[int, Episode]:
        """By row id, in the order of their indices."""
        return {id: self.episode(id) for id in self._graded_ids(group)}

    def graded_bytes(self, group: int) -> int:
        return self._bodies.size(self._graded_ids(group))

    def _graded_ids(self, group: int) -> list[int]:
        return [row["id"] for row in self.outcomes(group) if row["reward"] is not None]

    def episode(self, id: int) -> Episode:
        """The episode with this row id. Raises `Dropped` if it is gone.

        A reader finds it in the archive too. The broker never asks for one that has left.
        """
        body = self._bodies.get(id)
        return self.retention.episode(id) if body is None else Episode.FromString(body)

    def spans(self, id: int) -> Sequence[Span]:
        """What the episode was doing when. Empty if it is out of this store's reach."""
        if self.db.is_writer:
            return Episode.FromString(self._bodies.get(id) or b"").spans
        try:
            return self.episode(id).spans
        except Dropped:
            return []

    def has_episode(self, group: int, index: int) -> bool:
        query = "SELECT 1 FROM episodes WHERE group_id = ? AND idx = ?"
        return bool(self.db.value(query, group, index))

    def has_any_episode(self) -> bool:
        return bool(self.db.value("SELECT 1 FROM episodes"))

    def has_graded_episode(self) -> bool:
        return bool(self.db.value("SELECT 1 FROM episodes WHERE reward IS NOT NULL"))

    def outcomes(self, group: int) -> list[Row]:
        """How each of the group's stored episodes ended, in the order of their indices."""
        query = """SELECT id, idx, status, reward, error, advantage FROM episodes
                   WHERE group_id = ? ORDER BY idx"""
        return self.db.rows(query, group)

    # Steps

    def add_layout(self, step: int, layout: BatchLayout, tokens: int, unshared: int) -> None:
        """`tokens` does not count padding. `unshared` is what it would be with no shared prefix."""
        self.db.insert(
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
                [[SegmentKey(*key) for key in keys] for keys in json.loads(row["layout"])],
            )
            for row in self.db.rows("SELECT * FROM micro_batches WHERE step = ? ORDER BY id", step)
        ]

    def forget_layouts(self, step: int) -> None:
        self.db.execute("DELETE FROM micro_batches WHERE step = ?", step)

    def sampled_tokens(self, step: int) -> list[int]:
        """How many tokens the model sampled in each of the step's episodes that are in the loss."""
        query = """SELECT sampled FROM groups JOIN episodes ON group_id = groups.id
                   WHERE step = ? AND advantage IS NOT NULL AND NOT left_out"""
        return self.db.column(query, step)

    def close_step(self, step: int, denominator: float) -> None:
        self.db.insert("steps", step=step, denominator=denominator, closed=time.time())

    def denominator(self, step: int) -> float | None:
        """None until the step is closed."""
        return self.db.value("SELECT denominator FROM steps WHERE step = ?", step)

    def open_step(self) -> int:
        """The step that finished groups join."""
        return int(self.db.value("SELECT coalesce(max(step), 0) + 1 FROM steps"))

    def publish(self, step: int, metrics: Mapping[str, Any]) -> None:
        self.db.execute("UPDATE steps SET metrics = ? WHERE step = ?", json.dumps(metrics), step)

    def published(self) -> int:
        """The last step that the trainer has reported as applied."""
        query = "SELECT step FROM steps WHERE metrics IS NOT NULL ORDER BY step DESC"
        return int(self.db.value(query) or 0)

    # Evaluations

    def add_evaluation(self, step: int) -> bool:
        """Returns False if this step has had its evaluation."""
        statement = "INSERT OR IGNORE INTO evaluations (step) VALUES (?)"
        return bool(self.db.execute(statement, step).rowcount)

    def open_evaluations(self) -> list[int]:
        return self.db.column("SELECT step FROM evaluations WHERE metrics IS NULL ORDER BY step")

    def end_evaluation(self, step: int, metrics: Mapping[str, Any]) -> None:
        statement = "UPDATE evaluations SET metrics = ? WHERE step = ?"
        self.db.execute(statement, json.dumps(metrics), step)

    # Trainers and their checkpoints

    def add_trainer(self, name: str) -> None:
        statement = "INSERT OR IGNORE INTO trainers (name, folder_id) VALUES (?, ?)"
        self.db.execute(statement, name, self.db.folder_id())

    def trainers(self) -> list[str]:
        """The name of every trainer process, in the order in which they first connected."""
        return self.db.column("SELECT name FROM trainers ORDER BY id")

    def own_trainers(self) -> list[str]:
        """Without those that worked for the folder of which this one is a copy."""
        query = "SELECT name FROM trainers WHERE folder_id = ? ORDER BY id"
        return self.db.column(query, self.db.folder_id())

    def add_checkpoint(self, step: int, folder: str) -> None:
        statement = "INSERT OR REPLACE INTO checkpoints VALUES (?, ?)"
        self.db.execute(statement, step, self.db.portable(folder))

    def forget_checkpoint(self, step: int) -> None:
        self.db.execute("DELETE FROM checkpoints WHERE step = ?", step)

    def forget_checkpoints(self, after: int) -> None:
        self.db.execute("DELETE FROM checkpoints WHERE step > ?", after)

    def checkpoints(self) -> list[tuple[int, str]]:
        """Oldest first: each one's step, and its trainer's folder, in which it is `STEP/`."""
        return [
            (step, self.db.located(folder))
            for step, folder in self.db.rows("SELECT step, folder FROM checkpoints ORDER BY step")
        ]

    def last_checkpoint(self) -> tuple[int, str] | None:
        return max(self.checkpoints(), default=None)

    def saved_step(self) -> int:
        """The step of the last checkpoint, or 0 if there is none."""
        return int(self.db.value("SELECT coalesce(max(step), 0) FROM checkpoints"))


def _advantage_columns(advantage: Advantage | None) -> tuple[float, str | None, bool]:
    if isinstance(advantage, list):
        return sum(advantage) / max(len(advantage), 1), json.dumps(advantage), False
    return advantage or 0.0, None, advantage is None


def _outcome_figures(episode: Episode) -> dict[str, Any]:
    """The columns that scoring may change."""
    return {
        "status": status_name(episode.status),
        "reward": episode.reward if episode.HasField("reward") else None,
        "reward_parts": json.dumps(dict(episode.reward_parts)),
        "error": episode.error,
    }


def _episode_figures(episode: Episode) -> dict[str, Any]:
    """The columns that let figures be computed without reading the episode's body."""
    versions = unpack_ints(b"".join(segment.versions for segment in episode.segments))
    sampled = versions[versions != NOT_SAMPLED]
    troubles = {"tool_errors": dict(episode.tool_errors), "cut_off_by": dict(episode.cut_off_by)}
    return {
        **_outcome_figures(episode),
        "counts": json.dumps(dict(episode.counts)),
        "turns": episode.turns,
        "attempts": episode.attempts,
        "segments": len(episode.segments),
        "replies": len(episode.replies),
        "cut_off": sum(reply.finish == Reply.FINISH_LENGTH for reply in episode.replies),
        "troubles": json.dumps(troubles) if any(troubles.values()) else None,
        "tokens": len(versions),
        "sampled": len(sampled),
        "oldest_version": int(sampled.min()) if len(sampled) else None,
        "newest_version": int(sampled.max()) if len(sampled) else None,
        "mean_version": float(np.mean(sampled)) if len(sampled) else None,
        "seconds": duration(episode),
    }
