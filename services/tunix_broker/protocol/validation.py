"""Checks what peers send before it is used, so that nothing in the log can break a service."""

import math
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from tunix_broker.training.packing import targets_in_a_message
from tunix_common.algorithms.base import Column
from tunix_common.config import RunConfig
from tunix_common.config.changes import differences
from tunix_common.episodes import GRADED, NOT_SAMPLED, sampled_positions
from tunix_common.models.routes import RouteFormat
from tunix_common.protos.broker_pb2 import Bucket, Scores, ScoringOrder, TrainRequest, WorkerStatus
from tunix_common.protos.episode_pb2 import Episode, Reply, Segment, Span
from tunix_common.rpc.arrays import FLOAT, unpack_floats, unpack_ints
from tunix_common.rpc.limits import MAX_MESSAGE_BYTES, parse_json

# Squares and sums of rewards must stay finite, in float32 too.
_MAX_EPISODE_REWARD = 1e15
_MAX_SECONDS = 1e12


def find_fault(
    episode: Episode,
    versions: range,
    vocabulary: int,
    max_tokens: int,
    routes: RouteFormat | None = None,
) -> str | None:
    """Says what is wrong with the episode. `versions` are those that may have sampled it."""
    if episode.status not in (*GRADED, Episode.STATUS_TIMEOUT, Episode.STATUS_ERROR):
        return "it has no status"
    if episode.HasField("reward") != (episode.status in GRADED):
        return "it must have a reward if and only if it was graded"
    rewards = [episode.reward, *episode.reward_parts.values(), *(r.reward for r in episode.replies)]
    if not all(abs(reward) <= _MAX_EPISODE_REWARD for reward in rewards):
        return f"a reward is not a number within ±{_MAX_EPISODE_REWARD:g}"
    if fault := _spans_fault(episode.spans):
        return fault
    parts: list[Episode | Segment] = [episode, *episode.segments]
    for part in parts:
        if fault := _messages_fault(part.messages_json) or _messages_fault(part.tools_json):
            return fault
    for segment in episode.segments:
        if fault := _segment_fault(segment, versions, vocabulary, max_tokens):
            return fault
        if routes and not _routes_fit(segment, routes):
            return "a segment's routes through the experts do not fit its tokens, or the model"
    return _replies_fault(episode) if episode.replies else None


def find_scores_fault(
    scores: Scores, order: ScoringOrder, episodes: Collection[Episode]
) -> str | None:
    """Says how the scores fail to answer that order, about these episodes."""
    if (fault := _spans_fault(scores.spans)) or scores.error:
        return fault
    if len(scores.rewards) != (len(episodes) if order.judge else 0):
        return "they do not have the judge's rewards that were asked for"
    if not all(abs(reward) <= _MAX_EPISODE_REWARD for reward in scores.rewards):
        return f"a reward is not a number within ±{_MAX_EPISODE_REWARD:g}"
    segments = [s for episode in episodes for s in episode.segments] if order.teacher else []
    sizes = [FLOAT.itemsize * len(sampled_positions(segment)) for segment in segments]
    if list(map(len, scores.teacher_logprobs)) != sizes:
        return "they do not have the teacher's logprobs that were asked for"
    if not _are_logprobs(unpack_floats(b"".join(scores.teacher_logprobs))):
        return "a teacher's logprob is positive or not finite"
    return None


def _are_logprobs(values: np.ndarray) -> bool:
    return bool(np.all(np.isfinite(values) & (values < 1e-2)))


def find_status_fault(status: WorkerStatus) -> str | None:
    if status.capacity < 0 or not 0 <= status.sampler_load < math.inf:
        return "its capacity or load is negative or not finite"
    return None


def find_worker_mismatch(status: WorkerStatus, config: RunConfig) -> str | None:
    """Says how a worker's run file differs from the broker's, in what would spoil its episodes."""
    ours = config.sampling_settings()
    if keys := differences(ours, status.sampling):
        key = keys[0]
        return f"its {key} is {status.sampling[key][:100]}, and the broker's is {ours[key]}"
    for environment in config.environments:
        if status.environments and environment.name not in status.environments:
            return f"it has no environment `{environment.name}`"
    for scorer in config.scorers:
        if scorer not in status.scorers:
            return f"it has no {scorer}"
    return None


def find_trainer_fault(
    request: TrainRequest, max_tokens: int, columns: Sequence[Column]
) -> str | None:
    reports = (request.applied, *request.hello.applied)
    if fault := _spans_fault(span for report in reports for span in report.spans):
        return fault
    if request.HasField("hello"):
        return _buckets_fault(request.hello.buckets, max_tokens, columns)
    return None


def _buckets_fault(
    buckets: Sequence[Bucket], max_tokens: int, columns: Sequence[Column]
) -> str | None:
    if not buckets or min(buckets[-1].length, buckets[-1].targets + 1) < max_tokens:
        return "its top bucket cannot hold rollout.max_episode_tokens"
    for bucket in buckets:
        if min(bucket.rows, bucket.length, bucket.targets) < 1:
            return "one of its buckets is empty"
        if targets_in_a_message(bucket, columns) < max_tokens:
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
    if not _are_logprobs(unpack_floats(segment.logprobs)[sampled]):
        return "a sampled token's logprob is positive or not finite"
    if segment.teacher_logprobs:
        return "it has a teacher's logprobs before it was scored"
    return None


def _routes_fit(segment: Segment, routes: RouteFormat) -> bool:
    count, rest = divmod(len(segment.routes), routes.token_bytes)
    return not rest and 0 <= segment.routes_start <= len(segment.tokens) // 4 - count


def _messages_fault(messages_json: str) -> str | None:
    try:
        messages = parse_json(messages_json) if messages_json else []
    except ValueError as error:
        return f"its messages cannot be read: {error}"
    if not isinstance(messages, list) or not all(isinstance(m, dict) for m in messages):
        return "its messages are not a JSON list of objects"
    return None


def _replies_fault(episode: Episode) -> str | None:
    sampled = [unpack_ints(segment.versions) != NOT_SAMPLED for segment in episode.segments]
    covered = [np.zeros(len(flags), np.int32) for flags in sampled]
    for place, reply in enumerate(episode.replies):
        if not 0 <= reply.segment < len(sampled):
            return "a reply is in no segment"
        if not 0 < reply.start < reply.end <= len(sampled[reply.segment]) or reply.message < 0:
            return "a reply's place is outside its segment"
        if reply.HasField("parent") and not 0 <= reply.parent < place:
            return "a reply's parent is not an earlier reply"
        if reply.finish not in (Reply.FINISH_STOP, Reply.FINISH_LENGTH):
            return "a reply does not say why it ended"
        covered[reply.segment][reply.start : reply.end] += 1
    # An episode that failed may end in the middle of a reply, and has no reward.
    if episode.status not in GRADED:
        return None
    if not all(map(np.array_equal, covered, sampled)):
        return "its replies do not hold each sampled token exactly once"
    rewards = [reply.reward for reply in episode.replies]
    if abs(sum(rewards) - episode.reward) > 1e-9 * (1 + sum(map(abs, rewards))):
        return "its replies' rewards do not add up to its own"
    return None
