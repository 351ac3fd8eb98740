"""Old episodes leave the broker's disk, read back as they were, and are never ones a restart needs."""

import asyncio
import contextlib
import functools
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest

from tests.support.network import until
from tests.support.peers import Broker, Trainer, Worker, train_until
from tests.support.publishing import background
from tunix_broker import archiver, service
from tunix_broker.monitoring.live_state import LiveState
from tunix_broker.monitoring.monitor import Monitor
from tunix_broker.monitoring.views import read_view
from tunix_broker.protocol.conversations import Refused
from tunix_broker.store import archive, retention
from tunix_broker.store.run_store import RunStore
from tunix_broker.training.feed import Feed
from tunix_common.errors import InputError
from tunix_common.protos.broker_pb2 import Bucket
from tunix_common.protos.episode_pb2 import Episode, Reply, Segment, Span

ROOT = Path(__file__).parents[3]
ARCHIVED = {"keep_steps": 2, "archive": "archive"}


def trained(config, steps, saving=None):
    """With a checkpoint of every step, or of those in `saving`."""
    broker = Broker(config)
    worker, trainer = Worker(broker), Trainer(broker)
    for step in range(1, steps + 1):
        train_until(step, worker, trainer)
        if saving is None or step in saving:
            trainer.save()
    return broker, worker, trainer


def export(broker):
    moving = archiver.Archiver(broker.run, in_loop=None)
    return moving._exporter(moving.horizon())()


def archive_now(broker):
    while exported := export(broker):
        broker.store.retention.record(exported)
        while broker.store.retention.sweep():
            pass
        broker.store.commit()


def on_disk(broker):
    """The steps whose bodies are in the log."""
    query = """SELECT DISTINCT step FROM bodies JOIN episodes USING (id)
               JOIN groups ON group_id = groups.id WHERE step IS NOT NULL ORDER BY step"""
    return broker.store.db.column(query)


def everything(broker):
    """What `tunixctl episodes`, `trace` and the dashboard show."""
    views = [("episodes", {}), ("episode", {"id": 1}), ("timeline", {"last": 2}), ("trace", {})]
    return [list(read_view(broker.config.run_dir, *view)) for view in views]


def test_by_default_every_episode_stays(configure):
    broker, _, _ = trained(configure(), 4)
    archive_now(broker)
    assert on_disk(broker) == [1, 2, 3, 4]


def test_old_episodes_and_tasks_leave_and_read_back_the_same(configure, monkeypatch):
    monkeypatch.setattr(retention, "_PART_BYTES", 300)
    broker, _, trainer = trained(configure(episodes=ARCHIVED), 6)
    before = everything(broker)
    archive_now(broker)
    assert on_disk(broker) == [5, 6]
    assert broker.store.db.value("SELECT count(*) FROM tasks") == 3 * 2
    assert everything(broker) == before
    # This is how `tunixctl replay` gets its micro-batches.
    with contextlib.closing(RunStore(broker.config.run_dir)) as store:
        feed = Feed(broker.config, store, 0, [Bucket(rows=1, length=128, targets=512)])
        assert [feed.next().micro_batch for _ in trainer.steps[1]] == trainer.steps[1]


def test_the_archive_is_one_table_that_needs_none_of_our_code(configure, tmp_path, monkeypatch):
    monkeypatch.setattr(retention, "FILE_BYTES", 1000)
    broker, _, _ = trained(configure(episodes=ARCHIVED | {"keep_steps": 1}), 5)
    expected = everything(broker)[0][: 4 * 6]
    archive_now(broker)
    assert len(list((tmp_path / "archive").iterdir())) > 1
    for row, episode in zip(pq.read_table(tmp_path / "archive").to_pylist(), expected, strict=True):
        assert all(row[key] == episode[key] for key in ("group", "step", "reward", "advantage"))
        assert json.loads(row["task"]) == episode["task"]
        assert np.frombuffer(row["tokens"][0], "<i4").tolist() == episode["segments"][0]["tokens"]


def test_a_file_gives_back_every_field_and_holds_a_task_once(tmp_path):
    segments = [Segment(tokens=b"abcd", logprobs=b"efgh", messages_json="[]"), Segment()]
    whole = Episode(segments=segments, messages_json='["é"]', reward=0, counts={"a": 1})
    whole.MergeFrom(Episode(replies=[Reply(parent=0)], spans=[Span(name="tool")]))
    task, part = np.random.default_rng(0).bytes(2**20).hex(), archive.ArchivePart()
    episodes = [whole, Episode(error="it broke")] * 4
    for id, episode in enumerate(episodes):
        figures = {name: None for name, _ in archive._FIGURES} | {"id": id, "group": 7}
        part.add(figures, task.encode(), episode.SerializeToString())
    archive.write_file(path := str(tmp_path / "a.parquet"), [part])
    read = archive.read_part(path, 0)
    assert [archive.episode_in(read, id) for id in range(8)] == episodes
    assert archive.task_in(read, 7) == task
    assert Path(path).stat().st_size < len(task)


def test_without_an_archive_they_are_dropped_and_their_figures_stay(configure):
    broker, _, _ = trained(configure(episodes={"keep_steps": 2}), 4)
    before = everything(broker)[0]
    archive_now(broker)
    after, (first,), *_ = everything(broker)
    gone = {"task": None, "messages": [], "replies": [], "segments": []}
    assert after == [episode | gone if episode["step"] <= 2 else episode for episode in before]
    assert on_disk(broker) == [3, 4] and "was dropped" in first["error"]


@pytest.mark.parametrize(("saving", "first_kept"), [([], 1), ([3], 4), ([1, 3, 5], 4)])
def test_a_restart_from_either_of_the_last_checkpoints_finds_its_steps(
    configure, saving, first_kept
):
    broker, _, first = trained(configure(episodes={"keep_steps": 1}), 7, saving)
    archive_now(broker)
    assert on_disk(broker) == list(range(first_kept, 8))
    broker.restart()
    second = Trainer(broker, "second", version=first_kept - 1)
    second.work()
    assert second.steps == {step: first.steps[step] for step in range(first_kept, 8)}


def test_a_trainer_from_before_the_horizon_is_refused_with_the_cure(configure):
    broker, _, _ = trained(configure(episodes=ARCHIVED), 6)
    archive_now(broker)
    with pytest.raises(Refused, match=r"up to step 4 have left .* tunixctl replay"):
        Trainer(broker, "without-a-checkpoint")


def test_nothing_leaves_that_a_trainer_which_lost_its_checkpoints_still_needs(configure):
    broker, _, _ = trained(configure(episodes=ARCHIVED), 6)
    exported = export(broker)
    Trainer(broker, "from-the-model")
    archiver.Archiver(broker.run, in_loop=None)._record(exported)
    archive_now(broker)
    assert on_disk(broker) == [1, 2, 3, 4, 5, 6]


def test_failed_and_evaluated_groups_leave_too_and_a_straggler_stays_whole(configure):
    pipeline = {"max_staleness": 1, "stragglers": "allow"}
    broker = Broker(configure(episodes=ARCHIVED, pipeline=pipeline, tasks=3, eval_tasks=1))
    worker, trainer = Worker(broker), Trainer(broker)
    worker.finish(0)
    worker.finish(1, fail=True)
    slow = worker.leases.pop(2)
    worker.submit(slow, 0, 1.0)
    for step in range(1, 7):
        train_until(step, worker, trainer)
        trainer.save()
    before = everything(broker)
    archive_now(broker)
    assert broker.store.db.column("SELECT on_disk FROM groups WHERE id < 3") == [0, 0, 1]
    assert everything(broker) == before
    broker.restart()
    group = broker.run.dispatcher.leases.groups[2]
    assert (group.task_json, group.missing) == (slow.task_json, {1, 2})


@pytest.mark.parametrize("committed", range(4))
def test_a_kill_at_any_stage_loses_and_repeats_nothing(configure, tmp_path, monkeypatch, committed):
    monkeypatch.setattr(retention, "_GROUPS_IN_A_SWEEP", 3)
    broker, _, _ = trained(configure(episodes=ARCHIVED), 6)
    before, exported = everything(broker), export(broker)
    stages = [lambda: broker.store.retention.record(exported), *[broker.store.retention.sweep] * 3]
    for stage in stages[: committed + 1]:
        broker.store.commit()
        stage()
    broker.restart()
    assert everything(broker) == before
    Trainer(broker, "next", version=6).save()
    archive_now(broker)
    while broker.store.retention.sweep():
        broker.store.commit()
    assert everything(broker) == before and on_disk(broker) == [5, 6]
    assert pq.read_table(tmp_path / "archive")["id"].to_pylist() == list(range(1, 25))


def test_a_copy_of_a_run_overwrites_none_of_the_originals_files(configure, tmp_path):
    original, _, _ = trained(configure(episodes=ARCHIVED), 6)
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    copy = Broker(configure(episodes=ARCHIVED, run_dir="copy"))
    Trainer(copy, "next", version=6).save()
    archive_now(original), archive_now(copy)
    assert len(list((tmp_path / "archive").iterdir())) == 2


def test_an_archive_that_has_moved_or_is_damaged_is_named(configure, tmp_path):
    broker, _, _ = trained(configure(episodes=ARCHIVED), 6)
    before = everything(broker)
    archive_now(broker)
    (file,) = (tmp_path / "archive").rename(tmp_path / "moved").iterdir()
    with pytest.raises(InputError, match="If the archive has moved"):
        everything(broker)
    broker.restart(configure(episodes=ARCHIVED | {"archive": "moved"}))
    assert everything(broker) == before
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(InputError, match=f"{file.name} cannot be read"):
        everything(broker)


async def test_an_archive_that_hangs_and_then_fails_delays_no_step(configure, monkeypatch):
    called, may_fail, write = threading.Event(), threading.Event(), archive.write_file

    def hang_and_fail(*_):
        called.set()
        may_fail.wait()
        raise OSError("no such bucket")

    monkeypatch.setattr(archive, "write_file", hang_and_fail)
    monkeypatch.setattr(archiver._Child, "call", lambda _, function: function())
    monkeypatch.setattr(archiver, "_RETRY_SECONDS", 0.01)
    broker, worker, trainer = trained(configure(episodes=ARCHIVED), 4)
    served = service.Broker(broker.run, broker.store)
    async with background(served.pump()), background(served.archiver.run()):
        try:
            await asyncio.to_thread(called.wait)
            await served._in_loop(lambda: train_until(6, worker, trainer))
        finally:
            may_fail.set()
        await until(lambda: "no such bucket" in served._progress.archive_problem)
        assert on_disk(broker) == [1, 2, 3, 4, 5, 6]
        live = LiveState(broker.run, Monitor(broker.run.config, broker.store), now=0)
        assert "no such bucket" in live.describe(now=1)["archive_problem"]
        monkeypatch.setattr(archive, "write_file", write)
        await until(lambda: on_disk(broker) == [4, 5, 6] and not served._progress.archive_problem)


async def test_a_child_that_is_killed_is_replaced(configure, monkeypatch):
    monkeypatch.setattr(archiver, "_RETRY_SECONDS", 0.01)
    broker, _, _ = trained(configure(episodes=ARCHIVED), 6)
    served, others = service.Broker(broker.run, broker.store), multiprocessing.active_children()
    async with background(served.pump()), background(served.archiver.run()):
        await until(lambda: set(multiprocessing.active_children()) - set(others))
        (child,) = set(multiprocessing.active_children()) - set(others)
        child.kill()
        await until(lambda: on_disk(broker) == [5, 6] and not served._progress.archive_problem)


def test_the_child_ends_in_silence_with_a_killed_broker_even_while_it_writes():
    program = """if True:
        import functools, os, time
        from tunix_broker.archiver import _Child
        child = _Child()
        print(child.call(os.getpid), flush=True)
        child.call(functools.partial(time.sleep, 600))"""
    command = [sys.executable, "-c", program]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as broker:
        child = psutil.Process(int(broker.stdout.readline()))
        broker.kill()
        assert broker.stdout.read() == b""
    with contextlib.suppress(psutil.NoSuchProcess):
        asyncio.run(until(lambda: child.status() == psutil.STATUS_ZOMBIE))


def test_a_childs_error_is_passed_on_and_the_child_goes_on():
    child = archiver._Child()
    process = child.call(os.getpid)
    with pytest.raises(OSError, match="invalid literal"):
        child.call(functools.partial(int, "x"))
    assert child.call(os.getpid) == process != os.getpid()


def test_a_start_reads_only_the_tasks_of_groups_under_way(configure):
    broker, worker, _ = trained(configure(), 4)
    under_way = "SELECT task FROM groups WHERE state = 'running'"
    broker.store.db.execute(f"DELETE FROM tasks WHERE digest NOT IN ({under_way})")
    broker.store.commit()
    broker.restart()
    groups = broker.run.dispatcher.leases.groups
    assert {g.id: g.task_json for g in groups.values()} == {
        id: lease.task_json for id, lease in worker.leases.items()
    }


@pytest.mark.parametrize(
    ("episodes", "message"),
    [
        ({"archive": "folder"}, "`archive` needs `keep_steps`"),
        ({"keep_steps": 1, "archive": "s3://mine"}, "a folder or begin with gs://"),
        ({"keep_steps": 0}, "episodes.keep_steps: input should be greater than 0"),
    ],
)
def test_a_section_that_cannot_work_is_refused(configure, episodes, message):
    with pytest.raises(InputError, match=message):
        configure(episodes=episodes)


def test_the_archive_can_be_a_bucket(tmp_path, tiny_model):
    offline = ROOT / "tests/support/offline.sh"
    if subprocess.run([offline, "true"], capture_output=True, check=False).returncode:
        pytest.skip("this machine cannot make a network namespace")
    command = [offline, sys.executable, "-m", "tests.broker.faults.in_a_bucket"]
    subprocess.run([*command, tmp_path, tiny_model], cwd=ROOT, check=True, timeout=100)
