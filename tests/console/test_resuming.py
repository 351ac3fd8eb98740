"""`tunixctl train` on a run that has begun. The broker is driven by hand, in place of the services."""

import contextlib
import shutil
import sqlite3
from pathlib import Path

import pytest

from tests.support.peers import Broker, Trainer, Worker, train_until
from tests.support.runs import read_lines, write_run_file
from tunix_broker.store.journals import METRICS_FILE, Journal
from tunix_common.errors import InputError
from tunix_console.commands import train as command
from tunix_console.commands.export import export
from tunix_console.local import launcher


@pytest.fixture
def run_file(tmp_path, tiny_model):
    pipeline = {"groups_per_step": 1, "max_staleness": 0}
    return write_run_file(tmp_path, tiny_model, pipeline=pipeline, train={"steps": 2})


@pytest.fixture
def train(run_file, monkeypatch, capsys):
    """Runs the command, and returns the settings that the services would have had, and its output."""
    started = []

    def launch(config, _, overrides, progress, layout):
        started.append(config)
        broker = Broker(config)
        journal = Journal(broker.store, "steps", METRICS_FILE)
        worker = Worker(broker)
        trainer = Trainer(broker, f"t{len(started)}", broker.store.saved_step())
        for step in range(trainer.version + 1, config.train.steps + 1):
            trainer.work()
            train_until(step, worker, trainer)
            Path(config.checkpoint_dir, f"t{len(started)}", str(step)).mkdir(parents=True)
            trainer.save()
            journal.update()
        progress.show(broker.progress)
        broker.store.close()

    def train(*overrides, file=run_file, fresh=False):
        command.train(file, list(overrides), fresh)
        return started[-1], capsys.readouterr().out

    monkeypatch.setattr(launcher, "launch", launch)
    monkeypatch.setattr("tunix_console.views.progress.Progress._show_step", lambda *_: None)
    return train


def edit(run_file, old, new):
    assert old in run_file.read_text()
    run_file.write_text(run_file.read_text().replace(old, new))


def test_an_override_stays_until_it_is_given_again_or_the_file_changes(train, run_file):
    train("train.learning_rate=3e-4", "train.keep_checkpoints=null")
    config, printed = train("train.steps=3")
    assert (config.train.learning_rate, config.train.keep_checkpoints) == (3e-4, None)
    assert "earlier start: train.learning_rate=3e-4 train.keep_checkpoints=null\n" in printed
    assert printed.count("Changed since") == 1 and "train.steps was 2, and is now 3" in printed

    edit(run_file, "learning_rate: 0.002", "learning_rate: 0.001")
    config, printed = train("train.keep_checkpoints=5")
    assert (config.train.learning_rate, config.train.keep_checkpoints) == (1e-3, 5)
    assert config.train.steps == 3 and "train.learning_rate was 0.0003, and is now 0.001" in printed

    edit(run_file, "learning_rate: 0.001", "learning_rate: 0.002")
    assert train()[0].train.learning_rate == 2e-3
    assert train(fresh=True)[0].train.steps == train()[0].train.steps == 2


def test_a_refused_override_is_not_remembered(train):
    train()
    with pytest.raises(InputError, match="seed was 0"):
        train("seed=1")
    assert train()[0].seed == 0


def test_an_override_may_complete_the_run_file(train, run_file):
    edit(run_file, "steps: 2", "")
    train("train.steps=1")
    assert train()[0].train.steps == 1


def test_an_override_goes_with_its_environment(train, run_file):
    train("environments.0.weight=3", "environments.echo.replicas=7")
    edit(run_file, "name: echo", "name: other")
    config, printed = train()
    assert config.environments[0].weight == 1
    assert 'environments was ["echo"], and is now ["other"]' in printed


def test_a_remembered_path_follows_the_project_and_not_the_working_directory(
    train, tmp_path, tmp_path_factory, monkeypatch
):
    (tmp_path / "data").mkdir()
    shutil.copy(tmp_path / "tasks.jsonl", tmp_path / "data/more.jsonl")
    monkeypatch.chdir(tmp_path / "data")
    train("environments.echo.tasks=more.jsonl")
    moved = shutil.copytree(tmp_path, tmp_path_factory.mktemp("moved") / "project")
    monkeypatch.chdir(moved)
    config, _ = train(file=moved / "run.yaml")
    assert config.environments[0].tasks.file == moved / "data/more.jsonl"


def test_a_finished_run_says_that_it_trained_nothing(train):
    assert "Nothing was trained" not in train()[1]
    assert "Nothing was trained: the run had already finished, at step 2" in train()[1]
    assert "Nothing was trained" not in train("train.steps=3")[1]


def files_of(folder):
    return {p: p.read_bytes() for p in folder.rglob("*") if p.is_file() and "run.db-" not in p.name}


@pytest.mark.parametrize("lost", [["run.db"], ["run.db", METRICS_FILE]])
def test_a_run_without_its_log_is_refused_and_fresh_keeps_it(train, tmp_path, lost):
    train()
    for name in lost:
        (tmp_path / "run" / name).unlink()
    before = files_of(tmp_path / "run")
    with pytest.raises(InputError, match=r"(?s)step 2, but its log is missing.*tunixctl export"):
        train()
    assert files_of(tmp_path / "run") == before
    train(fresh=True)
    assert (tmp_path / "run.1/checkpoints/t1/2").exists()


def test_a_log_without_its_wal_is_refused_until_the_later_files_are_moved(train, tmp_path):
    train()
    # While another connection is open, the WAL is not folded into the main file.
    with contextlib.closing(sqlite3.connect(tmp_path / "run/run.db")) as other:
        other.execute("SELECT * FROM steps").fetchall()
        train("train.steps=3")
        skipped = shutil.ignore_patterns("run.db-*")
        copy = shutil.copytree(tmp_path / "run", tmp_path / "copy", ignore=skipped)
    message = r"(?s)step 3, but its log ends at step 2.*folder: checkpoints/t2/3, metrics.jsonl$"
    with pytest.raises(InputError, match=message):
        train(f"run_dir={copy}")
    shutil.rmtree(copy / "checkpoints/t2/3"), (copy / METRICS_FILE).unlink()
    assert "after step 2" in train(f"run_dir={copy}")[1]


@pytest.fixture
def exported(run_file, tmp_path, monkeypatch):
    """Exports by the run file, and returns the checkpoint that was chosen."""
    chosen = []
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setattr("orbax.checkpoint.utils.is_checkpoint_finalized", lambda _: True)
    monkeypatch.setattr("tunix_trainer.export.export", lambda *given: chosen.append(given[1:3]))

    def exported():
        export(run_file, tmp_path / "exported")
        return Path(chosen[-1][0], str(chosen[-1][1])).relative_to(tmp_path).as_posix()

    return exported


def test_export_by_run_file_follows_overrides_and_takes_no_other_runs_checkpoint(
    train, exported, tmp_path, capsys
):
    train()
    assert exported() == "run/checkpoints/t1/2"
    train("train.steps=3", f"train.checkpoint_dir={tmp_path / 'common'}")
    (tmp_path / "common/another-run/9").mkdir(parents=True)
    assert exported() == "common/t2/3" and not capsys.readouterr().err

    (tmp_path / "run/run.db").unlink()
    assert exported() == "common/another-run/9"
    warning = capsys.readouterr().err
    assert "no log says which were this run's" in warning and "common/t2/3" in warning
    with pytest.raises(InputError, match=r"tunixctl export RUN\.yaml"):
        export(tmp_path / "run", tmp_path / "exported")


def test_an_export_warns_when_it_replaces_another_runs(train, exported, tmp_path, capsys):
    train()
    exported()
    (tmp_path / "exported/tunix-export.txt").write_text("Step 9 of the run other\n")
    exported()
    assert "replaces the export" in capsys.readouterr().err


def test_a_log_that_is_damaged_is_refused(train, tmp_path):
    train()
    with (tmp_path / "run/run.db").open("r+b") as file:
        file.truncate(40_000)
    with pytest.raises(InputError, match=r"(?s)run\.db cannot be .*tunixctl export"):
        train()
    train(fresh=True)


def test_a_finished_run_whose_checkpoint_is_gone_computes_it_again(train, tmp_path):
    train()
    shutil.rmtree(tmp_path / "run/checkpoints/t1/2")
    with pytest.raises(InputError, match=r"taken with another train\.learning_rate"):
        train("train.learning_rate=0.1")
    _, printed = train()
    assert "The steps after step 1 are computed again" in printed
    assert f"checkpoint of step 2 is in {tmp_path}/run/checkpoints/t2" in printed


@pytest.mark.parametrize("moved", [False, True])
def test_another_checkpoint_dir_loses_no_checkpoint(train, tmp_path, moved):
    train()
    if moved:
        (tmp_path / "run/checkpoints").rename(tmp_path / "elsewhere")
    _, printed = train(f"train.checkpoint_dir={tmp_path}/elsewhere")
    assert "computed again" not in printed
    assert f"is in {tmp_path / ('elsewhere' if moved else 'run/checkpoints')}/t1" in printed


@pytest.mark.parametrize("content", [None, b'{"step": \xff\n[]\n{}\n'])
def test_the_metrics_file_is_only_a_copy(train, tmp_path, content):
    train()
    path = tmp_path / "run" / METRICS_FILE
    path.write_bytes(content) if content else path.unlink()
    assert "after step 2" in train("train.steps=3")[1]
    assert [line["step"] for line in read_lines(path)] == [1, 2, 3]
