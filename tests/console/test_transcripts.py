"""`tunixctl episodes` and the dashboard show every reply that was trained, and steps count them."""

import json

import pytest
from typer.testing import CliRunner

from tests.support.broker import HandBroker
from tests.support.runs import make_config
from tests.support.scripted import config_for, play_episode, reference
from tunix_broker.monitoring.views import read_view
from tunix_common.agents import ModelAgent
from tunix_common.environments import BaseTaskEnv, EnvStepResult
from tunix_console.cli import app

REPLIES = ["a", "bbbbbb", "c"]  # The second is cut off after four tokens.
CUT = "cut off after 4 tokens, reward 2"


class Counting(BaseTaskEnv):
    def __init__(self, task, **kwargs):
        super().__init__(task, max_steps=3, **kwargs)

    def _initial_observation(self):
        return "0"

    def _step_impl(self, action):
        return EnvStepResult(str(self.step_count), self.step_count, False)


class Forgetful(ModelAgent):
    """Shows the model the last observation alone."""

    def _observation_to_messages(self, observation, *_):
        self._messages = [{"role": "user", "content": observation}]


class Undoing(ModelAgent):
    """Takes back its second turn."""

    def _observation_to_messages(self, observation, *_):
        if observation == "2":
            del self._messages[2:]
        self._messages.append({"role": "user", "content": observation})


class Shouting(ModelAgent):
    """Edits each reply."""

    def update_from_model(self, response):
        return super().update_from_model(response.upper())


# What each agent's episode shows, with a bar between two entries.
FIRST, SECOND, THIRD = "a|sampled 2 tokens, reward 1", f"bbbb|{CUT}", "c|sampled 2 tokens, reward 3"
SHOWN = {
    ModelAgent: f"0|a|reward 1|1|{SECOND}|2|c|reward 3|3",
    Forgetful: f"segment 0|0|{FIRST}|segment 1|1|{SECOND}|segment 2|2|{THIRD}|"
    "the agent's last messages|3",
    Undoing: f"segment 0|0|{FIRST}|1|{SECOND}|segment 1|2|{THIRD}|3",
    Shouting: f"segment 0|0|{FIRST}|segment 1|0|A|1|{SECOND}|segment 2|0|A|1|BBBB|2|{THIRD}|3",
}
SEGMENTS = {ModelAgent: 1, Forgetful: 3, Undoing: 2, Shouting: 3}


@pytest.mark.parametrize("agent", SHOWN)
async def test_every_trained_reply_is_shown_and_counted(tmp_path, tiny_model, agent):
    played = config_for(
        tmp_path, Counting, {"max_turn_tokens": 4}, agent={"class": reference(agent)}
    )
    episode = (await play_episode(played, tiny_model, REPLIES)).episode
    config = make_config(
        tmp_path, tiny_model, rollout={"group_size": 2}, pipeline={"groups_per_step": 1}
    )
    broker = HandBroker(config)
    for index in range(2):
        episode.group, episode.index = 0, index
        broker.submit(episode)
    broker.take()
    broker.store.commit()

    line = broker.store.reports.step_metrics(1)
    for figures in (line, line["generated"], line["environments"]["echo"]["trained"]):
        assert figures["cut_off_replies"] == pytest.approx(1 / 3)
        assert figures["segments_per_episode"] == SEGMENTS[agent]

    (page,) = read_view(config.run_dir, "episode", {"id": 1})
    assert "|".join(m["content"].partition(":")[0] for m in page["transcript"]) == SHOWN[agent]
    command = ["episodes", str(config.run_dir), "--last", "1"]
    printed = CliRunner().invoke(app, command).stdout.splitlines()[1:-1]
    assert [text[12:] for text in printed] == [entry["content"] for entry in page["transcript"]]

    stored = json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)
    assert [(r["text"], r["finish"], r["reward"]) for r in stored["replies"]] == [
        ("a", "stop", 1),
        ("bbbb", "length", 2),
        ("c", "stop", 3),
    ]
    broker.store.close()
