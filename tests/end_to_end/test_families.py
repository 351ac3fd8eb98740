"""Tiny models with experts or linear attention learn through five real processes."""

import pytest

from tests.end_to_end.test_algorithms_learn import scores
from tests.support.families import FAMILIES
from tests.support.runs import read_lines, tunixctl, write_run_file
from tests.support.tiny import write_model

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5", "qwen3_5_moe"]),
]


def train(folder, family, steps, **sections):
    keys = FAMILIES[family]
    if "layer_types" not in keys:
        keys = keys | {"num_hidden_layers": 2, "full_attention_interval": 2}
    model = write_model(folder / "model", **keys)
    sections["train"] = {"steps": steps, "buckets": [128]} | sections.get("train", {})
    tunixctl("train", write_run_file(folder, model, eval_tasks=100, **sections))
    return read_lines(folder / "run/metrics.jsonl")


def test_reward_rises_from_chance_and_a_replay_arrives_at_the_same_weights(tmp_path, family):
    # At the usual rate, a step moves the dense hybrid's logprobs by 0.2, and it learns unsteadily.
    steps, rate = (60, 1e-3) if family == "qwen3_5" else (50, 2e-3)
    metrics = train(tmp_path, family, steps, train={"learning_rate": rate})
    before, after = scores(tmp_path / "run")
    assert before < 0.25 and after >= 0.8
    assert metrics[0]["logprob_gap"] < 1e-4 and metrics[0]["compiles"] == metrics[-1]["compiles"]
    if "moe" in family:
        assert {line["routes_replayed"] for line in metrics if line["trained_tokens"]} == {1}
        # Once episodes are a step old, the routers have moved on.
        assert (
            metrics[0]["routes_overruled"]
            < 0.01
            < max(m.get("routes_overruled", 0) for m in metrics)
        )

    tunixctl("replay", tmp_path / "run", "--from", 0, "--output", tmp_path / "replayed")
    tunixctl("export", tmp_path / "run", tmp_path / "trained")
    replayed, trained = (tmp_path / name / "model.safetensors" for name in ("replayed", "trained"))
    assert replayed.read_bytes() == trained.read_bytes()


def test_at_learning_rate_zero_it_stays_at_chance(tmp_path, family):
    train(tmp_path, family, 50, train={"learning_rate": 0}, pipeline={"groups_per_step": 2})
    assert max(scores(tmp_path / "run")) < 0.25
