"""Turns whatever users' code returns into valid text and strict JSON, and such text back."""

import ast
import dataclasses
import enum
import json
import math
from collections.abc import Mapping, Set
from typing import Any

_MAX_DEPTH = 64


def to_json(value: Any) -> str:
    return json.dumps(_plain(value, ()), ensure_ascii=False)


def to_text(value: Any) -> str:
    """What a model is shown for a value: text as it is, nothing for None, and otherwise JSON."""
    value = _plain(value, ())
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)


def read_literal(text: str) -> Any:
    """The value that the text spells, in JSON or else in Python. Raises ValueError if JSON has none."""
    try:
        try:
            value = json.loads(text, strict=False)
        except ValueError:
            value = ast.literal_eval(text.strip())
        return json.loads(json.dumps(value, allow_nan=False))
    except (SyntaxError, TypeError, MemoryError, RecursionError, OverflowError) as error:
        raise ValueError(str(error)) from error


def _plain(value: Any, parents: tuple[int, ...]) -> Any:
    """Reduces a value to JSON's types. `parents` holds the ids of its containers, to cut cycles."""
    if isinstance(value, enum.Enum):
        value = value.value
    if isinstance(value, str):
        # Neither protobuf nor a tokenizer takes a lone surrogate.
        return str.encode(value, errors="replace").decode()
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value).decode(errors="replace")
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if value is None or isinstance(value, int | float):
        return value
    if id(value) in parents or len(parents) > _MAX_DEPTH:
        return "..."
    parents = (*parents, id(value))
    if isinstance(value, Mapping):
        return {_key(key): _plain(item, parents) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, parents) for item in value]
    return _plain(_unpack(value), parents)


def _key(key: Any) -> str:
    return "null" if key is None else to_text(key)


def _unpack(value: Any) -> Any:
    if isinstance(value, type):
        return str(value)
    if isinstance(value, Set):
        # Sorted, since a set's order differs between processes, and a group's prompts must not.
        return sorted(value, key=to_text)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    for method in ("tolist", "model_dump"):
        if hasattr(value, method):
            return getattr(value, method)()
    return str(value)
