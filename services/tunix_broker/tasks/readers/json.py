"""Reads JSON Lines and JSON."""

import json
import re
from collections import Counter
from typing import Any, TextIO

from tunix_broker.tasks.readers.rows import Reading, Rows
from tunix_common.errors import InputError
from tunix_common.rpc.limits import MAX_JSON_FILE_BYTES
from tunix_common.text_encoding import CURLY_QUOTES

# Files that were joined have a byte-order mark in the middle, and DOS ends one with Ctrl-Z.
_BLANK = " \t\n\xa0\ufeff\x1a"
_GAP = re.compile(f"[{_BLANK}]*")
_USUAL_FIELDS = ("data", "examples", "items", "records", "rows", "tasks", "train")
_ABOUT_THE_FILE = ("version", "schema", "meta", "metadata")
_NOT_LINES = re.compile(r'\[\s*\{|\{ *\n|\{"[^"]*":\{"0":')
"""How a list, an indented object and a pandas table begin."""
_AS_RECORDS = 'write them as a list of objects (in pandas, `orient="records"`)'


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = dict(pairs)
    if len(keys) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key `{key}` appears twice")
    return keys


_decode = json.JSONDecoder(object_pairs_hook=_without_repeats).raw_decode


def read_json_lines(file: TextIO, reading: Reading) -> Rows:
    if reading.source.field or _NOT_LINES.match(file.read(4096).lstrip(_BLANK)):
        yield from read_json(file, reading)
        return
    for number, line in enumerate(reading.lines(file), 1):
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
    """Reads a list of tasks, an object that holds them, or one task after another."""
    if file.buffer.seek(MAX_JSON_FILE_BYTES) and file.buffer.read(1):
        limit = f"the limit of {MAX_JSON_FILE_BYTES >> 20} MiB for JSON"
        raise InputError(f"{reading.source} is larger than {limit}. Save it as JSON Lines.")
    file.seek(0)
    text = file.read().rstrip(_BLANK)
    place = _skip(text, 0)
    if is_list := text.startswith("[", place):
        place = _skip(text, place + 1)
    line, is_first = 1 + text.count("\n", 0, place), True
    try:
        # One value at a time, so that a large list is never all in memory as objects.
        while text[place : place + 2] != ("]" if is_list else ""):
            value, end = _decode(text, place)
            if is_first and end == len(text) and not is_list and isinstance(value, dict):
                reading.unit = "task"
                yield from enumerate(_tasks_in(value, reading), 1)
                return
            yield line, value
            end = _skip(text, end)
            if is_list and text[end : end + 2] != "]":
                if not text.startswith(",", end):
                    raise json.JSONDecodeError("Expecting ',' or a final ']'", text, end)
                end = _skip(text, end + 1)
            line, place, is_first = line + text.count("\n", place, end), end, False
    except (ValueError, RecursionError) as error:
        problem = f"{_explain(error)}. Write a JSON list of objects."
        raise reading.error(getattr(error, "lineno", line), problem) from error


def _skip(text: str, place: int) -> int:
    return gap.end() if (gap := _GAP.match(text, place)) else place


def _tasks_in(whole: dict[str, Any], reading: Reading) -> list[Any]:
    """The tasks of a file that is a single object, which may be one itself."""
    # Pandas' `to_json()` writes each column as its values by row number.
    first, *others = [list(v) if isinstance(v, dict) else [] for v in whole.values()] or [[]]
    if "".join(first).isdigit() and all(rows == first for rows in others):
        return [{name: column[row] for name, column in whole.items()} for row in first]
    lists = [k for k, v in whole.items() if isinstance(v, list) and v and isinstance(v[0], dict)]
    keys = [key for key in whole if key not in _ABOUT_THE_FILE]
    usual = keys[0] if keys == lists and len(keys) == 1 and keys[0] in _USUAL_FIELDS else None
    if field := reading.source.field or usual:
        if field not in lists:
            raise InputError(f"{reading.source} has no list of objects under `{field}`.")
        return list(whole[field])
    is_chat = any("role" in whole[key][0] for key in lists)
    if not is_chat and (lists or all(isinstance(whole[key], dict | list) for key in keys)):
        cure = f"set `field: {lists[0]}`" if lists else _AS_RECORDS
        problem = f"If it holds the tasks, {cure}. If it is one task, put it in [ ]"
        raise InputError(f"{reading.source} is a single object. {problem}.")
    return [whole]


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
