"""The functions that the broker calls, and how a run file chooses them."""

import subprocess
import sys

import numpy as np
import pytest

from tests.support.runs import make_config, write_run_file
from tunix_common.algorithms import registry
from tunix_common.algorithms.grpo import Grpo
from tunix_common.algorithms.registry import algorithm_of
from tunix_common.config import load_run_file
from tunix_common.config.changes import differences, recipe
from tunix_common.config.train import TrainConfig
from tunix_common.errors import InputError

ADVANTAGES = ["standardized", "centered", "leave_one_out"]


def grading(**keys):
    return algorithm_of(TrainConfig(steps=1, **keys))


def own_function(folder, body):
    (folder / "own.py").write_text(body)
    return f"{folder}/own.py:f"


@pytest.mark.parametrize(
    ("advantage", "expected"),
    [
        ("standardized", np.array([3, -1, -1, -1]) / 3**0.5),
        ("centered", [0.75, -0.25, -0.25, -0.25]),
        ("leave_one_out", [1, -1 / 3, -1 / 3, -1 / 3]),
    ],
)
def test_advantages_of_one_success_in_four(advantage, expected):
    found = grading(advantage=advantage).advantages([1, 0, 0, 0])
    np.testing.assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.parametrize("advantage", ADVANTAGES)
@pytest.mark.parametrize("rewards", [[0.35] * 8, [0.1] * 3, [0.35]])
def test_equal_rewards_give_exact_zeros(advantage, rewards):
    assert grading(advantage=advantage).advantages(rewards) == [0] * len(rewards)


def test_standardized_advantages_are_bounded_by_the_groups_size():
    for outlier in (0.95, 0.35 + 1e-12, 1e15):
        assert max(grading().advantages([0.35] * 7 + [outlier])) <= 7**0.5 + 1e-9


@pytest.mark.parametrize(
    ("keys", "bounds"),
    [
        ({}, (0.2, 0.2)),
        ({"algorithm": "dapo"}, (0.2, 0.28)),
        ({"algorithm": "dapo", "clip": 0.1}, (0.1, 0.1)),
        ({"algorithm": "gspo"}, (3e-4, 4e-4)),
        ({"algorithm": "gspo", "clip_high": 0.01}, (3e-4, 0.01)),
        ({"algorithm": "gspo", "loss": "dppo"}, (0.2, 0.2)),
        ({"algorithm": "rloo"}, (1, 1)),
        ({"algorithm": "rloo", "loss": "clip"}, (0.2, 0.2)),
    ],
)
def test_bounds_default_to_the_scale_of_what_they_bound(keys, bounds):
    train = TrainConfig(steps=1, **keys)
    assert (train.clip, train.clip_high) == bounds
    assert TrainConfig(**train.model_dump()) == train


@pytest.mark.parametrize(
    ("train", "message"),
    [
        ({"algorithm": "a2c"}, "train.algorithm: .*'gspo'.* found 'a2c'"),
        ({"gae_lambda": 0.9}, "`gae_lambda` needs a critic, and `grpo` has none"),
        ({"length_penalty": {"start": 8, "end": 8}}, r"`start` \(8\) must be below `end`"),
        ({"adam_betas": [0.9, 1]}, "train.adam_betas.1: .*less than 1"),
        ({"loss": "ppo"}, "train.loss: expected `clip`, `truncate`, `dppo` or `file.py:function`"),
        ({"advantage": ["centered"]}, "train.advantage: expected `standardized`"),
        ({"schedule": "cosine", "steps": None, "epochs": 1}, "needs `steps` or `decay_steps`"),
        ({"schedule": "linear", "min_learning_rate": 1}, "cannot exceed `learning_rate`"),
        ({"lora": {"targets": ["lm_head"]}}, "train.lora.targets.0: .*'q_proj'"),
        ({"lora": {"rnak": 4}}, "Did you mean `rank`"),
    ],
)
def test_a_bad_key_is_refused_by_name(tmp_path, train, message):
    with pytest.raises(InputError, match=message):
        make_config(tmp_path, tmp_path, train=train)


@pytest.mark.parametrize(
    ("schedule", "changed"), [("constant", []), ("cosine", ["train.decay_steps"])]
)
def test_more_steps_count_as_a_change_only_if_they_stretch_a_decay(tmp_path, schedule, changed):
    short, long = (
        recipe(
            make_config(tmp_path, tmp_path, train={"schedule": schedule, "steps": n}).model_dump()
        )
        for n in (5, 9)
    )
    assert differences(short, long) == changed


def test_a_function_is_found_beside_the_run_file_or_from_the_command_line(tmp_path, monkeypatch):
    run_file = write_run_file(tmp_path / "run", tmp_path, train={"advantage": "own.py:f"})
    own_function(tmp_path / "run", "def f(rewards): return rewards")
    own_function(tmp_path, "def f(rewards): return -rewards")
    monkeypatch.chdir(tmp_path)
    assert algorithm_of(load_run_file(run_file).train).advantages([1, 2]) == [1, 2]
    typed = load_run_file(run_file, ["train.advantage=own.py:f"])
    assert algorithm_of(typed.train).advantages([1, 2]) == [-1, -2]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("g = 1", "defines no `f`"),
        ("f = 1", "must be a function of one argument"),
        ("def f(rewards, more): pass", "must be a function of one argument"),
        ("def f(rewards): return 1 / 0", "raised ZeroDivisionError"),
        ("def f(rewards): pass", "returned None .* a finite number for each reward"),
        ("def f(rewards): return rewards[1:]", "a finite number for each reward"),
        ("def f(rewards): return rewards * float('nan')", "a finite number for each reward"),
        ("def f(rewards): return rewards * 1e300", "a finite number for each reward"),
    ],
)
def test_a_faulty_function_is_named(tmp_path, body, message):
    with pytest.raises(InputError, match=f"train.advantage: .*{message}"):
        grading(advantage=own_function(tmp_path, body)).advantages([1, 2])


def test_the_broker_loads_no_loss_and_refuses_a_function_that_imports_jax(tmp_path):
    (tmp_path / "jax.py").write_text("")
    reference = own_function(tmp_path, "import jax\ndef f(rewards): return rewards")
    script = f"""
import sys
from tunix_common.algorithms.registry import algorithm_of
from tunix_common.config.train import TrainConfig
algorithm_of(TrainConfig(steps=1, loss={reference!r})).check()
print("jax" in sys.modules)
algorithm_of(TrainConfig(steps=1, advantage={reference!r})).check()
"""
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.stdout == "False\n"
    assert f"train.advantage: {reference} imports JAX" in result.stderr


def test_a_subclass_cannot_take_over_its_parents_names():
    class Derived(Grpo):
        pass

    with pytest.raises(TypeError, match="Derived needs `presets` of its own"):
        registry._by_name(Grpo, Derived)


@pytest.mark.parametrize(
    "rewards", [[0.1 + 0.2, 0.3], [0.1 + 0.2 - 0.3, 0], [(0.1 + 0.2) * 2**30, 0.3 * 2**30]]
)
def test_rewards_that_differ_by_rounding_are_equal(rewards):
    assert rewards[0] != rewards[1]
    assert grading(filter="keep_unequal").advantages(rewards) is None
    assert list(grading().advantages(rewards)) == [0, 0]


def test_a_small_real_difference_is_kept():
    assert grading(filter="keep_unequal").advantages([1, 1 + 1e-9])[1] > 0
