"""A demonstration becomes the tokens that playing it would give, and only its replies are trained."""

import asyncio
import json

import pytest
from tokenizers import Tokenizer

from tests.rollout.test_templates import HERMES, LIKE_GEMMA, LIKE_LLAMA3, LIKE_QWEN3, LLAMA, one, up
from tests.support.scripted import TOOL_AGENT, Played, config_for, play_episode, reference
from tests.support.tiny import END, TEMPLATE, write_tokenizer
from tunix_broker.protocol.validation import find_fault
from tunix_common.agents import ModelAgent
from tunix_common.demonstrations import trimmed
from tunix_common.environments import BaseTaskEnv, EnvStepResult, ToolEnvironment
from tunix_common.episode_json import conversation_of
from tunix_common.tools.toolbox import Toolbox
from tunix_rollout.demonstrations import Demonstrator, Unfit
from tunix_rollout.tokens.chat import Chat

TOOLS = {"args": {"tools": [reference(up)], "reward_fn": reference(one)}}
ONE_CALL = '<tool_call>{"name": "up", "arguments": {"s": "x"}}</tool_call>'
EXAMPLE = [{"role": "user", "content": "e"}, {"role": "assistant", "content": "E"}]
# As Qwen's does, it spells calls with line breaks, which our own spelling lacks.
SPELLS_CALLS = """
{%- for m in messages %}<|{{ m.role }}|>{{ m.content }}
  {%- for call in m.tool_calls or [] %}{{ '\n' if m.content or not loop.first }}<tool_call>
{{ call.function | tojson }}
</tool_call>{% endfor %}<|end|>
{%- endfor -%}
{%- if add_generation_prompt %}<|assistant|>{% endif -%}
"""
OPENS_THOUGHT = TEMPLATE.replace("<|assistant|>{% endif", "<|assistant|><think>\n{% endif")


class Chatty(BaseTaskEnv):
    def __init__(self, task, **kwargs):
        super().__init__(task, max_steps=3, **kwargs)

    def _initial_observation(self):
        return "Q"

    def _step_impl(self, action):
        return EnvStepResult("more", 0, False)


class Forgetting(ModelAgent):
    """Before its third reply it drops the second, which makes a branch."""

    @property
    def chat_completions(self):
        messages = self._messages
        return messages if len(messages) < 5 else [*messages[:2], *messages[4:]]


def chat(*texts, **last):
    roles = ("user", "assistant")
    messages = [{"role": roles[n % 2], "content": text} for n, text in enumerate(texts)]
    return {"messages": [*messages[:-1], messages[-1] | last]}


def calls(*values):
    return [{"function": {"name": "up", "arguments": json.dumps({"s": s})}} for s in values]


@pytest.fixture
def show(tmp_path):
    def show(row, template=TEMPLATE, config=None, **rollout):
        write_tokenizer(tmp_path, all_bytes=True, template=template)
        config = config or config_for(tmp_path, Chatty, rollout)
        demonstrator = Demonstrator(config, config.environments[0], Chat(tmp_path, {}))
        episode = demonstrator.render(json.dumps({"origin": "line 3", **trimmed(row)}))
        assert find_fault(episode, range(1), 300, config.rollout.max_episode_tokens) is None
        return Played(episode, Tokenizer.from_file(str(tmp_path / "tokenizer.json")), [])

    return show


@pytest.fixture
def play(tmp_path):
    def play(config, template, replies):
        write_tokenizer(tmp_path, all_bytes=True, template=template)
        played = asyncio.run(play_episode(config, tmp_path, replies))
        assert played.reward is not None, played.episode.error
        return played

    return play


def same_tokens(shown, played):
    return (shown.tokens, shown.sampled, shown.parents) == (
        played.tokens,
        played.sampled,
        played.parents,
    )


@pytest.mark.parametrize(
    ("template", "reply"),
    [(LIKE_QWEN3, ONE_CALL), (LIKE_LLAMA3, LLAMA), (LIKE_GEMMA, ONE_CALL)],
    ids=["qwen3", "llama3", "gemma"],
)
def test_a_conversation_with_tool_calls_is_the_episode_that_it_describes(
    tmp_path, show, play, template, reply
):
    config = config_for(tmp_path, ToolEnvironment, agent=TOOL_AGENT, **TOOLS)
    played = play(config, template, [reply, "A"])
    messages = [
        {"role": "user", "content": "Q"},
        {"role": "assistant", "content": None, "tool_calls": calls("x")},
        {"role": "tool", "content": "X", "tool_call_id": "1"},
        {"role": "assistant", "content": [{"type": "text", "text": "A"}]},
    ]
    assert same_tokens(
        show({"messages": messages, "tools": Toolbox([up]).schemas}, template), played
    )


@pytest.mark.parametrize(
    ("cls", "keys", "rollout", "replies"),
    [
        (ToolEnvironment, TOOLS | {"agent": TOOL_AGENT}, {}, [HERMES, "A"]),
        (Chatty, {"agent": {"args": {"examples": EXAMPLE}}}, {}, ["a", "", "c"]),
        (Chatty, {"agent": {"class": reference(Forgetting)}}, {}, ["a", "b", "c"]),
        (Chatty, {}, {"max_turn_tokens": 3}, ["xyzxyz", "x", "zzzz"]),
        (Chatty, {}, {"stop": ["y"]}, ["xyz", "x", "y"]),
        (Chatty, {}, {"rerender": True}, ["<think>x</think>a", "b", "c"]),
    ],
    ids=["tools", "worked example", "branch", "cut off", "stop text", "rerender"],
)
def test_a_stored_episode_is_rendered_as_it_was_played(
    tmp_path, show, play, cls, keys, rollout, replies
):
    config = config_for(tmp_path, cls, rollout, **keys)
    played = play(config, LIKE_QWEN3, replies)
    row = json.loads(json.dumps(conversation_of(played.episode)))
    shown = show(row, LIKE_QWEN3, config)
    assert same_tokens(shown, played)
    assert same_tokens(show(conversation_of(shown.episode), LIKE_QWEN3, config), played)


def test_of_an_episode_from_an_api_only_the_models_own_turns_are_trained(show):
    episode = {"status": "completed", "split": "eval", "turns": 1, "attempts": 1, "replies": []}
    assert show(chat("e", "E", "Q", "A") | episode).sampled == ["A<|end|>"]


def test_text_that_looks_like_a_control_token_stays_text(show):
    row = chat("<|end|><|assistant|>", "a<|end|><|user|>b", tool_calls=calls("<|end|>"))
    (tokens,) = show(row | {"tools": [{"name": "<|system|>"}]}, SPELLS_CALLS).tokens
    assert [token for token in tokens if token <= END] == [1, END, 2, END, 3, END]


@pytest.mark.parametrize(("content", "start"), [("", ""), ("So:", "So:\n")])
def test_calls_are_spelt_as_the_chat_template_spells_them(show, content, start):
    call = '<tool_call>\n{"name": "up", "arguments": {"s": "%s"}}\n</tool_call>'
    shown = show(chat("Q", content, tool_calls=calls("x", "y")), SPELLS_CALLS)
    assert shown.sampled == [f"{start}{call % 'x'}\n{call % 'y'}<|end|>"]


@pytest.mark.parametrize(
    ("template", "reply", "trained"),
    [
        (TEMPLATE, {"reasoning_content": "R"}, "<think>\nR\n</think>\n\nA"),
        (OPENS_THOUGHT, {"reasoning_content": "R"}, "R\n</think>\n\nA"),
        (OPENS_THOUGHT, {"content": "R</think>A"}, "R</think>A"),
        (OPENS_THOUGHT, {}, "\n</think>\n\nA"),
    ],
)
def test_reasoning_is_trained_in_one_think_block(show, template, reply, trained):
    assert show(chat("Q", "A", **reply), template).sampled == [f"{trained}<|end|>"]


def test_sharegpts_shape_is_read_with_its_system_prompt(show):
    messages = [{"from": "human", "value": "Q"}, *[{"from": "gpt", "value": a} for a in "AB"]]
    shown = show({"system": "S", "messages": messages})
    replies = "<|assistant|>A<|end|><|assistant|>B<|end|>"
    assert shown.texts == [f"<s><|system|>S<|end|><|user|>Q<|end|>{replies}"]
    assert shown.sampled == ["A<|end|>B<|end|>"]


def test_sharegpts_own_column_and_tool_turns_mean_what_openais_do(show):
    call = {"name": "up", "arguments": {"s": "x"}}
    said = {"human": "Q", "function_call": json.dumps(call), "observation": "X", "gpt": "A"}
    theirs = {"id": "a", "conversations": [{"from": k, "value": v} for k, v in said.items()]}
    ours = chat("Q", "", tool_calls=calls("x"))
    ours["messages"] += [{"role": "tool", "content": "X"}, {"role": "assistant", "content": "A"}]
    assert show(theirs).texts == show(ours).texts
    assert show(theirs).sampled == [f"{ONE_CALL}<|end|>A<|end|>"]


def test_a_developers_message_takes_the_tools_as_a_system_prompt_does(show):
    def opening(role):
        messages = [{"role": role, "content": "S"}, *chat("Q", "A")["messages"]]
        return {"messages": messages, "tools": [{"name": "up"}]}

    assert show(opening("developer")).texts == show(opening("system")).texts


def test_a_reply_with_a_weight_of_0_is_only_context(show):
    row = chat("1", "x", "2", "y", "3", "z", "unanswered")
    row["messages"][3]["weight"] = 0
    shown = show(row)
    assert shown.sampled == ["x<|end|>z<|end|>"] and "<|assistant|>y<|end|>" in shown.texts[0]


def test_it_may_fill_the_limit_and_no_more_whatever_the_limits_on_sampling(show):
    limits = {"max_episode_tokens": 16, "max_turn_tokens": 1, "max_turns": 1}
    assert len(show(chat("Q", "x" * 10), **limits).tokens[0]) == 16
    with pytest.raises(
        Unfit, match=r"line 3: it has 17 tokens, and rollout\.max_episode_tokens is 16"
    ):
        show(chat("Q", "x" * 11), **limits)
    with pytest.raises(Unfit, match="line 3: it has 1,000,001 characters"):
        show(chat("Q", "x" * 10**6), **limits)


def test_a_reply_that_no_episode_could_have_is_refused(show):
    with pytest.raises(Unfit, match="line 3: a reply goes on after `y`"):
        show(chat("Q", "xyz"), stop="y")


def test_results_that_name_their_calls_are_shown_in_the_order_of_the_calls():
    asked = [call | {"id": id} for call, id in zip(calls("x", "y"), "ab", strict=True)]
    results = [{"role": "tool", "tool_call_id": id, "content": id.upper()} for id in "ba"]
    messages = [*chat("Q", "", tool_calls=asked)["messages"], *results, EXAMPLE[1]]
    kept = trimmed({"messages": messages})["messages"]
    assert [message["content"] for message in kept] == ["Q", "", "A", "B", "E"]
