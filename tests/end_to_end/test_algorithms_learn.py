"""Each algorithm learns the tiny task through five real processes, and LoRA the calculator's."""

from pathlib import Path
from statistics import fmean

import pytest

from tests.support.runs import read_lines, tunixctl, write_run_file

pytestmark = pytest.mark.slow
CALCULATOR = Path(__file__).parents[2] / "examples/calculator/run.yaml"

# `test_learning.py` has GRPO as it comes.
SETTINGS = {
    "dr_grpo": {"algorithm": "dr_grpo"},
    "dapo": {"algorithm": "dapo", "steps": 25},
    "rloo": {"algorithm": "rloo"},
    "gspo": {"algorithm": "gspo"},
    "cispo": {"algorithm": "cispo"},
    "dppo": {
        "loss": "dppo",
        "steps": 60,
        "kl": 0.01,
        "warmup_steps": 3,
        "schedule": "cosine",
        "min_learning_rate": 1e-3,
        "max_grad_norm": 1.0,
    },
}


def scores(run_dir):
    before, *_, after = (line["reward"] for line in read_lines(run_dir / "evals.jsonl"))
    print(f"held-out reward: {before:.2f} before, {after:.2f} after")
    return before, after


@pytest.mark.parametrize("name", SETTINGS)
def test_reward_rises_from_chance(tiny_model, tmp_path, name):
    train = {"steps": 40} | SETTINGS[name]
    tunixctl("train", write_run_file(tmp_path, tiny_model, eval_tasks=100, train=train))
    before, after = scores(tmp_path / "run")
    assert before < 0.25 and after >= 0.8


@pytest.mark.parametrize("rate", [1e-3, 0])
def test_ppo_learns_without_groups(tiny_model, tmp_path, rate):
    train = {"algorithm": "ppo", "steps": 60, "learning_rate": rate, "critic_learning_rate": 2e-3}
    alone = {"rollout": {"group_size": 1}, "pipeline": {"groups_per_step": 64}}
    tunixctl("train", write_run_file(tmp_path, tiny_model, eval_tasks=100, train=train, **alone))
    before, after = scores(tmp_path / "run")
    assert before < 0.25 and (after >= 0.8 if rate else after < 0.25)
    # With the policy fixed or not, the critic has learned what an episode earns.
    last = read_lines(tmp_path / "run/metrics.jsonl")[-10:]
    assert abs(fmean(line["value"] - line["reward"] for line in last)) < 0.1


def test_lora_learns_the_calculator_task(tmp_path):
    held_out = CALCULATOR.with_name("eval.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "eval.jsonl").write_text("".join(held_out[:32]))
    files = [f"run_dir={tmp_path}/run", f"environments.0.eval_tasks={tmp_path}/eval.jsonl"]
    lora = ["train.lora.rank=16", "train.learning_rate=3e-4", "train.steps=6"]
    tunixctl("train", CALCULATOR, *files, *lora)
    before, after = scores(tmp_path / "run")
    assert before < 0.5 and after >= 0.8
    metrics = read_lines(tmp_path / "run/metrics.jsonl")
    assert max(line.get("logprob_gap", 0) for line in metrics) < 1e-3
