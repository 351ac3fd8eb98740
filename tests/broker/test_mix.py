"""The order of tasks, and each environment's share of them."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from tunix_broker.tasks import Mix
from tunix_common.config import RunConfig


def make_mix(weights, started=(), sizes=(10, 10, 10), seed=0, epochs=None):
    environments = [
        {"name": name, "address": "localhost:1", "tasks": "t.jsonl", "weight": weight}
        for name, weight in zip("abc", weights, strict=False)
    ]
    train = {"steps": 1, "epochs": epochs}
    config = RunConfig(model="a/b", run_dir="r", seed=seed, environments=environments, train=train)
    tasks = {e["name"]: range(size) for e, size in zip(environments, sizes, strict=False)}
    return Mix(config, tasks, dict(started), places=dict(started))


def draw(mix, count):
    places = [mix.next() for _ in range(count)]
    return [(name, mix.orders[name].task_at(place)) for name, place in places]


def shares(drawn):
    return Counter(name for name, _ in drawn)


def test_each_epoch_has_every_task_once_in_an_order_that_the_seed_sets():
    tasks = [task for _, task in draw(make_mix([1]), 20)]
    assert sorted(tasks[:10]) == sorted(tasks[10:]) == list(range(10))
    assert list(range(10)) != tasks[:10] != tasks[10:]
    assert draw(make_mix([1], seed=1), 10) != draw(make_mix([1]), 10)


@given(st.lists(st.floats(0.1, 10), min_size=1, max_size=3), st.integers(0, 60))
def test_shares_follow_the_weights_and_a_resume_changes_nothing(weights, stop):
    straight = draw(make_mix(weights), 80)
    assert draw(make_mix(weights, shares(straight[:stop])), 80 - stop) == straight[stop:]
    for name, weight in zip("abc", weights, strict=False):
        assert abs(shares(straight[:stop])[name] - stop * weight / sum(weights)) <= 1


def test_with_epochs_each_environment_ends_after_its_own_passes():
    mix = make_mix([1, 1], sizes=(2, 5), epochs=2)
    assert shares(draw(mix, 14)) == {"a": 4, "b": 10}
    assert not mix.tasks_left


def test_an_environment_that_joins_late_does_not_starve_the_others():
    assert shares(draw(make_mix([3, 1], {"a": 1000}), 8)) == {"a": 6, "b": 2}


def test_an_environment_that_was_left_out_does_not_catch_up():
    mix = make_mix([1, 1])
    mix.skipped.add("b")
    assert shares(draw(mix, 50)) == {"a": 50}
    mix.skipped.clear()
    assert shares(draw(mix, 8)) == {"a": 4, "b": 4}
