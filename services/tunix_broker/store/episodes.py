"""Reads stored episodes in the form that users see, which `tunixctl episodes --json` prints."""

import json
from collections.abc import Iterator

from tunix_broker.store.retention import Dropped
from tunix_broker.store.run_store import RunStore
from tunix_common.episode_json import Json, conversation_with_tokens
from tunix_common.protos.episode_pb2 import Episode


def read_episodes(
    store: RunStore, *, step: int | None = None, split: str | None = None, last: int | None = None
) -> Iterator[Json]:
    """Yields episodes in the order in which they were stored; with `last`, only the last so many."""
    for id in store.reports.episode_ids(step, split, last):
        yield read_episode(store, id)


def read_episode(store: RunStore, id: int) -> Json:
    """The episode with this row id."""
    row = store.reports.episode_figures(id)
    task_json, episode = contents_of(store, row["group_id"], id)
    trained = row["advantage"] is not None and 0 < (row["step"] or 0) <= store.published()
    conversation = conversation_with_tokens(episode)
    if row["reply_advantages"]:
        advantages = json.loads(row["reply_advantages"])
        for reply, advantage in zip(conversation["replies"], advantages, strict=False):
            reply["advantage"] = advantage
    return {
        "environment": row["environment"],
        "task": json.loads(task_json),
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
        **conversation,
    }


def contents_of(store: RunStore, group: int, id: int) -> tuple[str, Episode]:
    """An episode's task and body. If it was dropped, the task is null and the body says only that."""
    try:
        episode = store.episode(id)
        return store.task_json(group), episode
    except Dropped as dropped:
        return "null", Episode(error=str(dropped))
