"""Whole runs with a judge and a teacher: they learn, and a kill while scoring loses nothing."""

import asyncio
import contextlib
import json
import shutil
import signal
import sqlite3
import subprocess
from collections import Counter
from statistics import fmean
from xml.etree import ElementTree

import psutil
import pytest

from tests.support.cluster import eventually
from tests.support.mock_api import KEY, mock_api, refusing, saying
from tests.support.runs import (
    ENVIRONMENTS,
    TUNIXCTL,
    read_lines,
    stored_episodes,
    tunixctl,
    write_run_file,
)
from tests.support.tiny import write_model

pytestmark = pytest.mark.slow
UNPAID = {"class": f"{ENVIRONMENTS}:UnpaidEcho"}
JUDGED = UNPAID | {"judge": "judge.py:rank"}
JUDGE = """
import pathlib, time
here = pathlib.Path(__file__).parent

def rank(task, episodes):
    with (here / "calls").open("a") as calls:
        print(episodes[0]["group"], file=calls)
    while (here / "gate").exists():
        time.sleep(0.02)
    return [e["messages"][-1]["content"] == e["messages"][-2]["content"] for e in episodes]
"""


def project(folder, model, **keys):
    run_file = write_run_file(folder, model, **keys)
    (folder / "judge.py").write_text(JUDGE)
    return run_file


def accuracies(run_dir):
    """How often the held-out letter was repeated, before and after training."""
    right = {}
    for episode in stored_episodes(run_dir):
        if episode["split"] == "eval":
            *_, letter, answer = (message["content"] for message in episode["messages"])
            right.setdefault(episode["evaluation"], []).append(letter == answer)
    before, after = (fmean(right[step]) for step in sorted(right))
    print(f"held-out accuracy: {before:.2f} before, {after:.2f} after")
    return before, after


@pytest.fixture(scope="module")
def judged(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("judged")
    run_file = project(folder, tiny_model, environment=JUDGED, eval_tasks=100, train={"steps": 40})
    tunixctl("train", run_file)
    tunixctl("export", folder / "run", folder / "trained")
    return folder


def test_a_judge_teaches_what_the_environment_does_not_pay_for(judged):
    before, after = accuracies(judged / "run")
    assert before < 0.25 and after >= 0.8
    last = read_lines(judged / "run/evals.jsonl")[-1]
    assert last["reward"] == last["reward_parts"]["judge"] == pytest.approx(after)


async def test_so_does_a_model_with_a_rubric_that_is_sometimes_busy(
    tiny_model, tmp_path, monkeypatch
):
    def by_the_rubric():
        if len(mock.requests) % 50 == 0:
            return refusing(503, "Busy.")()
        shown = ElementTree.fromstring(f"<all>{mock.requests[-1]['messages'][-1]['content']}</all>")
        scores = []
        for episode in shown.iter("episode"):
            messages = [*shown.iterfind("common_start/message"), *episode]
            *_, letter, answer = (m.text for m in messages if m.get("role") != "note")
            scores.append({"episode": episode.get("id"), "score": int(letter == answer)})
        return saying(json.dumps({"scores": scores}))()

    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    async with mock_api(by_the_rubric) as mock:
        judge = {"url": mock.url, "model": "big", "rubric": "It repeats the letter."}
        keys = {"environment": UNPAID | {"judge": judge}, "train": {"steps": 40}}
        run_file = project(tmp_path, tiny_model, eval_tasks=100, **keys)
        assert "warning" not in (await asyncio.to_thread(tunixctl, "train", run_file)).stdout
    before, after = accuracies(tmp_path / "run")
    assert before < 0.25 and after >= 0.8


def test_a_judge_that_fails_stops_the_run_with_its_cause(tiny_model, tmp_path):
    run_file = project(tmp_path, tiny_model, environment=JUDGED, rollout={"retries": 0})
    (tmp_path / "judge.py").write_text("def rank(task, episodes): return task['absent']")
    result = tunixctl("train", run_file, status=None)
    assert result.returncode and "the judge failed: KeyError: 'absent'" in result.stderr
    ended = [e for e in stored_episodes(tmp_path / "run") if e["status"] == "error"]
    assert len(ended) >= 16 * 8 and all(e["reward"] is None for e in ended)


def test_eval_asks_the_judge_and_starts_no_teacher(judged):
    distill = ["train.algorithm=distill", "train.teacher=./absent"]
    tunixctl("eval", judged / "run.yaml", f"model={judged / 'trained'}", *distill)
    (line,) = read_lines(next(judged.glob("run/evals/*/evals.jsonl")))
    assert line["reward_parts"]["judge"] >= 0.8


def test_a_teacher_does_so_too_with_no_groups(judged, tiny_model, tmp_path):
    train = {"algorithm": "distill", "teacher": str(judged / "trained"), "steps": 40}
    keys = {"rollout": {"group_size": 1}, "pipeline": {"groups_per_step": 64}, "train": train}
    run_file = project(tmp_path, tiny_model, environment=UNPAID, eval_tasks=100, **keys)
    assert "warning" not in tunixctl("train", run_file).stdout
    before, after = accuracies(tmp_path / "run")
    assert before < 0.25 and after >= 0.8
    first, *_, last = lines = read_lines(tmp_path / "run/metrics.jsonl")
    print(f"KL from the teacher: {first['teacher_kl']:.2f}, then {last['teacher_kl']:.2f}")
    assert last["teacher_kl"] < first["teacher_kl"] / 4
    assert all(line["reward"] == 0 and line["staleness_max"] <= 1 for line in lines)


def test_neither_does_at_a_learning_rate_of_zero(judged, tiny_model, tmp_path):
    train = {"algorithm": "distill", "teacher": str(judged / "trained"), "reward_weight": 1}
    train |= {"steps": 10, "learning_rate": 0}
    tunixctl(
        "train", project(tmp_path, tiny_model, environment=JUDGED, eval_tasks=100, train=train)
    )
    assert max(accuracies(tmp_path / "run")) < 0.25


def test_kills_while_scoring_lose_nothing_and_replay_needs_neither_scorer(tiny_model, tmp_path):
    train = {"algorithm": "distill", "teacher": "teacher", "reward_weight": 1, "steps": 4}
    write_model(tmp_path / "teacher", seed=1)
    pipeline = {"groups_per_step": 2, "max_staleness": 0}
    run_file = project(tmp_path, tiny_model, environment=JUDGED, train=train, pipeline=pipeline)
    run_dir, gate, calls = tmp_path / "run", tmp_path / "gate", tmp_path / "calls"
    calls.touch()

    def asked():
        return Counter(map(int, calls.read_text().split()))

    def in_log(query):
        with contextlib.closing(sqlite3.connect(run_dir / "run.db")) as log:
            return log.execute(query).fetchall()

    def service(name):
        children = psutil.Process(launcher.pid).children()
        return next(child for child in children if name in child.cmdline()[:6])

    gate.touch()
    with (
        (tmp_path / "output").open("w") as output,
        subprocess.Popen([*TUNIXCTL, "train", run_file], stdout=output, stderr=output) as launcher,
    ):
        try:
            eventually(lambda: asked() == {0: 1, 1: 1}, 400)
            played = in_log("SELECT id, ended FROM episodes ORDER BY id")
            eventually(lambda: "2 groups being scored" in tunixctl("status", run_dir).stdout)
            service("rollout").kill()
            eventually(lambda: asked() == {0: 2, 1: 2}, 200)

            # The answers come while the broker is away.
            eventually(lambda: "teacher: ready" in (tmp_path / "output").read_text(), 200)
            service("broker").kill()
            gate.unlink()
            eventually(lambda: 2 in asked(), 200)

            service("teacher").send_signal(signal.SIGSTOP)
            eventually(lambda: in_log("SELECT id FROM groups WHERE state = 'scoring'"))
            service("teacher").kill()
            assert launcher.wait() == 0, (tmp_path / "output").read_text()
        finally:
            launcher.kill()

    for name in ("rollout", "broker", "teacher"):
        assert f"the {name} was killed by SIGKILL" in (tmp_path / "output").read_text()
    assert asked() == {0: 2, 1: 2} | dict.fromkeys(range(2, 8), 1)
    assert in_log("SELECT id, ended FROM episodes WHERE group_id < 2 ORDER BY id") == played
    episodes = stored_episodes(run_dir)
    assert Counter(e["step"] for e in episodes) == dict.fromkeys(range(1, 5), 16)
    assert all(e["reward"] == e["reward_parts"]["judge"] in (0, 1) for e in episodes)
    lines = read_lines(run_dir / "metrics.jsonl")
    assert all(line["staleness_max"] == 0 for line in lines)
    assert sum(line["idle"]["scoring"] for line in lines) > 0

    (tmp_path / "judge.py").unlink()
    shutil.rmtree(tmp_path / "teacher")
    assert "After step 4, the weights equal, bit for bit" in tunixctl("replay", run_dir).stdout
