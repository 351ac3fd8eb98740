"""A prompt's messages are read in each ordinary shape, from each kind of file."""

import csv
import json

import pyarrow
import pyarrow.parquet
import pytest

from tunix_broker.tasks.sources import open_tasks
from tunix_common.agents import ModelAgent
from tunix_common.config.tasks import TaskSource
from tunix_common.errors import InputError

ASKED = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?\nSay."}]
CALL = {"type": "function", "function": {"name": "look", "arguments": {"at": "sky"}}}
CALLED = [
    ASKED[1],
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "blue"},
]


def parts(*texts, kind="text"):
    return [{"type": kind, "text": text} for text in texts]


SHAPES = {
    "plain": (ASKED, ASKED),
    "parts": (
        [
            {"role": "system", "content": parts("Be brief.", kind="input_text")},
            {"role": "user", "content": parts("Why?", "Say.")},
        ],
        ASKED,
    ),
    "null keys": ([{"name": None, "tool_calls": None} | message for message in ASKED], ASKED),
    "sharegpt": (
        [{"from": "system", "value": "Be brief."}, {"from": "human", "value": "Why?\nSay."}],
        ASKED,
    ),
    "one message": (ASKED[1], ASKED[1:]),
    "a call without content": ([ASKED[1], CALLED[1] | {"content": None}, CALLED[2]], CALLED),
    "arguments as text": (
        [
            ASKED[1],
            {"role": "assistant", "tool_calls": [{"name": "look", "arguments": '{"at": "sky"}'}]},
            CALLED[2],
        ],
        CALLED,
    ),
}


def shown(task):
    agent = ModelAgent()
    agent.update_from_env(task, 0, False)
    return agent.chat_completions


def stored(folder, kind, prompt):
    path = folder / f"tasks.{kind.partition(' ')[0]}"
    if kind == "jsonl":
        path.write_text(json.dumps({"prompt": prompt}))
    elif kind == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([{"prompt": prompt}]), path)
    else:
        cell = json.dumps(prompt) if kind == "csv" else repr(prompt)
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([["prompt", "answer"], [cell, "1"]])
    return json.loads(open_tasks(TaskSource(file=path))[0])


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "csv", "csv from pandas"])
@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_in_each_file(tmp_path, shape, kind):
    written, meant = SHAPES[shape]
    assert shown(stored(tmp_path, kind, written)) == meant


@pytest.mark.parametrize(
    "task", [{"question": "Why?", "prompt": ASKED}, {"question": "", "prompt": json.dumps(ASKED)}]
)
def test_messages_win_over_a_bare_question(task):
    assert shown(task) == ASKED


@pytest.mark.parametrize("data", [[{"role": "cook", "pay": 3}], {"from": "A", "value": "1"}, [1]])
def test_other_data_is_shown_as_json(data):
    assert shown({"prompt": data}) == [{"role": "user", "content": json.dumps(data)}]


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ([{"role": "user", "content": [{"type": "image_url"}, *parts("?")]}], "`image_url`"),
        ([ASKED[0], {"role": "user", "text": "Why?"}], "message 2 needs"),
        (json.dumps(ASKED)[:-5], "not valid JSON"),
    ],
)
def test_what_cannot_be_shown_is_refused(prompt, cause):
    with pytest.raises(InputError, match=cause):
        shown({"prompt": prompt})
