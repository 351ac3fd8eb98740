"""The vocabulary projection, in chunks, against one projection of the whole row."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.runs import make_config
from tunix_common.algorithms.base import Algorithm
from tunix_common.models.config import read_model_config
from tunix_common.models.decoder import Activation, Decoder, bind, shapes_of
from tunix_common.models.placement import trainer_placement
from tunix_common.protos.broker_pb2 import Bucket
from tunix_trainer.attention.backends import plain_attention
from tunix_trainer.learning import forward, head
from tunix_trainer.learning.batches import empty_batch

TEMPERATURE = 0.7


def chain_with_sources(random, length, count, vocabulary):
    batch = empty_batch(Bucket(rows=1, length=length, targets=length), Algorithm.columns)
    batch.tokens[0], batch.targets[0] = random.integers(vocabulary, size=(2, length))
    batch.positions[0], batch.subtree_end[0], batch.source_count[...] = range(length), length, count
    batch.sources[0, :count] = np.sort(random.choice(length, count, replace=False))
    # In any order. With few sources, a chunk has more targets than the head reads at once.
    batch.places[0] = random.permutation(length) % count
    batch.columns["weights"][0] = random.normal(size=length)
    return batch


@pytest.mark.parametrize("length", [10, 29], ids=["one chunk, kept", "three, computed again"])
def test_any_count_of_sources_gives_the_logprobs_and_the_gradient(
    tmp_path, tiny_model, monkeypatch, length
):
    monkeypatch.setattr(head, "_CPU_CHUNK", 12)
    monkeypatch.setattr(head, "_CPU_GRAIN", 4)
    config, random = read_model_config(tiny_model), np.random.default_rng(0)
    placement = trainer_placement(make_config(tmp_path, tiny_model), config, jax.devices()[:1])
    decoder = Decoder(config)
    params = {n: random.normal(0, 0.3, s.shape).astype("f") for n, s in shapes_of(decoder).items()}

    def in_chunks(model, batch):
        return forward.target_logprobs(model, batch, TEMPERATURE, placement, tuple(Activation))[0][
            0
        ]

    def at_once(model, batch):
        attend = plain_attention(batch.subtree_end, batch.positions, None)
        logits = model.logits(model(batch.tokens, batch.positions, attend))[0] / TEMPERATURE
        return jax.nn.log_softmax(logits)[batch.sources[0, batch.places[0]], batch.targets[0]]

    def differentiated(logprobs):
        def total(params, batch):
            return jnp.sum(logprobs(bind(decoder, params), batch) * batch.columns["weights"][0])

        return jax.jit(jax.value_and_grad(total))

    found, expected = differentiated(in_chunks), differentiated(at_once)
    for count in range(1, length + 1):
        batch = chain_with_sources(random, length, count, config.vocabulary)
        leaves = (jax.tree.leaves(function(params, batch)) for function in (found, expected))
        for ours, naive in zip(*leaves, strict=True):
            np.testing.assert_allclose(ours, naive, rtol=1e-3, atol=1e-4)
