"""Scores a sampler's replies with the train step itself, and gives the trainer the trial's update."""

import asyncio
from collections.abc import Sequence

import jax
import numpy as np

from tunix_common.algorithms.registry import algorithm_of
from tunix_common.config import RunConfig
from tunix_common.doctor import trial
from tunix_common.models.config import ModelConfig
from tunix_common.models.tensors import stack_param, tensor_names
from tunix_common.prefix_tree import build_tree
from tunix_common.protos.broker_pb2 import MicroBatch
from tunix_common.protos.weights_pb2 import Piece
from tunix_common.rpc.arrays import pack_ints
from tunix_common.rpc.columns import write_column
from tunix_common.weights.pieces import in_thread
from tunix_trainer.learning.learner import Learner
from tunix_trainer.weights.share import HostShare


def micro_batch(
    config: RunConfig, learner: Learner, prompt: np.ndarray, replies: Sequence[trial.Reply]
) -> MicroBatch:
    """Every row is the tree of these replies to one prompt, in the smallest bucket that holds it."""
    tree = build_tree([np.append(prompt, reply.tokens).astype(np.int32) for reply in replies])
    bucket = next(bucket for bucket in learner.buckets if bucket.length >= len(tree.values))
    sources = np.concatenate([path[len(prompt) - 1 : -1] for path in tree.paths])
    counts = [len(reply.tokens) for reply in replies]

    def by_token(row: np.ndarray) -> bytes:
        return pack_ints(np.tile(np.pad(row, (0, bucket.length - len(row))), bucket.rows))

    message = MicroBatch(
        bucket=bucket,
        tokens=by_token(tree.values),
        positions=by_token(tree.positions),
        subtree_end=by_token(tree.subtree_end),
        sources=pack_ints((sources + bucket.length * np.arange(bucket.rows)[:, None]).ravel()),
        targets=pack_ints([token for reply in replies for token in reply.tokens] * bucket.rows),
        episodes=pack_ints(np.repeat(np.arange(bucket.rows * len(replies)), counts * bucket.rows)),
    )
    logprobs = [logprob for reply in replies for logprob in reply.logprobs] * bucket.rows
    given = {"logprobs": logprobs, "weights": 1, "advantages": 1, "rewards": 1}
    for column in algorithm_of(config.train).columns:
        values = np.full(len(logprobs), given.get(column.name, 0), column.dtype)
        write_column(message, column.name, values)
    return message


def logprob_gap(learner: Learner, message: MicroBatch) -> float:
    """The metric of that name: the mean distance from the sampler's logprobs, in nats."""
    learner.accumulate(message)
    sums = learner.metric_sums()
    learner.drop_partial_step()
    return sums["logprob_gap"] / sums["targets"]


def take_update(learner: Learner, model: ModelConfig, update: trial.Update, lora: bool) -> None:
    """Sets the trained parameters to the trial's version 1. Call it before any step."""
    params = learner.state.params
    for name, old in params.items():
        if not tensor_names(name, model):  # It is the algorithm's own.
            continue
        if lora:
            layers = stack_param(name, update, model).astype(np.float32)
            params[name] = jax.make_array_from_callback(old.shape, old.sharding, layers.__getitem__)
        else:
            # Reading the model a second time would take minutes.
            params[name] = jax.device_put(old * trial.SHRINK, old.sharding).block_until_ready()
        old.delete()


async def check_pieces(share: HostShare, learner: Learner, update: trial.Update) -> list[bool]:
    """For each piece of the weights that this host would publish, whether it is the update's."""
    pieces = await share.publish(1, learner.snapshot())

    def is_right(piece: Piece) -> bool:
        box = tuple(slice(a, a + n) for a, n in zip(piece.start, piece.shape, strict=True))
        found = share.server.versions[1].arrays[piece.checksum]
        expected = update.part(piece.tensor, box).ravel()
        differs = found != expected
        # A device may round the very smallest numbers to zero.
        return bool(np.all(np.abs(found[differs] - expected[differs]) < 1e-30))

    return await asyncio.gather(*(in_thread(is_right, piece) for piece in pieces))
