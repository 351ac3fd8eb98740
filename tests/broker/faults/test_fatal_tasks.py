"""A task that kills a service, or an outage that fails every task, costs no healthy task."""

import json
import re

import pytest

from tests.support.peers import Broker, Trainer, Worker
from tunix_broker.store.episodes import read_episodes
from tunix_common.errors import InputError
from tunix_common.protos.broker_pb2 import WatchResponse

ONE_EPOCH = {"steps": None, "epochs": 1}
WIDE = {"groups_per_step": 8, "max_staleness": 1}


def task_of(lease):
    return json.loads(lease.task_json)["id"]


def trained(broker):
    """The task of each trained group."""
    episodes = [episode for episode in read_episodes(broker.store) if episode["step"]]
    return sorted({episode["group"]: episode["task"]["id"] for episode in episodes}.values())


def errors(broker):
    return {episode["error"] for episode in read_episodes(broker.store) if episode["error"]}


def play(broker, fatal, victim):
    """Plays to the end. While a fatal task is leased, all leases are lost. Returns the crashes."""
    worker, trainer, crashes = Worker(broker), Trainer(broker), 0
    while broker.progress.state == WatchResponse.STATE_RUNNING:
        if any(task_of(lease) in fatal for lease in worker.leases.values()):
            crashes += 1
            if victim == "rollout worker":
                worker = Worker(broker)
            else:
                for lease in list(worker.leases.values()):
                    worker.lose_host(lease)
        elif worker.leases:
            worker.finish(min(worker.leases))
        else:
            assert trainer.inbox, "the run has stalled"
        trainer.work()
    return crashes


@pytest.mark.parametrize("fatal", [{5}, {0, 15}, {2, 3, 4, 9}])
@pytest.mark.parametrize(
    ("victim", "cure"), [("environment host", "isolation: process"), ("rollout worker", "agent")]
)
def test_only_the_fatal_tasks_are_given_up_and_each_is_named(configure, fatal, victim, cure):
    broker = Broker(configure(tasks=16, pipeline=WIDE, train=ONE_EPOCH))
    play(broker, fatal, victim)
    assert broker.progress.state == WatchResponse.STATE_FINISHED
    assert trained(broker) == sorted(set(range(16)) - fatal)
    assert {int(re.search(r'"id": ?(\d+)', error)[1]) for error in errors(broker)} == fatal
    assert all(victim in error and cure in error for error in errors(broker))


def test_one_in_256_is_found_in_a_few_crashes_and_in_a_later_epoch_in_one(configure):
    pipeline = {"groups_per_step": 128, "max_staleness": 1}
    broker = Broker(configure(tasks=256, pipeline=pipeline, train=ONE_EPOCH | {"epochs": 2}))
    # All 256 together, then 64, 16 and 4, then three times alone; and once more in the next epoch.
    assert play(broker, {77}, "environment host") == 1 + 3 + 3 + 1
    assert trained(broker) == sorted(2 * [task for task in range(256) if task != 77])


def test_a_suspect_that_is_unlucky_twice_is_still_trained(configure):
    broker = Broker(configure(tasks=1, train=ONE_EPOCH))
    worker, trainer = Worker(broker), Trainer(broker)
    for _ in range(3):
        worker.lose_host(worker.leases[0])
    assert worker.leases[0].suspect
    worker.finish(0)
    trainer.work()
    assert (trained(broker), broker.progress.suspects) == ([0], 0)


def test_a_run_in_which_every_task_is_fatal_stops(configure):
    broker = Broker(configure(pipeline=WIDE))
    play(broker, range(64), "environment host")
    assert "The last 16 groups of `echo` all failed" in broker.progress.reason


def test_a_lost_group_is_not_played_again_once_its_task_is_removed(configure, tmp_path):
    broker = Broker(configure(tasks=2, train=ONE_EPOCH))
    worker = Worker(broker)
    worker.finish(1)
    worker.lose_host(lease := worker.leases[0])
    (tmp_path / "tasks.jsonl").write_text(json.dumps({"id": 1 - task_of(lease)}))
    broker.restart()
    assert play(broker, {task_of(lease)}, "environment host") == 0
    assert trained(broker) == [1 - task_of(lease)]


def fail_until_stopped(broker, worker):
    """The oldest group is slow: one of its episodes fails, and the others are still under way."""
    slow = worker.leases.pop(min(worker.leases))
    worker.submit(slow, slow.indices[0], None)
    worker.submit(slow, slow.indices[1], None)
    while broker.progress.state == WatchResponse.STATE_RUNNING:
        worker.finish(min(worker.leases), fail=True)
    worker.finish(min(worker.leases), fail=True)  # Workers do not stop with the run.


@pytest.mark.parametrize("outages", [1, 2])
def test_a_resumed_run_plays_the_tasks_that_an_outage_failed(configure, outages):
    broker = Broker(configure(tasks=40, pipeline=WIDE, train=ONE_EPOCH))
    worker = Worker(broker)
    for group in range(3):
        worker.finish(group)
    for _ in range(outages):
        fail_until_stopped(broker, worker)
        assert "plays those tasks again" in broker.progress.reason
        broker.restart()
        worker = Worker(broker)
        if broker.store.outcomes(oldest := min(worker.leases)):
            worker.finish(oldest)
    play(broker, (), "")
    assert broker.progress.state == WatchResponse.STATE_FINISHED
    assert trained(broker) == list(range(40))


def test_so_it_does_if_the_first_evaluation_is_what_stopped_it(configure):
    broker = Broker(configure(tasks=4, eval_tasks=1, train=ONE_EPOCH))
    worker = Worker(broker)
    for group in (1, 0):
        worker.finish(group, fail=True)
    assert "No episode of the first evaluation was graded" in broker.progress.reason
    broker.restart()
    play(broker, (), "")
    assert trained(broker) == list(range(4))


def test_tasks_that_are_played_again_come_from_the_mended_file(configure, tmp_path):
    broker = Broker(configure(tasks=16, pipeline=WIDE, train=ONE_EPOCH))
    worker = Worker(broker)
    for group in range(16):
        worker.finish(group, fail=True)
    (tmp_path / "tasks.jsonl").write_text("".join(f'{{"id": {n}}}\n' for n in range(100, 116)))
    broker.restart()
    play(broker, (), "")
    assert trained(broker) == list(range(100, 116))


@pytest.mark.parametrize("finished", [1, 4, 9])
def test_the_advice_for_lowering_groups_per_step_works(configure, finished):
    pipeline = {"groups_per_step": 4, "max_staleness": 2, "depth": 2}
    broker = Broker(configure(pipeline=pipeline))
    worker, trainer = Worker(broker), Trainer(broker)
    for group in range(finished):
        worker.finish(group)
        trainer.work()
    lowered = pipeline | {"groups_per_step": 2}
    with pytest.raises(InputError) as refusal:
        broker.restart(configure(pipeline=lowered))
    steps = int(re.search(r"train.steps=(\d+)", str(refusal.value))[1])
    broker.restart(configure(pipeline=pipeline, train={"steps": steps}))
    play(broker, (), "")
    broker.restart(configure(pipeline=lowered))
    assert len(Worker(broker).leases) == 2 * 3


def test_the_trainers_silence_counts_only_while_it_holds_work(configure):
    broker = Broker(configure())
    worker, trainer = Worker(broker), Trainer(broker)
    broker.settle(seconds=20)
    worker.finish_all()
    broker.settle(seconds=7)
    assert broker.run.trainer.silent_seconds == 7
    trainer.work()
    assert broker.run.trainer.silent_seconds == 0
