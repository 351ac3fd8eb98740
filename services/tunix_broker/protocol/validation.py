"""Checks what peers send before it is used, so that nothing in the log can break a service."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from tunix_broker.training.packing import message_bytes
from tunix_common.episodes import GRADED, NOT_SAMPLED
from tunix_common.protos.broker_pb2 import Bucket, TrainRequest, WorkerStatus
from tunix_common.protos.episode_pb2 import Episode, Segment, Span
from tunix_common.rpc.arrays import unpack_floats, unpack_ints
from tunix_common.rpc.limits import MAX_MESSAGE_BYTES, parse_json

# Squares and sums of rewards must stay finite, in float32 too.
_MAX_EPISODE_REWARD = 1e15
_MAX_SECONDS = 1e12


def find_fault(episode: Episode, versions: range, vocabulary: int, max_tokens: int) -> str | None:
    """Says what is wrong with the episode. `versions` are those that may have sampled it."""
    if episode.status not in (*GRADED, Episode.STATUS_TIMEOUT, Episode.STATUS_ERROR):
        return "it has no status"
    if episode.HasField("reward") != (episode.status in GRADED):
        return "it must have a reward if and only if it was graded"
    if not all(
        abs(reward) <= _MAX_EPISODE_REWARD
        for reward in (episode.reward, *episode.reward_parts.values())
    ):
        return f"a reward is not a number within ±{_MAX_EPISODE_REWARD:g}"
    if fault := _spans_fault(episode.spans):
        return fault
    try:
        messages = parse_json(episode.messages_json or "[]")
    except ValueError as error:
        return f"its messages cannot be read: {error}"
    if not isinstance(messages, list) or not all(isinstance(m, dict) for m in messages):
        return "its messages are not a JSON list of objects"
    faults = (_segment_fault(s, versions, vocabulary, max_tokens) for s in episode.segments)
    return next(filter(None, faults), None)


def find_status_fault(status: WorkerStatus) -> str | None:
    if status.capacity < 0 or not 0 <= status.sampler_load < math.inf:
        return "its capacity or load is negative or not finite"
    return None


def find_trainer_fault(request: TrainRequest, max_tokens: int) -> str | None:
    reports = (request.applied, *request.hello.applied)
    if fault := _spans_fault(span for report in reports for span in report.spans):
        return fault
    return _buckets_fault(request.hello.buckets, max_tokens) if request.HasField("hello") else None


def _buckets_fault(buckets: Sequence[Bucket], max_tokens: int) -> str | None:
    if not buckets or min(buckets[-1].length, buckets[-1].targets + 1) < max_tokens:
        return "its top bucket cannot hold rollout.max_episode_tokens"
    for bucket in buckets:
        if min(bucket.rows, bucket.length, bucket.targets) < 1:
            return "one of its buckets is empty"
        if message_bytes(bucket, targets=max_tokens) > MAX_MESSAGE_BYTES:
            return (
                f"a micro-batch of {bucket.rows} rows of {bucket.length} tokens would pass the limit "
                f"of {MAX_MESSAGE_BYTES:,} bytes in a message. Use smaller train.buckets"
            )
    return None


def _spans_fault(spans: Iterable[Span]) -> str | None:
    if all(abs(moment) < _MAX_SECONDS for span in spans for moment in (span.start, span.end)):
        return None
    return "a span's time is not a Unix time"


def _segment_fault(
    segment: Segment, allowed: range, vocabulary: int, max_tokens: int
) -> str | None:
    size = len(segment.tokens)
    if size == 0 or size % 4 or not size == len(segment.logprobs) == len(segment.versions):
        return "a segment's arrays are empty or differ in length"
    tokens, versions = unpack_ints(segment.tokens), unpack_ints(segment.versions)
    if len(tokens) > max_tokens:
        return f"a segment has {len(tokens)} tokens, and max_episode_tokens is {max_tokens}"
    if tokens.min() < 0 or tokens.max() >= vocabulary:
        return f"a token id is outside the vocabulary of {vocabulary}"
    if versions[0] != NOT_SAMPLED:
        return "a segment has no prompt"
    sampled = versions != NOT_SAMPLED
    if np.any((versions[sampled] < allowed.start) | (versions[sampled] >= allowed.stop)):
        return f"a token's version is outside {allowed.start} to {allowed.stop - 1}"
    logprobs = unpack_floats(segment.logprobs)[sampled]
    if not np.all(np.isfinite(logprobs) & (logprobs < 1e-2)):
        return "a sampled token's logprob is positive or not finite"
    return None
