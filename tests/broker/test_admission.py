"""Admission under random delays and failures."""

import itertools
import random
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from tunix_broker.scheduling.admission import Admission, AutoDepth


def play(admission, tasks, failure_rate, draw):
    """Lets any possible event happen next, at speeds that differ a hundredfold, until the run ends.

    Returns each group's version at its start, and its step or None if it failed.
    """
    versions, steps, speeds = {}, {}, {}
    trainer_speed, worker_speed = 10 ** draw.uniform(-1, 1), 10 ** draw.uniform(-1, 1)
    while True:
        while True:
            while (group := admission.join_next()) is not None:
                assert group not in steps and group not in speeds
                steps[group] = admission.open_step
            if not admission.can_close(len(versions) < tasks):
                break
            admission.close()
        if admission.is_over(len(versions) < tasks):
            return versions, steps

        events = dict(speeds)
        if admission.can_start and len(versions) < tasks:
            events["start"] = worker_speed
        if admission.published + 1 < admission.open_step:
            events["publish"] = trainer_speed
        assert events, f"deadlock: {admission}"
        (event,) = draw.choices(list(events), list(events.values()))
        if event == "start":
            group = len(versions)
            # The samplers may be at any version, and a new one may even be behind the others.
            admission.served = draw.choice([None, draw.randint(0, admission.published)])
            versions[group], _ = admission.start(group)
            assert (admission.served or 0) <= versions[group] <= admission.published
            speeds[group] = 10 ** draw.uniform(-2, 1)
            in_published = sum(
                step is None or step <= admission.published for step in steps.values()
            )
            assert len(versions) - in_published <= admission.size * (admission.depth + 1)
        elif event == "publish":
            admission.published += 1
            admission.depth = draw.choice(
                [admission.depth, draw.randint(0, admission.max_staleness)]
            )
        elif speeds.pop(event) and draw.random() < failure_rate:
            admission.give_back(event)
            steps[event] = None
        else:
            admission.finish(event)


@settings(max_examples=1000)
@given(
    size=st.integers(1, 5),
    staleness=st.integers(0, 5),
    wait=st.booleans(),
    last_step=st.none() | st.integers(1, 15),
    tasks=st.integers(1, 80),
    failure_rate=st.sampled_from([0, 0.1, 0.6]),
    seed=st.integers(0, 2**32),
)
def test_no_deadlock_no_lost_group_and_no_stale_one(
    size, staleness, wait, last_step, tasks, failure_rate, seed
):
    admission = Admission(size, staleness, staleness, wait, last_step)
    versions, steps = play(admission, tasks, failure_rate, random.Random(seed))

    assert steps.keys() == versions.keys()
    trained = {group: step for group, step in steps.items() if step is not None}
    sizes = Counter(trained.values())
    assert sorted(sizes) == list(range(1, admission.published + 1))
    assert all(sizes[step] == size for step in range(1, admission.published))
    assert len(versions) == tasks or len(trained) == size * last_step
    assert all(step > versions[group] for group, step in trained.items())
    if wait:
        assert all(step - 1 - versions[group] <= staleness for group, step in trained.items())


def test_a_group_starts_at_the_samplers_version_while_that_leaves_it_a_place():
    admission = Admission(2, 3, 3, True, published=10, open_step=11, served=8)
    # Steps 11 and 12 have room for version 8. Each later pair of groups needs one version more.
    assert [admission.start(group) for group in range(8)] == [
        *[(8, 12)] * 4,
        *[(9, 13)] * 2,
        *[(10, 14)] * 2,
    ]


def run_past_one_slow_group(wait):
    """Group 0 never ends and all others end at once. Returns the admission when nothing more moves."""
    admission, groups = Admission(2, 2, 2, wait, last_step=10), itertools.count()
    while True:
        if admission.can_start:
            admission.start(group := next(groups))
            if group:
                admission.finish(group)
        elif admission.can_close(tasks_left=True):
            admission.close()
            admission.published += 1
        elif admission.join_next() is None:
            return admission


def test_slow_group_is_trained_not_dropped():
    admission = run_past_one_slow_group(wait=True)
    assert (admission.open_step, admission.joined) == (3, 1)
    admission.finish(0)
    assert admission.join_next() == 0


def test_with_allow_only_the_end_of_the_run_waits_for_a_straggler():
    assert run_past_one_slow_group(wait=False).open_step == 10


def test_depth_grows_only_while_the_trainer_waits_and_samplers_have_room():
    auto = AutoDepth(limit=3, depth=1)
    auto.observe(10, trainer_waits=False, held=True, sampler_load=0)
    auto.observe(10, trainer_waits=True, held=True, sampler_load=1)
    auto.observe(10, trainer_waits=True, held=False, sampler_load=0)
    assert auto.depth == 1
    for _ in range(10):
        auto.observe(1, trainer_waits=True, held=True, sampler_load=0)
    assert auto.depth == 3


def test_depth_shrinks_under_a_lasting_backlog_but_not_after_a_straggler():
    auto = AutoDepth(limit=4, depth=4)
    for _ in range(10):
        for backlog in [True, True, True, True, False]:
            auto.published(backlog)
    assert auto.depth == 4
    for _ in range(30):
        auto.published(whole_step_waits=True)
    assert auto.depth == 1
