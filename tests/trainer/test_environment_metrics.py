import json

import numpy as np
import pytest

from tests.support.broker import HandBroker
from tests.support.episodes import make_episode, make_segment
from tests.support.naive import NaiveModel
from tests.support.runs import make_config
from tunix_common.models.config import read_model_config
from tunix_common.models.tensors import StoredTensors
from tunix_common.protos.broker_pb2 import StepApplied
from tunix_trainer.learning.learner import Learner


def test_each_environment_has_its_own_entropy_and_logprob_gap(tmp_path, tiny_model):
    sizes = {"rollout": {"group_size": 2}, "pipeline": {"groups_per_step": 2, "max_staleness": 0}}
    config = make_config(tmp_path, tiny_model, **sizes)
    (echo,) = config.environments
    config = config.model_copy(
        update={"environments": [echo, echo.model_copy(update={"name": "web"})]}
    )
    model, naive = read_model_config(tiny_model), NaiveModel(tiny_model)
    learner = Learner(config, model)
    learner.start_from(StoredTensors(tiny_model, model))
    broker = HandBroker(config, learner.buckets)
    expected = {}
    for group, lease in broker.leases.items():
        tokens, gap = [0, 6 + group, 7], 0.1 + 0.2 * group
        row = naive.table(naive.tensors, tokens)[1]
        expected[lease.environment] = pytest.approx((-np.exp(row) @ row, gap), abs=1e-4)
        for index in range(2):
            segment = make_segment(tokens, [False, False, True], row[7] - gap)
            broker.submit(make_episode(group, index, index, [segment]))
    batches, close = broker.take()
    for batch in batches:
        learner.accumulate(batch)
    metrics = learner.apply(close.denominator)
    figures = broker.monitor.step_figures(StepApplied(step=1, metrics=metrics))
    found = {name: (e["entropy"], e["logprob_gap"]) for name, e in figures["environments"].items()}
    assert found == expected
    assert sorted(found) == ["echo", "web"]
    assert metrics["logprob_gap"] == pytest.approx(0.2, abs=1e-4)
    json.dumps(figures, allow_nan=False)
