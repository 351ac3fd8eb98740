"""What the broker sends from a backlog: every target once, with little padding and within limits."""

from collections import Counter

import numpy as np
import pytest

from tests.support.broker import HandBroker
from tests.support.episodes import make_episode, make_segment
from tests.support.runs import make_config
from tunix_broker.training import packing
from tunix_broker.training.feed import Feed
from tunix_common.protos.broker_pb2 import Bucket, RowCosts, TrainResponse
from tunix_common.rpc.arrays import unpack_floats, unpack_ints

GROUP_SIZE = 4


def ladder(rows, *lengths):
    return [Bucket(rows=rows, length=n, targets=n) for n in lengths]


@pytest.fixture
def backlog(tiny_model, tmp_path):
    """Stores a step, given for each episode its segments' lengths. Returns a maker of new feeds.

    An episode's number n is in its logprobs, as -n.
    """
    brokers = []

    def backlog(episodes, buckets, **train):
        config = make_config(
            tmp_path,
            tiny_model,
            rollout={"group_size": GROUP_SIZE, "max_episode_tokens": buckets[-1].length},
            pipeline={"groups_per_step": len(episodes) // GROUP_SIZE, "max_staleness": 0},
            train=train,
        )
        brokers.append(broker := HandBroker(config, buckets))
        broker.run.trainer = None
        random = np.random.default_rng(0)
        for number, lengths in enumerate(episodes):
            segments = [
                make_segment(random.integers(1, 11, n), np.arange(n) > 0, -number) for n in lengths
            ]
            broker.submit(make_episode(*divmod(number, GROUP_SIZE), number % 2, segments))
        return lambda **costs: Feed(config, broker.store, 0, buckets, RowCosts(**costs))

    yield backlog
    for broker in brokers:
        broker.store.close()


def drain(feed):
    batches = []
    while (message := feed.next()).HasField("micro_batch"):
        batches.append(message.micro_batch)
    return batches


def targets_by_episode(batches):
    return Counter(int(-x) for batch in batches for x in unpack_floats(batch.logprobs))


def long_tailed(count):
    lengths = np.random.default_rng(1).lognormal(np.log(32), 1, count)
    return [[n] for n in np.clip(lengths, 2, 256).astype(int).tolist()]


def test_long_tailed_lengths_leave_little_padding(backlog):
    batches = drain(backlog(long_tailed(256), ladder(4, 64, 128, 256))())
    tokens = np.concatenate([unpack_ints(batch.tokens) for batch in batches])
    assert np.mean(tokens == 0) < 0.05


def test_a_steps_rest_takes_two_small_buckets_if_they_are_less_than_one_large(backlog):
    batches = drain(backlog([[21]] * 4, ladder(1, 32, 64, 128))())
    assert [batch.bucket.length for batch in batches] == [64, 32]


def test_it_takes_one_if_short_rows_are_no_quicker(backlog):
    batches = drain(backlog([[21]] * 4, ladder(1, 32, 64, 128))(min_length=64))
    assert [batch.bucket.length for batch in batches] == [128]


def test_balanced_rows_train_every_target_and_are_sent_again_to_any_trainer(backlog):
    new_feed = backlog([[33]] * 4, ladder(4, 128))
    (batch,) = drain(new_feed(tile=8))
    assert np.count_nonzero(unpack_ints(batch.tokens).reshape(4, -1), axis=1).max() == 32
    assert targets_by_episode([batch]) == dict.fromkeys(range(4), 32)
    assert drain(new_feed()) == [batch]


def test_a_large_step_is_read_in_parts_and_a_restart_sends_the_same(backlog, monkeypatch):
    monkeypatch.setattr(packing, "_LOOKAHEAD", 8)
    episodes = long_tailed(128)
    new_feed = backlog(episodes, ladder(2, 256))
    first = new_feed()
    sent = [first.next().micro_batch for _ in range(3)]
    assert len(first._groups) < len(episodes) // GROUP_SIZE
    batches = drain(new_feed())
    assert batches[:3] == sent
    assert targets_by_episode(batches) == {n: length - 1 for n, (length,) in enumerate(episodes)}


@pytest.mark.parametrize("ratio", ["token", "episode"])
def test_a_micro_batch_with_many_targets_stays_within_a_message(backlog, monkeypatch, ratio):
    monkeypatch.setattr(packing, "MAX_MESSAGE_BYTES", 12_000)
    batches = drain(backlog([[30, 30]] * 16, ladder(8, 64), ratio=ratio)())
    assert max(TrainResponse(micro_batch=batch).ByteSize() for batch in batches) <= 12_000
    assert targets_by_episode(batches) == dict.fromkeys(range(16), 58)
    if ratio == "episode":
        assert all(set(targets_by_episode([batch]).values()) == {58} for batch in batches)


@pytest.mark.parametrize(("shares_devices", "sent"), [(False, [1, 1, 1]), (True, [0, 0, 1])])
def test_a_trainer_that_shares_its_devices_waits_for_a_full_micro_batch(
    tmp_path, tiny_model, shares_devices, sent
):
    pipeline = {"groups_per_step": 3, "max_staleness": 0}
    config = make_config(tmp_path, tiny_model, rollout={"group_size": 2}, pipeline=pipeline)
    broker = HandBroker(config, shares_devices=shares_devices)
    for group, count in enumerate(sent):
        broker.finish(group, [0, 1])
        assert len(broker.take()[0]) == count
