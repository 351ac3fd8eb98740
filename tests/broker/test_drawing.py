"""`draw: by_success`: which tasks a pass skips, and that a restarted broker chooses alike."""

import itertools
import json
import random
from collections import Counter

import pytest

from tests.support.broker import HandBroker
from tests.support.runs import make_config
from tunix_broker.tasks.order import OrderBySuccess


def passes_that_play(rewards, passes, size=3):
    """Those in which task 0 is played, if it earns these rewards in turn and all others differ."""
    order, rewards, played = OrderBySuccess(range(size), 0, "e", 0), itertools.cycle(rewards), []
    while (place := order.draw()) < passes * size:
        if order.task_at(place) == 0:
            played.append(place // size)
        order.record(place, [0, 1] if order.task_at(place) else next(rewards))
    return played


@pytest.mark.parametrize(
    ("rewards", "played"),
    [
        ([[0] * 8], [0, 8, 24, 40]),
        ([[0] * 300], [0, 16, 32]),
        ([[0.3, 0.1 + 0.2] * 4], [0, 8, 24, 40]),
        ([[0] * 8, [1] * 8], [0, 8, 16, 24, 32, 40]),
        ([[0] * 8, [0] * 7 + [1]], [0, 8, 9, 17, 18, 26, 27, 35, 36]),
        ([[0] * 8, []], [0, 8, 16, 32]),
        ([[1]], [0, 1, 3, 6, 10, 15, 21, 28, 36]),
        ([[0], [1]], list(range(41))),
    ],
    ids=["hard", "large", "rounding", "learnt", "back", "failed", "single", "single and unequal"],
)
def test_after_n_equal_rewards_a_task_is_played_n_passes_later(rewards, played):
    assert passes_that_play(rewards, 41) == played


def test_tasks_that_are_all_too_easy_are_still_played_evenly():
    order, counts = OrderBySuccess(range(1500), 0, "e", 0), Counter()
    for _ in range(3000):
        order.record(place := order.draw(), [1] * 8)
        counts[order.task_at(place)] += 1
    assert len(counts) == 1500 and set(counts.values()) == {2}


def config_for(folder, model, draw="by_success", tasks=12, **train):
    sections = {"pipeline": {"groups_per_step": 4}, "train": {"steps": 1000} | train}
    return make_config(folder, model, tasks=tasks, environment={"draw": draw}, **sections)


def play(broker, groups):
    """Of every four tasks, one is always solved, one never, and two in 30% and 70% of episodes.

    Returns each group's task, and whether its rewards were equal.
    """
    played = []
    for group in groups:
        task, luck = json.loads(broker.leases[group].task_json)["id"], random.Random(group)
        rewards = [luck.random() < (0, 1, 0.3, 0.7)[task % 4] for _ in range(8)]
        broker.finish(group, rewards)
        while broker.take()[1]:
            pass
        played.append((task, len(set(rewards)) == 1))
    return played


def restarted(broker, config):
    broker.store.commit()
    broker.store.close()
    return HandBroker(config)


def test_it_halves_the_equal_groups_if_half_the_tasks_are_too_easy_or_too_hard(
    tiny_model, tmp_path
):
    equal = {}
    for draw in ("evenly", "by_success"):
        broker = HandBroker(config_for(tmp_path / draw, tiny_model, draw, tasks=24))
        equal[draw] = sum(is_equal for _, is_equal in play(broker, range(240)))
        broker.store.close()
    print(f"Of 240 groups, those with equal rewards: {equal}")
    assert equal["evenly"] >= 120 and equal["by_success"] <= equal["evenly"] / 2


def test_a_restarted_broker_draws_the_same_tasks(tiny_model, tmp_path):
    straight = HandBroker(config_for(tmp_path / "a", tiny_model))
    config = config_for(tmp_path / "b", tiny_model)
    broker, played = HandBroker(config), []
    for first in range(0, 70, 14):
        played += play(broker, range(first, first + 14))
        broker = restarted(broker, config)
    assert played == play(straight, range(70))
    # The same again would not show much, had no task been skipped or come back.
    assert 2 <= sum(task == 0 for task, _ in played) < sum(task == 2 for task, _ in played)


def test_a_resumed_run_learns_from_its_log_except_of_an_edited_task(tiny_model, tmp_path):
    broker = HandBroker(config_for(tmp_path, tiny_model, "evenly"))
    play(broker, range(24))
    config = config_for(tmp_path, tiny_model)
    tasks = tmp_path / "tasks.jsonl"
    tasks.write_text(tasks.read_text().replace('{"id": 4}', '{"id": 4, "hint": "a"}'))
    played = play(restarted(broker, config), range(24, 56))
    # The first eight had started before.
    later = {task for task, _ in played[8:]}
    assert {task for task in later if task % 4 < 2} == {4}


def test_epochs_count_groups_and_not_passes(tiny_model, tmp_path):
    broker = HandBroker(config_for(tmp_path, tiny_model, steps=None, epochs=3))
    play(broker, range(36))
    assert len(broker.leases) == 36 and broker.store.published() == 9
