"""Calls are read in each format, and nothing that a model writes can raise."""

import enum
import json
from typing import Any, Literal

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.scripted import TOOL_AGENT, config_for, reference
from tunix_common.agents import ToolAgent
from tunix_common.agents.parsers import FORMATS as SYNTAXES
from tunix_common.agents.reasoning import split_thought
from tunix_common.environments import ToolEnvironment
from tunix_common.errors import InputError
from tunix_common.rpc.values import decode_action, encode_action, encode_observation
from tunix_rollout.agent_adapter import load_agent

FORMATS = ["qwen", "qwen_xml", "llama3"]


def repeat(text: str, times: int = 1, gaps: list[str] | None = None):
    """Repeats a text."""
    return (gaps or [""])[0].join([text] * times)


def length(task, action):
    return len(action)


def calls_in(reply, parser="qwen"):
    action = ToolAgent("", parser, {"repeat": repeat}).update_from_model(reply).action
    return [(c["function"]["name"], json.loads(c["function"]["arguments"])) for c in action]


def tagged(text):
    return f"<tool_call>\n{text}\n</tool_call>"


def xml(**parameters):
    inside = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in parameters.items())
    return tagged(f"<function=repeat>\n{inside}</function>")


@pytest.fixture
def reply_then_answer(run):
    def play(reply):
        args = {"tools": [reference(repeat)], "reward_fn": reference(length)}
        return run(ToolEnvironment, reply, "done", args=args, agent=TOOL_AGENT)

    return play


@pytest.mark.parametrize(
    ("reply", "error", "malformed"),
    [
        ('<tool_call>{"name": "repeat", "arguments": {"text": "cut o', "cannot be read", 1),
        (tagged('{"name": "search", "arguments": {}}'), "no tool `search`", 0),
        (tagged('{"name": "repeat", "arguments": ["a"]}'), "must be a JSON object", 1),
        (tagged('{"name": "finish", "arguments": ["a"]}'), "must be a JSON object", 1),
        (tagged('{"name": "finish", "arguments": {"answer": "a"}}'), "in `response`", 0),
        (tagged('{"name": "\\ud83d", "arguments": {}}'), "no tool `?`", 0),
        (tagged('{"name": "repeat", "arguments": {"times": NaN}}'), "cannot be read", 1),
        (tagged("[" * 1500), "cannot be read", 1),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_a_bad_call_gets_an_error_and_the_episode_goes_on(
    reply_then_answer, reply, error, malformed
):
    played = await reply_then_answer(reply)
    assert (played.status, played.reward) == ("completed", 4)
    (output,) = played.said("tool")
    assert output.startswith("Error: ") and error in output
    assert played.episode.counts.get("malformed_calls", 0) == malformed


@pytest.mark.parametrize(
    ("parser", "reply"),
    [
        ("qwen", tagged('{"name": "repeat", "arguments": {"text": "007", "times": 2}}')),
        ("qwen", tagged(r'{"name": "repeat", "arguments": "{\"text\": \"007\", \"times\": 2}"}')),
        ("qwen", tagged('{"name": "repeat", "parameters": {"text": "007", "times": 2}}')),
        ("qwen", 'So: <tool_call>{"name": "repeat", "arguments": {"text": "007", "times": 2}}'),
        ("qwen_xml", "Let me see.\n" + xml(text="007", times=2)),
        ("llama3", '{"name": "repeat", "parameters": {"text": "007", "times": 2}}'),
        ("qwen", tagged('{"name": "repeat", "arguments": {"text": "007", "times": "2"}}')),
        ("qwen_xml", xml(text="007", times=2).replace("<tool_call>", "Let me see.")),
        ("qwen_xml", xml(text="007", times=2).replace("</parameter>\n", "", 1)),
        ("qwen_xml", xml(text="007", times=2).replace("</parameter>\n", "")),
        ("qwen_xml", xml(text="007", times=2).removesuffix("</tool_call>")),
        ("llama3", 'I will: {"name": "repeat", "parameters": {"text": "007", "times": 2}}'),
        ("llama3", '{"parameters": {"text": "007", "times": 2}, "name": "repeat"}'),
        *[(name, s.write("repeat", {"text": "007", "times": 2})) for name, s in SYNTAXES.items()],
        ("llama3", '<|python_tag|>{"arguments": {"text": "007", "times": 2}, "name": "repeat"}'),
    ],
)
def test_each_spelling_is_the_same_call(parser, reply):
    assert calls_in(reply, parser) == [("repeat", {"text": "007", "times": 2})]


@pytest.mark.parametrize(
    ("parser", "reply"),
    [
        (
            "qwen",
            "\n".join(
                tagged(f'{{"name": "repeat", "arguments": {{"text": "{t}"}}}}') for t in "ab"
            ),
        ),
        ("qwen_xml", xml(text="a") + "\n" + xml(text="b")),
        ("llama3", " and ".join(SYNTAXES["llama3"].write("repeat", {"text": t}) for t in "ab")),
        (
            "llama3",
            "; ".join(f'{{"name": "repeat", "parameters": {{"text": "{t}"}}}}' for t in "ab"),
        ),
    ],
)
def test_a_reply_can_hold_several_calls(parser, reply):
    assert calls_in(reply, parser) == [("repeat", {"text": "a"}), ("repeat", {"text": "b"})]


def test_a_string_may_hold_the_closing_tag_and_a_line_break():
    reply = tagged('{"name": "repeat", "arguments": {"text": "a\n</tool_call>"}}')
    assert calls_in(reply) == [("repeat", {"text": "a\n</tool_call>"})]


def test_xml_values_take_their_types_from_the_schema():
    reply = xml(text="  true\n<b>", times="3", gaps='["-"]', extra="1")
    arguments = {"text": "  true\n<b>", "times": 3, "gaps": ["-"], "extra": "1"}
    assert calls_in(reply, "qwen_xml") == [("repeat", arguments)]


@pytest.mark.parametrize(
    ("parser", "reply"),
    [
        ("qwen_xml", xml(text="cut off")[:-30]),
        ("llama3", '{"name": "repeat", "parameters": {"text": "cut o'),
        ("llama3", "<|python_tag|>print(1)"),
        ("qwen", '{"name": "repeat", "arguments": {"text": "a"}}\n</tool_call>'),
        ("qwen", tagged('{"name": "repeat", "args": {"text": "a"}}')),
        ("qwen_xml", xml(text="a", times=1).replace("=times", "=text")),
        ("qwen_xml", tagged('{"name": "repeat"}')),
    ],
)
def test_a_broken_call_is_not_taken_for_an_answer(parser, reply):
    assert [name for name, _ in calls_in(reply, parser)] == [""]


@pytest.mark.parametrize("parser", FORMATS)
@pytest.mark.parametrize("reply", ["", "42", '{"name": "Paris", "country": "France"}'])
def test_a_reply_without_a_call_is_the_answer(parser, reply):
    assert calls_in(reply, parser) == [("finish", {"response": reply})]


class Floor(enum.StrEnum):
    GROUND = "0"
    FIRST = "1"


class Guest(pydantic.BaseModel):
    name: str


def book(
    floor: Floor = Floor.GROUND,
    view: Floor | None = None,
    nights: int | Literal["open"] = 1,
    guests: list[Guest] | None = None,
    host: Guest | None = None,
    note: str | None = None,
    late: bool = False,
    extra: Any = None,
): ...


def booked(parser, key, written):
    reply = SYNTAXES[parser].write("book", {key: written})
    (call,) = ToolAgent("", parser, {"book": book}).update_from_model(reply).action
    return json.loads(call["function"]["arguments"])[key]


@pytest.mark.parametrize("parser", FORMATS)
@pytest.mark.parametrize(
    ("key", "written", "meant"),
    [
        ("floor", "1", "1"),
        ("floor", 1, "1"),
        ("view", "0", "0"),
        ("view", None, None),
        ("nights", "3", 3),
        ("nights", "open", "open"),
        ("nights", "NaN", "NaN"),
        ("guests", '[{"name": "Ada"}]', [{"name": "Ada"}]),
        ("guests", "[{'name': 'Ada'}]", [{"name": "Ada"}]),
        ("guests", "Ada", "Ada"),
        ("host", '{"name": "Ada"}', {"name": "Ada"}),
        ("note", "[1]", "[1]"),
        ("note", "12", "12"),
        ("late", "True", True),
        ("extra", [1], [1]),
    ],
)
def test_an_argument_takes_the_type_of_its_schema(parser, key, written, meant):
    assert repr(booked(parser, key, written)) == repr(meant)


@pytest.mark.parametrize(
    "parameters",
    [
        None,
        {"properties": None},
        {"properties": {"text": True}},
        {"properties": {"text": {"anyOf": [None, {"type": [["odd"]]}]}}},
        {"properties": {"text": {"$ref": "#/properties/text"}}},
        {"properties": {"text": {"$ref": "#/nowhere/at/all"}}},
    ],
)
def test_an_odd_schema_leaves_the_argument_as_it_was_written(parameters):
    agent = ToolAgent("", "qwen_xml")
    agent.tool_schemas = [{"function": {"name": "repeat", "parameters": parameters}}]
    (call,) = agent.update_from_model(xml(text="a")).action
    assert call["function"]["arguments"] == '{"text": "a"}'


@pytest.mark.parametrize("parser", FORMATS)
@pytest.mark.parametrize("text", ["a <think> b", "a </think> b", "</tool_call> b", "</function> b"])
def test_an_argument_may_hold_a_tag(parser, text):
    reply = SYNTAXES[parser].write("repeat", {"text": text})
    assert calls_in(reply, parser) == [("repeat", {"text": text})]


@pytest.mark.parametrize(
    ("reply", "thought", "said"),
    [
        ('<think>a "b</think>"c"', 'a "b', '"c"'),
        ("it's a\n</think>it's b", "it's a", "it's b"),
        ("<think>a</think>b<think>c</think>d<think>e", "a\nc\ne", "bd"),
        (
            "Strip `<think>` with s.split('</think>')",
            "",
            "Strip `<think>` with s.split('</think>')",
        ),
    ],
)
def test_where_reasoning_begins_and_ends(reply, thought, said):
    assert split_thought(reply) == (thought, said)


def test_a_tool_named_finish_must_take_the_answer_where_it_is_graded():
    with pytest.raises(InputError, match="`finish` is reserved"):
        ToolEnvironment(tool_map={"finish": repeat})
    environment = ToolEnvironment(tool_map={"finish": lambda response: None}, reward_fn=length)
    call = {"function": {"name": "finish", "arguments": {"response": "four"}}}
    assert environment.step([call])[1:3] == (4, True)


DRAFT = tagged('{"name": "repeat", "arguments": {"text": "draft"}}')
REAL = tagged('{"name": "repeat", "arguments": {"text": "real"}}')


@pytest.mark.parametrize(
    ("reply", "outputs"),
    [
        (f"<think>{DRAFT}</think>{REAL}", ["real"]),
        (f"{DRAFT}</think>{REAL}", ["real"]),
        (f"<think>{DRAFT}</think>No need.", []),
        (f"<think>{DRAFT}", []),
    ],
    ids=["closed", "opened by the prompt", "alone", "never closed"],
)
async def test_a_call_inside_the_think_block_is_counted_and_not_made(
    reply_then_answer, reply, outputs
):
    played = await reply_then_answer(reply)
    assert played.said("tool") == outputs
    assert played.episode.counts["calls_in_thought"] == 1
    assert played.episode.counts.get("tool_calls", 0) == len(outputs)


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        ({}, "has tools, which its agent would never call"),
        (TOOL_AGENT | {"args": {"tool_parser_name": "xml"}}, "one of qwen, qwen_xml, llama3"),
        (TOOL_AGENT | {"args": {"examples": ["Hello"]}}, "each with `role` and `content`"),
    ],
)
def test_an_agent_that_cannot_call_the_tools_is_refused(tmp_path, agent, message):
    keys = {"class": "tunix_common.environments:ToolEnvironment", "args": {"tools": ["a:b"]}}
    config = config_for(tmp_path, ToolEnvironment, agent=agent, **keys)
    with pytest.raises(InputError, match=message):
        load_agent(config.environments[0])


def test_outputs_are_shown_in_the_order_of_their_calls():
    agent = ToolAgent()
    first, second = agent.update_from_model(DRAFT + REAL).action
    agent.update_from_env({"tool_outputs": {second["id"]: "2", first["id"]: "1"}}, 0, False)
    assert [message["content"] for message in agent.chat_completions[1:]] == ["1", "2"]


PIECES = [
    *["<tool_call>", "</tool_call>", "<think>", "</think>", "<|python_tag|>", *'{}[]:,;"\\\n\0'],
    *["<function=repeat>", "</function>", "<parameter=times>", "</parameter>"],
    *['{"name": "repeat", "arguments": ', '{"name": "finish", "parameters": ', '{"response": '],
    *['{"text": "a"}', '"name"', "null", "1e999", "NaN", "9" * 5000, "\ud800", "\\ud800"],
]


@pytest.mark.parametrize("parser", FORMATS)
@settings(max_examples=100)
@given(pieces=st.lists(st.sampled_from(PIECES), max_size=12))
def test_any_reply_is_answered(parser, pieces):
    agent = ToolAgent("", parser, {"repeat": repeat})
    action = decode_action(encode_action(agent.update_from_model("".join(pieces)).action))
    observation, _, done, _ = ToolEnvironment(tools=[repeat], reward_fn=length).step(action)
    assert done or list(observation["tool_outputs"]) == [call["id"] for call in action]
    assert encode_observation(observation).SerializeToString()


def test_a_step_keeps_the_messages_as_they_were_when_the_agent_edits_them_later():
    agent = ToolAgent()
    agent.update_from_env("first", 0, False)
    for reply in "ab":
        agent.update_from_model(reply)
    agent.chat_completions[0]["content"] = "edited"
    agent.update_from_model("c")
    shown = [[m["content"] for m in step.chat_completions] for step in agent.trajectory.steps]
    assert shown == [["first", "a"], ["first", "a", "b"], ["edited", "a", "b", "c"]]
