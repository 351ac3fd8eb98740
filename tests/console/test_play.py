"""tunixctl init and tunixctl play"""

import asyncio

import pytest
from typer.testing import CliRunner

from tests.support.network import Parrot, free_address, plain_server
from tests.support.runs import read_lines, write_run_file
from tunix_common.errors import InputError
from tunix_console.cli import app

COUNTER = """
from tunix_common.environments import BaseTaskEnv, EnvStepResult

class Counter(BaseTaskEnv):
    def __init__(self, task, **kwargs):
        super().__init__(task, max_steps=3, **kwargs)

    def _initial_observation(self):
        return f"task {self.task['id']}, seed {self.seed}"

    async def _step_impl(self, action):
        return EnvStepResult(repr(action), {"length": 6 / len(action)}, action == "end")

    def final_reward_fn(self):
        return 10

    def close(self):
        print("closed")
"""


def run(*arguments, replies=""):
    return (
        CliRunner().invoke(app, list(map(str, arguments)), replies, catch_exceptions=False).stdout
    )


@pytest.fixture
def run_file(tmp_path):
    (tmp_path / "counter.py").write_text(COUNTER)
    environment = {"class": "counter.py:Counter"}
    return write_run_file(tmp_path, "no/model", environment=environment, eval_tasks=2)


def test_the_new_project_can_be_played_to_full_reward(tmp_path):
    run("init", tmp_path / "new")
    train, held_out = (
        read_lines(tmp_path / "new" / name) for name in ("train.jsonl", "eval.jsonl")
    )
    assert not any(task in train for task in held_out)
    a, b = map(int, train[0]["question"].strip("What is?").split(" times "))
    call = f'<tool_call>{{"name": "multiply", "arguments": {{"a": {a}, "b": {b}}}}}</tool_call>'
    shown = run("play", tmp_path / "new/run.yaml", replies=f"{call}\n{a * b}\n")
    assert f"tool  {a * b}\n" in shown
    assert shown.endswith("completed, reward 1\n")


@pytest.mark.parametrize(
    ("path", "cause"), [("runs/frist", "does not exist"), ("run.yaml", "`run_dir`"), ("", "run.db")]
)
def test_status_says_why_a_path_is_no_run_folder(tmp_path, path, cause):
    run("init", tmp_path)
    with pytest.raises(InputError, match=cause):
        run("status", tmp_path / path)


def test_init_overwrites_nothing(tmp_path):
    (tmp_path / "run.yaml").write_text("mine")
    with pytest.raises(InputError, match=r"already has run\.yaml"):
        run("init", tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("replies", "ending"),
    [
        ("a\nend\n", "completed, reward 18 (length 8)"),
        ("a\na\na\nend\n", "max_turns, reward 28 (length 18)"),
        ("a\\\nb\n", "truncated, reward 12 (length 2)"),
    ],
)
def test_however_it_ends_the_episode_is_graded_and_closed(run_file, replies, ending):
    shown = run("play", run_file, replies=replies)
    assert shown.endswith(f"closed\n\n{ending}\n")


def test_the_task_and_the_seed_can_be_chosen(run_file):
    assert "user  task 1, seed 7\n" in run("play", run_file, "--split=eval", "--task=2", "--seed=7")
    with pytest.raises(InputError, match="has only 2 such tasks"):
        run("play", run_file, "--split=eval", "--task=3")
    with pytest.raises(InputError, match="Choose from echo"):
        run("play", run_file, "--name=other")


def test_a_misnamed_column_is_refused_as_train_refuses_it(tmp_path):
    run("init", tmp_path)
    (tmp_path / "train.jsonl").write_text('{"question": "1+1"}\n{"frage": "1+1"}\n')
    with pytest.raises(InputError, match=r"task 2: .*To rename a column"):
        run("play", tmp_path / "run.yaml", "--task", 2)


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ("agent.class=tunix_common.agents:ToolsAgent", "defines no `ToolsAgent`"),
        ("agent.args={example: []}", "cannot be built"),
        ("agent.class=tunix_common.agents:ModelAgent", "cannot be built|would never call"),
    ],
)
def test_a_mistake_in_the_agent_is_not_blamed_on_the_tasks(tmp_path, mistake, cause):
    run("init", tmp_path)
    with pytest.raises(InputError, match=f"^environments.multiply.agent: .*({cause})"):
        run("play", tmp_path / "run.yaml", f"environments.multiply.{mistake}")


def test_a_python_file_is_not_taken_for_a_run_file(tmp_path):
    run("init", tmp_path)
    with pytest.raises(InputError, match="a run file is YAML"):
        run("play", tmp_path / "env.py")


def test_a_tool_that_raises_shows_its_traceback_once_and_as_text(tmp_path, caplog):
    run("init", tmp_path)
    (tmp_path / "db.py").write_text("def ask_db():\n    raise OSError('down\\x1b[2J')\n")
    call = '<tool_call>{"name": "ask_db", "arguments": {}}</tool_call>\n'
    settings = ["environments.multiply.args.tools=[db.py:ask_db]", "rollout.max_turns=3"]
    shown = run("play", tmp_path / "run.yaml", *settings, replies=2 * call)
    assert shown.count("Error: OSError: down") == 2
    assert caplog.text.count('db.py", line 2, in ask_db') == 1
    assert "\x1b[2J" not in caplog.text


def test_an_exception_keeps_its_traceback(run_file):
    with pytest.raises(ZeroDivisionError) as raised:
        run("play", run_file, replies="\n")
    assert raised.traceback[-1].name == "_step_impl"


async def test_a_remote_environment_can_be_played(run_file):
    def play(address):
        remote = ["environments.0.class=null", f"environments.0.address={address}"]
        return run("play", run_file, *remote, replies="hello\n")

    async with plain_server(Parrot()) as address:
        assert " assistant  hello\n      user  hello\n" in await asyncio.to_thread(play, address)
    with pytest.raises(InputError, match=r"The environment at .* failed"):
        await asyncio.to_thread(play, free_address())


def test_figures_beside_a_score_are_added_up_with_a_warning(tmp_path):
    (tmp_path / "verl.py").write_text("def grade(task, action): return {'score': 1, 'words': 40}")
    environment = {
        "class": "tunix_common.environments:TaskEnvironment",
        "args": {"reward_fn": "verl.py:grade"},
    }
    run_file = write_run_file(tmp_path, "no/model", environment=environment)
    (tmp_path / "tasks.jsonl").write_text('{"question": "Q"}')
    shown = run("play", run_file, replies="A\n")
    assert "warning: the reward has `score` beside `words`" in shown
    assert "completed, reward 41" in shown
