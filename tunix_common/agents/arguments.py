"""Gives a call's arguments the types that the tool's JSON schema asks for.

A value that cannot be converted is passed on as it was written, for the tool to refuse.
"""

from collections.abc import Iterator
from typing import Any

from tunix_common.user_code.conversion import read_literal

Schema = dict[str, Any]

_MAX_DEPTH = 8
_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


def typed_arguments(arguments: dict[str, Any], parameters: Any, all_text: bool) -> dict[str, Any]:
    """`parameters` is the tool's schema. With `all_text`, the syntax has no types of its own."""
    properties = parameters.get("properties") if isinstance(parameters, dict) else None
    if not isinstance(properties, dict):
        return arguments
    typed = dict(arguments)
    for key, value in arguments.items():
        schema = properties.get(key)
        if isinstance(schema, dict) and schema.get("type") != _TYPE_NAMES[type(value)]:
            typed[key] = _convert(value, list(_alternatives(schema, parameters)), all_text)
    return typed


def _convert(value: Any, alternatives: list[Schema], all_text: bool) -> Any:
    def fits(candidate: Any) -> bool:
        return any(_allows(schema, candidate) for schema in alternatives)

    if type(value) is int and not fits(value) and fits(str(value)):
        return str(value)
    if not isinstance(value, str) or (fits(value) and not all_text):
        return value
    try:
        read = read_literal(value)
    except ValueError:
        return value
    # Bare text has no other way to say null, or to give a number to a parameter of any type.
    is_text = any(_allows(schema, value) for schema in alternatives if _is_typed(schema))
    return read if fits(read) and (read is None or not is_text) else value


def _alternatives(schema: Any, root: Schema, depth: int = 0) -> Iterator[Schema]:
    """The plain schemas of which a value must fit one, with references followed."""
    match schema:
        case {"$ref": str(path)} if depth < _MAX_DEPTH:
            target: Any = root
            for key in path.split("/")[1:]:
                target = target.get(key) if isinstance(target, dict) else None
            yield from _alternatives(target, root, depth + 1)
        case {"anyOf": [*inner]} | {"oneOf": [*inner]} | {"allOf": [*inner]} if depth < _MAX_DEPTH:
            for option in inner:
                yield from _alternatives(option, root, depth + 1)
        case dict():
            yield schema


def _is_typed(schema: Schema) -> bool:
    return any(key in schema for key in ("type", "enum", "const"))


def _allows(schema: Schema, value: Any) -> bool:
    """Looks at the value's own type alone, and not at what it holds."""
    match schema:
        case {"const": only}:
            return bool(value == only)
        case {"enum": [*listed]}:
            return value in listed
        case {"type": named}:
            names = named if isinstance(named, list) else [named]
            if type(value) in (int, float):
                return "integer" in names or "number" in names
            return _TYPE_NAMES[type(value)] in names
    return True
