"""Who is blamed for the trainer's and the samplers' idle time, and the other figures of a step."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.runs import make_config
from tests.support.stories import Story, spans
from tunix_broker.monitoring.intervals import CAUSES, explain, flatten, gaps

intervals = st.tuples(st.integers(0, 20), st.integers(0, 20))


@pytest.fixture
def story(tmp_path, tiny_model):
    config = make_config(tmp_path, tiny_model)
    (echo,) = config.environments
    slow = echo.model_copy(update={"name": "slow"})
    story = Story(config.model_copy(update={"environments": [echo, slow]}))
    yield story
    story.store.close()


def causes(figures):
    return {cause: seconds for cause, seconds in figures["idle"].items() if seconds}


@given(st.lists(st.tuples(st.sampled_from(CAUSES), intervals)), st.lists(intervals))
def test_each_idle_second_gets_the_cause_of_the_innermost_span(activity, busy):
    entries = [(cause, *interval) for cause, interval in activity]
    busy = [sorted(interval) for interval in busy]
    explained = explain(gaps(2, 18, map(tuple, busy)), flatten(spans(*entries)))
    found = [(t, s.cause) for s in explained for t in range(int(s.start), int(s.end))]
    expected = []
    for t in range(2, 18):
        around = [(-start, end, cause) for cause, start, end in entries if start <= t < end]
        if not any(start <= t < end for start, end in busy):
            expected.append((t, min(around)[2] if around else "other"))
    assert found == expected


def test_the_slowest_episode_is_blamed_and_not_those_that_ended_before_it(story):
    story.group(10, [("generation", 10, 14)], [("generation", 10, 15)], step=1)
    slow = [("generation", 10, 11), ("environment", 11, 19), ("tool", 11, 18, "grep")]
    story.group(10, [("reward", 10, 16)], slow, step=1, name="slow")
    line = story.publish(1, 10, 19, 22, ("micro_batch", 15, 16), ("optimizer_step", 20, 22))
    assert causes(line) == {"generation": 1, "environment": 7, "other": 1}
    assert causes(line["environments"]["slow"]) == {"generation": 1, "environment": 7}
    assert causes(line["environments"]["echo"]) == {}
    assert list(line["waited_for"][0].values()) == ["environment", "tool grep", "slow", 2, 1, 6]


def test_the_time_without_a_trainer_counts_in_the_next_step(story):
    story.group(10, [("generation", 10, 11)], step=1)
    story.publish(1, 10, 11, 12, ("micro_batch", 11, 12))
    story.group(12, [("generation", 12, 13)], step=2)
    line = story.publish(2, 20, 21, 22, ("micro_batch", 20, 22))
    assert (line["seconds"], causes(line)) == (10, {"other": 8})
    assert line["trainer_busy"] == pytest.approx(0.2)
    assert line["waited_for"][0]["detail"] == "no trainer"


def test_time_before_a_replacement_started_goes_to_the_group_that_failed(story):
    story.group(10, [("reward", 10, 17)], state="failed")
    story.group(17, [("generation", 17, 18)], step=1)
    line = story.publish(1, 10, 18, 18)
    assert causes(line) == {"reward": 7, "generation": 1}
    assert (line["failed_groups"], line["statuses"]) == (1, {"error": 1, "completed": 1})


def test_a_sampler_with_nothing_admitted_waits_for_staleness(story):
    story.report("sampler", 10)
    story.group(10, [("generation", 10, 12), ("reward", 12, 13)], step=1)
    story.publish(1, 10, 13, 20, ("micro_batch", 13, 20))
    story.group(20, [("weights", 20, 22), ("generation", 22, 23)], step=2, version=1)
    story.report("sampler", 24, ("generate", 10, 12), ("generate", 22, 23), duty_cycle=0.1)
    sampler = story.publish(2, 20, 23, 25)["samplers"]["sampler"]
    assert causes(sampler) == {"reward": 1, "staleness": 7, "weights": 2}
    assert (sampler["seconds"], sampler["duty_cycle"]) == (13, 0.1)
    assert sampler["busy"] == pytest.approx(3 / 13)


def test_a_group_that_is_scored_last_is_blamed_though_it_was_played_first(story):
    scoring = 18, ("scoring", 13, 18, "judge"), ("scoring", 13.5, 15, "teacher")
    story.group(10, [("generation", 10, 11)], [("generation", 10, 12)], step=1, scored=scoring)
    story.group(10, [("tool", 10, 14)], step=1, scored=(16, ("scoring", 14, 16, "teacher")))
    line = story.publish(1, 10, 18, 18)
    assert causes(line) == {"generation": 2, "scoring": 6}
    assert list(line["waited_for"][0].values()) == ["scoring", "judge", "echo", 1, 1, 3.5]


def test_waiting_for_a_sampler_that_compiles_is_compile_time(story):
    story.report("sampler", 19, ("compile", 5, 16))
    story.group(10, [("sampler_queue", 10, 17, "no sampler"), ("generation", 17, 18)], step=1)
    assert causes(story.publish(1, 10, 18, 18)) == {
        "compile": 6,
        "sampler_queue": 1,
        "generation": 1,
    }


def test_trained_episodes_are_set_against_generated_ones(story):
    quick = [("generation", 10, 11)], [("generation", 10, 13)]
    story.group(10, *quick, step=1, reward_parts={"style": 0.5}, counts={"tool_calls": 2})
    story.group(10, [("tool", 10, 18)], state="filtered")
    story.store.db.execute("INSERT INTO micro_batches VALUES (1, 1, 1, 128, 1, '[]', 100, 100)")
    story.report("trainer", 19, peak_flops=1000, flops_per_token=30)
    line = story.publish(1, 10, 18, 20)
    assert (line["trained"]["seconds"], line["generated"]["seconds"]) == (2, 4)
    assert line["latency"] == {"p50": 3, "p95": 7.5, "p99": 7.9}
    assert (line["reward_parts"], line["counts"]) == ({"style": 0.5}, {"tool_calls": 4})
    assert (line["filtered_groups"], line["trained_tokens_per_second"], line["mfu"]) == (1, 10, 0.3)
    assert line["environments"]["slow"]["reward"] is None


def test_times_that_are_not_numbers_reach_no_figure(story):
    nan = float("nan")
    story.report("sampler", nan)
    story.group(10, [("generation", 10, 11), ("tool", nan, 5)], step=1)
    line = story.publish(1, 10, 11, 11)
    assert (causes(line), line["samplers"]) == ({"generation": 1}, {})
