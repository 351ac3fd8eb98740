"""DAPO's refilling: a filtered group gives its place back, and a run cannot refill for ever."""

import pytest

from tests.support.broker import HandBroker
from tests.support.runs import make_config
from tunix_common.protos.broker_pb2 import Checkpoint, TrainRequest, WatchResponse


@pytest.fixture
def start(tmp_path, tiny_model):
    def start(tasks=64, **train):
        train = {"algorithm": "dapo", "filter_patience": 5} | train
        pipeline = {"groups_per_step": 2, "max_staleness": 0}
        sections = {"rollout": {"group_size": 2}, "pipeline": pipeline, "train": train}
        return HandBroker(make_config(tmp_path, tiny_model, tasks=tasks, **sections))

    return start


def finish_all(broker, first, rewards):
    """Finishes groups for as long as the broker starts them."""
    for group in range(first, 100):
        if group not in broker.leases:
            return
        broker.finish(group, rewards(group))
    raise AssertionError("the broker never stopped")


def test_a_step_is_refilled_with_new_tasks_until_it_is_full(start):
    broker = start()
    for group, rewards in enumerate([[1, 1], [0, 1], [0, 0], [0.5, 0.5]]):
        broker.finish(group, rewards)
        assert broker.take()[1] is None
    broker.finish(4, [1, 0])
    assert broker.take()[1].denominator == 4
    assert broker.store.groups_in(1) == [1, 4]
    assert len({broker.leases[group].task_json for group in range(5)}) == 5


def test_a_kept_group_renews_the_patience(start):
    broker = start(steps=5)
    for group in range(16):
        broker.finish(group, [0, int(group % 4 == 3)])
        broker.take()
    progress = broker.run.progress()
    assert (progress.state, progress.published) == (WatchResponse.STATE_RUNNING, 2)


def test_a_run_whose_groups_are_all_filtered_fails_with_counts_by_cause(start):
    broker = start()
    finish_all(broker, 0, lambda group: [int(group < 2)] * 2)
    progress = broker.run.progress()
    assert progress.state == WatchResponse.STATE_FAILED
    assert "4 x echo: every reward is 0\n  2 x echo: every reward is 1" in progress.reason


def test_so_does_one_that_runs_out_of_tasks_first(start):
    broker = start(tasks=3, steps=None, epochs=1)
    finish_all(broker, 0, lambda group: [0, 0])
    assert "3 x echo: every reward is 0" in broker.run.progress().reason


def test_a_model_that_has_solved_its_tasks_is_saved_before_the_run_stops(start):
    broker = start(steps=10)
    for group in range(3):
        broker.finish(group, [0, 1])
        broker.take()
    finish_all(broker, 3, lambda group: [1, 1])
    broker.take()
    assert broker.store.groups_in(2) == [2]
    assert broker.to_trainer[-1].HasField("save")
    assert broker.run.progress().state == WatchResponse.STATE_RUNNING

    broker.run.hear_trainer(broker.run.trainer, TrainRequest(saved=Checkpoint(step=2, trainer="t")))
    broker.run.advance()
    progress = broker.run.progress()
    assert progress.state == WatchResponse.STATE_FAILED
    assert "The checkpoint of step 2 is saved" in progress.reason
