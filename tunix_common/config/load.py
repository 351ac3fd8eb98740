"""Reads a run file and its overrides, and explains what is wrong with them."""

import contextlib
import copy
import difflib
import tempfile
import typing
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from tunix_common.config.base import LocalPath, OverrideText
from tunix_common.config.run import RunConfig
from tunix_common.config.syntax import Document, explain_switch, parse_value
from tunix_common.config.tasks import spell_out
from tunix_common.errors import InputError
from tunix_common.rpc.limits import MAX_NESTING
from tunix_common.user_code.loading import allow_imports_from

Location = tuple[str | int, ...]


def load_run_file(path: Path, overrides: Sequence[str] = ()) -> RunConfig:
    """Reads a run file. Each override is `dotted.key=value`, with the value in YAML."""
    return read_run_file(path, overrides)[1]


def run_dir_of(path: Path, overrides: Sequence[str]) -> Path:
    """The run folder, even of a run file that is complete only with further overrides."""
    keys = Document(path).value
    if isinstance(keys, dict):
        for override in overrides:
            if override.startswith("run_dir="):
                _apply(keys, override)
        with contextlib.suppress(ValidationError):
            context = {"folder": path.absolute().parent}
            return TypeAdapter(LocalPath).validate_python(keys.get("run_dir"), context=context)
    return load_run_file(path, overrides).run_dir  # This says what is wrong.


@contextlib.contextmanager
def temporary_run_file(text: str, folder: Path, name: str) -> Iterator[Path]:
    """For settings that have no file: each service reads one, and finds the user's code beside it.

    An error in the block that names the file says `name` instead.
    """
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(
                tempfile.NamedTemporaryFile(dir=folder, prefix=".run-", suffix=".yaml")
            )
        except OSError as error:
            raise InputError(f"A run file cannot be written in {folder}: {error}") from error
        path = Path(file.name)
        path.write_text(text, encoding="utf-8")
        try:
            yield path
        except InputError as error:
            message = str(error).replace(f"{path}, line 1", name).replace(str(path), name)
            raise InputError(message) from None


def read_run_file(path: Path, overrides: Sequence[str]) -> tuple[dict[str, Any], RunConfig]:
    """Returns the raw keys, with the overrides applied, and the checked configuration."""
    document = Document(path)
    keys = document.value
    if not isinstance(keys, dict):
        raise InputError(f"{path}: expected keys such as `model:` and `environments:`.")
    return keys, check_keys(keys, str(path), path.absolute().parent, overrides, document.line_of)


def check_keys(
    keys: dict[str, Any],
    source: str,
    folder: Path,
    overrides: Sequence[str],
    line_of: Callable[[Location], int | None] = lambda _: None,
) -> RunConfig:
    """Applies the overrides to `keys`, and checks them as those of a run file in `folder`.

    An error names the `source`.
    """
    allow_imports_from(folder.resolve())
    overridden = {_apply(keys, override): override for override in overrides}

    def origin(location: Location) -> str:
        for key, override in reversed(overridden.items()):
            if location[: len(key)] == key or (key[: len(location)] == location != ()):
                return f"{source}, with {override}"
        line = line_of(location)
        return f"{source}, line {line}" if line else source

    try:
        return RunConfig.model_validate(keys, context={"folder": folder})
    except ValidationError as error:
        problems: dict[str, list[str]] = {}
        for details in error.errors():
            parts = _parts(details, keys)
            key = f"{'.'.join(parts)}: " if parts else ""
            problems.setdefault(f"{origin(details['loc'])}: {key}", []).append(
                _explain(details, parts)
            )
        lines = (where + " Or: ".join(dict.fromkeys(why)) for where, why in problems.items())
        raise InputError("\n".join(lines)) from error


def _apply(keys: dict[str, Any], override: str) -> Location:
    """Applies one override to `keys` in place, and returns the location that it changed."""
    dotted, equals, text = override.partition("=")
    *parents, last = dotted.split(".")
    if not equals or not all([*parents, last]):
        raise InputError(f"`{override}` is not an override. Write key=value, as in train.steps=20.")
    if len(parents) > MAX_NESTING:
        raise InputError(f"An override's key is nested more than {MAX_NESTING} levels deep.")
    if any(part.endswith("args") for part in parents) and (problem := explain_switch(text)):
        raise InputError(f"{dotted}: {problem}.")
    try:
        value = parse_value(text)
    except yaml.YAMLError as error:
        problem = getattr(error, "problem", str(error))
        raise InputError(f"{dotted}: `{text}` is not a YAML value: {problem}.") from error
    section: Any = keys
    location = []
    for part in parents:
        location.append(key := _key(section, part, dotted))
        inner = section.get(key) if isinstance(section, dict) else section[key]
        if key in ("tasks", "demonstrations", "eval_tasks") and isinstance(inner, str):
            inner = spell_out(inner)
        # A copy, since a YAML alias may have put the same section in other places.
        section[key] = {} if inner is None else copy.copy(inner)
        section = section[key]
    location.append(key := _key(section, last, dotted))
    section[key] = _mark_as_override(value)
    return tuple(location)


def _mark_as_override(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _mark_as_override(item) for key, item in value.items()}
    return OverrideText(value) if isinstance(value, str) else value


def _key(section: Any, part: str, dotted: str) -> Any:
    """One part of a dotted key. An item of a list goes by its number or its name."""
    if isinstance(section, dict):
        return part
    if not isinstance(section, list):
        raise InputError(f"{dotted}: `{section}` is a value, and has no key `{part}`.")
    for index, item in enumerate(section):
        if part == str(index) or (isinstance(item, dict) and item.get("name") == part):
            return index
    raise InputError(f"{dotted}: the list has no item `{part}`. Give its name, or a number from 0.")


def _parts(error: ErrorDetails, keys: Any) -> list[str]:
    """The error's key. For a union, pydantic adds the alternative that it tried, which is left out."""
    parts = []
    for part in error["loc"]:
        if isinstance(keys, dict):
            keys = keys.get(part)
        elif isinstance(keys, list) and isinstance(part, int):
            keys = keys[part]
        elif not (keys is None and error["type"] == "missing"):
            break
        parts.append(str(part))
    return parts


def _explain(error: ErrorDetails, parts: list[str]) -> str:
    kind, found = error["type"], error["input"]
    if kind == "extra_forbidden":
        return f"unknown key.{_suggest(parts)}"
    if kind == "missing":
        if parts == ["train"]:
            return "this key is required, with `steps` or `epochs`."
        return "this key is required."
    if kind == "value_error":
        return f"{error['msg'].removeprefix('Value error, ')}."
    if kind in ("model_type", "dict_type"):
        return f"expected keys and values, found {found!r}."
    if kind == "list_type" and isinstance(found, dict):
        return "expected a list. Begin each item with `- `."
    if kind in ("string_type", "path_type"):
        cure = " Put it in quotes." if isinstance(found, int | float) else ""
        return f"expected text, found {'nothing' if found is None else repr(found)}.{cure}"
    return f"{error['msg'][0].lower()}{error['msg'][1:]}, found {found!r}."


def _suggest(parts: list[str]) -> str:
    name = parts[-1].lower()
    if ":" in name or "=" in name:
        return " Write `key: value`, with the space."
    known = _keys_under(RunConfig)
    parent = "".join(f"{part}." for part in parts[:-1] if not part.isdigit())
    beside = [key.removeprefix(parent) for key in known if key.startswith(parent)]
    beside = [key for key in beside if "." not in key]
    elsewhere = sorted((key for key in known if f".{key}".endswith(f".{name}")), key=len)
    # Initials, as in `lr`.
    spelt_out = [key for key in beside if "".join(word[0] for word in key.split("_")) == name]
    nearest = (
        spelt_out
        or difflib.get_close_matches(name, beside, cutoff=0.85)
        or elsewhere
        or difflib.get_close_matches(name, beside)
    )
    return f" Did you mean `{nearest[0]}`?" if nearest else f" Here: {', '.join(beside)}."


def _keys_under(section: type[BaseModel]) -> list[str]:
    keys = []
    for name, field in section.model_fields.items():
        keys.append(field.alias or name)
        for kind in (field.annotation, *typing.get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                keys += [f"{name}.{key}" for key in _keys_under(kind)]
    return keys
