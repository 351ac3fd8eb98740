"""--fresh keeps the old run, and a resumed run says what has changed."""

import contextlib

import pytest

from tests.support.runs import ENVIRONMENTS, write_run_file
from tunix_broker.store.resuming import record_config
from tunix_broker.store.run_store import RunStore
from tunix_common.config import load_run_file
from tunix_common.errors import InputError
from tunix_console.local.preflight import preflight
from tunix_console.local.run_folder import report_changes, set_aside, sole_use


def begin(run_file, *overrides):
    config = load_run_file(run_file, overrides)
    config.run_dir.mkdir(exist_ok=True)
    with contextlib.closing(RunStore(config.run_dir, write=True)) as store:
        record_config(store, config)
        store.commit()
    return config


def test_each_old_run_is_kept_under_a_new_name(tiny_model, tmp_path):
    run_file = write_run_file(tmp_path, tiny_model)
    for number in (1, 2):
        config = begin(run_file)
        (config.run_dir / "note").write_text(str(number))
        assert set_aside(config, run_file) == tmp_path / f"run.{number}"
    assert set_aside(config, run_file) is None
    assert [(tmp_path / f"run.{n}/note").read_text() for n in (1, 2)] == ["1", "2"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("run_dir={}", "which holds .*run.yaml"),
        ("environments.0.tasks={}/run/t.csv", "which holds .*t.csv"),
        ("train.checkpoint_dir={}/checkpoints", "holds the old run's checkpoints"),
    ],
)
def test_fresh_is_refused_where_it_would_harm_either_run(tiny_model, tmp_path, override, message):
    run_file = write_run_file(tmp_path, tiny_model)
    config = begin(run_file, override.format(tmp_path))
    with pytest.raises(InputError, match=message):
        set_aside(config, run_file)
    assert (config.run_dir / "run.db").exists()


def test_a_run_that_is_going_is_not_moved(tiny_model, tmp_path):
    config = begin(run_file := write_run_file(tmp_path, tiny_model))
    with sole_use(config.run_dir), pytest.raises(InputError, match="in use"):
        set_aside(config, run_file)


def test_a_resumed_run_names_the_code_and_tasks_that_changed(tiny_model, tmp_path):
    (tmp_path / "own_echo.py").write_text("import own_neighbour\n" + ENVIRONMENTS.read_text())
    (tmp_path / "own_neighbour.py").write_text("")
    run_file = write_run_file(tmp_path, tiny_model, environment={"class": "own_echo.py:Echo"})
    config = begin(run_file)

    def warnings():
        said = []
        report_changes(config, run_file, preflight(config, print), said.append)
        return said

    assert warnings() == []
    tasks = tmp_path / "tasks.jsonl"
    tasks.write_bytes(tasks.read_text().replace("\n", "\r\n").encode("utf-16"))
    assert warnings() == []
    (tmp_path / "own_neighbour.py").write_text("LIMIT = 2")
    tasks.write_text('{"id": 1}')
    (warning,) = warnings()
    assert "started: own_neighbour.py, the tasks of echo. " in warning
    assert warnings() == []
