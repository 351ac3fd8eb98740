"""Reads YAML so that a value is what it looks like.

PyYAML follows YAML 1.1, in which `007` is 7, `1:30` is 90, `no` is false and `2e-5` is text. Here
only plain decimal numbers, `true`, `false` and `null` are not text.
"""

import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import yaml

from tunix_common.errors import InputError
from tunix_common.text_encoding import CURLY_QUOTES, find_encoding

_WHOLE = r"[-+]?(0|[1-9][0-9]*(_[0-9]+)*)"
_TYPES = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": _WHOLE,
    "float": rf"({_WHOLE}(\.[0-9]*)?|[-+]?\.[0-9]+)([eE][-+]?[0-9]+)?|[-+]?\.inf",
    "merge": r"<<",
}
_SWITCHES = {"yes": "true", "on": "true", "no": "false", "off": "false"}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        None: [
            (f"tag:yaml.org,2002:{name}", re.compile(rf"({pattern})\Z"))
            for name, pattern in _TYPES.items()
        ]
    }


class Document:
    """A YAML file's value, and the line on which each key stands."""

    def __init__(self, path: Path) -> None:
        try:
            raw = io.BytesIO(path.read_bytes())
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}.") from error
        text = _with_plain_spaces(io.TextIOWrapper(raw, find_encoding(raw, path)).read())
        try:
            self._root, self.value = _parse(text)
        except yaml.MarkedYAMLError as error:
            raise InputError(f"{path}, {_explain(error)}") from error
        except yaml.reader.ReaderError as error:
            line = text.count("\n", 0, error.position) + 1
            raise InputError(
                f"{path}, line {line}: remove the control character {chr(error.character)!r}."
            ) from error

    def line_of(self, location: Sequence[str | int]) -> int | None:
        """The line of the last key of `location` that the file has."""
        node, line = self._root, None
        for part in location:
            if isinstance(node, yaml.MappingNode):
                children = {key.value: (key, value) for key, value in node.value}
            elif isinstance(node, yaml.SequenceNode):
                children = {str(place): (item, item) for place, item in enumerate(node.value)}
            else:
                break
            if str(part) not in children:
                break
            key, node = children[str(part)]
            line = key.start_mark.line + 1
        return line


def parse_value(text: str) -> Any:
    """Reads a value from the command line. Outside brackets and quotes, `#` and `: ` are text."""
    if text.lstrip().startswith(tuple("[{\"'")):
        return _parse(text)[1]
    plain = any(re.fullmatch(_TYPES[name], text) for name in ("null", "bool", "int", "float"))
    return _parse(text)[1] if plain else text


def _with_plain_spaces(text: str) -> str:
    """Replaces harmless no-break spaces and tabs, as left by copying from a web page."""
    text = re.sub(r"(?m)^[ \xa0]+(-[ \xa0]+)?", lambda gap: " ".join(gap[0].split("\xa0")), text)
    text = re.sub(r"(?m)^([ -]*\w+:)[\t\xa0][ \t\xa0]*", r"\1 ", text)
    return re.sub(r"(?m)[\t\xa0][ \t\xa0]*(?=$|#)", " ", text.rstrip("\x1a"))


def _parse(text: str) -> tuple[yaml.Node | None, Any]:
    loader = _Loader(text)
    root = loader.get_single_node()
    if root is None:
        return None, None
    _check(root, typed=True, above=())
    try:
        return root, loader.construct_document(root)
    except (ValueError, KeyError) as error:
        raise _fault(root, f"a value does not fit its !!tag: {error}") from error


def _check(node: yaml.Node, typed: bool, above: tuple[yaml.Node, ...]) -> None:
    """Refuses ambiguous YAML: repeated keys, cycles, curly quotes and bare `yes` or `no`.

    The last is refused only under `args`, where no schema says whether text or a boolean is meant.
    `typed` is false there.
    """
    if node in above:
        raise _fault(node, "this value contains itself")
    if isinstance(node, yaml.MappingNode):
        seen = set()
        for key, value in node.value:
            name = str(key.value)
            if name in seen:
                raise _fault(key, f"the key `{name}` appears twice")
            seen.add(name)
            _check(value, typed and not name.endswith("args"), (*above, node))
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _check(item, typed, (*above, node))
    elif isinstance(node, yaml.ScalarNode) and node.style is None:
        if node.value.startswith(CURLY_QUOTES):
            raise _fault(node, f"{node.value} has curly quotes. Type straight ones")
        if not typed and (problem := explain_switch(node.value)):
            raise _fault(node, problem)


def explain_switch(text: str) -> str | None:
    """The error for a bare `yes`, `no`, `on` or `off`, or None for any other text.

    These are read as text, and in Python the string "no" is true. So where no schema fixes the
    type, the user must say which is meant.
    """
    if truth := _SWITCHES.get(text.lower()):
        return f'`{text}` could be text or a switch. Write "{text}" in quotes, or {truth}'
    return None


def _fault(node: yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def _explain(error: yaml.MarkedYAMLError) -> str:
    number = error.problem_mark.line if error.problem_mark else 0
    problem, context = error.problem or "", error.context or ""
    if "'\\t'" in problem:
        problem = "YAML does not allow a tab here. Use spaces"
    elif "mapping values are not allowed" in problem:
        problem = (
            "this `:` is out of place. Check the indentation, that the key above has `: ` after "
            "it, and that text which holds `: ` is in quotes"
        )
    elif "escape" in problem:
        problem += ". Put text with backslashes in single quotes"
    elif "simple key" in context and error.context_mark:
        number, problem = error.context_mark.line, "expected `key: value`, with the space"
    elif "block" in context:
        problem += ". Check the indentation"
    elif context and error.context_mark and error.context_mark.line != number:
        problem += f", {context} that begins on line {error.context_mark.line + 1}"
    return f"line {number + 1}: {problem}."
