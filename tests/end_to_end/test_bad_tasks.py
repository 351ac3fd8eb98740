"""`tunixctl train` with one task in 16 that takes its host down."""

import json
from pathlib import Path

import pytest

from tests.support.runs import stored_episodes, tunixctl, write_run_file

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("deed", "notice"), [("segfault", "killed by SIGSEGV"), ("hold the GIL", "was stuck")]
)
def test_every_healthy_task_is_trained(tiny_model, tmp_path, deed, notice):
    run_file = write_run_file(
        tmp_path,
        tiny_model,
        environment={"class": f"{Path(__file__).with_name('fatal.py')}:Fatal"},
        rollout={"group_size": 4, "retries": 0},
        train={"steps": None, "epochs": 1},
        faults={"stuck_timeout": 8},
    )
    tasks = [{"id": n} | ({"do": deed} if n == 5 else {}) for n in range(16)]
    (tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, tasks)))
    output = tunixctl("train", run_file).stdout
    trained = [e["task"]["id"] for e in stored_episodes(tmp_path / "run") if e["step"]]
    assert sorted(trained) == sorted(4 * [n for n in range(16) if n != 5])
    assert notice in output
    summary = output.partition("1 failed group in training:")[2]
    assert f'{{"id":5,"do":"{deed}"}}' in summary and "`isolation: process`" in summary
    assert "in _step_impl" in (tmp_path / "run/logs/environment-echo.log").read_text()
