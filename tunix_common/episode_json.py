"""What was said in an episode, as `tunixctl episodes --json` prints it and as a judge is given it."""

import json
from typing import Any

from tunix_common.episodes import NOT_SAMPLED, replies_of
from tunix_common.protos.episode_pb2 import Episode, Reply, Segment
from tunix_common.rpc.arrays import unpack_floats, unpack_ints

Json = dict[str, Any]

_FINISHES = {Reply.FINISH_STOP: "stop", Reply.FINISH_LENGTH: "length"}


def conversation_of(episode: Episode) -> Json:
    """The episode's `messages`, `replies` and `segments`, without the segments' tokens."""
    return {
        **({"answer": episode.answer} if episode.answer else {}),
        **_tools(episode),
        "messages": (messages := _messages(episode.messages_json or "[]")),
        "replies": [_reply(reply) for reply in episode.replies]
        or _inferred_replies(episode, messages),
        "segments": [
            {"messages": _messages(segment.messages_json) if segment.messages_json else None}
            | _tools(segment)
            for segment in episode.segments
        ],
    }


def conversation_with_tokens(episode: Episode) -> Json:
    conversation = conversation_of(episode)
    for described, segment in zip(conversation["segments"], episode.segments, strict=True):
        described |= _arrays(segment)
    return conversation


def _tools(part: Episode | Segment) -> Json:
    return {"tools": _messages(part.tools_json)} if part.tools_json else {}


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
    arrays = {
        "tokens": unpack_ints(segment.tokens).tolist(),
        "logprobs": [None if version is None else logprob for logprob, version in logprobs],
        "versions": versions,
    }
    if segment.teacher_logprobs:
        scored = iter(unpack_floats(segment.teacher_logprobs).tolist())
        arrays["teacher_logprobs"] = [None if v is None else next(scored) for v in versions]
    return arrays
