"""A policy that compiles in no time: a token's logprob, by the position and the token before it."""

import jax
import numpy as np

from tests.support.steps import LONGEST
from tunix_common.protos.broker_pb2 import Bucket
from tunix_trainer.learning.batches import empty_batch, to_batch

LARGEST = Bucket(rows=3, length=2 * LONGEST, targets=8 * LONGEST)
POLICY, REFERENCE = -np.random.default_rng(0).uniform(0.3, 2.5, (2, LONGEST, 11, 11))


def places_in_table(tokens):
    return np.arange(len(tokens) - 1), tokens[:-1], tokens[1:]


def logprobs_from(table):
    return lambda tokens: np.append(0, table[places_in_table(tokens)])


def padded_batch(message, columns):
    """In the shape of `LARGEST`, so that one program serves every layout."""
    return jax.tree.map(
        lambda a, to: np.pad(a, [(0, n - m) for m, n in zip(a.shape, to.shape, strict=True)]),
        to_batch(message, columns)._replace(source_count=None),
        empty_batch(LARGEST, columns)._replace(source_count=None),
    )
