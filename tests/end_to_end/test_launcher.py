"""`tunixctl train` as a user meets it: one run that is killed half-way, resumed, and extended."""

import contextlib
import sqlite3
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from safetensors.numpy import load_file, save_file

from tests.support.runs import TUNIXCTL, read_lines, stored_episodes, tunixctl, write_run_file
from tests.support.tiny import write_model

pytestmark = pytest.mark.lengthy


def wait_for(condition, launcher=None):
    while not condition():
        assert launcher is None or launcher.poll() is None, launcher.stdout.read()
        time.sleep(0.1)


def count(run_dir, rows):
    with (
        contextlib.suppress(sqlite3.OperationalError),
        contextlib.closing(sqlite3.connect(f"file:{run_dir}/run.db?mode=ro", uri=True)) as log,
    ):
        return log.execute(f"SELECT count(*) FROM {rows}").fetchone()[0]
    return 0


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("launcher")
    run = SimpleNamespace(dir=folder / "run")
    run.file = write_run_file(
        folder,
        tiny_model,
        environment={
            "class": f"{Path(__file__).with_name('gated.py')}:Gated",
            "args": {"gates": str(folder)},
        },
        rollout={"group_size": 2},
        pipeline={"groups_per_step": 3, "max_staleness": 0},
        train={"steps": 4},
    )
    command = [*TUNIXCTL, "train", run.file]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as launcher:
        try:
            for group in (1, 2):
                (folder / str(group)).touch()
                wait_for(lambda n=group: count(run.dir, "micro_batches") == n, launcher)
            run.running_then = count(run.dir, "groups WHERE state = 'running'")
            run.closed_then = count(run.dir, "steps")
            run.second_launch = tunixctl("train", run.file, status=2).stderr
            run.services = psutil.Process(launcher.pid).children(recursive=True)
        finally:
            launcher.kill()
    run.stored_then = stored_episodes(run.dir)
    wait_for(lambda: all(map(is_gone, run.services)))
    (folder / "all").touch()
    run.resumed = tunixctl("train", run.file).stdout
    run.extended = tunixctl("train", run.file, "train.steps=5").stdout
    return run


def test_the_trainer_gets_a_micro_batch_while_the_steps_other_episodes_run(run):
    # The broker sent a second one, which it does only once the trainer has summed the first.
    assert (run.running_then, run.closed_then) == (1, 0)


def test_no_service_outlives_a_killed_launcher(run):
    assert len(run.services) == 5
    assert all(map(is_gone, run.services))


def test_two_runs_cannot_share_a_folder(run):
    assert "in use by another run" in run.second_launch


def test_a_resumed_run_keeps_its_episodes_and_trains_each_group_once(run):
    episodes = stored_episodes(run.dir)
    assert len(run.stored_then) == 4
    assert [e["segments"] for e in episodes[:4]] == [e["segments"] for e in run.stored_then]
    assert sorted((e["step"], e["group"], e["index"]) for e in episodes) == [
        (group // 3 + 1, group, index) for group in range(15) for index in range(2)
    ]


def test_raising_steps_extends_a_finished_run(run):
    assert "after step 4" in run.extended
    assert [line["step"] for line in read_lines(run.dir / "metrics.jsonl")] == [1, 2, 3, 4, 5]


def test_it_shows_progress_and_keeps_each_log(run):
    assert "compiling" in run.resumed and "step 4/4" in run.resumed
    logs = {path.stem for path in (run.dir / "logs").glob("*.log") if path.stat().st_size}
    assert logs == {"broker", "rollout", "environment-echo", "sampler", "trainer"}


def test_steps_without_spread_get_a_warning_with_an_episode(run):
    warning = run.resumed.partition("equal rewards")[2]
    assert "(step 4): completed, reward 0" in warning


def test_it_says_which_service_failed_and_why_and_leaves_nothing(tmp_path):
    model = write_model(tmp_path / "model")
    tensors = load_file(model / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, model / "model.safetensors")
    run_file = write_run_file(tmp_path, model)
    result = subprocess.run(
        [*TUNIXCTL, "train", run_file], capture_output=True, text=True, check=False
    )
    assert result.returncode != 0
    assert "model.norm.weight is missing" in result.stderr
    assert "The sampler" in result.stderr or "The trainer" in result.stderr
    assert not [
        p for p in psutil.process_iter(["cmdline"]) if str(run_file) in (p.info["cmdline"] or [])
    ]
