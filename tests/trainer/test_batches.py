"""A host's share of a micro-batch gives its devices the rows that the whole would."""

import jax
import numpy as np

from tests.support.steps import LONGEST, draw_step, micro_batches
from tunix_common.algorithms.grpo import Grpo
from tunix_common.protos.broker_pb2 import Bucket
from tunix_trainer.learning.batches import split_among_hosts, to_batch

# A slice's hosts need not hold neighbouring rows, and with a tensor axis two may hold the same.
HOSTS = [[0, 1, 4, 5], [2, 3, 6, 7], [2, 3, 6, 7], [8], list(range(9, 16))]


def test_each_host_is_sent_its_own_rows_and_no_others(tiny_model):
    groups = draw_step(0, lambda tokens: np.full(len(tokens), -2.4))
    bucket = Bucket(rows=16, length=LONGEST, targets=4 * LONGEST)
    message = max(micro_batches(tiny_model, {}, groups, [bucket])[0], key=lambda m: len(m.targets))
    whole = to_batch(message, Grpo.columns)
    shares = split_among_hosts(message, Grpo.columns, HOSTS)
    for rows, share in zip(HOSTS, shares, strict=True):
        assert share.source_count == whole.source_count
        own = to_batch(share.rows, Grpo.columns)._replace(source_count=None)
        expected = jax.tree.map(lambda a, rows=rows: a[rows], whole._replace(source_count=None))
        jax.tree.map(np.testing.assert_array_equal, own, expected)
    assert sum(share.ByteSize() for share in shares[:1] + shares[2:]) < 1.05 * message.ByteSize()
