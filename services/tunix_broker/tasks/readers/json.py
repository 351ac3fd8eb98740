"""Reads JSON Lines and JSON."""

import json
import re
from collections import Counter
from typing import Any, TextIO

from tunix_broker.tasks.readers.rows import Reading, Rows
from tunix_common.text_encoding import CURLY_QUOTES

# Files that were joined have a byte-order mark in the middle, and DOS ends one with Ctrl-Z.
_BLANK = " \t\n\xa0\ufeff\x1a"
_GAP = re.compile(f"[{_BLANK}]*")
_WRAPPER = re.compile(r'\{\s*"(data|examples|items|records|rows|tasks)"\s*:\s*(?=\[)')


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = dict(pairs)
    if len(keys) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key `{key}` appears twice")
    return keys


_decode = json.JSONDecoder(object_pairs_hook=_without_repeats).raw_decode


def read_json_lines(file: TextIO, reading: Reading) -> Rows:
    start = file.read(4096).lstrip(_BLANK)
    file.seek(0)
    if re.match(r"\[\s*\{|\{ *\n", start):
        yield from read_json(file, reading)
        return
    for number, line in enumerate(file, 1):
        if text := line.strip(_BLANK):
            try:
                value, end = _decode(text)
                if end < len(text):
                    raise json.JSONDecodeError("Expecting the end of the line", text, end)
            except (ValueError, RecursionError) as error:
                problem = f"{_explain(error)}. Put one JSON object on each line."
                raise reading.error(number, problem) from error
            yield number, value


def read_json(file: TextIO, reading: Reading) -> Rows:
    """Reads a list of tasks, which may be under a key such as `data`, or one task after another."""
    text = _Cursor(file.read())
    try:
        if wrapped := text.take(_WRAPPER):
            yield from _items(text)
            text.expect("}", "Expecting nothing beside the list of tasks")
        elif text.next == "[":
            yield from _items(text)
        else:
            while text.next:
                yield text.line, text.value()
        if text.next:
            raise text.unexpected(f"Expecting nothing after the {'object' if wrapped else 'list'}")
    except (ValueError, RecursionError) as error:
        line = getattr(error, "lineno", text.line)
        raise reading.error(line, f"{_explain(error)}. Write a JSON list of objects.") from error


def _items(text: "_Cursor") -> Rows:
    text.expect("[", "Expecting a list")
    while text.next != "]":
        yield text.line, text.value()
        if text.next != "]":
            text.expect(",", "Expecting ',' or ']'")
    text.expect("]", "Expecting ']'")


class _Cursor:
    """A position in a JSON text, which always skips ahead to the next non-blank character.

    It decodes one value at a time, so a large list of tasks is never all in memory as objects.
    """

    def __init__(self, text: str) -> None:
        self._text = text
        self._place = 0
        self.line = 1
        self._move(0)

    def _move(self, end: int) -> None:
        gap = _GAP.match(self._text, end)
        assert gap is not None
        self.line += self._text.count("\n", self._place, gap.end())
        self._place = gap.end()
        self.next = self._text[self._place : self._place + 1]

    def value(self) -> Any:
        value, end = _decode(self._text, self._place)
        self._move(end)
        return value

    def take(self, pattern: re.Pattern[str]) -> bool:
        if match := pattern.match(self._text, self._place):
            self._move(match.end())
        return bool(match)

    def expect(self, character: str, problem: str) -> None:
        if self.next != character:
            raise self.unexpected(problem)
        self._move(self._place + 1)

    def unexpected(self, problem: str) -> json.JSONDecodeError:
        return json.JSONDecodeError(problem, self._text, self._place)


def _explain(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "the task is nested too deeply"
    if not isinstance(error, json.JSONDecodeError):
        return str(error)
    found = error.doc[error.pos : error.pos + 20].partition("\n")[0]
    if not found and not error.doc[error.pos :].strip():
        return "the text ends before the JSON does"
    if found.startswith(("'", *CURLY_QUOTES)):
        return f"JSON needs straight double quotes, found `{found}`"
    problem = error.msg[0].lower() + error.msg[1:].removesuffix(" at")
    return f"{problem} at column {error.colno}, `{found}`"
