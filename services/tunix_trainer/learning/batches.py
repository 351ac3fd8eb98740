"""The few shapes, or buckets, that the trainer compiles for, and a micro-batch padded to one."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tunix_common.algorithms.base import Column
from tunix_common.config import RunConfig
from tunix_common.models.routes import UNKNOWN, RouteFormat
from tunix_common.protos.broker_pb2 import Bucket, MicroBatch
from tunix_common.protos.hosts_pb2 import HostShare
from tunix_common.rpc.arrays import pack_ints, unpack_ints
from tunix_common.rpc.columns import read_column, write_column

# A shared token has a target for each of its episodes. Room for targets costs almost nothing.
_TARGETS_PER_TOKEN = 4
_BY_TOKEN = ("tokens", "positions", "subtree_end")


class Batch(NamedTuple):
    """A micro-batch as the compiled step takes it. A target is a sampled token that has a loss."""

    tokens: Any  # [rows, length]
    positions: Any  # [rows, length]
    subtree_end: Any  # [rows, length]
    sources: Any  # [rows, length], the distinct tokens that predict a target, then padding
    source_count: Any  # [], the most in any row
    places: Any  # [rows, targets], each target's place in `sources`
    targets: Any  # [rows, targets]
    episodes: Any  # [rows, targets], the number of each target's episode
    columns: dict[str, Any]  # each [rows, targets], by name; 0 for padding
    routes: Any = (
        None  # [rows, length, routed layers * experts per token], as stored, for router replay
    )


def bucket_ladder(config: RunConfig, rows: int = 1) -> list[Bucket]:
    """`rows` is how many the mesh trains side by side."""
    top = config.rollout.max_episode_tokens
    # A step's last micro-batch is partly empty, which costs more the more rows it has.
    shares = (8, 4, 2, 1) if rows >= 8 else (4, 2, 1)
    lengths = config.train.buckets or [max(top // share, min(top, 128)) for share in shares]
    mesh = config.train.mesh
    if mesh.context > 1:
        lengths = [n + -n % (mesh.context * mesh.tensor) for n in lengths]
    return [
        Bucket(rows=rows, length=n, targets=n * _TARGETS_PER_TOKEN) for n in sorted(set(lengths))
    ]


def empty_batch(bucket: Bucket, columns: Sequence[Column]) -> Batch:
    """It has no routes."""
    tokens, targets = (bucket.rows, bucket.length), (bucket.rows, bucket.targets)
    return Batch(
        tokens=np.zeros(tokens, np.int32),
        positions=np.zeros(tokens, np.int32),
        subtree_end=np.zeros(tokens, np.int32),
        sources=np.zeros(tokens, np.int32),
        source_count=np.zeros((), np.int32),
        places=np.zeros(targets, np.int32),
        targets=np.zeros(targets, np.int32),
        episodes=np.zeros(targets, np.int32),
        columns={column.name: np.zeros(targets, column.dtype) for column in columns},
    )


def split_among_hosts(
    message: MicroBatch, columns: Sequence[Column], hosts: Iterable[Sequence[int]]
) -> list[HostShare]:
    """Cuts out each host's share of a micro-batch. `hosts` has the rows that each computes."""
    bucket = message.bucket
    by_token = {n: unpack_ints(getattr(message, n)).reshape(bucket.rows, -1) for n in _BY_TOKEN}
    by_target = {n: unpack_ints(getattr(message, n)) for n in ("targets", "episodes")}
    by_column = {c.name: read_column(message, c.name, c.dtype) for c in columns}
    rows, sources = np.divmod(unpack_ints(message.sources), bucket.length)
    bounds = np.searchsorted(rows, np.arange(bucket.rows + 1))
    is_source = np.zeros((bucket.rows, bucket.length), bool)
    is_source[rows, sources] = True
    source_count = int(is_source.sum(1).max())
    routes = np.frombuffer(message.routes, np.uint8).reshape(bucket.rows, -1)

    def share(own: Sequence[int]) -> HostShare:
        targets = np.concatenate([np.arange(bounds[row], bounds[row + 1]) for row in own])
        renumbered = np.searchsorted(own, rows[targets])
        part = MicroBatch(
            step=message.step,
            bucket=Bucket(rows=len(own), length=bucket.length, targets=bucket.targets),
            sources=pack_ints(renumbered * bucket.length + sources[targets]),
            routes=routes[list(own)].tobytes(),
        )
        for name, array in by_token.items():
            setattr(part, name, pack_ints(array[list(own)]))
        for name, array in by_target.items():
            setattr(part, name, pack_ints(array[targets]))
        for name, array in by_column.items():
            write_column(part, name, array[targets])
        return HostShare(rows=part, source_count=source_count)

    return [share(own) for own in hosts]


def to_batch(
    message: MicroBatch, columns: Sequence[Column], routes: RouteFormat | None = None
) -> Batch:
    """The message lists its targets end to end. This puts each row's in a row of their own."""
    batch = empty_batch(message.bucket, columns)
    if routes:
        packed = message.routes or bytes([UNKNOWN]) * (batch.tokens.size * routes.token_bytes)
        batch = batch._replace(routes=routes.unpack(packed).reshape(*batch.tokens.shape, -1))
    for name in _BY_TOKEN:
        getattr(batch, name)[...] = unpack_ints(getattr(message, name)).reshape(batch.tokens.shape)
    per_target = [
        (batch.targets, unpack_ints(message.targets)),
        (batch.episodes, unpack_ints(message.episodes)),
        *((batch.columns[c.name], read_column(message, c.name, c.dtype)) for c in columns),
    ]
    rows, sources = np.divmod(unpack_ints(message.sources), message.bucket.length)
    bounds = np.searchsorted(rows, np.arange(message.bucket.rows + 1))
    for row in range(message.bucket.rows):
        own = slice(bounds[row], bounds[row + 1])
        distinct, places = np.unique(sources[own], return_inverse=True)
        batch.sources[row, : len(distinct)] = distinct
        batch.source_count[...] = max(batch.source_count, len(distinct))
        batch.places[row, : len(places)] = places
        for array, values in per_target:
            array[row, : len(places)] = values[own]
    return batch
