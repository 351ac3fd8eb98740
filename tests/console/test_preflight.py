"""What cannot work is refused before any service starts."""

import json
import shutil

import pytest

from tests.support.runs import make_config, tunixctl, write_run_file
from tests.support.tiny import write_model
from tunix_common.errors import InputError
from tunix_console.local.preflight import preflight

CODE = """
from tunix_common.environments import BaseTaskEnv, ToolEnvironment

class Tooled(ToolEnvironment): ...

class Unfinished(BaseTaskEnv):
    def _initial_observation(self): ...

class Narrow(Unfinished):
    def __init__(self, task): ...
    def _step_impl(self, action): ...

def function(): ...
def reward(task, action): ...
"""


def test_it_says_what_it_has_read(tiny_model, tmp_path):
    (tmp_path / "t.csv").write_text("My tasks\nproblem;answer\na;1\nb;2\n")
    tasks = {"file": "t.csv", "rename": {"problem": "question"}}
    said = []
    preflight(make_config(tmp_path, tiny_model, environment={"tasks": tasks}), said.append)
    assert said[0] == "echo: 2 tasks (question, answer; header on line 2)"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"class": "absent.py:Env"}, "environments.echo: .*absent.py does not exist"),
        ({"class": "broken.py:Env"}, "broken.py cannot be imported: SyntaxError.*line 2"),
        ({"class": "mine.py:Absent"}, "defines no `Absent`"),
        ({"class": "mine.py:function"}, "is not a class"),
        ({"class": "mine.py:Unfinished"}, "must define _step_impl"),
        ({"class": "mine.py:Narrow"}, r"Narrow\(task, group_id=..., pair_index=...\) cannot be"),
        ({"class": "mine.py:Tooled"}, "environments.echo.agent: .*would never call.*ToolAgent"),
        ({"agent": {"class": "mine.py:function"}}, "environments.echo.agent: .*is not a class"),
        ({"agent": {"args": {"sytem_prompt": ""}}}, "environments.echo.agent: .*sytem_prompt"),
        (
            {
                "class": "tunix_common.environments:TaskEnvironment",
                "args": {"reward_fn": "mine.py:reward"},
            },
            "tasks.jsonl: .*under `question`; the task has id. To rename a column",
        ),
        ({"eval_tasks": "absent.csv"}, "absent.csv does not exist"),
    ],
)
def test_a_broken_environment_is_refused(tiny_model, tmp_path, keys, message):
    (tmp_path / "mine.py").write_text(CODE)
    (tmp_path / "broken.py").write_text("\ndef (")
    with pytest.raises(InputError, match=message):
        preflight(make_config(tmp_path, tiny_model, environment=keys), print)


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("config.json", None, "config.json cannot be read"),
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer_config.json", lambda old: b"{}", "has no chat template"),
        ("tokenizer_config.json", lambda old: old[:-1], "tokenizer_config.json cannot be read"),
        ("model.safetensors", None, "has no model.safetensors"),
        ("model.safetensors", lambda old: old[:-100], "model.safetensors is damaged"),
    ],
)
def test_an_incomplete_model_is_refused(tiny_model, tmp_path, name, edit, message):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / name).unlink()
    if edit:
        (model / name).write_bytes(edit((tiny_model / name).read_bytes()))
    with pytest.raises(InputError, match=message):
        preflight(make_config(tmp_path, model), print)


def test_a_chat_template_may_have_a_file_of_its_own(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    settings = json.loads((model / "tokenizer_config.json").read_text())
    (model / "chat_template.jinja").write_text(settings.pop("chat_template"))
    (model / "tokenizer_config.json").write_text(json.dumps(settings))
    assert list(preflight(make_config(tmp_path, model), print)) == ["the tasks of echo"]


def test_a_broken_last_row_stops_train_before_it_writes_anything(tiny_model, tmp_path):
    run_file = write_run_file(tmp_path, tiny_model, tasks=1000)
    with (tmp_path / "tasks.jsonl").open("a") as file:
        file.write('{"id": ')
    error = tunixctl("train", run_file, status=2).stderr
    assert error.startswith(f"error: {tmp_path}/tasks.jsonl, line 1001: the text ends")
    assert not (tmp_path / "run").exists()


def said_of(folder, model, task, **agent_args):
    (folder / "mine.py").write_text(CODE)
    (folder / "t.jsonl").write_text(json.dumps(task))
    environment = {
        "class": "tunix_common.environments:ToolEnvironment",
        "args": {"reward_fn": "mine.py:reward"},
        "agent": {"class": "tunix_common.agents:ToolAgent", "args": agent_args},
        "tasks": "t.jsonl",
    }
    said = []
    preflight(make_config(folder, model, environment=environment), said.append)
    return "\n".join(said)


def test_it_says_how_it_reads_a_prompt_that_could_be_meant_otherwise(tiny_model, tmp_path):
    prompt = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    said = said_of(tmp_path, tiny_model, {"question": "a", "prompt": prompt})
    assert "shown `prompt`, and not `question`" in said and "the model continues" in said


def test_the_syntax_of_calls_is_checked_against_the_template(tmp_path):
    task = {"question": "a"}
    known = write_model(tmp_path / "known", template="<tool_call><function=f><parameter=p>")
    assert "warning" not in said_of(tmp_path, known, task)
    assert "template writes `qwen_xml`" in said_of(tmp_path, known, task, tool_parser_name="qwen")
    unknown = write_model(tmp_path / "unknown", template="{{ tools }}[CALLS]{{ m.tool_calls }}")
    with pytest.raises(InputError, match="name it in `tool_parser_name`"):
        said_of(tmp_path, unknown, task)
    assert "warning" not in said_of(tmp_path, unknown, task, tool_parser_name="qwen")


def test_a_column_that_the_judge_is_to_see_must_be_in_the_tasks(tiny_model, tmp_path):
    judge = {"url": "http://127.0.0.1:9/v1", "model": "m", "rubric": "r", "task_columns": ["di"]}
    config = make_config(tmp_path, tiny_model, environment={"judge": judge})
    with pytest.raises(
        InputError, match="task_columns: the first of the tasks has no `di`, but id"
    ):
        preflight(config, print)
