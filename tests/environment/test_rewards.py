"""Rewards add up over turns and parts, and a grader's failure is never a zero."""

import asyncio
import signal
import threading
import time

import pytest

from tests.support.runs import make_config
from tests.support.scripted import TOOL_AGENT, play_episode, reference
from tunix_common.environments import BaseTaskEnv, EnvStepResult, TaskEnvironment, ToolEnvironment

RELEASE = threading.Event()


def in_parts(task, action):
    return {"right": action == task["answer"], "length": -0.125 * len(action)}


async def awaited(task, action):
    await asyncio.sleep(0.05)
    return 0.5


def slow(task, action):
    time.sleep(0.05)
    return 0.5


def nap():
    """Sleeps."""
    time.sleep(0.05)


def raises(task, action):
    raise ConnectionError("the judge is away")


def hangs(task, action):
    RELEASE.wait()
    return 0


def times_itself(task, action):
    def expire(*_):
        raise TimeoutError

    signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    try:
        time.sleep(600)
    except TimeoutError:
        return -1


class Endless(BaseTaskEnv):
    def __init__(self, task, **kwargs):
        super().__init__(task, max_steps=3, **kwargs)

    def _initial_observation(self):
        return "go"

    def _step_impl(self, action):
        return EnvStepResult("on", {"turns": 1}, False)

    async def final_reward_fn(self):
        return {"turns": 0.5, "final": 10 * self.step_count}


class CallsItsGrader(BaseTaskEnv):
    def _initial_observation(self):
        return "go"

    def _step_impl(self, action):
        return EnvStepResult(None, self.reward_fn(task=self.task, action=action), True)


class FailsAtTheEnd(Endless):
    def final_reward_fn(self):
        raise ConnectionError("the judge is away")


def graded_by(function):
    return {"reward_fn": reference(function)}


async def test_named_parts_are_added_and_kept_apart(run):
    task = {"question": "Q", "answer": "ab"}
    played = await run(TaskEnvironment, "ab", task=task, args=graded_by(in_parts))
    assert (played.status, played.reward) == ("completed", 0.75)
    assert played.episode.reward_parts == {"right": 1, "length": -0.25}


@pytest.mark.parametrize(("max_turns", "turns"), [(8, 3), (2, 2)])
async def test_the_lower_turn_limit_is_no_success_and_is_still_graded(run, max_turns, turns):
    played = await run(Endless, *"abc", rollout={"max_turns": max_turns})
    assert (played.status, played.reward) == ("max_turns", 11 * turns + 0.5)
    assert played.episode.reward_parts == {"turns": turns + 0.5, "final": 10 * turns}


@pytest.mark.parametrize("cls", [TaskEnvironment, CallsItsGrader])
@pytest.mark.parametrize("function", [slow, awaited])
async def test_a_reward_functions_time_is_on_the_timeline(run, cls, function):
    played = await run(cls, "a", args=graded_by(function))
    assert played.reward == 0.5
    spans = [s for s in played.episode.spans if (s.name, s.detail) == ("reward", function.__name__)]
    assert sum(span.end - span.start for span in spans) >= 0.049


async def test_a_tools_time_is_on_the_timeline_under_its_name(run):
    args = graded_by(awaited) | {"tools": [reference(nap)]}
    call = '<tool_call>{"name": "nap"}</tool_call>'
    played = await run(ToolEnvironment, call, "a", args=args, agent=TOOL_AGENT)
    (span,) = [span for span in played.episode.spans if span.name == "tool"]
    assert span.detail == "nap"
    assert span.end - span.start >= 0.049


@pytest.mark.parametrize("cls", [TaskEnvironment, FailsAtTheEnd])
async def test_a_grader_that_raises_is_an_error(run, cls):
    played = await run(cls, *"abc", args=graded_by(raises))
    assert (played.status, played.reward) == ("error", None)
    assert played.episode.error == "ConnectionError: the judge is away"


async def test_a_grader_that_hangs_is_a_timeout(run):
    try:
        played = await run(
            TaskEnvironment, "a", args=graded_by(hangs), rollout={"episode_timeout": 0.3}
        )
    finally:
        RELEASE.set()
    assert (played.status, played.reward) == ("timeout", None)


async def test_a_grader_can_set_a_signal_handler_in_a_process_of_its_own(run):
    played = await run(TaskEnvironment, "a", args=graded_by(times_itself), isolation="process")
    assert (played.status, played.reward) == ("completed", -1)


async def test_in_a_thread_such_a_grader_is_told_the_cure(run):
    played = await run(TaskEnvironment, "a", args=graded_by(times_itself))
    assert played.status == "error"
    assert "isolation: process" in played.episode.error


def test_a_reward_function_may_be_a_method():
    class SelfGrading(TaskEnvironment):
        def reward_fn(self, task, action):
            return len(action)

    assert SelfGrading({}).step("abc")[1] == 3


@pytest.mark.parametrize(
    ("judge", "train"), [("judge.py:rank", {}), (None, {"algorithm": "distill", "teacher": "a/b"})]
)
async def test_with_a_judge_or_a_teacher_a_built_in_class_needs_no_reward(
    tmp_path, speller, judge, train
):
    environment = {"class": "tunix_common.environments:TaskEnvironment", "judge": judge}
    config = make_config(
        tmp_path, "no/model", environment=environment, train=train, rollout={"max_turn_tokens": 8}
    )
    played = await play_episode(config, speller, ["A"], {"question": "Q"})
    assert (played.status, played.reward) == ("completed", 0)
