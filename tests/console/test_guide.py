"""The guide's code, taken from its page, does what the page says."""

import re
from pathlib import Path

import pytest

from tests.support.runs import read_lines, stored_episodes, tunixctl
from tests.support.tiny import write_model

GUIDE = (Path(__file__).parents[2] / "docs/guide.md").read_text(encoding="utf-8")


def block(language):
    return re.search(f"```{language}\n(.*?)```", GUIDE, re.DOTALL)[1]


@pytest.fixture
def shop(tmp_path):
    tunixctl("init", "shop", cwd=tmp_path)
    (tmp_path / "shop/env.py").write_text(block("python"))
    (tmp_path / "shop/run.yaml").write_text(block("yaml"))
    return tmp_path / "shop"


def test_it_takes_under_30_lines_of_python():
    assert GUIDE.count("```python") == 1
    assert len(block("python").splitlines()) < 30


def test_playing_gives_the_transcript_on_the_page(shop):
    replies = re.findall("^ assistant  (.*\n)", block("text"), re.MULTILINE)
    played = tunixctl("play", "run.yaml", cwd=shop, input="".join(replies))
    assert played.stdout.endswith(block("text"))


@pytest.mark.lengthy
def test_it_trains_a_tiny_model(shop, tmp_path):
    model = write_model(tmp_path / "model", all_bytes=True)
    small = ["rollout.max_episode_tokens=640", "rollout.max_turn_tokens=2", "rollout.group_size=2"]
    small += ["train.steps=1", "train.buckets=[640]", "environments.stock.eval_tasks.limit=2"]
    tunixctl("train", "run.yaml", f"model={model}", *small, cwd=shop)
    episodes = stored_episodes(shop / "runs/stock")
    assert {episode["status"] for episode in episodes} == {"completed"}
    assert [episode["step"] for episode in episodes if episode["split"] == "train"] == [1] * 8


@pytest.mark.slow
def test_with_smollm2_the_held_out_score_rises(shop):
    print(tunixctl("train", "run.yaml", cwd=shop).stdout)
    before, after = read_lines(shop / "runs/stock/evals.jsonl")
    assert after["reward"] >= before["reward"] + 0.1


def test_the_project_for_an_agent_plays(tmp_path):
    tunixctl("init", "--agent", tmp_path)
    answer = read_lines(tmp_path / "train.jsonl")[0]["answer"]
    call = f'<tool_call>{{"name": "multiply", "arguments": {{"a": {answer}, "b": 1}}}}</tool_call>'
    played = tunixctl("play", tmp_path / "run.yaml", input=f"{call}\n{answer}\n").stdout
    assert f"tool  {answer}\n" in played and played.endswith("completed, reward 1\n")
    assert played.count('assistant  calls multiply with {"a": 52, "b": 37}') == 1
    stopped = tunixctl("play", tmp_path / "run.yaml", input=f"{call}\n").stdout
    assert stopped.endswith("truncated, reward 0\n")
    wrong = tunixctl("play", tmp_path / "run.yaml", input=call.replace("multiply", "add") + "\n")
    assert "Error: no such tool" in wrong.stdout


def test_playing_a_command_shows_its_standard_error_and_why_it_failed(tmp_path):
    tunixctl("init", "--agent", tmp_path)
    run_file = tmp_path / "run.yaml"
    run_file.write_text(
        run_file.read_text().replace("function: agent.py:solve", "command: [python, agent.py]")
    )
    (tmp_path / "agent.py").write_text("import os\nos.write(2, b'\\x1b[2Jlog\\n')\n{}['cause']")
    played = tunixctl("play", run_file, input="", status=2)
    assert r"stderr  \x1b[2Jlog" in played.stdout and 'agent.py", line 3' in played.stdout
    assert "KeyError: 'cause'. It had not called the model" in played.stderr
    assert "Traceback" not in played.stderr


def test_playing_a_program_says_what_training_would_make_of_it(tmp_path):
    tunixctl("init", "--agent", tmp_path)
    (tmp_path / "judge.py").write_text("def rank(task, episodes):\n    return [1] * len(episodes)")
    (tmp_path / "own.py").write_text(SILENT_PROGRAM)
    args = "{command: [python, own.py], reward_fn: env.py:reward}"
    own = f"environments.0.args={args}", "environments.0.judge=judge.py:rank"
    played = tunixctl("play", "run.yaml", *own, cwd=tmp_path, input="7\n").stdout
    for text in ("stderr  one line\n", "stderr  no end", "`temperature`", "no answer", "The judge"):
        assert text in played


SILENT_PROGRAM = """
import json, os, time, urllib.request
os.write(2, b"one ")
time.sleep(0.2)
os.write(2, b"line\\nno end")
body = {"model": "m", "temperature": 0.2, "messages": [{"role": "user", "content": "Q"}]}
key = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "Content-Type": "application/json"}
url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), key))
"""
