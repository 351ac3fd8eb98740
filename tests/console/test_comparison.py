"""`tunixctl status` on several runs."""

import contextlib
import json
import re
import shutil

import pytest
from typer.testing import CliRunner

from tests.support.lessons import Lessons
from tests.support.runs import make_config
from tunix_common.config import Credentials
from tunix_common.errors import InputError
from tunix_console.cli import app
from tunix_console.views.comparison import Comparison, differing_settings
from tunix_console.views.sources import sources_at


@pytest.fixture
def write_run(tmp_path, tiny_model):
    def write(name, score=0.5, project="project", **changes):
        config = make_config(tmp_path / project, tiny_model, run_dir=name, **changes)
        with contextlib.closing(Lessons(config)) as run:
            run.play("q", [0, 1], step=1)
            run.publish(1, seconds=4)
            run.evaluate(1, {"held": [score]})
        return str(config.run_dir)

    return write


def status(*arguments, columns=100):
    runner = CliRunner(env={"COLUMNS": str(columns)})
    return runner.invoke(app, ["status", *arguments], catch_exceptions=False).stdout


def cells(text, label):
    """Of the rows with this label, through all tables."""
    rows = [re.split(r"\s{2,}", line.strip()) for line in text.splitlines()]
    return [cell for row in rows if row[0] == label for cell in row[1:]]


def test_runs_stand_side_by_side_with_the_settings_that_differ(write_run):
    runs = [
        write_run("slow", 0.25, train={"learning_rate": 1e-5}),
        write_run("fast", 0.75),
        write_run("other-seed", 0.5, seed=1),
    ]
    for columns in (100, 66):
        text = status(*runs, columns=columns)
        assert cells(text, "held-out reward") == ["0.25 (step 1)", "0.75 (step 1)", "0.5 (step 1)"]
        assert cells(text, "trainer busy") == ["25%"] * 3
        assert cells(text, "train.learning_rate") == ["1e-05", "0.002", "0.002"]
    report = json.loads(status(*runs, "--json", "--watch"))
    assert report["runs"] == [json.loads(status(run, "--json")) for run in runs]
    assert report["settings"] == {
        "train.learning_rate": {"slow": 1e-5, "fast": 2e-3, "other-seed": 2e-3},
        "seed": {"slow": 0, "fast": 0, "other-seed": 1},
    }


def test_equal_runs_say_so_and_one_that_is_named_twice_counts_once(write_run):
    first, second = write_run("first"), write_run("second")
    assert "Their settings are the same." in status(first, second)
    assert status(first, f"{first}/", "--json") == status(first, "--json")


def test_folders_of_one_name_are_told_apart_and_text_stays_text(write_run):
    hostile = "[red]\x1b[2J"
    runs = [write_run("run", project=p, environment={"args": {"note": p}}) for p in ("a", hostile)]
    text = status(*runs)
    assert text.split()[:2] == ["a/run", "[red]\\x1b[2J/run"]
    assert cells(text, "environments.echo.args.note") == ["a", "[red]\\x1b[2J"]
    assert cells(text, "environments.echo.tasks.file")[0] == ".../a/tasks.jsonl"


def test_a_setting_that_only_some_runs_have():
    def run_file(**environments):
        return {"environments": [{"name": n, "args": args} for n, args in environments.items()]}

    assert differing_settings(
        [run_file(a={}), run_file(a={}, b={"size": 1}), run_file(a={"hint": True}, b={"size": 2})]
    ) == {
        "environments": {0: ["a"], 1: ["a", "b"], 2: ["a", "b"]},
        "environments.a.args.hint": {0: None, 1: None, 2: True},
        "environments.b.args.size": {1: 1, 2: 2},
    }


def test_credentials_among_the_arguments_are_hidden(write_run):
    keys = [{"api_key": "sk-1"}, {"api_key": "sk-2", "env": {"HF_TOKEN": "sk-3"}, "max_tokens": 7}]
    runs = [write_run(f"run{n}", environment={"args": args}) for n, args in enumerate(keys)]
    assert "sk-" not in status(*runs) + status(*runs, "--json")
    assert cells(status(*runs), "environments.echo.args.max_tokens") == ["null", "7"]


def test_a_run_that_is_lost_keeps_its_last_figures(write_run):
    runs = [write_run("kept"), write_run("lost", seed=1)]
    comparison = Comparison(sources_at(runs, Credentials()))
    comparison.report()
    shutil.rmtree(runs[1])
    comparison.refresh()
    report = comparison.report()
    assert (report["runs"][1]["published"], list(report["settings"])) == (1, ["seed"])
    assert "lost is not a run folder" in report["runs"][1]["reason"]
    with pytest.raises(InputError, match="lost is not a run folder"):
        status(*runs)
