"""Whatever an agent or a tool does, only its own episode pays, and the cause is on record."""

import asyncio
import json
import sqlite3
import threading

import pytest

from tests.support.network import until
from tests.support.scripted import config_for, play_episode, reference
from tests.support.tiny import write_tokenizer
from tunix_common.agents import ModelAgent
from tunix_common.environments import BaseTaskEnv, EnvStepResult, ToolEnvironment

RAISED = {
    "exit": SystemExit(3),
    "cancel": asyncio.CancelledError(),
    "interrupt": KeyboardInterrupt(),
    "stop": StopIteration(),
    "timeout": TimeoutError("the search backend is slow"),
}


class OneTurn(BaseTaskEnv):
    def _initial_observation(self):
        return "?"

    def _step_impl(self, action):
        return EnvStepResult("", 1.0, True)


class Wayward(ModelAgent):
    """Does as its task says. Its connection works only in the thread that built it."""

    spinning = threading.Event()

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.notes = sqlite3.connect(":memory:")

    def update_from_model(self, response, **kwargs):
        self.notes.execute("SELECT 1")
        self.notes.close()
        if (deed := self.trajectory.task.get("do")) in RAISED:
            raise RAISED[deed]
        if deed == "spin":
            self.spin()
        return super().update_from_model(response, **kwargs)

    def spin(self):
        try:
            self.spinning.set()
            while True:
                pass
        finally:
            self.spinning.clear()


@pytest.fixture
def play(tmp_path, tiny_model):
    def play(task, **rollout):
        agent = {"class": reference(Wayward)}
        config = config_for(tmp_path, OneTurn, {"retries": 0} | rollout, agent=agent)
        return play_episode(config, tiny_model, ["a"], task)

    return play


@pytest.mark.parametrize(
    ("deed", "cause"),
    [
        ("exit", "the agent raised SystemExit(3)"),
        ("cancel", "the agent raised CancelledError()"),
        ("interrupt", "the agent raised KeyboardInterrupt()"),
        ("stop", "the agent raised StopIteration()"),
        ("timeout", "TimeoutError: the search backend is slow"),
    ],
)
async def test_what_an_agent_raises_is_its_episodes_error(play, deed, cause):
    played = await play({"do": deed})
    assert played.status == "error" and played.episode.error.endswith(cause)


async def test_an_agent_that_never_returns_holds_up_no_other_and_is_interrupted(play, caplog):
    hung = asyncio.create_task(play({"do": "spin"}, episode_timeout=2))
    await until(Wayward.spinning.is_set)
    assert (await play({"do": "well"})).reward == 1
    played = await hung
    assert played.status == "timeout"
    assert played.episode.error == "the agent was still in Wayward.spin after episode_timeout (2 s)"
    assert "in update_from_model" in caplog.text
    await until(lambda: not Wayward.spinning.is_set())


def search(query: str) -> str:
    """Looks it up."""
    raise KeyError(query)


async def test_a_tool_that_raises_is_counted_and_the_episode_goes_on(tmp_path):
    write_tokenizer(tmp_path, all_bytes=True)
    args = {"tools": [reference(search)], "reward_fn": reference(score)}
    agent = {"class": "tunix_common.agents:ToolAgent"}
    config = config_for(tmp_path, ToolEnvironment, args=args, agent=agent)
    call = json.dumps({"name": "search", "arguments": {"query": "q"}})
    played = await play_episode(config, tmp_path, [*2 * [f"<tool_call>{call}</tool_call>"], "a"])
    assert (played.reward, dict(played.episode.tool_errors)) == (1, {"search: KeyError": 2})


def score(task, action):
    return 1.0
