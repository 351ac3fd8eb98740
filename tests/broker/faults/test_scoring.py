"""A played group is leased out once more to be scored, and trains only on what is stored of that."""

import time

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.peers import Broker, Trainer, Worker
from tunix_broker.monitoring.live_state import LiveState
from tunix_broker.monitoring.monitor import Monitor
from tunix_broker.protocol.conversations import Refused
from tunix_broker.scheduling import dispatcher
from tunix_broker.store.episodes import read_episodes
from tunix_common.protos.broker_pb2 import Scores, WatchResponse
from tunix_common.rpc.arrays import FLOAT, pack_floats
from tunix_common.rpc.columns import read_column

JUDGED = {"judge": "judge.py:rank"}
TAUGHT = {"algorithm": "distill", "teacher": "some/teacher"}
BROKEN = "the judge failed: it broke"


def stored(broker, key, group=0):
    return [episode[key] for episode in read_episodes(broker.store) if episode["group"] == group]


def state_of(broker, group):
    return broker.store.db.value("SELECT state FROM groups WHERE id = ?", group)


def play_and_judge(worker, group, rewards=(0, 0, 0)):
    worker.finish(group)
    assert not worker.score(group, rewards=rewards)


def test_the_judges_reward_is_added_before_the_advantages_are_taken(configure):
    broker = Broker(configure(environment=JUDGED, train={"advantage": "centered"}))
    worker, trainer = Worker(broker), Trainer(broker)
    worker.finish(0)
    order = worker.leases[0].scoring
    assert (state_of(broker, 0), order.judge, order.teacher) == ("scoring", True, False)
    assert [episode.reward for episode in order.episodes] == [0, 1, 2]
    trainer.work()
    assert not trainer.inbox and broker.progress.joined == 0

    assert not worker.score(0, rewards=[6, 0, -3])
    assert stored(broker, "reward") == [6, 1, -1]
    assert stored(broker, "reward_parts") == [{"judge": 6}, {"judge": 0}, {"judge": -3}]
    assert [sum(r["reward"] for r in own) for own in stored(broker, "replies")] == [6, 1, -1]
    assert stored(broker, "advantage") == [4, -1, -3]
    play_and_judge(worker, 1)
    trainer.work()
    assert broker.store.reports.step_metrics(1)["reward"] == 1.5


def test_only_graded_episodes_are_scored_and_a_group_with_too_few_is_not(configure):
    broker = Broker(configure(environment=JUDGED))
    worker = Worker(broker)
    for group, rewards in enumerate([[1.0, None, 0.0], [None, 1.0, None]]):
        lease = worker.leases.pop(group)
        for index, reward in enumerate(rewards):
            worker.submit(lease, index, reward)
    assert [episode.index for episode in worker.leases[0].scoring.episodes] == [0, 2]
    worker.score(0, rewards=[10, 20])
    assert stored(broker, "reward") == [11, None, 20]
    assert state_of(broker, 1) == "failed"


def test_the_teachers_logprobs_reach_the_trainer_and_again_after_a_restart(configure):
    broker = Broker(configure(train=TAUGHT, pipeline={"groups_per_step": 1}))
    worker, trainer = Worker(broker), Trainer(broker)
    worker.finish(0)
    assert not worker.score(0, teacher_logprobs=[pack_floats([x]) for x in (-1, -2, -3)])
    trainer.work()
    (batch,) = trainer.steps[1]
    assert sorted(read_column(batch, "teacher_logprobs", FLOAT)) == [-3, -2, -1]
    assert stored(broker, "segments")[1][0]["teacher_logprobs"] == [None, None, -2]
    broker.restart()
    second = Trainer(broker, "second")
    second.work()
    assert second.steps[1] == [batch]


def test_a_failure_is_an_error_and_is_told_even_if_a_step_came_in_between(configure):
    broker = Broker(configure(environment=JUDGED, pipeline={"max_staleness": 1, "depth": 1}))
    worker, trainer = Worker(broker), Trainer(broker)
    worker.finish(2)
    for group in (0, 1):
        play_and_judge(worker, group)
    trainer.work()
    assert not worker.score(2, error=BROKEN)
    assert stored(broker, "reward", 2) == [None] * 3 and stored(broker, "error", 2) == [BROKEN] * 3
    assert len(broker.store.reports.generated_since(broker.store.reports.published_at(1))) == 3
    for group in (3, 4):
        play_and_judge(worker, group)
    trainer.work()
    assert broker.store.groups_in(2) == [3, 4]
    troubles = broker.store.reports.step_metrics(2)["troubles"]
    assert troubles["failed_groups"] == {f"error: {BROKEN}": 1}
    assert troubles["failed_episodes"] == {f"error: {BROKEN}": 3}


def test_a_judge_that_always_fails_stops_the_run_and_its_tasks_are_played_again(configure):
    broker = Broker(configure(environment=JUDGED))
    worker = Worker(broker)
    first = worker.leases[0].task_json
    for group in range(16):
        worker.finish(group)
        worker.score(group, error=BROKEN)
    assert broker.progress.state == WatchResponse.STATE_FAILED
    assert f"48 x error: {BROKEN}" in broker.progress.reason
    broker.restart()
    assert first in [lease.task_json for lease in Worker(broker).granted]


def test_an_evaluation_waits_for_its_judge_and_has_no_teacher(configure):
    broker = Broker(configure(environment=JUDGED, train=TAUGHT, eval_tasks=2))
    worker = Worker(broker)
    for group in (0, 1):
        worker.finish(group)
    assert worker.leases[0].scoring.judge and not worker.leases[0].scoring.teacher
    worker.score(0, rewards=[0.75])
    broker.restart()
    worker.connect()
    assert broker.store.open_evaluations() == [0]
    worker.score(1, error=BROKEN)
    (line,) = broker.store.reports.last_metrics("evaluations", 1)
    assert (line["reward"], line["reward_parts"]) == (0.75, {"judge": 0.75})
    assert line["statuses"] == {"completed": 1, "error": 1}


@pytest.mark.parametrize(
    "scores",
    [
        {"rewards": [1, 2], "teacher_logprobs": [pack_floats([-1])] * 3},
        {"rewards": [1, 2, np.nan], "teacher_logprobs": [pack_floats([-1])] * 3},
        {"rewards": [1, 2, 3]},
        {"rewards": [1, 2, 3], "teacher_logprobs": [pack_floats([-1, -1])] * 3},
        {"rewards": [1, 2, 3], "teacher_logprobs": [pack_floats([-np.inf])] * 3},
        {"rewards": [1, 2, 3], "teacher_logprobs": [pack_floats([0.5])] * 3},
    ],
)
def test_malformed_scores_are_refused_until_the_group_is_an_error(configure, scores):
    broker = Broker(configure(environment=JUDGED, train=TAUGHT))
    worker = Worker(broker)
    worker.finish(0)
    for _ in range(dispatcher.MAX_REFUSALS):
        assert stored(broker, "reward") == [0, 1, 2]
        assert worker.score(0, **scores)
    assert stored(broker, "error") == ["its result was refused 10 times"] * 3


def test_scores_count_once_and_only_under_the_current_lease(configure):
    broker = Broker(configure(environment=JUDGED))
    slow = Worker(broker, "slow")
    assert slow.score(1, rewards=[1, 1, 1]), "it is still being played"
    slow.finish(0)
    old = slow.leases[0]
    other = Worker(broker, "other")
    for _ in range(4):
        broker.settle(10)
        other.report()
    slow.leases[0] = old
    assert slow.score(0, rewards=[9, 9, 9])
    lease = other.leases[0]
    assert not other.score(0, rewards=[1, 1, 1])
    other._say(scores=Scores(hold=lease.hold, rewards=[1, 1, 1]))
    assert stored(broker, "reward") == [1, 2, 3]


def test_a_judge_that_kills_its_worker_is_found_and_the_others_train(configure):
    broker = Broker(configure(environment=JUDGED))
    worker, trainer = Worker(broker), Trainer(broker)
    while not trainer.version:
        group = min(worker.leases)
        if not worker.leases[group].HasField("scoring"):
            worker.finish(group)
        elif group == 0:
            worker = Worker(broker)
        else:
            worker.score(group, rewards=[0, 0, 0])
        trainer.work()
    assert broker.store.groups_in(1) == [1, 2]
    assert all("mend the judge" in error for error in stored(broker, "error"))


def test_an_absent_teacher_is_an_outage_and_shows_in_the_status(configure):
    broker = Broker(configure(train=TAUGHT, faults={"outage_limit": 15}))
    worker, _ = Worker(broker), Trainer(broker)
    worker.finish(0)
    worker.report(no_teacher=True)
    broker.settle(10)
    monitor = Monitor(broker.config, broker.store)
    live = LiveState(broker.run, monitor, 0).describe(time.time())
    (awaited,) = live["waiting_for"]
    assert (live["scoring"], live["no_teacher"]) == (1, True)
    assert (awaited["group"], awaited["cause"], awaited["detail"]) == (
        0,
        "scoring",
        "no teacher is up",
    )
    broker.settle(10)
    assert "No teacher has been up" in broker.progress.reason
    assert state_of(broker, 0) == "scoring"


def test_a_worker_without_the_judge_is_refused(configure):
    broker = Broker(configure(environment=JUDGED))
    broker.config = configure()
    with pytest.raises(Refused, match="it has no judge for `echo`"):
        Worker(broker)


def test_a_group_that_no_message_can_hold_is_an_error(configure, monkeypatch):
    monkeypatch.setattr(dispatcher, "MAX_EPISODE_BYTES", 100)
    broker = Broker(configure(environment=JUDGED))
    Worker(broker).finish(0)
    assert all("cannot be sent out to be scored" in error for error in stored(broker, "error"))


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.randoms(use_true_random=True), st.integers(0, 2))
def test_whatever_is_slow_or_killed_each_group_is_judged_once_and_within_the_bound(
    configure, tmp_path_factory, random, bound
):
    pipeline = {"max_staleness": bound, "depth": bound}
    run_dir = str(tmp_path_factory.mktemp("run"))
    broker = Broker(configure(environment=JUDGED, pipeline=pipeline, run_dir=run_dir))
    worker, trainer = Worker(broker, capacity=random.choice([1, 4, 100])), Trainer(broker)
    played = []
    while trainer.version < 6:
        # The newest group is the likeliest to go on, which is what strains the bound.
        group = max(random.choices(list(worker.leases), k=2))
        if (chance := random.random()) < 0.06:
            broker.restart()
            worker.connect()
            trainer.connect()
        elif chance < 0.09:
            worker = Worker(broker, capacity=worker._capacity)
        elif not worker.leases[group].HasField("scoring"):
            worker.finish(group)
            played.append(group)
        elif chance < 0.2:
            worker.score(group, error=BROKEN)
        else:
            assert not worker.score(group, rewards=[10, 10, 10])
        trainer.work()
        assert broker.run.dispatcher.leases.workers["worker"].episodes == 3 * len(worker.leases)
    assert len(played) == len(set(played))
    trained = [episode for episode in read_episodes(broker.store) if episode["step"]]
    assert len(trained) == 3 * 2 * trainer.version
    for episode in trained:
        assert episode["reward"] == 10 + episode["index"]
        assert episode["step"] - 1 - episode["segments"][0]["versions"][-1] <= bound
