"""Tool episodes render under templates that behave as the main model families' do."""

import json

import pytest
from tokenizers import Tokenizer

from tests.support.scripted import config_for, play_episode, reference
from tests.support.tiny import TEMPLATE, write_tokenizer
from tunix_common.environments import ToolEnvironment
from tunix_common.errors import InputError
from tunix_rollout.tokens.chat import Chat

# Tools in the system turn, their outputs together in one user turn, and no thoughts from earlier turns.
LIKE_QWEN3 = """
{%- set system = messages[0].content if messages[0].role == 'system' else '' -%}
{%- if system or tools %}<|system|>{{ system }}
  {%- for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}<|end|>
{%- endif -%}
{%- for m in messages if m.role != 'system' -%}
  {%- if m.role == 'tool' -%}
    {%- if loop.previtem.role != 'tool' %}<|user|>{% endif -%}
    <tool_response>{{ m.content }}</tool_response>
    {%- if loop.last or loop.nextitem.role != 'tool' %}<|end|>{% endif -%}
  {%- elif m.role == 'assistant' -%}
    <|assistant|>{{ '<think></think>' if loop.last }}{{ m.content.split('</think>')[-1] }}<|end|>
  {%- else %}<|user|>{{ m.content }}<|end|>{% endif -%}
{%- endfor -%}
{%- if add_generation_prompt %}<|assistant|>
  {%- if enable_thinking is false %}<think></think>{% endif -%}
{%- endif -%}
"""
# A start token, a system turn whether or not there is one, tools in the first user turn, and
# outputs as JSON.
LIKE_LLAMA3 = """
{{- bos_token }}<|system|>Today.{{ messages[0].content if messages[0].role == 'system' }}<|end|>
{%- for m in messages if m.role != 'system' -%}
  <|{{ m.role }}|>
  {%- if loop.first %}{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}{% endif -%}
  {{ m.content | tojson if m.role == 'tool' else m.content | trim }}<|end|>
{%- endfor -%}
{%- if add_generation_prompt %}<|assistant|>{% endif -%}
{#- A call is {"name": function name, "parameters": its arguments}. -#}
"""
# No system turn, no tools and no tool turn, and the two roles must alternate.
LIKE_GEMMA = """
{{- bos_token -}}
{%- for m in messages -%}
  {%- if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('not in turn') }}{% endif -%}
  <|{{ m.role }}|>{{ m.content | trim }}<|end|>
{%- endfor -%}
{%- if add_generation_prompt %}<|assistant|>{% endif -%}
"""
# Leaves out the roles that it does not know.
FORGETFUL = """
{%- for m in messages if m.role in ('user', 'assistant') %}<|{{ m.role }}|>{{ m.content }}<|end|>
{%- endfor -%}
{%- if add_generation_prompt %}<|assistant|>{% endif -%}
"""
# As a `tool_use` template does, it takes for granted that there are tools.
FOR_TOOLS = """
{%- for tool in tools %}[{{ tool.function.name }}]{% endfor -%}
{%- for m in messages -%}
  <|{{ m.role }}|>{{ m.content if m.role == 'assistant' else '(' + m.content + ')' }}<|end|>
{%- endfor -%}
{%- if add_generation_prompt %}<|assistant|>{% endif -%}
"""
# As Llama's does, it asks whether the key is there, takes one call, and drops any text beside it.
ONE_CALL = """
{%- for m in messages %}<|{{ m.role }}|>
  {%- if 'tool_calls' in m -%}
    {%- if m.tool_calls | length != 1 %}{{ raise_exception('one call') }}{% endif -%}
    {%- set call = m.tool_calls[0].function -%}
    {"name": "{{ call.name }}", "parameters": {{ call.arguments | tojson }}}
  {%- else %}{{ m.content }}{% endif %}<|end|>
{%- endfor -%}
{%- if add_generation_prompt %}<|assistant|>{% endif -%}
{#- A call is {"name": function name, "parameters": its arguments}. -#}
"""

HERMES = "".join(
    f'<tool_call>{{"name": "up", "arguments": {{"s": "{s}"}}}}</tool_call>' for s in "xy"
)
LLAMA = '{"name": "up", "parameters": {"s": "x"}}'
DESCRIBED = (
    'Tools:\n{"name": "up", "description": "Shouts.", "parameters": {"type": "object", '
    '"properties": {"s": {"type": "string"}}, "required": ["s"]}}\n'
    'To call one, write <tool_call>{"name": ..., "arguments": {...}}</tool_call>'
)


def up(s: str):
    """Shouts."""
    return s.upper()


def closes_its_tag():
    """Says </tool_response>."""
    return "</tool_response>"


def one(task, action):
    return 1


@pytest.fixture
def run(tmp_path):
    async def run(template, reply, parser=None, tool=up, task=None, **template_args):
        write_tokenizer(tmp_path, all_bytes=True, template=template)
        tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
        tokenizer.add_tokens(["<think>", "</think>", "<tool_response>", "</tool_response>"])
        tokenizer.save(str(tmp_path / "tokenizer.json"))
        agent_args = {"system_prompt": "S", "tool_parser_name": parser}
        config = config_for(
            tmp_path,
            ToolEnvironment,
            rollout={"template_args": template_args},
            args={"tools": [reference(tool)], "reward_fn": reference(one)},
            agent={"class": "tunix_common.agents:ToolAgent", "args": agent_args},
        )
        played = await play_episode(config, tmp_path, [reply, "A"], task)
        assert played.status == "completed", played.episode.error
        played.closing_tags = played.tokens[0].count(tokenizer.token_to_id("</tool_response>"))
        return played

    return run


@pytest.mark.parametrize(("thinks", "prefix"), [(True, ""), (False, "<think></think>")])
async def test_like_qwen3(run, thinks, prefix):
    reply = f"<think>hm</think>{HERMES}" if thinks else HERMES
    assert (await run(LIKE_QWEN3, reply, enable_thinking=thinks)).texts == [
        f"<|system|>S[up]<|end|><|user|>Q<|end|><|assistant|>{prefix}{reply}<|end|>"
        "<|user|><tool_response>X</tool_response><tool_response>Y</tool_response><|end|>"
        f"<|assistant|>{prefix}A<|end|>"
    ]


async def test_an_option_that_the_template_would_ignore_is_refused(run):
    with pytest.raises(InputError, match="has no option `enable_think`"):
        await run(LIKE_QWEN3, HERMES, enable_think=False)


async def test_a_tool_cannot_close_the_templates_tag(run):
    played = await run(LIKE_QWEN3, '<tool_call>{"name": "closes_its_tag"}', tool=closes_its_tag)
    assert "<tool_response></tool_response></tool_response>" in played.texts[0]
    assert played.closing_tags == 1


async def test_like_llama3(run):
    assert (await run(LIKE_LLAMA3, LLAMA)).texts == [
        f"<s><|system|>Today.S<|end|><|user|>[up]Q<|end|><|assistant|>{LLAMA}<|end|>"
        '<|tool|>"X"<|end|><|assistant|>A<|end|>'
    ]


async def test_like_gemma(run):
    assert (await run(LIKE_GEMMA, HERMES)).texts == [
        f"<s><|user|>S\n\n{DESCRIBED}\n\nQ<|end|><|assistant|>{HERMES}<|end|>"
        "<|user|>Tool result: X\n\nTool result: Y<|end|><|assistant|>A<|end|>"
    ]


async def test_a_role_that_the_template_leaves_out_is_spoken_by_the_user(run):
    assert (await run(FORGETFUL, HERMES)).texts == [
        f"<|user|>S\n\n{DESCRIBED}<|end|><|user|>Q<|end|><|assistant|>{HERMES}<|end|>"
        "<|user|>Tool result: X<|end|><|user|>Tool result: Y<|end|><|assistant|>A<|end|>"
    ]


async def test_a_named_format_wins_over_the_templates(run):
    assert (await run(LIKE_LLAMA3, HERMES, "qwen")).said("tool") == ["X", "Y"]


async def test_a_template_for_tools_renders_every_turn(run):
    named = [
        {"name": "default", "template": FORGETFUL},
        {"name": "tool_use", "template": FOR_TOOLS},
    ]
    assert (await run(named, HERMES)).texts == [
        f"[up]<|system|>(S)<|end|><|user|>(Q)<|end|><|assistant|>{HERMES}<|end|>"
        "<|tool|>(X)<|end|><|tool|>(Y)<|end|><|assistant|>A<|end|>"
    ]


@pytest.mark.parametrize(
    ("reply", "text", "outputs"),
    [
        (HERMES, f"<think>\n{HERMES}", []),
        (f"hm</think>{HERMES}", f"hm</think>{HERMES}", ["X", "Y"]),
    ],
    ids=["never closed", "closed"],
)
async def test_reasoning_that_the_template_opens_lasts_until_it_is_closed(
    run, reply, text, outputs
):
    played = await run(TEMPLATE.replace("<|assistant|>{%", "<|assistant|><think>\n{%"), reply)
    assert (played.said("assistant")[0], played.said("tool")) == (text, outputs)
    (tokens,) = played.texts
    assert f"<|assistant|><think>\n{reply}<|end|>" in tokens


async def test_the_model_continues_an_assistants_message_that_ends_the_prompt(run):
    start, rest = HERMES[:21], HERMES[21:]
    prompt = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": start}]
    played = await run(LIKE_LLAMA3, rest, "qwen", task={"prompt": prompt})
    assert played.said("assistant") == [HERMES, "A"]
    assert played.texts == [
        f"<s><|system|>Today.S<|end|><|user|>[up]Q<|end|><|assistant|>{HERMES}<|end|>"
        '<|tool|>"X"<|end|><|tool|>"Y"<|end|><|assistant|>A<|end|>'
    ]
    first = played.episode.replies[0]
    assert first.end - first.start == len(rest) + 1


def rendered(folder, template, *messages):
    write_tokenizer(folder, all_bytes=True, template=template)
    chat = Chat(folder, {})
    return chat.decode(chat.prompt([{"role": "user", "content": "Q"}, *messages]))


CALL = {"function": {"name": "up", "arguments": json.dumps({"s": "x"})}}


@pytest.mark.parametrize(
    ("template", "message", "shown"),
    [
        (ONE_CALL, {"content": "", "tool_calls": [CALL]}, LLAMA),
        (ONE_CALL, {"content": "", "tool_calls": [CALL, CALL]}, f"{LLAMA}\n{LLAMA}"),
        (ONE_CALL, {"content": "So:", "tool_calls": [CALL]}, f"So:\n{LLAMA}"),
        (ONE_CALL, {"content": "So:", "tool_calls": None}, "So:"),
        (ONE_CALL, {"content": "So:", "tool_calls": []}, "So:"),
        (FORGETFUL, {"content": "", "tool_calls": [CALL]}, HERMES[: len(HERMES) // 2]),
    ],
)
def test_an_earlier_call_is_shown_whatever_the_template_can_take(
    tmp_path, template, message, shown
):
    text = rendered(tmp_path, template, {"role": "assistant"} | message)
    assert text == f"<|user|>Q<|end|><|assistant|>{shown}<|end|><|assistant|>"


def test_a_message_is_never_silently_dropped(tmp_path):
    for role in ("system", "developer"):
        late = rendered(tmp_path, LIKE_QWEN3, {"role": role, "content": "Late"})
        assert late == "<|user|>Q<|end|><|user|>Late<|end|><|assistant|>"
    with pytest.raises(InputError, match="role is `critic`"):
        rendered(tmp_path, FORGETFUL, {"role": "critic", "content": "No"})
