"""How groups become steps, and steps become micro-batches."""

import numpy as np
import pytest

from tests.support.broker import HandBroker
from tests.support.episodes import make_episode, make_segment
from tests.support.runs import make_config
from tunix_common.protos.broker_pb2 import Bucket
from tunix_common.rpc.arrays import unpack_floats, unpack_ints


@pytest.fixture
def start(tiny_model, tmp_path):
    brokers = []

    def start(groups=1, group_size=8, buckets=None, **changes):
        pipeline = {"groups_per_step": groups, "max_staleness": 0}
        config = make_config(
            tmp_path, tiny_model, pipeline=pipeline, rollout={"group_size": group_size}, **changes
        )
        brokers.append(HandBroker(config, buckets))
        return brokers[-1]

    yield start
    for broker in brokers:
        broker.store.close()


def test_the_first_micro_batch_leaves_while_the_steps_other_groups_run(start):
    broker = start(groups=3, group_size=2)
    broker.finish(1, [0, 1])
    batches, close = broker.take()
    assert [batch.step for batch in batches] == [1]
    assert close is None
    assert broker.run.dispatcher.leases.groups.keys() == {0, 2}


def test_a_trainer_that_does_not_answer_is_sent_no_more(start):
    broker = start(groups=6, group_size=2)
    for group in range(5):
        broker.finish(group, [0, 1])
    assert len(broker.to_trainer) == 1
    batches, _ = broker.take()
    assert [len(unpack_ints(batch.targets)) for batch in batches] == [2, 8]


def test_equal_rewards_count_in_the_denominator_but_cost_no_forward_pass(start):
    broker = start()
    broker.finish(0, [0.35] * 8)
    batches, close = broker.take()
    assert (batches, close.denominator) == ([], 8)


def test_one_outlier_gives_bounded_advantages(start):
    broker = start()
    broker.finish(0, [0.35] * 7 + [0.95])
    (batch,), _ = broker.take()
    expected = [-(7**-0.5)] * 7 + [7**0.5]
    np.testing.assert_allclose(sorted(unpack_floats(batch.advantages)), expected, rtol=1e-4)


def test_no_nan_leaves_the_broker(start):
    broker = start()
    broker.finish(0, [0.5] + [float("nan")] * 7)
    assert broker.take() == ([], None)
    assert [row["reward"] for row in broker.store.outcomes(0)] == [0.5]


def test_a_group_with_one_graded_episode_gives_its_place_back(start):
    broker = start()
    broker.finish(0, [0.5] + [None] * 7)
    assert broker.take() == ([], None)
    broker.finish(1, [0, 1] * 4)
    assert broker.take()[1].step == 1


def test_failed_episodes_stay_out_of_the_baseline_and_the_loss(start):
    broker = start(group_size=4)
    broker.finish(0, [1, None, 3, None])
    (batch,), close = broker.take()
    np.testing.assert_allclose(sorted(unpack_floats(batch.advantages)), [-1, 1], rtol=1e-4)
    assert close.denominator == 2


def test_a_group_is_one_tree_in_the_smallest_bucket_that_holds_it(start):
    buckets = [Bucket(rows=1, length=n, targets=4 * n) for n in (16, 32, 128)]
    broker = start(group_size=4, buckets=buckets)
    for index in range(4):
        segment = make_segment([0] * 20 + [6 + index, 7, 7], [False] * 20 + [True] * 3)
        broker.submit(make_episode(0, index, index, [segment]))
    (batch,), _ = broker.take()
    assert batch.bucket.length == 32
    assert unpack_ints(batch.positions)[:28].tolist() == [*range(20), *[20, 21] * 4]
    assert unpack_ints(batch.subtree_end)[:28].tolist() == [28] * 20 + [
        22,
        22,
        24,
        24,
        26,
        26,
        28,
        28,
    ]


def test_step_one_stays_open_until_the_first_evaluation_has_ended(start):
    broker = start(group_size=2, eval_tasks=1)
    (evaluated,) = (group for group, lease in broker.leases.items() if lease.evaluation)
    (trained,) = broker.leases.keys() - {evaluated}
    broker.finish(trained, [0, 1])
    assert broker.take()[1] is None
    broker.finish(evaluated, [1])
    assert broker.take()[1].step == 1


def test_an_epoch_ends_with_a_short_step(start):
    broker = start(groups=2, group_size=2, tasks=3, train={"steps": None, "epochs": 1})
    denominators = []
    for groups in [(0, 1), (2,)]:
        for group in groups:
            broker.finish(group, [0, 1])
        denominators.append(broker.take()[1].denominator)
    assert denominators == [4, 2]
    assert len({lease.task_json for lease in broker.leases.values()}) == len(broker.leases) == 3
