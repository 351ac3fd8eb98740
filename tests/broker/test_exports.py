"""Telemetry's storage and exports: bounded, repeatable, and never in training's way."""

import asyncio
import contextlib
import sqlite3
import sys
import threading
from types import SimpleNamespace

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.broker import HandBroker
from tests.support.network import free_address, until
from tests.support.runs import make_config
from tests.support.stories import write_long_run
from tunix_broker.monitoring import exports, monitor
from tunix_broker.monitoring.live_state import LiveState
from tunix_broker.monitoring.service import TelemetryService
from tunix_broker.monitoring.views import read_view
from tunix_broker.store.run_store import RunStore
from tunix_broker.store.span_store import SPANS_FILE, SpanWriter, StoredSpan, read_spans
from tunix_common.errors import InputError
from tunix_common.rpc.server import Server

ONE_GROUP = {"rollout": {"group_size": 2}, "pipeline": {"groups_per_step": 1}}


def numbered(numbers):
    return [StoredSpan("trainer", "t", "micro_batch", n, n + 1, "") for n in numbers]


def starts(folder):
    with contextlib.closing(RunStore(folder, write=True)) as store:
        return [span.start for span in read_spans(store, 0, 100)]


def test_the_store_keeps_only_the_latest_spans(tmp_path):
    with contextlib.closing(SpanWriter(tmp_path, max_spans=3)) as store:
        store.write(numbered(range(10)))
        store.write(numbered([10]))
    assert starts(tmp_path) == [8, 9, 10]


def test_a_store_that_is_damaged_or_deleted_begins_again(tmp_path):
    (tmp_path / SPANS_FILE).write_text("not a database" * 100)
    assert starts(tmp_path) == []
    with contextlib.closing(SpanWriter(tmp_path, max_spans=3)) as store:
        with pytest.raises(sqlite3.DatabaseError):
            store.write(numbered([1]))
        store.write(numbered([2]))
        assert starts(tmp_path) == [2]
        (tmp_path / SPANS_FILE).unlink()
        store.write(numbered([3]))
    assert starts(tmp_path) == [3]


async def test_training_goes_on_when_telemetry_fails_or_hangs(
    tmp_path, tiny_model, monkeypatch, caplog
):
    config = make_config(tmp_path, tiny_model, **ONE_GROUP)
    broker = HandBroker(config)
    (config.run_dir / SPANS_FILE).mkdir()
    hanging, released = threading.Event(), threading.Event()
    monkeypatch.setattr(exports.TensorBoard, "update", lambda _: (hanging.set(), released.wait()))
    monkeypatch.setattr(monitor, "critical_path", lambda *_: 1 / 0)
    task = asyncio.create_task(
        TelemetryService(config, broker.run, broker.monitor, Server(config, free_address())).run()
    )
    try:
        await until(lambda: hanging.is_set() and "telemetry.db cannot be written" in caplog.text)
        broker.finish(0, [0, 1])
        broker.take()
        assert (broker.store.published(), task.done()) == (1, False)
    finally:
        released.set()
        task.cancel()
        await asyncio.wait([task])


async def test_a_fault_in_describing_the_run_does_not_end_the_broker(
    tmp_path, tiny_model, monkeypatch, caplog
):
    config = make_config(tmp_path, tiny_model, telemetry={"tensorboard": False})
    monkeypatch.setattr(LiveState, "describe", lambda *_: 1 / 0)
    broker = HandBroker(config)
    monitoring = TelemetryService(
        config, broker.run, broker.monitor, Server(config, free_address())
    )
    task = asyncio.create_task(monitoring.run())
    await until(lambda: task.done() or "ZeroDivisionError" in caplog.text)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()


@pytest.mark.parametrize("reader", ["episodes", "trace", "export"])
def test_a_reader_that_pauses_does_not_make_the_logs_wal_grow(tmp_path, tiny_model, reader):
    run_dir = write_long_run(make_config(tmp_path, tiny_model), steps=4, reply="").config.run_dir
    items = exports.new_lines(run_dir, {}) if reader == "export" else read_view(run_dir, reader, {})
    with (
        contextlib.closing(items),
        contextlib.closing(sqlite3.connect(run_dir / "run.db", timeout=0)) as db,
    ):
        next(item for item in items if reader != "trace" or "spans" in item)
        db.execute("INSERT INTO trainers (name) VALUES ('later')")
        db.commit()
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        assert (run_dir / "run.db-wal").stat().st_size == 0


def test_tensorboard_has_each_step_once_after_a_restart(tmp_path, tiny_model):
    story = write_long_run(make_config(tmp_path, tiny_model), steps=2, reply="")
    exports.TensorBoard(story.config.run_dir).update()
    story.group(30, [("reward", 30, 31)], step=3)
    story.publish(3, 30, 31, 32)
    exports.TensorBoard(story.config.run_dir).update()
    events = EventAccumulator(str(story.config.run_dir / "tensorboard")).Reload()
    assert [(e.step, e.value) for e in events.Scalars("idle/reward")] == [(1, 0), (2, 0), (3, 1)]


def test_wandb_goes_on_after_the_last_step_that_it_has(tmp_path, tiny_model, monkeypatch):
    config = make_config(tmp_path, tiny_model, telemetry={"wandb": {"project": "p"}})
    write_long_run(config, steps=3, reply="")
    logged = []
    run = SimpleNamespace(summary={"step": 2}, log=logged.append, define_metric=lambda *_, **__: 0)
    stand_in = SimpleNamespace(__spec__="wandb", Settings=dict, init=lambda **_: run)
    monkeypatch.setitem(sys.modules, "wandb", stand_in)
    exports.WeightsAndBiases(config).update()
    assert [(line["step"], line["idle/generation"]) for line in logged] == [(3, 1)]
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(InputError, match=r"tunix-platform\[wandb\]"):
        exports.WeightsAndBiases(config)


@pytest.mark.slow
def test_the_real_wandb_takes_the_figures_offline(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    wandb = pytest.importorskip("wandb")
    config = make_config(tmp_path, tiny_model, telemetry={"wandb": {"project": "p"}})
    write_long_run(config, steps=2, reply="")
    with contextlib.closing(exports.WeightsAndBiases(config)) as export:
        export.update()
    wandb.teardown()
    (record,) = config.run_dir.glob("wandb/offline-run-*/*.wandb")
    assert record.read_bytes().count(b"environments/echo/latency/p95") >= 2
