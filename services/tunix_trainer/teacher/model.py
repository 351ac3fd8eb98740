"""Computes a fixed model's logprobs of given tokens, with the trainer's own forward pass.

So any model that can be trained can teach, and it costs what the trainer's reference model does. Rows
are prefix trees, in which a group's prompt is computed once. Attention never forms a row's whole
matrix of scores. Logits exist for one chunk of the scored tokens at a time: with a vocabulary of
150,000 that is 0.6 GB, where a row of 32,000 tokens would take 20.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.stages import Lowered

from tunix_common.config import RunConfig
from tunix_common.models.config import ModelConfig
from tunix_common.models.decoder import Decoder, Params, bind, shapes_of
from tunix_common.models.placement import Placement, shardings_of
from tunix_common.models.tensors import StoredTensors
from tunix_common.prefix_tree import build_tree, shared_prefix
from tunix_common.protos.broker_pb2 import Bucket, MicroBatch
from tunix_common.rpc.arrays import pack_ints
from tunix_trainer.learning.batches import Batch, bucket_ladder, to_batch
from tunix_trainer.learning.forward import placed_batch, target_logprobs
from tunix_trainer.learning.learner import compile_programs, load_params


class Query(NamedTuple):
    """A sequence, and the places in it whose tokens' logprobs are wanted. There is at least one."""

    tokens: np.ndarray
    positions: np.ndarray


@dataclass
class _Row:
    """The queries of one prefix tree, by their places in the queue."""

    members: dict[int, Query] = field(default_factory=dict)
    tokens: int = 0
    targets: int = 0

    def cost(self, query: Query) -> int:
        """How many tokens the tree would gain."""
        shared = (shared_prefix(query.tokens, other.tokens) for other in self.members.values())
        return len(query.tokens) - max(shared, default=0)


class TeacherPrograms:
    """The forward pass in each of the run's buckets. It holds no array, so it lowers for any chip."""

    def __init__(self, config: RunConfig, model: ModelConfig, placement: Placement) -> None:
        self._placement = placement
        self._temperature = config.rollout.temperature
        self._decoder = Decoder(model)
        self.buckets = bucket_ladder(config, placement.rows)
        self.params = placement.place(shapes_of(self._decoder), placement.dtype)

    def batch(self, bucket: Bucket) -> Batch:
        return placed_batch(bucket, (), self._placement)

    def logprobs(self, bucket: Bucket) -> Lowered:
        """(params, batch) -> each target's logprob, [rows, targets]"""
        placement = self._placement

        def teacher_logprobs(params: Params, batch: Batch) -> Any:
            model = bind(self._decoder, params)
            return target_logprobs(model, batch, self._temperature, placement, keep=()).logprobs

        with placement.exact():
            program = jax.jit(teacher_logprobs, out_shardings=placement.replicated)
            return placement.lower(program, self.params, self.batch(bucket))


class TeacherModel:
    """The teacher's weights on its devices. Everything is compiled when it is built."""

    def __init__(self, programs: TeacherPrograms, tensors: StoredTensors) -> None:
        self._buckets = buckets = programs.buckets
        compiled = compile_programs(*(functools.partial(programs.logprobs, b) for b in buckets))
        self._programs = {b.length: program for b, program in zip(buckets, compiled, strict=True)}
        self._shardings = shardings_of(programs.batch(buckets[0]))
        self._params = load_params(tensors, programs.params)

    def score_some(self, queue: Sequence[Query]) -> list[np.ndarray]:
        """Computes one batch, and returns the logprobs of the queries at the front of the queue."""
        for bucket in self._buckets:
            rows = _fill(queue, bucket)
            if sum(len(row.members) for row in rows) == len(queue):
                break
        batch = jax.device_put(to_batch(_micro_batch(rows, bucket), ()), self._shardings)
        logprobs = np.asarray(self._programs[bucket.length](self._params, batch))
        found: dict[int, np.ndarray] = {}
        for row, own in zip(rows, logprobs, strict=True):
            ends = np.cumsum([len(query.positions) for query in row.members.values()], dtype=int)
            found |= dict(zip(row.members, np.split(own, ends), strict=False))
        return [found[place] for place in range(len(found))]


def _fill(queue: Sequence[Query], bucket: Bucket) -> list[_Row]:
    """Puts queries into the rows in their order, each where it adds least, until one does not fit."""
    rows = [_Row() for _ in range(bucket.rows)]
    for place, query in enumerate(queue):
        choices = [
            (cost, row)
            for row in rows
            if row.tokens + (cost := row.cost(query)) <= bucket.length
            and row.targets + len(query.positions) <= bucket.targets
        ]
        if not choices:
            break
        cost, row = min(choices, key=lambda choice: choice[0])
        row.members[place] = query
        row.tokens += cost
        row.targets += len(query.positions)
    return rows


def _micro_batch(rows: Sequence[_Row], bucket: Bucket) -> MicroBatch:
    tokens, positions, subtree_end = np.zeros((3, bucket.rows, bucket.length), np.int32)
    sources, targets = [], []
    for number, row in enumerate(rows):
        queries = list(row.members.values())
        tree = build_tree([query.tokens for query in queries])
        own = np.s_[number, : len(tree.values)]
        tokens[own], positions[own], subtree_end[own] = (
            tree.values,
            tree.positions,
            tree.subtree_end,
        )
        for query, path in zip(queries, tree.paths, strict=True):
            sources.append(number * bucket.length + path[query.positions - 1])
            targets.append(query.tokens[query.positions])
    return MicroBatch(
        bucket=bucket,
        tokens=pack_ints(tokens),
        positions=pack_ints(positions),
        subtree_end=pack_ints(subtree_end),
        sources=pack_ints(np.concatenate(sources)),
        targets=pack_ints(np.concatenate(targets)),
        episodes=pack_ints(np.zeros(sum(map(len, targets)))),
    )
