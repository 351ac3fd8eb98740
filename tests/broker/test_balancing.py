"""Balancing moves segments between rows, so that the fullest has fewer of attention's tiles."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tunix_broker.store.records import SegmentKey
from tunix_broker.training.balancing import _lay_out, balance
from tunix_broker.training.packing import TrainingSegment, choose_layout
from tunix_common.prefix_tree import build_tree
from tunix_common.protos.broker_pb2 import Bucket

# With two ids, sequences share prefixes at every depth.
SEQUENCES = st.lists(st.lists(st.integers(1, 2), min_size=1, max_size=12), min_size=1, max_size=20)


def as_segments(sequences):
    arrays = [np.array(sequence, np.int32) for sequence in sequences]
    return [
        TrainingSegment(SegmentKey(n // 8, n % 8, 0), tokens, np.arange(len(tokens)), tokens, {})
        for n, tokens in enumerate(arrays)
    ]


def tiles_of(row, length, tile):
    """From each sequence's own path through the row, and the diagonal for padding."""
    seen = np.eye(length // tile, dtype=bool)
    for path in build_tree([segment.tokens for segment in row]).paths:
        blocks = np.unique(path // tile)
        seen[np.ix_(blocks, blocks)] |= np.tri(len(blocks), dtype=bool)
    return seen.sum()


def rows_of(layout, segments):
    return [[segments[key] for key in keys] for keys in layout.rows]


@given(SEQUENCES)
def test_a_rows_tokens_and_tiles_are_counted_exactly(sequences):
    row = as_segments(sequences)
    counted = _lay_out(row, 240, 4)
    assert counted.length == len(build_tree([segment.tokens for segment in row]).values)
    assert counted.tiles == tiles_of(row, 240, 4)


@given(SEQUENCES, st.integers(12, 40))
def test_the_same_segments_fit_the_same_bucket_and_no_row_is_fuller(sequences, targets):
    segments = {segment.key: segment for segment in as_segments(sequences)}
    bucket = Bucket(rows=3, length=24, targets=targets)
    before = choose_layout(list(segments.values()), [bucket], final=True)
    after = balance(before, segments, 4)
    assert (after.bucket, len(after.rows)) == (bucket, 3)
    assert sorted(k for r in after.rows for k in r) == sorted(k for r in before.rows for k in r)
    for row in rows_of(after, segments):
        assert len(build_tree([segment.tokens for segment in row]).values) <= 24
        assert sum(len(segment.targets) for segment in row) <= targets
    old, new = (max(tiles_of(row, 24, 4) for row in rows_of(x, segments)) for x in (before, after))
    assert new <= old


def test_the_fullest_row_of_a_slice_is_within_a_tenth_of_the_mean():
    random = np.random.default_rng(0)
    lengths = np.clip(random.lognormal(np.log(3100), 0.3, 256), 1, 8192).astype(int)
    pending = {s.key: s for s in as_segments(random.integers(1, 999, n) for n in lengths)}
    buckets = [Bucket(rows=16, length=n, targets=4 * n) for n in (1024, 2048, 4096, 8192)]
    tiles = []
    while pending:
        layout = choose_layout(list(pending.values()), buckets, final=True, min_length=2800)
        rows = rows_of(balance(layout, pending, 1024), pending)
        tiles.append([tiles_of(row, layout.bucket.length, 1024) for row in rows])
        for key in (key for keys in layout.rows for key in keys):
            del pending[key]
    assert np.max(tiles, axis=1).sum() <= 1.1 * np.mean(tiles, axis=1).sum()
