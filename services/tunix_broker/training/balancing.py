"""Evens out attention's work over the rows of a micro-batch.

Rows of one length cost the same in everything but attention, which visits only the tiles in which
some token sees another. Every device waits for the row that has the most, so this moves segments out
of that row. The micro-batch keeps its segments and its bucket.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tunix_broker.store.records import BatchLayout, SegmentKey
from tunix_broker.training.packing import TrainingSegment
from tunix_common.prefix_tree import shared_prefix
from tunix_common.protos.broker_pb2 import Bucket

Segments = list[TrainingSegment]

# The search ends once it has laid out this many segments for each row, which bounds the broker's time.
_EFFORT = 600
# Two rows with more segments than this are only divided anew. They have too many pairs to swap.
_MOST_TO_SWAP = 24


class _Tree(NamedTuple):
    """A row's segments in the order of its prefix tree, and what they take."""

    segments: Segments
    length: int
    targets: int
    tiles: int


class _Run(NamedTuple):
    """Consecutive tokens of one segment that are also consecutive in the row."""

    depth: int
    start: int
    length: int


def balance(
    layout: BatchLayout, segments: Mapping[SegmentKey, TrainingSegment], tile: int
) -> BatchLayout:
    """The same micro-batch, with no more tiles in its fullest row, and usually fewer."""
    search = _Search([[segments[key] for key in keys] for keys in layout.rows], layout.bucket, tile)
    while search.relieve_the_fullest_row():
        pass
    return BatchLayout(layout.bucket, [[s.key for s in row.segments] for row in search.rows])


class _Search:
    def __init__(self, rows: list[Segments], bucket: Bucket, tile: int) -> None:
        self._bucket, self._tile = bucket, tile
        self._effort = _EFFORT * len(rows)
        self.rows = [_lay_out(row, bucket.length, tile) for row in rows]

    def relieve_the_fullest_row(self) -> bool:
        """Divides its segments and another row's anew, so that both have fewer tiles than it had."""
        rows = self.rows
        *others, fullest = sorted(range(len(rows)), key=lambda row: rows[row].tiles)
        most = rows[fullest].tiles
        for other in (other for other in others if rows[other].tiles < most):
            for ours, theirs in _divisions(rows[fullest].segments, rows[other].segments):
                if self._effort <= 0:
                    return False
                if (second := self._below(most, theirs)) and (first := self._below(most, ours)):
                    rows[fullest], rows[other] = first, second
                    return True
        return False

    def _below(self, tiles: int, segments: Segments) -> _Tree | None:
        """These segments as a row, if they fit the bucket and have fewer tiles than this."""
        self._effort -= len(segments)
        row = _lay_out(segments, self._bucket.length, self._tile)
        fits = row.length <= self._bucket.length and row.targets <= self._bucket.targets
        return row if fits and row.tiles < tiles else None


def _divisions(ours: Segments, theirs: Segments) -> Iterator[tuple[Segments, Segments]]:
    """Other ways to make two rows of these, with those that change the most first."""
    # Halves that keep shared prefixes together.
    by_prefix = sorted(ours + theirs, key=lambda segment: segment.order)
    yield by_prefix[: len(by_prefix) // 2], by_prefix[len(by_prefix) // 2 :]
    # Halves that each have their part of the long segments.
    halves: tuple[Segments, Segments] = [], []
    lengths = [0, 0]
    for segment in sorted(by_prefix, key=lambda segment: -len(segment.tokens)):
        shorter = lengths.index(min(lengths))
        halves[shorter].append(segment)
        lengths[shorter] += len(segment.tokens)
    yield halves
    if len(by_prefix) <= _MOST_TO_SWAP:
        for given in ours:
            left = [segment for segment in ours if segment is not given]
            yield left, [*theirs, given]
            for taken in theirs:
                yield [*left, taken], [given, *(s for s in theirs if s is not taken)]


def _lay_out(segments: Segments, row_length: int, tile: int) -> _Tree:
    """Counts a row's tokens and tiles, as `build_tree` would place them, without making its arrays."""

    def blocks(start: int, count: int) -> range:
        return range(start // tile, (start + count - 1) // tile + 1)

    segments = sorted(segments, key=lambda segment: segment.order)
    neighbours = itertools.pairwise(segment.labels for segment in segments)
    prefixes = itertools.chain([0], itertools.starmap(shared_prefix, neighbours))
    # Padding sees itself, so every tile on the diagonal is visited.
    tiles = {(block, block) for block in blocks(0, row_length)}
    path: list[_Run] = []
    length = 0
    for segment, shared in zip(segments, prefixes, strict=False):
        path = [_Run(d, start, min(count, shared - d)) for d, start, count in path if d < shared]
        if new := len(segment.tokens) - shared:
            path.append(_Run(shared, length, new))
            seen = {block for run in path for block in blocks(run.start, run.length)}
            tiles.update((own, key) for own in blocks(length, new) for key in seen if key <= own)
            length += new
    return _Tree(segments, length, sum(len(s.targets) for s in segments), len(tiles))
