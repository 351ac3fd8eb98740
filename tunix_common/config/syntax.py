"""Reads YAML so that a value is what it looks like.

PyYAML follows YAML 1.1, in which `007` is 7, `1:30` is 90, `no` is false and `2e-5` is text. Here
only plain decimal numbers, `true`, `false` and `null` are not text.
"""

import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import yaml

from tunix_common.errors import InputError
from tunix_common.rpc.limits import MAX_NESTING, MAX_RUN_FILE_BYTES, MAX_RUN_FILE_VALUES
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
_NO_BREAK_SPACE = "YAML takes a no-break space for a letter. Type a plain one, or use quotes"
_TAB_INDENT = re.compile(r" *\t[ \t]*[^\s#\0]")
_TOO_LARGE = (
    f"with its aliases written out, the file has over {MAX_RUN_FILE_VALUES:,} values or 1 MiB"
)
_TOO_DEEP = f"this is nested more than {MAX_NESTING} levels deep"


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        None: [
            (f"tag:yaml.org,2002:{name}", re.compile(rf"({pattern})\Z"))
            for name, pattern in _TYPES.items()
        ]
    }

    _values = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._values += 1
        if self._values > MAX_RUN_FILE_VALUES:
            raise _fault(self.get_mark(), _TOO_LARGE)
        return super().compose_node(parent, index)

    def scan_to_next_token(self) -> None:
        """Also skips the tabs that YAML allows, which are those that indent nothing."""
        super().scan_to_next_token()
        while self.peek() == "\t":
            if not self.flow_level and _TAB_INDENT.match(self.buffer, self.pointer - self.column):
                return
            while self.peek() in " \t":
                self.forward()
            super().scan_to_next_token()


class Document:
    """A YAML file's value, and the line on which each key stands."""

    def __init__(self, path: Path) -> None:
        try:
            with path.open("rb") as file:
                data = file.read(MAX_RUN_FILE_BYTES + 1)
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}.") from error
        if len(data) > MAX_RUN_FILE_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_RUN_FILE_BYTES >> 20} MiB.")
        if (encoding := find_encoding(data)) is None:
            raise InputError(f"{path} is neither Unicode nor Windows-1252. Save it as UTF-8.")
        text = io.TextIOWrapper(io.BytesIO(data), encoding).read()
        try:
            self._root, self.value = _parse(text)
        except yaml.MarkedYAMLError as error:
            raise InputError(f"{path}, {_explain(error, text)}") from error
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


def _parse(text: str) -> tuple[yaml.Node | None, Any]:
    loader = _Loader(text)
    try:
        root = loader.get_single_node()
    except RecursionError:
        raise _fault(loader.get_mark(), _TOO_DEEP) from None
    if root is None:
        return None, None
    size = 0
    for count, (node, typed) in enumerate(_walk(root, typed=True, above=())):
        size += len(node.value)
        if count > MAX_RUN_FILE_VALUES or size > MAX_RUN_FILE_BYTES:
            raise _fault(node.start_mark, _TOO_LARGE)
        if isinstance(node, yaml.ScalarNode) and node.style is None:
            _check_unquoted(node, typed)
    try:
        return root, loader.construct_document(root)
    except (ValueError, KeyError, AttributeError) as error:
        raise _fault(root.start_mark, f"a value does not fit its !!tag: {error}") from error


def _walk(
    node: yaml.Node, typed: bool, above: tuple[yaml.Node, ...]
) -> Iterator[tuple[yaml.Node, bool]]:
    """Yields each node, once for each alias of it, and whether a schema fixes its type.

    None does under `args`. Refuses cycles, deep nesting and repeated keys.
    """
    if node in above:
        raise _fault(node.start_mark, "this value contains itself")
    if len(above) > MAX_NESTING:
        raise _fault(node.start_mark, _TOO_DEEP)
    yield node, typed
    if isinstance(node, yaml.MappingNode):
        seen = set()
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _fault(key.start_mark, "a key must be text. Quote what begins with {")
            if key.value in seen:
                raise _fault(key.start_mark, f"the key `{key.value}` appears twice")
            seen.add(key.value)
            yield key, True
            yield from _walk(value, typed and not key.value.endswith("args"), (*above, node))
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            yield from _walk(item, typed, (*above, node))


def _check_unquoted(node: yaml.ScalarNode, typed: bool) -> None:
    """Refuses valid YAML that is unlikely to mean what it seems to."""
    if node.value.startswith(CURLY_QUOTES):
        raise _fault(node.start_mark, f"{node.value} has curly quotes. Type straight ones")
    if re.search(r"^(-|\w+:)?\xa0|\xa0$", node.value):
        raise _fault(node.start_mark, _NO_BREAK_SPACE)
    if not typed and (problem := explain_switch(node.value)):
        raise _fault(node.start_mark, problem)


def explain_switch(text: str) -> str | None:
    """The error for a bare `yes`, `no`, `on` or `off`, or None for any other text.

    These are read as text, and in Python the string "no" is true. So where no schema fixes the
    type, the user must say which is meant.
    """
    if truth := _SWITCHES.get(text.lower()):
        return f'`{text}` could be text or a switch. Write "{text}" in quotes, or {truth}'
    return None


def _fault(mark: Any, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


def _explain(error: yaml.MarkedYAMLError, text: str) -> str:
    number = error.problem_mark.line if error.problem_mark else 0
    problem, context = error.problem or "", error.context or ""
    lines = dict(enumerate(text.split("\n")))
    spaced = [n for n in (number - 1, number) if re.match(r"[ -]*(\w+:)?\xa0", lines.get(n, ""))]
    if spaced:
        number, problem = spaced[0], _NO_BREAK_SPACE
    elif "'\\t'" in problem or ("block" in context and "\t" in lines.get(number, "")):
        problem = "YAML does not allow a tab here. Use spaces"
    elif "mapping values are not allowed" in problem:
        problem = (
            "this `:` is out of place. Check the indentation, that the key above has `: ` after "
            "it, and that text which holds `: ` is in quotes"
        )
    elif "<document start>" in problem:
        problem = "a run file is YAML, with `key: value` on each line, and this is not"
    elif "escape" in problem:
        problem += ". Put text with backslashes in single quotes"
    elif "simple key" in context and error.context_mark:
        number, problem = error.context_mark.line, "expected `key: value`, with the space"
    elif "block" in context:
        problem += ". Check the indentation"
    elif context and error.context_mark and error.context_mark.line != number:
        problem += f", {context} that begins on line {error.context_mark.line + 1}"
    return f"line {number + 1}: {problem}."
