"""The views that say how a run learns: its scores, a group's episodes, and the failing tasks."""

import contextlib
import io
import json
import re
import tarfile
from collections import defaultdict
from pathlib import Path

import pytest
from rich.console import Console

from tests.support.lessons import PROMPT, Lessons
from tests.support.runs import make_config, read_lines, tunixctl
from tunix_broker.monitoring import views
from tunix_broker.store.retention import Export
from tunix_broker.store.run_store import RunStore
from tunix_console.views.overview import overview


@pytest.fixture
def run(tmp_path, tiny_model):
    with contextlib.closing(Lessons(make_config(tmp_path, tiny_model))) as lessons:
        yield lessons


@pytest.fixture
def format_1(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "releases/0.1.0/run.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(tmp_path / "old")
    with contextlib.closing(RunStore(tmp_path / "old/run")) as store:
        yield store


def view(run, name, **arguments):
    (item,) = views.read_view(run.store.run_dir, name, arguments)
    return item


def questions(found):
    return [json.loads(task["text"])["question"] for task in found["tasks"]]


def test_status_leads_with_the_held_out_reward(run):
    for step, reward in [(0, 0.002), (1, 0.9), (2, None), (3, 0.5)]:
        run.evaluate(step, {"held": [reward]})
    printed = io.StringIO()
    Console(file=printed, width=200).print(overview(view(run, "status")))
    assert printed.getvalue().splitlines()[1] == (
        "The held-out reward is 0.5 after step 3. It was 0.002 before training. "
        "Its best was 0.9 after step 1."
    )


@pytest.mark.parametrize("state", ["running", "failed", "finished"])
def test_a_finished_run_shows_no_open_work(run, state):
    replica = {"service": "rollout", "environment": "", "address": "a:1", "cpu": 0, "seen": 0}
    replica |= {"doing": [], "clock_offset": 0, "dropped_spans": 0, "gauges": {"open_episodes": 8}}
    status, printed = view(run, "status") | {"state": state, "replicas": [replica]}, io.StringIO()
    Console(file=printed, width=200).print(overview(status))
    assert ("open episodes: 8" in printed.getvalue()) == (state != "finished")


def test_a_run_that_only_evaluates_does_not_call_its_model_untrained(run):
    run.evaluate(0, {"held": [0.9]})
    printed = io.StringIO()
    Console(file=printed, width=200).print(overview(view(run, "status") | {"steps": 0}))
    assert printed.getvalue().splitlines()[1] == "The held-out reward is 0.9."


def test_episodes_says_when_none_matches(run):
    assert tunixctl("episodes", run.store.run_dir, "--step", 99).stdout.startswith("The run has no")


def test_curves_are_bounded_and_keep_the_first_and_the_last_score(run, monkeypatch):
    monkeypatch.setattr(views, "_MAX_POINTS", 3)
    for step in range(1, 8):
        run.play("q", [0, 1], step=step, tool_errors={"a: KeyError": step, "b: KeyError": 1})
        run.publish(step)
        run.evaluate(step, {"held": [step / 10]})
    curves = view(run, "curves")
    assert [(line["step"], line["reward"]) for line in curves["evaluations"]] == [
        (1, 0.1),
        (4, 0.4),
        (7, 0.7),
    ]
    assert [line["troubles"]["tool_errors"] for line in curves["steps"]] == [4, 10, 16]
    assert curves["steps"][0]["reward_parts"] == {"right": 0.5}


def test_a_group_comes_best_first_with_its_prompt_once(run):
    group = view(run, "group", id=run.play("q", [0.5, None, 1, 0], step=1))
    assert (json.loads(group["task_json"]), group["shared"]) == ({"question": "q"}, [PROMPT])
    episodes = group["episodes"]
    assert [(e["index"], e["advantage"]) for e in episodes] == [
        (2, 0.5),
        (0, 0),
        (3, -0.5),
        (1, None),
    ]
    assert episodes[0]["transcript"] == [{"role": "assistant", "content": "reply 2"}]
    assert episodes[3]["error"] == "it broke"


def test_equal_replies_are_not_taken_for_the_prompt(run):
    group = view(run, "group", id=run.play("q", [1, 1], reply="same"))
    assert [e["transcript"][0]["content"] for e in group["episodes"]] == ["same", "same"]


def test_a_large_group_keeps_its_best_and_its_worst(run):
    group = view(run, "group", id=run.play("q", list(range(40))))
    rewards = [episode["reward"] for episode in group["episodes"]]
    assert (group["size"], len(set(rewards)), rewards[0], rewards[-1]) == (40, 16, 39, 0)


def test_a_task_fails_if_none_of_its_groups_has_a_pass(run):
    for question, rewards in [
        ("once right", [0, 0]),
        ("hard", [0, 0.5]),
        ("once right", [0, 0.7 + 0.2 + 0.1]),
        ("broken", [None, None]),
        ("played once", [0]),
        ("hard", [0.25, None]),
    ]:
        run.play(question, rewards)
    for step in range(3):
        run.evaluate(step, {"once right": [0]})
    found = view(run, "failing_tasks")
    assert (found["played"], found["failing"]) == (4, 3)
    assert questions(found) == ["hard", "broken", "once right"]
    keys = ("split", "episodes", "errors", "reward", "best", "last_group")
    assert [tuple(task[key] for key in keys) for task in found["tasks"]] == [
        ("train", 4, 1, 0.25, 0.5, 5),
        ("train", 2, 2, None, None, 3),
        ("eval", 3, 0, 0, 0, 8),
    ]


def test_held_out_tasks_do_not_crowd_out_the_training_ones(run, monkeypatch):
    monkeypatch.setattr(views, "_PAGE", 1)
    run.play("training", [0, 0])
    run.evaluate(0, {"held": [0, 0, 0, 0], "held too": [0, 0, 0]})
    found = view(run, "failing_tasks")
    assert (questions(found), found["failing"]) == (["training", "held"], 3)


def test_a_reward_part_can_decide_what_passes(run):
    run.play("neat", [1, 1], part="format")
    run.play("right", [0, 1], part='it\'s "right"')
    rows = run.store.reports.hardest_tasks(
        part='it\'s "right"', passing=1, window=10, limit=10, only_held_out=False
    )
    assert [(row["last_group"], row["never_passed"]) for row in rows] == [(0, 1), (1, 0)]


def test_only_recent_episodes_are_searched(run, monkeypatch):
    monkeypatch.setattr(views, "_TASK_WINDOW", 3)
    for question in ("old", "newer", "newest"):
        run.play(question, [0, 0])
    found = view(run, "failing_tasks")
    assert (questions(found), found["window"]) == (["newer", "newest"], 3)


def test_a_group_that_was_dropped_keeps_its_figures(run):
    id = run.play("gone", [0, 0.5], step=1)
    run.store.retention.record(Export(1, [[id]], None))
    run.store.retention.sweep()
    run.store.commit()
    assert [task["text"] for task in view(run, "failing_tasks")["tasks"]] == [None]
    best, _ = view(run, "group", id=id)["episodes"]
    assert best["advantage"] == 0.25
    assert "episodes.keep_steps" in best["error"]


def test_format_1_knows_a_task_by_its_text(format_1):
    episodes = read_lines(format_1.run_dir.parent / "expected/episodes.jsonl")
    ended = {e["group"] for e in episodes if e["advantage"] is not None or e["split"] == "eval"}
    rewards = defaultdict(list)
    for e in episodes:
        if e["group"] in ended:
            rewards[e["environment"], e["split"], e["task"]["question"]].append(e["reward"])
    rows = format_1.reports.hardest_tasks(
        part=None, passing=100, window=1000, limit=100, only_held_out=False
    )
    expected = sorted((len(each), max(each)) for each in rewards.values() if len(each) > 1)
    assert sorted((row["episodes"], row["best"]) for row in rows) == expected
    assert expected[-1][0] > 4


@pytest.mark.parametrize("is_old", [False, True])
def test_no_query_of_these_views_scans_the_episodes_or_the_groups(run, format_1, is_old):
    run.play("q", [0, 0])
    store, queries = format_1 if is_old else run.store, []
    store.db._connection.set_trace_callback(queries.append)
    items = [*views.group(store, 0), *views.failing_tasks(store), *views.curves(store)]
    store.db._connection.set_trace_callback(None)
    plans = [
        row["detail"]
        for query in queries
        if not query.startswith("--")
        for row in store.db.rows(f"EXPLAIN QUERY PLAN {query}")
    ]
    assert len(items) == 3
    assert any(re.match(r"SEARCH (main\.)?episodes .*group_id>", plan) for plan in plans)
    assert [p for p in plans if re.match(r"SCAN (main\.)?(episodes|groups|bodies)", p)] == []
