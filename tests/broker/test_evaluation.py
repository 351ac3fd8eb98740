"""Evaluations: when they run, and what they report."""

import itertools
import json
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.broker import HandBroker
from tests.support.episodes import make_episode
from tests.support.runs import make_config
from tunix_broker.metrics.evaluations import pass_at


def scores(broker):
    rows = broker.store.db.rows("SELECT metrics FROM evaluations WHERE metrics IS NOT NULL")
    return [json.loads(text) for (text,) in rows]


def running(broker, evaluation):
    groups = broker.store.running_groups()
    return [group.id for group in groups if (group.evaluation is not None) == evaluation]


@given(st.lists(st.lists(st.booleans(), min_size=4, max_size=7), min_size=1), st.integers(1, 4))
def test_pass_at_k_is_the_mean_over_every_choice_of_k_episodes(tasks, k):
    expected = fmean(fmean(map(any, itertools.combinations(task, k))) for task in tasks)
    assert pass_at(k, tasks) == pytest.approx(expected)


def test_a_failed_episode_is_counted_and_lowers_no_score(tiny_model, tmp_path):
    keys = {"samples": 3, "pass_reward": 0.5}
    broker = HandBroker(make_config(tmp_path, tiny_model, eval_tasks=3, eval=keys))
    rewards = [[0.5, 0, 0], [0.4, 0.1, 0], [1, 1, None]]
    for group, earned in zip(running(broker, True), rewards, strict=True):
        broker.finish(group, earned)
    (score,) = scores(broker)
    assert score["statuses"] == {"completed": 8, "error": 1}
    found = [score[key] for key in ("reward", "pass@1", "pass@2", "pass@3")]
    assert found == pytest.approx([3 / 8, (1 / 3 + 0 + 1) / 3, (2 / 3 + 0 + 1) / 3, 1 / 2])


def test_training_goes_on_while_an_evaluation_runs(tiny_model, tmp_path):
    config = make_config(
        tmp_path,
        tiny_model,
        eval_tasks=1,
        eval={"every": 2},
        rollout={"group_size": 2},
        pipeline={"groups_per_step": 1, "max_staleness": 0},
        train={"steps": 9},
    )
    broker = HandBroker(config)
    broker.finish(*running(broker, True), [0])
    for step in range(1, 6):
        broker.finish(*running(broker, False), [0, 1])
        assert broker.take()[1].step == step
        assert len(running(broker, True)) == (step >= 2)
    broker.finish(*running(broker, True), [1])
    assert [(score["step"], score["reward"]) for score in scores(broker)] == [(0, 0), (2, 1)]


@pytest.mark.parametrize(("part", "passing"), [("correct", 1 / 4), ("corect", None)])
def test_a_named_part_decides_what_passes(tiny_model, tmp_path, part, passing):
    keys = {"samples": 4, "pass_part": part}
    broker = HandBroker(make_config(tmp_path, tiny_model, eval_tasks=1, eval=keys))
    (group,) = running(broker, True)
    earned = [
        {"correct": 1, "length": -0.3},
        {"correct": 0, "style": 1},
        {"style": 2},
        {"style": 1},
    ]
    for index, parts in enumerate(earned):
        episode = make_episode(group, index, sum(parts.values()))
        episode.reward_parts.update(parts)
        broker.submit(episode)
    (score,) = scores(broker)
    assert score["pass@1"] == passing and score["reward"] == pytest.approx(4.7 / 4)
