"""The store holds all SQL and each task once, and migrates a folder whole or not at all."""

import contextlib
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tests.support.runs import make_config
from tunix_broker.store import database
from tunix_broker.store.database import DATABASE_FILE, FORMAT_VERSION, NoRun
from tunix_broker.store.episodes import read_episodes
from tunix_broker.store.records import Group
from tunix_broker.store.resuming import check_resumable
from tunix_broker.store.run_store import RunStore
from tunix_common.errors import InputError

ROOT = Path(__file__).parents[2]

KILLED_MIGRATION = """
import os, signal, sys
from pathlib import Path
from tunix_broker.store import database

connect = database._connect

def connect_and_die(*arguments):
    connection = connect(*arguments)
    # With so small a cache, what has been written is in the WAL on disk before the commit.
    connection.execute("PRAGMA cache_size = 1")
    connection.set_trace_callback(
        lambda statement: sys.argv[2] in statement and os.kill(os.getpid(), signal.SIGKILL)
    )
    return connection

database._connect = connect_and_die
database.Database(Path(sys.argv[1]), write=True)
"""


@pytest.fixture
def old_run(tmp_path):
    """A run of format 1."""
    with tarfile.open(ROOT / "tests/releases/0.1.0/run.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(tmp_path)
    return tmp_path / "run"


def opened(run_dir, write=False):
    return contextlib.closing(RunStore(run_dir, write=write))


def contents(run_dir, write=False):
    with opened(run_dir, write) as store:
        return store.db.value("PRAGMA user_version"), list(read_episodes(store))


def test_no_source_outside_the_store_has_sql():
    sql = re.compile(r"\b(SELECT|INSERT|UPDATE|DELETE FROM|PRAGMA) |\.db\.")
    sources = [*ROOT.glob("services/**/*.py"), *ROOT.glob("tunix_common/**/*.py")]
    found = {path.parent for path in sources if sql.search(path.read_text())}
    assert found == {ROOT / "services/tunix_broker/store"}


def test_a_task_is_stored_once_however_many_groups_play_it(tmp_path):
    tasks = [f'{{"text": "{letter * 100_000}"}}' for letter in "éx"]
    with opened(tmp_path, write=True) as store:
        for number in range(50):
            store.add_group(Group(number, "echo", tasks[number % 2], 0, 2, 0, due=1))
        store.commit()
        assert [group.task_json for group in store.running_groups()] == tasks * 25
    assert (tmp_path / DATABASE_FILE).stat().st_size < 1_000_000


def test_a_migration_keeps_every_episode_and_each_task_once(old_run):
    version, before = contents(old_run)
    assert (version, contents(old_run, write=True)) == (1, (FORMAT_VERSION, before))
    with opened(old_run) as store:
        tasks = [store.task_json(group) for group in range(store.next_group_id())]
        assert store.db.value("SELECT count(*) FROM tasks") == len(set(tasks)) < len(tasks)


@pytest.mark.parametrize(
    "statement", ["INSERT OR IGNORE INTO tasks", "ADD COLUMN replies", "COMMIT"]
)
def test_a_kill_during_a_migration_loses_nothing(old_run, statement):
    before = contents(old_run)
    killed = subprocess.run(
        [sys.executable, "-c", KILLED_MIGRATION, old_run, statement], check=False
    )
    assert killed.returncode == -signal.SIGKILL
    assert contents(old_run) == before
    assert contents(old_run, write=True) == (FORMAT_VERSION, before[1])


@pytest.mark.parametrize("closed", [False, True])
def test_a_reader_goes_on_while_the_folder_is_migrated(old_run, closed):
    if closed:
        with contextlib.closing(sqlite3.connect(old_run / DATABASE_FILE)) as connection:
            connection.execute("PRAGMA wal_checkpoint")
    _, expected = contents(old_run)
    with opened(old_run) as store:
        episodes = read_episodes(store)
        first = next(episodes)
        command = [sys.executable, "-c", KILLED_MIGRATION, old_run, "no such statement"]
        subprocess.run(command, check=True)
        assert [first, *episodes] == expected
        assert not store.db.is_old


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION))
def test_a_reader_of_each_older_format_sees_every_current_column(tmp_path, monkeypatch, version):
    old, new = tmp_path / "old", tmp_path / "new"
    old.mkdir(), new.mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(database, "FORMAT_VERSION", version)
        RunStore(old, write=True).close()
    with opened(old) as reader, opened(new, write=True) as current:
        for table in current.db.column("SELECT name FROM sqlite_master WHERE type = 'table'"):
            seen, needed = (
                {column[0] for column in store.db.execute(f"SELECT * FROM {table}").description}
                for store in (reader, current)
            )
            assert seen >= needed, table


@pytest.mark.parametrize("migrated", [False, True])
def test_a_kill_in_the_middle_of_a_wal_checkpoint_leaves_a_folder_that_reads(old_run, migrated):
    expected = contents(old_run, write=migrated)
    path, copy = old_run / DATABASE_FILE, old_run.with_name("copy")
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript("CREATE TABLE more AS SELECT zeroblob(1000000)")
        shutil.copytree(old_run, copy)
    # The checkpoint has written the header, with the new number of pages, and nothing else.
    with (copy / DATABASE_FILE).open("r+b") as torn:
        torn.write(path.read_bytes()[: database.PAGE_BYTES])
    assert (copy / DATABASE_FILE).stat().st_size < path.stat().st_size
    assert contents(copy) == expected


def test_a_refused_resume_does_not_migrate(old_run, tiny_model):
    with pytest.raises(InputError, match="cannot go on with this run file"):
        check_resumable(make_config(old_run.parent, tiny_model, run_dir=str(old_run)))
    assert contents(old_run)[0] == 1


@pytest.mark.parametrize("write", [False, True])
def test_a_later_format_is_refused(tmp_path, write):
    with opened(tmp_path, write=True) as store:
        store.db.execute(f"PRAGMA user_version = {FORMAT_VERSION + 1}")
    with pytest.raises(InputError, match="Upgrade tunix-platform"):
        RunStore(tmp_path, write=write)


def test_a_folder_whose_broker_was_killed_before_its_first_table_can_start(tmp_path, tiny_model):
    (tmp_path / DATABASE_FILE).touch()
    with pytest.raises(NoRun):
        RunStore(tmp_path)
    check_resumable(make_config(tmp_path, tiny_model, run_dir=str(tmp_path)))
    assert contents(tmp_path, write=True) == (FORMAT_VERSION, [])


def test_the_replies_of_format_1_are_its_runs_of_sampled_tokens(old_run):
    for episode in contents(old_run)[1]:
        replies, segments = episode["replies"], episode["segments"]
        assert len(replies) == episode["turns"]
        assert sum(reply["reward"] for reply in replies) == episode["reward"]
        assert {(r["segment"], n) for r in replies for n in range(r["start"], r["end"])} == {
            (place, n)
            for place, segment in enumerate(segments)
            for n, version in enumerate(segment["versions"])
            if version is not None
        }
        said = [m["content"] for m in episode["messages"] if m["role"] == "assistant"]
        if len(segments) == 1:
            assert [reply["text"] for reply in replies] == said
