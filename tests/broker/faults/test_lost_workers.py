"""What a rollout worker held when it, or the broker, was lost."""

import json
import sqlite3

import pytest

from tests.support.peers import Broker, Trainer, Worker, train_until
from tunix_broker.scheduling.dispatcher import MAX_FAILED_GROUPS
from tunix_broker.store.episodes import read_episodes
from tunix_common.episodes import SUSPECT_LOSSES
from tunix_common.errors import is_disk_full
from tunix_common.protos.broker_pb2 import WatchResponse

OFTEN = 20


def test_a_silent_workers_groups_go_on_elsewhere_and_it_cannot_write(configure):
    broker = Broker(configure())
    frozen = Worker(broker, "frozen")
    lease = frozen.leases[0]
    frozen.submit(lease, 1, 1.0)
    broker.settle(seconds=29)
    other = Worker(broker, "other")
    assert not other.leases
    broker.settle(seconds=2)
    assert list(other.leases[0].indices) == [0, 2]
    assert frozen.submit(lease, 0, 99.0) == "its lease has ended"
    other.finish(0)
    assert sorted(episode["reward"] for episode in read_episodes(broker.store)) == [0, 1, 2]


def test_the_only_worker_keeps_its_groups_however_often_it_falls_silent(configure):
    broker = Broker(configure())
    worker = Worker(broker)
    for _ in range(OFTEN):
        worker.hang_up()
        broker.settle(seconds=31)
        worker.connect()
    assert len(worker.granted) == len(worker.leases) == 2


def test_a_worker_that_was_given_up_too_soon_is_waited_for_longer(configure):
    broker = Broker(configure())
    slow, other = Worker(broker, "slow"), Worker(broker, "other", capacity=0)
    for _ in range(5):
        for _ in range(2):
            other.report()
            broker.settle(seconds=20)
        slow.report()
    assert [lease.hold.number for lease in slow.leases.values()] == [2, 2]


def test_workers_that_are_lost_during_an_outage_are_not_held_against_their_groups(configure):
    broker = Broker(configure())
    for _ in range(OFTEN):
        Worker(broker).report(no_sampler=True)
    assert list(Worker(broker).leases) == [0, 1]


def test_a_submit_that_is_repeated_after_a_restart_is_stored_once(configure):
    broker = Broker(configure())
    worker = Worker(broker)
    worker.submit(worker.leases[0], 0, 1.0)
    broker.restart()
    worker.connect()
    assert not worker.submit(worker.leases[0], 0, 1.0)
    assert not worker.submit(worker.leases[0], 1, 0.0)
    assert [episode["index"] for episode in read_episodes(broker.store)] == [0, 1]
    assert len(worker.granted) == 2


@pytest.mark.parametrize(("stored", "step"), [(2, [0]), (1, [])])
def test_a_group_that_kills_its_workers_goes_on_short_or_gives_its_place_back(
    configure, stored, step
):
    broker = Broker(configure(pipeline={"groups_per_step": 1}))
    worker = Worker(broker)
    for index in range(stored):
        worker.submit(worker.leases[0], index, float(index))
    for _ in range(2 * SUSPECT_LOSSES):
        assert 0 in worker.leases
        worker = Worker(broker)
    assert broker.store.groups_in(1) == step
    assert list(worker.leases) == ([] if step else [1])


def test_a_leaving_worker_frees_its_groups_at_once_and_that_is_not_held_against_them(configure):
    broker = Broker(configure())
    worker = Worker(broker, "0")
    for number in range(OFTEN):
        leaving, worker = worker, Worker(broker, str(number + 1))
        leaving.report(leaving=True)
        assert (list(leaving.leases), list(worker.leases)) == ([], [0, 1])


def test_a_run_in_which_every_group_fails_stops_with_counts_by_cause(configure):
    broker = Broker(configure())
    worker = Worker(broker)
    for group in range(MAX_FAILED_GROUPS):
        worker.finish(group, fail=True)
    assert broker.progress.state == WatchResponse.STATE_FAILED
    assert f"{3 * MAX_FAILED_GROUPS} x error: it broke" in broker.progress.reason


def test_at_staleness_zero_a_rejected_groups_place_is_used_again(configure):
    broker = Broker(configure(train={"steps": 2}))
    trainer = Trainer(broker)
    first, second = Worker(broker, "first", capacity=3), Worker(broker, "second", capacity=3)
    first.finish(0, fail=True)
    for _ in range(2):
        first.finish_all()
        second.finish_all()
        trainer.work()
    assert [broker.store.groups_in(step) for step in (1, 2)] == [[1, 2], [3, 4]]
    assert broker.progress.state == WatchResponse.STATE_FINISHED


def test_killed_with_a_slow_task_in_flight_every_task_is_trained_once(configure):
    config = configure(
        tasks=9, pipeline={"max_staleness": 2, "depth": 2}, train={"steps": None, "epochs": 1}
    )
    broker = Broker(config)
    worker, trainer = Worker(broker), Trainer(broker)
    worker.finish_all(but=lambda lease: lease.hold.group == 0)
    trainer.work()
    assert broker.progress.published == 2

    broker.restart()
    worker, trainer = Worker(broker), Trainer(broker, "second")
    for _ in range(3):
        worker.finish_all()
        trainer.work()
    assert broker.progress.state == WatchResponse.STATE_FINISHED
    trained = [episode["task"]["id"] for episode in read_episodes(broker.store) if episode["step"]]
    assert sorted(trained) == sorted(3 * list(range(9)))


def test_resumed_at_version_100_with_a_paused_trainer_admission_keeps_its_bounds(configure):
    broker = Broker(configure(pipeline={"max_staleness": 2, "depth": 2}, train={"steps": 200}))
    train_until(100, Worker(broker), Trainer(broker))
    broker.restart()
    worker, trainer = Worker(broker), Trainer(broker, "second", version=100)
    worker.finish_all()
    assert broker.store.next_group_id() == 2 * 100 + 2 * (2 + 1)
    trainer.work()
    assert list(trainer.steps) == [101, 102, 103]
    staleness = [
        json.loads(row[0])["staleness_max"]
        for row in broker.store.db.rows("SELECT metrics FROM steps")
    ]
    assert max(staleness) == 2


def test_a_full_disk_is_an_error_and_keeps_every_acknowledged_episode(configure):
    broker = Broker(configure(train={"steps": 1000}))
    worker, trainer = Worker(broker), Trainer(broker)
    broker.store.db.execute(
        f"PRAGMA max_page_count = {broker.store.db.value('PRAGMA page_count') + 2}"
    )
    committed = 0
    with pytest.raises(sqlite3.OperationalError) as failure:
        while True:
            for lease in list(worker.leases.values()):
                for index in worker.leases.pop(lease.hold.group).indices:
                    worker.submit(lease, index, float(index))
                    committed += 1
            trainer.work()
    assert is_disk_full(failure.value)

    broker.restart()
    assert broker.store.db.value("PRAGMA integrity_check") == "ok"
    assert len(list(read_episodes(broker.store))) == committed > 0
    goal = broker.progress.published + 2
    trainer = Trainer(broker, "second")
    trainer.work()
    train_until(goal, Worker(broker), trainer)
    assert broker.progress.published == goal
