"""A researcher's use of one tiny run: from Python, and with each command that takes `--step`."""

import os
import stat

import numpy as np
import pandas as pd
import pytest
import yaml
from safetensors.numpy import load_file

import tunix_platform
from tests.support.runs import read_lines, tunixctl, write_run_file


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny_model):
    """Trained from a dict, to step 4, with an evaluation after each second step."""
    folder = tmp_path_factory.mktemp("results")
    path = write_run_file(folder, tiny_model, eval_tasks=8, pipeline={"groups_per_step": 2})
    keys = yaml.safe_load(path.read_text())
    path.unlink()
    overrides = {"train.steps": np.int64(4), "train.keep_checkpoints": None, "eval.every": 2}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        return tunix_platform.train(keys, overrides | {"devices": "shared"})


@pytest.mark.lengthy
def test_results_go_into_pandas(run):
    assert run.metrics() == read_lines(run.folder / "metrics.jsonl")
    assert list(pd.DataFrame(run.evaluations())["step"]) == [0, 2, 4]
    episodes = pd.DataFrame(tunix_platform.open(run.folder).episodes(split="train"))
    rewards = episodes.groupby("step")["reward"].mean()
    assert list(rewards) == pytest.approx(list(pd.DataFrame(run.metrics())["reward"]))
    assert not list(run.folder.parent.glob(".run-*"))


@pytest.mark.lengthy
def test_an_evaluated_step_exports_with_its_card_and_replay_arrives_at_it(run, tmp_path):
    exported = run.export(tmp_path / "exported", 2)
    replayed = tunixctl("replay", run.folder, "--step", 2, "--output", tmp_path / "replayed")
    assert "After step 2, the weights equal" in replayed.stdout and "step 4" not in replayed.stdout
    ours, again = (load_file(tmp_path / f / "model.safetensors") for f in ("exported", "replayed"))
    assert all(np.array_equal(ours[name], again[name]) for name in ours)
    card = (exported / "README.md").read_text()
    assert f"| 2 | `echo` | 8 | {run.evaluations()[1]['reward']:.3g} |" in card
    assert "| 4 |" not in card and '"role": "user"' in card and str(run.folder.parent) not in card
    os.umask(umask := os.umask(0))
    assert {stat.S_IMODE(p.stat().st_mode) for p in exported.iterdir()} == {0o666 & ~umask}


@pytest.mark.slow
def test_eval_scores_a_checkpoint_of_a_run_folder(run):
    before = set((run.folder / "evals").glob("*"))
    said = tunixctl("eval", run.folder, "--step", 4).stdout
    assert "Scoring the weights of step 4" in said and "after step 0" not in said
    (folder,) = set((run.folder / "evals").glob("*")) - before
    scored = tunix_platform.open(folder).episodes()
    in_training = run.episodes(step=4, split="eval")

    def logprobs(episodes):
        ordered = sorted(episodes, key=lambda episode: episode["task"]["id"])
        return [p for e in ordered for p in e["segments"][0]["logprobs"] if p is not None]

    assert logprobs(scored) == pytest.approx(logprobs(in_training), abs=1e-4)
    assert not list(folder.rglob("*.safetensors"))


def test_a_mistake_is_a_run_error_that_names_the_cure(tmp_path, tiny_model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keys = yaml.safe_load(write_run_file(tmp_path, tiny_model).read_text())
    with pytest.raises(tunix_platform.RunError, match=r"^run, with train\.lr=1.*learning_rate"):
        tunix_platform.train(keys, {"train.lr": 1})
    with pytest.raises(tunix_platform.RunError, match="Put code in a file"):
        tunix_platform.train(keys, {"environments.0.args.reward_fn": len})
    with pytest.raises(tunix_platform.RunError, match="nowhere"):
        tunix_platform.open("nowhere")
