"""From a file of demonstrations to a gradient, which is that of a naive loop in any layout."""

import jax
import numpy as np
import pytest

from tests.support.broker import HandBroker
from tests.support.demonstrations import conversation, write_sft_file
from tests.support.naive import NaiveModel
from tests.support.tensors import unstack
from tests.support.tiny import CONTROLS
from tunix_common.config import load_run_file
from tunix_common.models.config import read_model_config
from tunix_common.models.tensors import StoredTensors, transpose_layers
from tunix_rollout.demonstrations import Demonstrator
from tunix_rollout.tokens.chat import Chat
from tunix_trainer.learning.learner import Learner

# Some share a prefix, one is another's start, and two are equal.
SHOWN = [("?", "a"), ("?", "a", "c", "cc"), ("?", "ac"), ("bb?", "c" * 15), ("c", "b"), ("c", "b")]
VOCABULARY = [*CONTROLS, *"?abc"]


def by_hand(texts):
    """The tokens of a conversation, and which of them are the assistant's."""
    pieces = [("<s>", False)]
    for place, text in enumerate(texts):
        is_reply = place % 2 == 1
        pieces.append(("<|assistant|>" if is_reply else "<|user|>", False))
        pieces += [(piece, is_reply) for piece in [*text, "<|end|>"]]
    tokens = [VOCABULARY.index(piece) for piece, _ in pieces]
    padding = (0, 32 - len(pieces))
    return np.pad(tokens, padding), np.pad([is_reply for _, is_reply in pieces], padding)


@pytest.fixture(scope="module")
def naive(tiny_model):
    """Each demonstration's count of targets, its summed cross-entropy, and the gradient of that."""
    model = NaiveModel(tiny_model)
    summed = jax.jit(
        jax.value_and_grad(lambda t, ids, mask: -(model.logprobs(t, ids) * mask).sum())
    )
    return [(mask.sum(), *summed(model.tensors, ids, mask)) for ids, mask in map(by_hand, SHOWN)]


@pytest.mark.parametrize(
    ("train", "micro_batches"),
    [
        ({"buckets": [24]}, 2),
        pytest.param({"buckets": [64], "aggregation": "episode"}, 1, marks=pytest.mark.lengthy),
    ],
)
def test_the_loss_is_the_cross_entropy_of_the_assistants_tokens(
    tiny_model, tmp_path, naive, train, micro_batches
):
    run_file = write_sft_file(
        tmp_path,
        tiny_model,
        [conversation(*texts) for texts in SHOWN],
        train=train | {"steps": 1},
        rollout={"max_episode_tokens": 24, "temperature": 0.5},
        pipeline={"groups_per_step": len(SHOWN)},
    )
    config, model = load_run_file(run_file), read_model_config(tiny_model)
    learner = Learner(config, model)
    learner.start_from(StoredTensors(tiny_model, model))
    broker = HandBroker(config, learner.buckets)
    demonstrator = Demonstrator(config, config.environments[0], Chat(tiny_model, {}))
    for group, lease in list(broker.leases.items()):
        episode = demonstrator.render(lease.task_json)
        episode.group = group
        broker.submit(episode)
    batches, close = broker.take()
    broker.store.close()
    assert len(batches) >= micro_batches
    for batch in batches:
        learner.accumulate(batch)
    found = unstack(transpose_layers(jax.tree.map(np.array, learner._gradient)), model)

    counts = np.array([count for count, _, _ in naive])
    weights = (
        1 / (len(SHOWN) * counts) if "aggregation" in train else [1 / counts.sum()] * len(SHOWN)
    )
    for name, gradient in found.items():
        expected = sum(w * own[name] for w, (_, _, own) in zip(weights, naive, strict=True))
        np.testing.assert_allclose(gradient / close.denominator, expected, rtol=1e-3, atol=1e-5)
    loss = sum(weight * own for weight, (_, own, _) in zip(weights, naive, strict=True))
    assert learner.apply(close.denominator)["loss"] == pytest.approx(float(loss), rel=1e-4)
