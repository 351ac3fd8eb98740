"""Decides which route through the experts each token of a group is trained with.

A group's episodes share prefixes, and may have been routed differently along them, as when they were
sampled at different versions. A shared token gets the route of the first episode that has one. That
depends on the group alone, so the gradient does not depend on packing. Two groups share a token only
if they also agree on its route.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tunix_broker.training.packing import SharedRoutes, TrainingSegment
from tunix_common.models.routes import UNKNOWN
from tunix_common.prefix_tree import build_tree
from tunix_common.protos.episode_pb2 import Segment


def with_routes(
    segments: Sequence[TrainingSegment], stored: Sequence[Segment], token_bytes: int
) -> list[TrainingSegment]:
    """Takes all of a group's segments, and for each the stored one that it was cut from."""
    tree = build_tree([segment.tokens for segment in segments])
    table = np.full((len(tree.values), token_bytes), UNKNOWN, np.uint8)
    is_open = np.ones(len(table), bool)
    for place in sorted(range(len(segments)), key=lambda place: segments[place].key):
        routes = np.frombuffer(stored[place].routes, np.uint8).reshape(-1, token_bytes)
        nodes = tree.paths[place][stored[place].routes_start :][: len(routes)]
        routes = routes[: len(nodes)]
        is_first = is_open[nodes] & (routes.min(axis=1) != UNKNOWN)
        table[nodes[is_first]] = routes[is_first]
        is_open[nodes[is_first]] = False
    labels = _digests(table) << 32 | tree.values.astype(np.uint64)
    return [
        replace(segment, routes=SharedRoutes(table, path, labels[path]))
        for segment, path in zip(segments, tree.paths, strict=True)
    ]


def _digests(table: np.ndarray) -> np.ndarray:
    """32 bits for each row, by multiply-shift hashing. Two rows collide once in 4 billion times."""
    words = np.pad(table, [(0, 0), (0, -table.shape[1] % 4)]).view(np.uint32)
    digests: np.ndarray = np.einsum("ij,j->i", words, _multipliers(words.shape[1])) >> 32
    return digests


@functools.cache
def _multipliers(count: int) -> np.ndarray:
    # A logged layout counts on the same tokens being shared, and raw PCG64 is the same in any NumPy.
    return np.asarray(np.random.PCG64(0).random_raw(count))
