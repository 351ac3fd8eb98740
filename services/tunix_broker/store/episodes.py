"""Reads stored episodes in the form that users see."""

import json
from collections.abc import Iterator
from typing import Any

from tunix_broker.store.run_store import RunStore
from tunix_common.episodes import NOT_SAMPLED
from tunix_common.protos.episode_pb2 import Episode, Segment
from tunix_common.rpc.arrays import unpack_floats, unpack_ints


def read_episodes(
    store: RunStore,
    *,
    step: int | None = None,
    split: str | None = None,
    last: int | None = None,
) -> Iterator[dict[str, Any]]:
    """Yields episodes in the order in which they were stored; with `last`, only the last so many.

    No query stays open at a yield: behind a paused reader, a live run's WAL would grow without end.
    """
    chosen = """SELECT episodes.id FROM episodes JOIN groups ON group_id = groups.id
                WHERE (:step IS NULL OR step = :step OR evaluation = :step)
                  AND (:split IS NULL OR (evaluation IS NULL) = (:split = 'train'))
                ORDER BY episodes.id DESC LIMIT :last"""
    query = """SELECT episodes.*, episode, environment, task_json, evaluation, step
               FROM episodes JOIN groups ON group_id = groups.id JOIN bodies ON bodies.id = episodes.id
               WHERE episodes.id = ?"""
    published = store.published()
    values = {"step": step, "split": split, "last": -1 if last is None else last}
    for id in reversed([id for (id,) in store.db.execute(chosen, values)]):
        (row,) = store.rows(query, id)
        episode = Episode.FromString(row["episode"])
        trained = row["advantage"] is not None and 0 < (row["step"] or 0) <= published
        yield {
            "environment": row["environment"],
            "task": json.loads(row["task_json"]),
            "split": "train" if row["evaluation"] is None else "eval",
            "group": row["group_id"],
            "index": row["idx"],
            "status": row["status"],
            "error": row["error"] or None,
            "reward": row["reward"],
            "reward_parts": json.loads(row["reward_parts"]),
            "advantage": row["advantage"],
            "step": row["step"] if trained else None,
            "evaluation": row["evaluation"],
            "turns": row["turns"],
            "attempts": row["attempts"],
            "seconds": row["seconds"],
            "messages": json.loads(episode.messages_json or "[]"),
            "segments": [_segment(segment) for segment in episode.segments],
        }


def read_body(store: RunStore, id: int) -> Episode:
    """The episode with this row id, as its worker sent it."""
    return Episode.FromString(store.value("SELECT episode FROM bodies WHERE id = ?", id))


def _segment(segment: Segment) -> dict[str, list[Any]]:
    versions = [None if v == NOT_SAMPLED else v for v in unpack_ints(segment.versions).tolist()]
    logprobs = zip(unpack_floats(segment.logprobs).tolist(), versions, strict=True)
    return {
        "tokens": unpack_ints(segment.tokens).tolist(),
        "logprobs": [None if version is None else logprob for logprob, version in logprobs],
        "versions": versions,
    }
