"""Demonstrations through real processes, and a later run that starts from the result."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.support.demonstrations import conversation, write_sft_file
from tests.support.runs import ENVIRONMENTS, read_lines, stored_episodes, tunixctl

pytestmark = pytest.mark.slow
CALCULATOR = Path(__file__).parents[2] / "examples/calculator"
SHOWN = [conversation("?", first, letter, letter) for first in "abc" for letter in "abc"]
ECHO = {"name": "echo", "class": f"{ENVIRONMENTS}:Echo", "eval_tasks": "eval_tasks.jsonl"}


def scores(run_dir):
    return [line["reward"] for line in read_lines(run_dir / "evals.jsonl")]


def exported(run_dir, folder):
    tunixctl("export", run_dir, folder)
    return load_file(folder / "model.safetensors")


def are_equal(ours, theirs):
    return all(np.array_equal(ours[name], theirs[name]) for name in theirs)


@pytest.mark.parametrize(("rate", "least", "most"), [(2e-3, 0.8, 1), (0, 0, 0.25)])
def test_a_tiny_model_learns_from_demonstrations(tiny_model, tmp_path, rate, least, most):
    train = {"steps": 60, "learning_rate": rate}
    tunixctl("train", write_sft_file(tmp_path, tiny_model, SHOWN, [ECHO], train, eval_tasks=100))
    before, after = scores(tmp_path / "run")
    print(f"held-out reward: {before:.2f} before, {after:.2f} after")
    assert before < 0.25 and least <= after <= most
    assert "logprob_gap" not in read_lines(tmp_path / "run/metrics.jsonl")[0]


def test_a_run_without_a_sampler_resumes_and_replays_and_a_later_run_keeps_its_model(
    tiny_model, tmp_path
):
    train = {"steps": 2, "lora": {"rank": 2}, "keep_checkpoints": 1}
    warm_file, warm = (
        write_sft_file(tmp_path / "a", tiny_model, SHOWN, train=train),
        tmp_path / "a/run",
    )
    assert "step 2/2: loss" in tunixctl("train", warm_file).stdout
    assert sorted(log.stem for log in (warm / "logs").iterdir()) == ["broker", "rollout", "trainer"]
    at_step_2 = exported(warm, tmp_path / "2")

    # The later run learns from the earlier one's episodes. Its adapter changes nothing.
    train |= {"steps": 1, "learning_rate": 0}
    later_file = write_sft_file(tmp_path / "b", "../a/run", stored_episodes(warm), train=train)
    tunixctl("train", later_file)

    tunixctl("train", warm_file, "train.steps=4")
    in_order = sorted(stored_episodes(warm), key=lambda episode: episode["group"])
    rows = [episode["task"]["origin"] for episode in in_order]
    assert len(rows) == 32 and len(set(rows[:9])) == len(set(rows[9:18])) == 9
    tunixctl("replay", warm, "--from", 0, "--output", tmp_path / "replayed")
    at_step_4 = exported(warm, tmp_path / "4")
    assert are_equal(load_file(tmp_path / "replayed/model.safetensors"), at_step_4)
    assert not are_equal(at_step_4, at_step_2)

    warm.rename(tmp_path / "moved")
    assert "step 2/2" in tunixctl("train", later_file, "train.steps=2").stdout
    other = tunixctl("train", later_file, f"model={tmp_path / 'moved'}", status=2)
    assert f"began from {warm}" in other.stderr
    (tmp_path / "moved").rename(warm)
    tunixctl("train", later_file, "--fresh")
    assert are_equal(exported(tmp_path / "b/run.1", tmp_path / "old"), at_step_2)
    assert are_equal(exported(tmp_path / "b/run", tmp_path / "new"), at_step_4)


@pytest.mark.timeout(1800)
def test_smollm2_learns_the_calculator_with_no_worked_example(tmp_path):
    project = shutil.copytree(CALCULATOR, tmp_path / "p", ignore=shutil.ignore_patterns("runs"))
    tunixctl("train", project / "warm-start.yaml")
    tunixctl("train", project / "after-warm-start.yaml")
    assert scores(project / "runs/warm-start")[0] < 0.1
    assert scores(project / "runs/after-warm-start")[-1] >= 0.9
