"""A run stops when nothing works, and not for a few bad tasks."""

import pytest

from tests.support.broker import HandBroker
from tests.support.runs import make_config
from tunix_common.protos.broker_pb2 import WatchResponse


def test_bad_tasks_that_fail_before_the_good_ones_end_do_not_stop_a_run(tiny_model, tmp_path):
    pipeline = {"groups_per_step": 64, "max_staleness": 0}
    config = make_config(tmp_path, tiny_model, rollout={"group_size": 2}, pipeline=pipeline)
    broker = HandBroker(config)
    for group in range(0, 64, 3):
        broker.finish(group, [None, None])
    assert broker.run.state == WatchResponse.STATE_RUNNING
    for group in broker.store.running_groups():
        broker.finish(group.id, [0, 1])
    assert broker.take()[1].step == 1


@pytest.mark.parametrize(
    ("rewards", "state"),
    [
        ([1, 0, None], WatchResponse.STATE_FINISHED),
        ([1, *[None] * 20], WatchResponse.STATE_FINISHED),
        ([None] * 3, WatchResponse.STATE_FAILED),
    ],
)
def test_scoring_a_model_fails_only_if_no_task_is_graded(tiny_model, tmp_path, rewards, state):
    config = make_config(tmp_path, tiny_model, eval_tasks=len(rewards), train={"steps": 0})
    broker = HandBroker(config)
    for group, reward in enumerate(rewards):
        broker.finish(group, [reward])
    assert broker.run.state == state


def test_a_good_evaluation_does_not_hide_that_nothing_was_trained(tiny_model, tmp_path):
    train = {"steps": None, "epochs": 1}
    config = make_config(tmp_path, tiny_model, tasks=2, eval_tasks=1, train=train)
    broker = HandBroker(config)
    for group in (1, 2):
        broker.finish(group, [None] * config.rollout.group_size)
    broker.finish(0, [1])
    assert broker.run.state == WatchResponse.STATE_FAILED
    assert "x error: it broke" in broker.run.progress().reason
