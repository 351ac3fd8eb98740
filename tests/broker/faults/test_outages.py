"""An absent service means waiting, up to a limit."""

import pytest

from tests.support.peers import Broker, Trainer, Worker
from tests.support.runs import ENVIRONMENTS
from tunix_broker.store.episodes import read_episodes
from tunix_common.protos.broker_pb2 import WatchResponse

TWO = [
    {"name": name, "class": f"{ENVIRONMENTS}:Echo", "tasks": "tasks.jsonl"}
    for name in ("up", "down")
]
LIMIT = {"outage_limit": 20}
SKIP = LIMIT | {"on_outage": "skip"}


def is_down(lease):
    return lease.environment == "down"


@pytest.mark.parametrize(
    ("absent", "status"),
    [
        ("trainer", {}),
        ("rollout worker", {}),
        ("sampler", {"no_sampler": True}),
        ("environment `echo`", {"absent_environments": ["echo"]}),
    ],
)
def test_an_outage_is_waiting_until_the_limit_and_then_says_what_is_absent(
    configure, absent, status
):
    broker = Broker(configure(faults=LIMIT))
    if absent != "trainer":
        Trainer(broker)
    if absent != "rollout worker":
        Worker(broker).report(**status)
    broker.settle(seconds=19)
    assert broker.progress.state == WatchResponse.STATE_RUNNING
    assert dict(broker.progress.outages) == {absent: 19}
    broker.settle(seconds=2)
    assert broker.progress.state == WatchResponse.STATE_FAILED
    assert f"No {absent} has been up for 20 s" in broker.progress.reason
    assert not list(read_episodes(broker.store))


def test_short_outages_do_not_add_up_and_one_workers_view_is_not_an_outage(configure):
    broker = Broker(configure(faults=LIMIT))
    Trainer(broker)
    blind = Worker(broker, "blind")
    for _ in range(3):
        blind.report(no_sampler=True)
        broker.settle(seconds=15)
        blind.report()
    Worker(broker, "other")
    blind.report(no_sampler=True)
    broker.settle(seconds=25)
    assert broker.progress.state == WatchResponse.STATE_RUNNING


def test_an_absent_environment_is_skipped_until_it_is_back(configure):
    config = configure(environments=TWO, faults=SKIP, pipeline={"groups_per_step": 40})
    broker = Broker(config)
    trainer, worker = Trainer(broker), Worker(broker)
    worker.report(absent_environments=["down"])
    worker.finish_all(but=is_down)
    broker.settle(seconds=21)
    assert broker.progress.skipped == ["down"]
    assert not any(map(is_down, worker.leases.values()))
    worker.finish_all()
    worker.report()
    trainer.work()
    assert {e["environment"] for e in read_episodes(broker.store, step=1)} == {"up"}
    assert broker.progress.published == 1
    assert any(map(is_down, worker.leases.values()))


def test_a_run_that_ends_without_an_environment_says_so(configure):
    train = {"steps": None, "epochs": 1}
    broker = Broker(configure(environments=TWO, tasks=2, faults=SKIP, train=train))
    trainer, worker = Trainer(broker), Worker(broker)
    worker.report(absent_environments=["down"])
    broker.settle(seconds=21)
    worker.finish_all()
    trainer.work()
    assert broker.progress.state == WatchResponse.STATE_FINISHED
    assert "ended without `down`" in broker.progress.reason


def test_the_last_environment_is_not_skipped(configure):
    broker = Broker(configure(environments=TWO, faults=SKIP))
    Trainer(broker)
    Worker(broker).report(absent_environments=["up", "down"])
    broker.settle(seconds=21)
    assert broker.progress.state == WatchResponse.STATE_FAILED
    assert not list(read_episodes(broker.store))


def test_an_environment_that_was_taken_out_of_the_run_file_is_not_waited_for(configure):
    broker = Broker(configure(environments=TWO))
    assert any(map(is_down, Worker(broker).leases.values()))
    broker.restart(configure(environments=TWO[:1]))
    assert [lease.environment for lease in Worker(broker).leases.values()] == ["up", "up"]


@pytest.mark.parametrize("view", [{"no_sampler": True}, {"absent_environments": ["echo"]}])
def test_a_worker_that_alone_is_cut_off_hands_its_groups_to_another(configure, view):
    broker = Broker(configure())
    blind, other = Worker(broker, "blind"), Worker(broker, "other")

    def wait(seconds, others_view):
        for _ in range(seconds):
            blind.report(**view)
            other.report(**others_view)
            broker.settle(seconds=1)

    wait(40, others_view=view)
    wait(29, others_view={})
    assert not other.granted
    wait(10, others_view={})
    assert len(blind.granted) == len(other.granted) == 2
