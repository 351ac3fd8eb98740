"""Reads the tool calls in a reply, in each model family's format. No reply makes them raise."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

Schemas = Mapping[str, Mapping[str, Any]]
"""By a tool's name, the JSON schema of each of its parameters."""


class Call(NamedTuple):
    """One tool call as the model wrote it, which may be malformed."""

    name: str
    """Empty if the call cannot be read. `arguments` then holds what was written."""
    arguments: str
    """JSON text. In a well-formed call, it is an object."""

    @property
    def is_malformed(self) -> bool:
        return not self.name or not self.arguments.startswith("{")


class Format(NamedTuple):
    """One model family's syntax for tool calls: its parser, and an example for the system prompt."""

    parse: Callable[[str, Schemas], Iterator[Call]]
    example: str


_OPEN, _CLOSE, _PYTHON_TAG = "<tool_call>", "</tool_call>", "<|python_tag|>"
_END = re.compile(rf"\s*({_CLOSE}|\Z)")
_SPACE = re.compile(r"\s*")
_SEPARATOR = re.compile(r"[\s;]*")
_LLAMA_START = re.compile(
    r'\{\s*("type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"[^"]*"\s*,\s*"(parameters|arguments)"'
)
_FUNCTION = re.compile(r"\s*<function=([^<>]+)>(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"\s*<parameter=([^<>]+)>\n?(.*?)\n?</parameter>\s*", re.DOTALL)
# Models put real line breaks in their strings, above all in code.
_JSON = json.JSONDecoder(strict=False)


def split_thought(reply: str) -> tuple[str, str]:
    """Splits a reply into its think block and the rest.

    The reply may lack the opening `<think>`, which some chat templates put in the prompt.
    """
    thought, closed, rest = reply.partition("</think>")
    if not closed:
        rest, _, thought = reply.partition("<think>")
        return thought.strip(), rest
    before, opened, inside = thought.partition("<think>")
    return (inside.strip(), before + rest) if opened else (thought.strip(), rest)


def _hermes(text: str, schemas: Schemas) -> Iterator[Call]:
    position = 0
    while (start := text.find(_OPEN, position)) >= 0:
        start += len(_OPEN)
        # The JSON is read before the closing tag is looked for, since a string may hold that tag.
        value, end = _read_json(text, _skip(_SPACE, text, start))
        if value is not None and (closing := _END.match(text, end)):
            yield _call(value, text[start:end])
            position = closing.end()
        else:
            written = text[start:].partition(_CLOSE)[0].partition(_OPEN)[0]
            yield _unreadable(written)
            position = start + len(written)


def _llama3(text: str, schemas: Schemas) -> Iterator[Call]:
    _, tag, rest = text.partition(_PYTHON_TAG)
    text = (rest if tag else text).strip()
    # Without the tag, a reply may well be an answer that happens to be JSON.
    if not tag and not _LLAMA_START.match(text):
        return
    start = 0
    while True:
        value, end = _read_json(text, start)
        yield _call(value, text[start:])
        start = _skip(_SEPARATOR, text, end)
        if value is None or not text.startswith("{", start):
            return


def _qwen_xml(text: str, schemas: Schemas) -> Iterator[Call]:
    for block in text.split(_OPEN)[1:]:
        written = block.partition(_CLOSE)[0]
        function = _FUNCTION.fullmatch(written)
        if not function or _PARAMETER.sub("", function[2]).strip():
            yield _unreadable(written)
            continue
        name = function[1].strip()
        arguments = {
            key.strip(): _typed(value, schemas.get(name, {}).get(key.strip()))
            for key, value in _PARAMETER.findall(function[2])
        }
        yield _call({"name": name, "arguments": arguments}, written)


def _typed(text: str, schema: Any) -> Any:
    """Converts an XML parameter, which is always text, unless its schema allows a string."""
    options = schema.get("anyOf", [schema]) if isinstance(schema, Mapping) else [{"type": "string"}]
    if any("string" in str(option.get("type")) for option in options):
        return text
    bare = text.strip()
    bare = {"True": "true", "False": "false", "None": "null"}.get(bare, bare)
    value, end = _read_json(bare, 0)
    return value if bare and end == len(bare) else text


def _call(value: Any, written: str) -> Call:
    if not isinstance(value, dict) or not isinstance(name := value.get("name"), str) or not name:
        return _unreadable(written)
    arguments = value.get("arguments", value.get("parameters"))
    try:
        if isinstance(arguments, str):
            arguments = _JSON.decode(arguments.strip() or "{}")
        return Call(name, json.dumps({} if arguments is None else arguments, allow_nan=False))
    except (ValueError, RecursionError):
        return _unreadable(written)


def _unreadable(written: str) -> Call:
    return Call("", json.dumps(written))


def _read_json(text: str, start: int) -> tuple[Any, int]:
    """Returns the value at `start` and where it ends, or None and `start`."""
    try:
        return _JSON.raw_decode(text, start)
    except (ValueError, RecursionError):
        return None, start


def _skip(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start


FORMATS = {
    "qwen": Format(_hermes, '<tool_call>{"name": ..., "arguments": {...}}</tool_call>'),
    "qwen_xml": Format(
        _qwen_xml,
        "<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>",
    ),
    "llama3": Format(_llama3, '{"name": ..., "parameters": {...}}'),
}
