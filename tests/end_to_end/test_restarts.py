"""One run of `tunixctl train` that loses services, is stopped, moved, changed, and replayed."""

import shutil
import signal
import sqlite3
import subprocess
import time
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file

from tests.support.runs import TUNIXCTL, read_lines, tunixctl, write_run_file
from tests.support.tiny import write_model

pytestmark = pytest.mark.lengthy


def wait_for_steps(more, run_dir, launcher):
    def published():
        metrics = run_dir / "metrics.jsonl"
        return metrics.read_text().count("\n") if metrics.exists() else 0

    goal = published() + more
    while published() < goal:
        assert launcher.poll() is None, (run_dir.parent / "output").read_text()
        time.sleep(0.05)


def kill(services, launcher):
    children = psutil.Process(launcher.pid).children()
    for child in [child for child in children if services.intersection(child.cmdline())]:
        child.kill()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("restarts")
    folder, run = root / "project", SimpleNamespace()
    write_model(folder / "model")
    run_file = write_run_file(
        folder,
        "model",
        pipeline={"groups_per_step": 2},
        train={"steps": 10**6, "checkpoint_every": 10**6, "buckets": [128]},
        faults={"drain_timeout": 300},
    )
    with (
        (folder / "output").open("w") as output,
        subprocess.Popen([*TUNIXCTL, "train", run_file], stdout=output, stderr=output) as launcher,
    ):
        try:
            wait_for_steps(3, folder / "run", launcher)
            kill({"trainer", "broker"}, launcher)
            wait_for_steps(3, folder / "run", launcher)
            launcher.send_signal(signal.SIGTERM)
            run.status = launcher.wait()
        finally:
            launcher.kill()
    run.output = (folder / "output").read_text()

    run.folder = shutil.move(folder, root / "moved")
    run.file, run.dir = run.folder / "run.yaml", run.folder / "run"
    run.stopped_at = len(read_lines(run.dir / "metrics.jsonl"))
    run.checkpoints_then = [path.name for path in run.dir.glob("checkpoints/*/*")]
    run.refusal = tunixctl("train", run.file, "rollout.temperature=0.5", status=2).stderr
    run.steps = run.stopped_at + 3
    tunixctl("train", run.file, f"train.steps={run.steps}", "train.learning_rate=1e-3")
    return run


def test_crashed_services_are_restarted_and_each_step_is_logged_once(run):
    for service in ("trainer", "broker"):
        assert f"the {service} was killed by SIGKILL" in run.output
    steps = [line["step"] for line in read_lines(run.dir / "metrics.jsonl")]
    assert steps == list(range(1, run.steps + 1))


def test_a_run_that_is_stopped_saves_its_last_step(run):
    assert (run.status, run.checkpoints_then) == (130, [str(run.stopped_at)])


def test_a_change_that_cannot_be_honoured_is_refused(run):
    assert "rollout.temperature was 1.0 and is now 0.5" in run.refusal


def test_replay_gives_the_same_weights_across_a_kill_and_a_new_learning_rate(run):
    replayed = tunixctl("replay", run.dir, "--from", 0, "--output", run.folder / "again").stdout
    for step in (run.stopped_at, run.steps):
        assert f"After step {step}, the weights equal, bit for bit" in replayed
    first, last = (
        load_file(run.folder / name / "model.safetensors") for name in ("model", "again")
    )
    assert first.keys() == last.keys()
    assert not np.array_equal(first["model.norm.weight"], last["model.norm.weight"])


def test_replay_notices_a_log_that_does_not_lead_to_the_checkpoint(run):
    copy = shutil.copytree(run.dir, run.folder / "tampered")
    with sqlite3.connect(copy / "run.db") as log:
        log.execute("UPDATE configs SET json = json_set(json, '$.train.learning_rate', 0.5)")
    log.close()
    assert (
        f"After step {run.steps}, the weights differ" in tunixctl("replay", copy, status=1).stdout
    )
