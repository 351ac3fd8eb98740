"""Reads chat messages in the shapes that data sets and agents write, and gives them one shape.

In that shape a message has a `role`, a `content` that is text, and no key without a value. The
arguments of its `tool_calls` are objects, which is what chat templates expect.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tunix_common.errors import InputError
from tunix_common.tools.toolbox import read_arguments
from tunix_common.user_code.conversion import read_literal, to_text

Message = dict[str, Any]

PROMPT_COLUMNS = ("prompts", "question", "prompt")

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
_SHAREGPT_SPEAKERS = ("system", "user", "assistant", "tool", *_SHAREGPT_ROLES, "function_call")
_TEXT_PARTS = ("text", "input_text", "output_text")
_OTHER_PARTS = re.compile(r"(input_)?(image|audio|video|file)(_url)?|document|tool_(use|result)")
_WRITTEN_MESSAGES = re.compile(
    r"""\s*(\[\s*)?\{.*?["'](role|from)["']\s*:\s*["'](system|user|human)["']""", re.DOTALL
)


def read_messages(value: Any) -> list[Message] | None:
    """The messages that a value holds, or None if it is something else.

    It may be one message or a list, in OpenAI's shape or ShareGPT's. It may also be the text of
    such a list, since a CSV file has no other way to hold one.
    """
    if isinstance(value, str) and _WRITTEN_MESSAGES.match(value):
        value = _read_written(value)
    if isinstance(value, Mapping):
        value = [value] if _is_message(value) else None
    if not isinstance(value, list | tuple) or not any(map(_is_message, value)):
        return None
    for place, item in enumerate(value, 1):
        if not _is_message(item):
            raise InputError(f"message {place} {_lack_of(item)}: {to_text(item)[:80]}")
    return [plain_message(_from_sharegpt(item)) for item in value]


def prompt_column(task: Mapping[str, Any], columns: Sequence[str] = PROMPT_COLUMNS) -> str | None:
    """Which of these columns the model is shown: the first with messages, or else the first.

    A data set that has been given a `prompt` of messages often keeps its bare `question` too.
    """
    present = [name for name in columns if task.get(name) is not None]
    if len(present) > 1:
        values = {name: unbatched(task[name]) for name in present}
        # An empty cell of a table is an absent value.
        present.sort(key=lambda name: (not read_messages(values[name]), not to_text(values[name])))
    return present[0] if present else None


def unbatched(value: Any) -> Any:
    """Each value of a Tunix task is an array of length 1."""
    return value.tolist()[0] if getattr(value, "shape", ())[:1] == (1,) else value


def plain_message(message: Mapping[str, Any]) -> Message:
    """A copy in the one shape. Templates ask whether a key is there, so a null one is left out."""
    plain = {key: value for key, value in message.items() if value is not None}
    plain["content"] = _text_of(unbatched(message.get("content")))
    if calls := plain.pop("tool_calls", None):
        if isinstance(calls, str) or not isinstance(calls, Iterable):
            raise InputError(f"a message's `tool_calls` is not a list: {to_text(calls)[:80]}")
        plain["tool_calls"] = [_plain_call(call) for call in calls]
    return plain


def with_system_text(messages: list[Message], text: str) -> list[Message]:
    """The messages with this text at the end of their system prompt."""
    if messages and messages[0]["role"] in ("system", "developer"):
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def _read_written(text: str) -> Any:
    try:
        return read_literal(text)
    except ValueError:
        if text.lstrip().startswith("{"):
            return text
        raise InputError(
            f"the prompt begins like a list of messages, but is not valid JSON: {text[:80]}. "
            "If pandas wrote the column to a CSV, save the table as Parquet or JSON Lines instead"
        ) from None


def _is_message(value: Any) -> bool:
    match value:
        case {"role": str(), "content": _} | {"role": "assistant", "tool_calls": _}:
            return True
        case {"from": str(speaker), "value": str()}:
            return speaker in _SHAREGPT_SPEAKERS
    return False


def _lack_of(item: Any) -> str:
    match item:
        case {"from": _, "value": str()}:
            return f"is `from` none of {', '.join(_SHAREGPT_SPEAKERS)}"
        case {"from": _}:
            return "needs text as its `value`"
        case {"role": "assistant", "function_call": _}:
            return "has a `function_call`. Write it as one of `tool_calls`"
    return "needs a `role` and `content`"


def _from_sharegpt(message: Mapping[str, Any]) -> Mapping[str, Any]:
    if "role" in message:
        return message
    speaker = message["from"]
    if speaker == "function_call":
        return {"role": "assistant", "tool_calls": _written_calls(message["value"])}
    return {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": message["value"]}


def _written_calls(text: str) -> list[Any]:
    try:
        calls = read_literal(text)
    except ValueError:
        raise InputError(f"a `function_call` is not JSON: {text[:80]}") from None
    return calls if isinstance(calls, list) else [calls]


def _text_of(content: Any) -> str:
    """Parts of text are joined as vLLM joins them. Any other structure is shown as JSON."""
    parts = [content] if isinstance(content, Mapping) else content
    if not isinstance(parts, list | tuple):
        return to_text(content)
    texts = []
    for part in parts:
        match part:
            case {"type": kind, "text": str(text)} if kind in _TEXT_PARTS:
                texts.append(text)
            case {"type": str(kind)} if _OTHER_PARTS.fullmatch(kind) and _may_be_part(part):
                raise InputError(f"a message has a part of type `{kind}`. Only text can be shown")
    return "\n".join(texts) if len(texts) == len(parts) else to_text(content)


def _may_be_part(part: Mapping[str, Any]) -> bool:
    """A tool may well list `{"type": "file", "name": ...}`, which is data."""
    return part["type"] != "file" or "file" in part


def _plain_call(call: Any) -> Message:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(f"a message's `tool_calls` has one without a name: {to_text(call)[:80]}")
    written = function.get("arguments") or {}
    arguments = read_arguments(written)
    plain = {"name": function["name"], "arguments": written if arguments is None else arguments}
    ids = {"id": call["id"]} if call.get("id") else {}
    return ids | {"type": "function", "function": plain}
