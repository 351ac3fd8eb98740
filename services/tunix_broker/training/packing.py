"""Packs segments into micro-batches of prefix-tree rows.

Packing chooses layout, never membership: every segment that it is given is trained once, in the
step that its group joined, and the gradient does not depend on where it lands. Segments that are tied
share a micro-batch, though not always a row.
"""

import bisect
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from tunix_common.episodes import NOT_SAMPLED
from tunix_common.prefix_tree import build_tree, shared_prefix
from tunix_common.protos.broker_pb2 import Bucket, MicroBatch
from tunix_common.protos.episode_pb2 import Episode
from tunix_common.rpc.arrays import pack_floats, pack_ints, unpack_floats, unpack_ints
from tunix_common.rpc.limits import MAX_MESSAGE_BYTES

SegmentKey = tuple[int, int, int]
"""Names a segment: its group, its episode's index, and its place in the episode."""

# A row chooses among this many of the oldest segments, which keeps packing linear in the step's size.
_LOOKAHEAD = 256
# A micro-batch has three arrays with an entry for each slot, and seven with one for each target.
_SLOT_BYTES, _TARGET_BYTES, _FRAME_BYTES = 3 * 4, 7 * 4, 256


@dataclass(frozen=True, eq=False)
class TrainingSegment:
    key: SegmentKey
    tokens: np.ndarray  # [length], up to the token that predicts the last target
    sources: np.ndarray  # [targets], indices into `tokens`
    targets: np.ndarray  # [targets]
    logprobs: np.ndarray  # [targets]
    advantage: float
    weight: float
    tied: bool = False
    """Whether it must share a micro-batch with the other segments of its episode."""
    environment: int = 0
    """Its environment's place in the run file."""

    @cached_property
    def order(self) -> bytes:
        return self.tokens.tobytes()


@dataclass(frozen=True)
class BatchLayout:
    bucket: Bucket
    rows: list[list[SegmentKey]]


def segments_of(
    episode: Episode, advantage: float, weigh: Callable[[int], float]
) -> list[TrainingSegment]:
    """The episode's segments that have something to train. `weigh` takes its sampled tokens."""
    sampled = [np.flatnonzero(unpack_ints(s.versions) != NOT_SAMPLED) for s in episode.segments]
    weight = weigh(sum(map(len, sampled)))
    segments = []
    for place, (segment, where) in enumerate(zip(episode.segments, sampled, strict=True)):
        if len(where):
            tokens = unpack_ints(segment.tokens)
            segments.append(
                TrainingSegment(
                    key=(episode.group, episode.index, place),
                    tokens=tokens[: where[-1]],
                    sources=where - 1,
                    targets=tokens[where],
                    logprobs=unpack_floats(segment.logprobs)[where],
                    advantage=advantage,
                    weight=weight,
                )
            )
    return segments


def tie(segments: Sequence[TrainingSegment], top: Bucket) -> list[TrainingSegment] | None:
    """Ties an episode's segments together, unless they are too much for one micro-batch."""
    if _with_episode([_Row() for _ in range(top.rows)], segments, top) is None:
        return None
    return [replace(segment, tied=len(segments) > 1) for segment in segments]


@dataclass
class _Row:
    """A prefix tree that knows what one more segment would cost."""

    segments: list[TrainingSegment] = field(default_factory=list)
    length: int = 0
    targets: int = 0

    def try_add(self, segment: TrainingSegment, bucket: Bucket) -> bool:
        if self.targets + len(segment.targets) > bucket.targets:
            return False
        place = bisect.bisect(self.segments, segment.order, key=lambda other: other.order)
        neighbours = self.segments[max(place - 1, 0) : place + 1]
        # It fits if it shares the tokens that there is no room for. Most tries fail here, and quickly.
        excess = self.length + len(segment.tokens) - bucket.length
        if excess > 0:
            prefix = memoryview(segment.order)[: excess * segment.tokens.itemsize]
            if not any(other.order.startswith(prefix) for other in neighbours):
                return False
        shared = max(
            (shared_prefix(other.tokens, segment.tokens) for other in neighbours), default=0
        )
        self.segments.insert(place, segment)
        self.length += len(segment.tokens) - shared
        self.targets += len(segment.targets)
        return True


def offers_enough(pending: Collection[TrainingSegment], top: Bucket) -> bool:
    """Whether these are more than a micro-batch, and leave each of its rows a choice."""
    spare = itertools.islice(pending, _LOOKAHEAD, None)
    return sum(len(segment.targets) for segment in spare) > top.rows * top.targets


def choose_layout(
    pending: Sequence[TrainingSegment], buckets: Sequence[Bucket], *, final: bool
) -> BatchLayout:
    """The fullest micro-batch that the top bucket allows, in the smallest bucket that holds it.

    `final` says that no segment will follow these. They then go into two smaller buckets, of which
    this is the first, if that leaves less padding than one.
    """
    bucket = buckets[-1]
    chosen, rows = _fill(_within_a_message(pending, bucket), bucket)
    for smaller in buckets[:-1]:
        if sum(row.length for row in rows) <= smaller.rows * smaller.length:
            placed, shorter = _fill(chosen, smaller)
            if len(placed) == len(chosen):
                bucket, rows = smaller, shorter
                break
    if final and len(chosen) == len(pending):
        for second, first in itertools.combinations_with_replacement(buckets, 2):
            if first.length + second.length < bucket.length:
                placed, shorter = _fill(chosen, first)
                taken = set(placed)
                rest = [segment for segment in chosen if segment not in taken]
                if placed and len(_fill(rest, second)[0]) == len(rest):
                    return _layout(first, shorter)
    return _layout(bucket, rows)


def _within_a_message(pending: Sequence[TrainingSegment], top: Bucket) -> Sequence[TrainingSegment]:
    """The oldest segments, as many as one message could carry, with no tied episode cut in two."""
    room = MAX_MESSAGE_BYTES - message_bytes(top, targets=0)
    for count, segment in enumerate(pending):
        room -= _TARGET_BYTES * len(segment.targets)
        if room < 0:
            whole = [s for s in pending[:count] if not (s.tied and s.key[:2] == segment.key[:2])]
            return whole or pending
    return pending


def message_bytes(bucket: Bucket, targets: int) -> int:
    """The most that a micro-batch with so many targets takes on the wire."""
    return _FRAME_BYTES + _SLOT_BYTES * bucket.rows * bucket.length + _TARGET_BYTES * targets


def _fill(
    pending: Sequence[TrainingSegment], bucket: Bucket
) -> tuple[list[TrainingSegment], list[_Row]]:
    """First fit: tied segments, then the groups of the longest segments, each kept together."""
    placed: list[TrainingSegment] = []
    rows = [_Row() for _ in range(bucket.rows)]
    episodes: dict[tuple[int, int], list[TrainingSegment]] = {}
    for segment in pending:
        if segment.tied:
            episodes.setdefault(segment.key[:2], []).append(segment)
    for episode in itertools.islice(episodes.values(), _LOOKAHEAD):
        rows = _with_episode(rows, episode, bucket) or rows

    pending = [segment for segment in pending if not segment.tied]
    window: list[TrainingSegment] = []
    taken = 0
    for row in rows:
        room = _LOOKAHEAD - len(window)
        window += pending[taken : taken + room]
        taken += room
        longest: dict[int, int] = {}
        for segment in window:
            longest[segment.key[0]] = max(longest.get(segment.key[0], 0), len(segment.tokens))
        window.sort(key=lambda s: (-longest[s.key[0]], s.key[0], -len(s.tokens)))
        window = [segment for segment in window if not row.try_add(segment, bucket)]
        placed += row.segments
    return placed, rows


def _with_episode(
    rows: list[_Row], segments: Sequence[TrainingSegment], bucket: Bucket
) -> list[_Row] | None:
    """A copy of the rows that has all these segments too, if they all fit."""
    rows = [replace(row, segments=list(row.segments)) for row in rows]
    for segment in sorted(segments, key=lambda s: (-len(s.tokens), s.key)):
        if not any(row.try_add(segment, bucket) for row in rows):
            return None
    return rows


def _layout(bucket: Bucket, rows: list[_Row]) -> BatchLayout:
    return BatchLayout(bucket, [[segment.key for segment in row.segments] for row in rows])


def build_micro_batch(
    step: int, layout: BatchLayout, segments: Mapping[SegmentKey, TrainingSegment]
) -> tuple[MicroBatch, int]:
    """Returns the arrays for a layout, and how many of its tokens are not padding."""
    shape = (layout.bucket.rows, layout.bucket.length)
    tokens, positions = np.zeros((2, *shape), np.int32)
    # A padding token is a tree of its own, so it attends to itself alone.
    subtree_end = np.tile(np.arange(1, shape[1] + 1, dtype=np.int32), (shape[0], 1))
    sources, used = [], 0
    for row, keys in enumerate(layout.rows):
        tree = build_tree([segments[key].tokens for key in keys])
        length = len(tree.values)
        tokens[row, :length] = tree.values
        positions[row, :length] = tree.positions
        subtree_end[row, :length] = tree.subtree_end
        used += length
        for key, path in zip(keys, tree.paths, strict=True):
            sources.append(row * shape[1] + path[segments[key].sources])

    members = [segments[key] for keys in layout.rows for key in keys]
    counts = [len(segment.targets) for segment in members]
    numbers: dict[tuple[int, ...], int] = {}
    episodes = [numbers.setdefault(s.key[:2] if s.tied else s.key, len(numbers)) for s in members]
    batch = MicroBatch(
        step=step,
        bucket=layout.bucket,
        tokens=pack_ints(tokens),
        positions=pack_ints(positions),
        subtree_end=pack_ints(subtree_end),
        sources=pack_ints(np.concatenate(sources)),
        targets=pack_ints(np.concatenate([segment.targets for segment in members])),
        logprobs=pack_floats(np.concatenate([segment.logprobs for segment in members])),
        advantages=pack_floats(np.repeat([segment.advantage for segment in members], counts)),
        weights=pack_floats(np.repeat([segment.weight for segment in members], counts)),
        episodes=pack_ints(np.repeat(episodes, counts)),
        environments=pack_ints(np.repeat([segment.environment for segment in members], counts)),
    )
    return batch, used
