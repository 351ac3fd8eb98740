"""Schedules and clipping, against Optax's own."""

import jax
import numpy as np
import optax
import pytest

from tunix_common.config.train import TrainConfig
from tunix_trainer.learning.optimizer import Optimizer


def rates(**keys):
    optimizer = Optimizer(TrainConfig(steps=6, learning_rate=1.0, **keys))
    return [optimizer.learning_rate(step) for step in range(1, 7)]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, [1] * 6),
        ({"warmup_steps": 4}, [0.25, 0.5, 0.75, 1, 1, 1]),
        ({"warmup_steps": 2, "schedule": "linear"}, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ({"warmup_steps": 10, "schedule": "linear"}, [0.1, 0.2, 0.3, 0.4, 0.5, 0.6]),
        ({"schedule": "linear", "decay_steps": 2, "min_learning_rate": 0.2}, [1, 0.6] + [0.2] * 4),
        (
            {"algorithm": "ppo", "critic_warmup_steps": 2, "warmup_steps": 2, "schedule": "linear"},
            [0, 0, 0.5, 1, 1, 0.5],
        ),
    ],
)
def test_the_rate_of_each_step(keys, expected):
    assert rates(**keys) == pytest.approx(expected)


def test_cosine_is_optaxs():
    expected = optax.cosine_decay_schedule(1.0, 6, alpha=0.1)(np.arange(6))
    np.testing.assert_allclose(rates(schedule="cosine", min_learning_rate=0.1), expected, rtol=1e-6)


def test_a_schedule_can_be_the_users(tmp_path):
    (tmp_path / "own.py").write_text("def f(progress): return 1 if progress < 0.5 else 0.1")
    assert rates(schedule=f"{tmp_path}/own.py:f") == [1, 1, 1, 0.1, 0.1, 0.1]


@pytest.mark.parametrize(
    ("keys", "adam"),
    [
        ({}, optax.adam(0.1)),
        ({"max_grad_norm": 1.0}, optax.adam(0.1)),
        (
            {"adam_betas": [0.8, 0.95], "weight_decay": 0.3},
            optax.adamw(0.1, 0.8, 0.95, weight_decay=0.3),
        ),
    ],
)
def test_steps_are_those_of_optaxs_clipped_adam(keys, adam):
    ours = Optimizer(TrainConfig(steps=4, **keys))
    theirs = optax.chain(optax.clip_by_global_norm(keys.get("max_grad_norm", np.inf)), adam)
    random = np.random.default_rng(0)
    params = expected = {"a": np.ones(3, np.float32), "b": np.ones(2, np.float32)}
    moments, state = ours.init(params), theirs.init(params)
    our_step, their_update = jax.jit(ours.step), jax.jit(theirs.update)
    for size in (0.01, 100, 0, 3):
        gradient = {name: size * random.normal(size=p.shape) for name, p in params.items()}
        params, moments, norm = our_step(params, moments, gradient, 0.1)
        updates, state = their_update(gradient, state, expected)
        expected = optax.apply_updates(expected, updates)
        assert norm == pytest.approx(np.linalg.norm(np.concatenate([*gradient.values()])))
    for name in params:
        np.testing.assert_allclose(params[name], expected[name], rtol=1e-5)
