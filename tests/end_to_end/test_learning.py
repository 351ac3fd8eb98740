"""A tiny model learns through five real processes."""

import shutil

import pytest
import yaml

from tests.support.runs import read_lines, stored_episodes, tunixctl, write_run_file

STEPS = 40


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("learning")
    run_file = write_run_file(folder, tiny_model, eval_tasks=100, train={"steps": STEPS})
    return run_file, tunixctl("train", run_file).stdout


def test_reward_rises_from_chance(run):
    before, after = read_lines(run[0].parent / "run/evals.jsonl")
    assert before["reward"] < 0.25
    assert after["reward"] >= 0.8
    assert (before["oldest_version"], before["newest_version"]) == (0, 0)
    assert (after["oldest_version"], after["newest_version"]) == (STEPS, STEPS)


def test_metrics_have_each_step_once_and_nothing_compiles_after_warm_up(run):
    metrics = read_lines(run[0].parent / "run/metrics.jsonl")
    assert [line["step"] for line in metrics] == list(range(1, STEPS + 1))
    assert {line["episodes"] for line in metrics} == {64}
    assert metrics[0]["compiles"] == metrics[-1]["compiles"] > 0
    assert metrics[0]["logprob_gap"] < 1e-3
    assert all(0 <= line["padding"] < 1 and 0 <= line["trainer_busy"] <= 1 for line in metrics)


def test_every_trained_token_is_within_the_staleness_bound(run):
    trained = [e for e in stored_episodes(run[0].parent / "run") if e["split"] == "train"]
    assert len(trained) == STEPS * 64
    staleness = {
        episode["step"] - 1 - version
        for episode in trained
        for segment in episode["segments"]
        for version in segment["versions"]
        if version is not None
    }
    assert staleness == {0, 1}


def test_the_exported_model_keeps_its_score(run):
    folder = run[0].parent
    tunixctl("export", folder / "run", "exported", cwd=folder)
    tunixctl("eval", run[0], "model=exported", cwd=folder)
    (scores,) = (folder / "run/evals").glob("*/evals.jsonl")
    assert read_lines(scores)[0]["reward"] >= 0.8


def test_export_needs_only_the_run_file_and_the_checkpoints(run, tmp_path):
    shutil.copytree(run[0].parent / "run/checkpoints", tmp_path / "bucket")
    model = yaml.safe_load(run[0].read_text())["model"]
    run_file = write_run_file(tmp_path, model, train={"checkpoint_dir": "bucket"})
    assert f"after step {STEPS} " in tunixctl("export", run_file, tmp_path / "without").stdout
    tunixctl("export", run[0].parent / "run", tmp_path / "with")
    without, with_log = (tmp_path / name / "model.safetensors" for name in ("without", "with"))
    assert without.read_bytes() == with_log.read_bytes()


@pytest.mark.lengthy
def test_at_learning_rate_zero_it_stays_at_chance(tiny_model, tmp_path):
    train = {"steps": STEPS, "learning_rate": 0}
    pipeline = {"groups_per_step": 2}
    run_file = write_run_file(tmp_path, tiny_model, eval_tasks=100, train=train, pipeline=pipeline)
    tunixctl("train", run_file)
    assert read_lines(tmp_path / "run/evals.jsonl")[-1]["reward"] < 0.25
