"""Reads stored episodes in the form that users see, which `tunixctl episodes --json` prints."""

import json
from collections.abc import Iterator
from typing import Any

from tunix_broker.store.retention import Dropped
from tunix_broker.store.run_store import RunStore
from tunix_common.episodes import NOT_SAMPLED, replies_of
from tunix_common.protos.episode_pb2 import Episode, Reply, Segment
from tunix_common.rpc.arrays import unpack_floats, unpack_ints

Json = dict[str, Any]

_FINISHES = {Reply.FINISH_STOP: "stop", Reply.FINISH_LENGTH: "length"}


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
    conversation = conversation_of(episode)
    for described, segment in zip(conversation["segments"], episode.segments, strict=True):
        described |= _arrays(segment)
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


def conversation_of(episode: Episode) -> Json:
    """The episode's `messages`, `replies` and `segments`, without the segments' tokens."""
    return {
        **({"answer": episode.answer} if episode.answer else {}),
        "messages": (messages := _messages(episode.messages_json or "[]")),
        "replies": [_reply(reply) for reply in episode.replies]
        or _inferred_replies(episode, messages),
        "segments": [
            {"messages": _messages(segment.messages_json) if segment.messages_json else None}
            for segment in episode.segments
        ],
    }


def _messages(text: str) -> list[Json]:
    # NaN and the infinities become text, since strict readers of JSON refuse them.
    return list(json.loads(text, parse_constant=str))


def _reply(reply: Reply) -> Json:
    return {
        "segment": reply.segment,
        "start": reply.start,
        "end": reply.end,
        "parent": reply.parent if reply.HasField("parent") else None,
        "message": reply.message,
        "text": reply.text,
        "finish": _FINISHES.get(reply.finish),
        "reward": reply.reward,
    }


def _inferred_replies(episode: Episode, messages: list[Json]) -> list[Json]:
    """For an episode that was stored without replies, as in format 1: each run of sampled tokens.

    Why they ended is not known, and the last gets the whole reward. Only the last segment's have a
    text, which comes from the agent's last messages in the assistant's role.
    """
    unknown = {"message": None, "text": None, "finish": None}
    replies = [_reply(reply) | unknown for reply in replies_of(episode)]
    # An episode that failed may have stopped before its agent was given the last reply.
    if episode.HasField("reward"):
        in_segment = [reply for reply in replies if reply["segment"] == len(episode.segments) - 1]
        spoken = [place for place, m in enumerate(messages) if m.get("role") == "assistant"]
        for reply, place in zip(reversed(in_segment), reversed(spoken), strict=False):
            reply |= {"message": place, "text": messages[place].get("content")}
    return replies


def _arrays(segment: Segment) -> Json:
    versions = [None if v == NOT_SAMPLED else v for v in unpack_ints(segment.versions).tolist()]
    logprobs = zip(unpack_floats(segment.logprobs).tolist(), versions, strict=True)
    return {
        "tokens": unpack_ints(segment.tokens).tolist(),
        "logprobs": [None if version is None else logprob for logprob, version in logprobs],
        "versions": versions,
    }
