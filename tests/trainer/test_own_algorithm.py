"""An algorithm is one object. This one brings a column and a parameter, and nothing else knows."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.support.broker import HandBroker
from tests.support.episodes import make_episode, make_segment
from tests.support.runs import make_config
from tunix_common.algorithms.base import Algorithm, Column
from tunix_common.algorithms.registry import ALGORITHMS
from tunix_common.models.config import read_model_config
from tunix_common.models.tensors import StoredTensors, tensor_shapes
from tunix_trainer.checkpoints import Checkpoints
from tunix_trainer.export import export
from tunix_trainer.learning.learner import Learner


def reply_rewards(targets):
    rewards = np.zeros(targets.positions[-1] + 1)
    for reply in targets.episode.replies:
        if reply.segment == targets.segment:
            rewards[reply.start : reply.end] = reply.reward
    return rewards[targets.positions]


class LearnedBaseline(Algorithm):
    """REINFORCE on each reply's own reward, less one number that is fitted to the rewards."""

    presets = {"grpo": {}}  # noqa: RUF012
    columns = (*Algorithm.columns, Column("rewards", reply_rewards))

    def advantages(self, rewards, episodes=()):
        return list(rewards)

    def weigh(self, tokens):
        return 1, tokens

    def own_parameters(self):
        return {"baseline": np.full((), 0.5, np.float32)}

    def loss(self, inputs):
        from jax.lax import stop_gradient

        error = inputs.columns["rewards"] - inputs.parameters["baseline"]
        return error**2 - stop_gradient(error) * inputs.logprobs, {"squared_error": error**2}


def episode(index, first, second):
    """Its first reply has two tokens, and its second, on a branch, has one."""
    segments = [
        make_segment([0, 6, 7, 8], [False, False, True, True]),
        make_segment([0, 6, 7, 8, 6, 9], [False] * 5 + [True]),
    ]
    episode = make_episode(0, index, first + second, segments)
    episode.replies.add(segment=0, start=2, end=4, finish="FINISH_STOP", reward=first)
    episode.replies.add(segment=1, start=5, end=6, finish="FINISH_STOP", reward=second, parent=0)
    return episode


def test_its_column_reaches_its_loss_and_its_parameter_stays_with_the_trainer(
    tmp_path, tiny_model, monkeypatch
):
    monkeypatch.setitem(ALGORITHMS, "grpo", LearnedBaseline)
    config = make_config(
        tmp_path,
        tiny_model,
        rollout={"group_size": 2},
        pipeline={"groups_per_step": 1},
        train={"learning_rate": 0.125},
    )
    model = read_model_config(tiny_model)
    learner = Learner(config, model)
    learner.start_from(StoredTensors(tiny_model, model))
    broker = HandBroker(config, learner.buckets)
    broker.submit(episode(0, 1, 2))
    broker.submit(episode(1, 3, 5))
    batches, close = broker.take()
    broker.store.close()
    for batch in batches:
        learner.accumulate(batch)
    metrics = learner.apply(close.denominator)

    assert metrics["squared_error"] == pytest.approx(
        np.mean((np.array([1, 1, 2, 3, 3, 5]) - 0.5) ** 2)
    )
    # Adam's first step is the learning rate, toward the rewards.
    assert learner.state.params["algorithm.baseline"] == pytest.approx(0.625, rel=1e-4)
    assert learner.snapshot().keys() == learner.state.params.keys() - {"algorithm.baseline"}

    checkpoints = Checkpoints(str(tmp_path / "saved"), "t")
    checkpoints.begin_save(1, learner.state)
    checkpoints.wait()
    assert (tmp_path / "saved/t/1").is_dir()
    export(str(tiny_model), str(tmp_path / "saved/t"), 1, tmp_path / "out")
    assert load_file(tmp_path / "out/model.safetensors").keys() == tensor_shapes(model).keys()
