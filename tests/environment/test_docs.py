"""The code in docs/environments.md runs as the page says."""

import re
from pathlib import Path

import pytest

from tests.support.scripted import play_episode
from tunix_common.config import load_run_file

PAGE = (Path(__file__).parents[2] / "docs/environments.md").read_text(encoding="utf-8")


@pytest.fixture
def project(tmp_path):
    for name, code in re.findall(r"```python\n# (\w+\.py)\n(.*?)```", PAGE, re.DOTALL):
        (tmp_path / name).write_text(code)

    def load(environments):
        keys = "model: no/model\nrun_dir: run\ntrain: {steps: 1}\n"
        (tmp_path / "run.yaml").write_text(keys + environments)
        return load_run_file(tmp_path / "run.yaml")

    return load


async def test_a_tool_and_a_reward_straight_from_the_run_file(project, speller):
    config = project(re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1])
    call = '<tool_call>{"name": "price", "arguments": {"item": "fig", "count": 3}}</tool_call>'
    task = {"question": "What do 3 figs cost?", "answer": "1.5"}
    played = await play_episode(config, speller, [call, "1.5"], task)
    assert played.said("tool") == ["1.5"]
    assert played.episode.reward_parts == {"right": 1, "brief": 0.1}


async def test_a_class_of_ones_own(project, speller):
    config = project("environments: [{name: guess, class: 'guess.py:Guess', tasks: unread.jsonl}]")
    played = await play_episode(config, speller, ["one", "0", "2", "1"], {"up_to": 1})
    assert played.said("user")[1:] == ["Reply with a number alone.", "Higher.", "Lower.", "Right."]
    assert (played.status, played.reward) == ("completed", 1)


async def test_an_agent_of_ones_own(project, speller):
    config = project(
        "environments: [{name: guess, class: 'guess.py:Guess', tasks: unread.jsonl, "
        "agent: {class: 'last_word.py:LastWord'}}]"
    )
    played = await play_episode(config, speller, ["", "I say 1"], {"up_to": 1})
    assert played.said("user")[1:] == ["Reply with a number alone.", "Right."]


@pytest.mark.parametrize(("reply", "reward"), [("1.5", 0.996), ("1.5" * 9, -1)])
async def test_a_reward_by_the_replys_length(project, speller, reply, reward):
    config = project(
        "rollout: {max_turn_tokens: 8}\n"
        "environments: [{name: brief, class: 'tunix_common.environments:TaskEnvironment', "
        "args: {reward_fn: 'brief.py:score'}, tasks: unread.jsonl}]"
    )
    played = await play_episode(config, speller, [reply], {"question": "Q", "answer": "1.5"})
    assert played.reward == pytest.approx(reward)
