"""Packs segments into micro-batches of prefix-tree rows.

Packing chooses layout, never membership: every segment that it is given is trained once, in the
step that its group joined, and the gradient does not depend on where it lands. Segments that are tied
share a micro-batch, though not always a row.
"""

import bisect
import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tunix_broker.store.records import BatchLayout, SegmentKey
from tunix_common.algorithms.base import Advantage, Algorithm, Column, SegmentTargets
from tunix_common.episodes import NOT_SAMPLED
from tunix_common.models.routes import UNKNOWN
from tunix_common.prefix_tree import build_tree, shared_prefix
from tunix_common.protos.broker_pb2 import Bucket, MicroBatch
from tunix_common.protos.episode_pb2 import Episode
from tunix_common.rpc.arrays import pack_ints, unpack_ints
from tunix_common.rpc.columns import write_column
from tunix_common.rpc.limits import MAX_MESSAGE_BYTES

# A row chooses among this many of the oldest segments, which keeps packing linear in the step's size.
_LOOKAHEAD = 256
# Three int32 arrays have an entry for each slot of a row, and three more one for each target.
_SLOT_BYTES, _TARGET_BYTES = 3 * 4, 3 * 4
# Room for the other fields of a micro-batch, and for the name and length of each column.
_FRAME_BYTES, _COLUMN_FRAME_BYTES = 256, 64


class SharedRoutes(NamedTuple):
    """A segment's routes through the experts, in a table that its whole group shares."""

    table: np.ndarray  # uint8 [the group's distinct tokens, bytes of a route]
    places: np.ndarray  # [length], each token's place in the table
    labels: np.ndarray  # uint64 [length], a digest of each token's route above its id


@dataclass(frozen=True, eq=False)
class TrainingSegment:
    """A segment of an episode, cut down to what training needs. Its sampled tokens are the targets."""

    key: SegmentKey
    tokens: np.ndarray  # [length], up to the token that predicts the last target
    sources: np.ndarray  # [targets], the index in `tokens` of the token that predicts each
    targets: np.ndarray  # [targets], their ids
    columns: Mapping[Column, ArrayLike]  # each [targets], or one value for all
    tied: bool = False
    """Whether it must share a micro-batch with the other segments of its episode."""
    routes: SharedRoutes | None = None

    @property
    def labels(self) -> np.ndarray:
        """Segments share a prefix for as long as these agree. Their lowest 32 bits are the tokens."""
        return self.routes.labels if self.routes else self.tokens

    @property
    def episode(self) -> tuple[int, int]:
        return self.key.group, self.key.episode

    @cached_property
    def order(self) -> bytes:
        """Sorted by this, segments with a common prefix are neighbours."""
        return self.labels.tobytes()


def segments_of(
    episode: Episode, advantage: Advantage, algorithm: Algorithm, environment: int = 0
) -> list[TrainingSegment]:
    """The episode's segments that have something to train, with the algorithm's columns."""
    sampled = [np.flatnonzero(unpack_ints(s.versions) != NOT_SAMPLED) for s in episode.segments]
    # One weight for the whole episode, so it counts the same however many segments it has.
    weight, _ = algorithm.weigh(sum(map(len, sampled)))
    segments = []
    for place, positions in enumerate(sampled):
        if len(positions):
            tokens = unpack_ints(episode.segments[place].tokens)
            targets = SegmentTargets(episode, place, positions, advantage, weight, environment)
            segments.append(
                TrainingSegment(
                    key=SegmentKey(episode.group, episode.index, place),
                    tokens=tokens[: positions[-1]],
                    sources=positions - 1,
                    targets=tokens[positions],
                    columns={column: column.read(targets) for column in algorithm.columns},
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
            prefix = memoryview(segment.order)[: excess * segment.labels.itemsize]
            if not any(other.order.startswith(prefix) for other in neighbours):
                return False
        shared = max(
            (shared_prefix(other.labels, segment.labels) for other in neighbours), default=0
        )
        self.segments.insert(place, segment)
        self.length += len(segment.tokens) - shared
        self.targets += len(segment.targets)
        return True


def offers_enough(pending: Collection[TrainingSegment], top: Bucket) -> bool:
    """Whether these fill the largest micro-batch, with enough left over for each row to choose from."""
    spare = itertools.islice(pending, _LOOKAHEAD, None)
    return sum(len(segment.targets) for segment in spare) > top.rows * top.targets


def choose_layout(
    pending: Sequence[TrainingSegment],
    buckets: Sequence[Bucket],
    *,
    final: bool,
    min_length: int = 0,
) -> BatchLayout:
    """The fullest micro-batch that the top bucket allows, in the smallest bucket that holds it.

    `final` says that no segment will follow these. They then go into two smaller buckets, of which
    this is the first, if those take less time than one. A bucket's time goes by its length, or by
    `min_length` if that is more.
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
            if max(first.length, min_length) + max(second.length, min_length) < bucket.length:
                placed, shorter = _fill(chosen, first)
                taken = set(placed)
                rest = [segment for segment in chosen if segment not in taken]
                if placed and len(_fill(rest, second)[0]) == len(rest):
                    return _layout(first, shorter)
    return _layout(bucket, rows)


def _within_a_message(pending: Sequence[TrainingSegment], top: Bucket) -> Sequence[TrainingSegment]:
    """The oldest segments, as many as one message could carry, with no tied episode cut in two."""
    room = targets_in_a_message(top, pending[0].columns)
    for count, segment in enumerate(pending):
        room -= len(segment.targets)
        if room < 0:
            whole = [s for s in pending[:count] if not (s.tied and s.episode == segment.episode)]
            return whole or pending
    return pending


def targets_in_a_message(bucket: Bucket, columns: Collection[Column]) -> int:
    """The most targets that a micro-batch of this bucket can have, within gRPC's limit."""
    fixed = _FRAME_BYTES + _COLUMN_FRAME_BYTES * len(columns)
    fixed += _SLOT_BYTES * bucket.rows * bucket.length
    each = _TARGET_BYTES + sum(column.dtype.itemsize for column in columns)
    return (MAX_MESSAGE_BYTES - fixed) // each


def _fill(
    pending: Sequence[TrainingSegment], bucket: Bucket
) -> tuple[list[TrainingSegment], list[_Row]]:
    """First fit: tied segments, then the groups of the longest segments, each kept together."""
    placed: list[TrainingSegment] = []
    rows = [_Row() for _ in range(bucket.rows)]
    episodes: dict[tuple[int, int], list[TrainingSegment]] = {}
    for segment in pending:
        if segment.tied:
            episodes.setdefault(segment.episode, []).append(segment)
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
            longest[segment.key.group] = max(longest.get(segment.key.group, 0), len(segment.tokens))
        window.sort(key=lambda s: (-longest[s.key.group], s.key.group, -len(s.tokens)))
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
    members = [segments[key] for keys in layout.rows for key in keys]
    route_bytes = members[0].routes.table.shape[1] if members[0].routes else 0
    routes = np.full((*shape, route_bytes), UNKNOWN, np.uint8)
    sources, used = [], 0
    for row, keys in enumerate(layout.rows):
        tree = build_tree([segments[key].labels for key in keys])
        length = len(tree.values)
        tokens[row, :length] = tree.values.astype(np.int32)
        positions[row, :length] = tree.positions
        subtree_end[row, :length] = tree.subtree_end
        used += length
        for key, path in zip(keys, tree.paths, strict=True):
            sources.append(row * shape[1] + path[segments[key].sources])
            if own := segments[key].routes:
                routes[row, path] = own.table[own.places]

    counts = [len(segment.targets) for segment in members]
    # Tied segments share their episode's number, and any other has one of its own.
    numbers: dict[tuple[int, ...], int] = {}
    episodes = [numbers.setdefault(s.episode if s.tied else s.key, len(numbers)) for s in members]
    batch = MicroBatch(
        step=step,
        bucket=layout.bucket,
        tokens=pack_ints(tokens),
        positions=pack_ints(positions),
        subtree_end=pack_ints(subtree_end),
        sources=pack_ints(np.concatenate(sources)),
        targets=pack_ints(np.concatenate([segment.targets for segment in members])),
        episodes=pack_ints(np.repeat(episodes, counts)),
        routes=routes.tobytes(),
    )
    write_columns(batch, members)
    return batch, used


def write_columns(batch: MicroBatch, segments: Sequence[TrainingSegment]) -> None:
    """Gives the micro-batch each column of these segments, end to end."""
    bounds = [0, *itertools.accumulate(len(segment.targets) for segment in segments)]
    for column in segments[0].columns:
        values = np.empty(bounds[-1], column.dtype)
        for segment, (start, end) in zip(segments, itertools.pairwise(bounds), strict=True):
            values[start:end] = segment.columns[column]
        write_column(batch, column.name, values)
