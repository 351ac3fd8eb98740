"""Writes the two reference pages from the code, or with --check says whether they are current."""

import inspect
import json
import sys
import typing
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from tunix_common.config import RunConfig
from tunix_console.cli import app

DOCS = Path(__file__).parent
NOTICE = "<!-- Written by `make docs` from the code's own descriptions. -->\n"

RUN_FILE = """# The run file

A run file is YAML. It needs `model`, `run_dir`, one environment, and `train.steps` or
`train.epochs`:

```yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
run_dir: runs/first
environments:
  - {name: mine, class: "env.py:MyEnv", tasks: train.jsonl}
train: {steps: 10}
```

Paths are relative to the run file, except data paths inside `args`, which are passed on as they are.
Name your own code as `file.py:name` or `package.module:name`.

Commands that take a run file also take overrides, as in `train.steps=20` or
`environments.mine.weight=2`. A path in an override is relative to the working directory.
[The glossary](architecture.md#glossary) defines the words used here.
"""

COMMANDS = """# Commands

`tunixctl COMMAND --help` describes each command, and `tunixctl --version` prints the version.

The exit status is 0 for success, 2 for input that was refused, 130 after Ctrl-C, and 1 for any other
failure. `serve` also uses 3 for a sampler that disagrees with the trainer, and 75 for a trainer that
was interrupted and should be started again.
"""

SHARED = """## Shared arguments

These mean the same in every command that takes them. `[CREDENTIALS]` stands for the options from
`--token-file` to `--key`, which a command needs when it is given an address.
"""
CREDENTIALS = "Credentials"
"""The panel of `--help` that holds those options."""


def run_file_page() -> str:
    """One table for the top level, and one for each section with its nested keys."""
    fields = RunConfig.model_fields
    sections = {n: None if f.description else _section_in(f.annotation) for n, f in fields.items()}
    tables = [_table("Top level", [_row(n, f) for n, f in fields.items() if not sections[n]])]
    tables += [
        _table(f"`{n}`", list(_rows(inner, "", {}))) for n, inner in sections.items() if inner
    ]
    return "\n".join([NOTICE, RUN_FILE, *tables])


def _rows(
    section: type[BaseModel], prefix: str, listed: dict[tuple[str, str], str]
) -> Iterator[str]:
    """A key that several parts of a table share is described once, under the first of them.

    `listed` has that first part's prefix, by the key's name and description.
    """
    repeated: dict[str, list[str]] = {}
    for name, field in section.model_fields.items():
        name = field.alias or name
        inner = _section_in(field.annotation)
        if field.description or not inner:
            first = listed.setdefault((name, _row(name, field)), prefix)
            if first != prefix:
                repeated.setdefault(first, []).append(f"`{name}`")
                continue
            yield _row(prefix + name, field)
        if inner:
            yield from _rows(inner, f"{prefix}{name}.", listed)
    if repeated:
        parts = (f"{', '.join(names)} as under `{first[:-1]}`" for first, names in repeated.items())
        yield f"| `{prefix}*` |  | Takes {'; '.join(parts)}. |"


def _section_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    if typing.get_origin(annotation) is dict:  # Its keys are the user's own names.
        return None
    return next(filter(None, map(_section_in, typing.get_args(annotation))), None)


def _choices(annotation: Any) -> list[str]:
    if typing.get_origin(annotation) is typing.Literal:
        return [f"`{choice}`" for choice in typing.get_args(annotation)]
    return [choice for inner in typing.get_args(annotation) for choice in _choices(inner)]


def _row(key: str, field: FieldInfo) -> str:
    if not field.description:
        sys.exit(f"The run file's key `{key}` has no description.")
    value = field.get_default(call_default_factory=True)
    default = "required" if field.is_required() else ""
    if not (default or value is None or value in ({}, []) or isinstance(value, BaseModel)):
        default = f"`{value if isinstance(value, str) else json.dumps(value)}`"
    choices = _choices(field.annotation)
    unnamed = len(choices) > 1 and any(choice not in field.description for choice in choices)
    meaning = field.description + (f" Choices: {', '.join(choices)}." if unnamed else "")
    return f"| `{key}` | {default} | {_cell(meaning)} |"


def _table(title: str, rows: list[str]) -> str:
    return "\n".join([f"## {title}\n", "| Key | Default | Meaning |", "|---|---|---|", *rows, ""])


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|")


def commands_page() -> str:
    """A section for each command. An argument that three or more share is described once."""
    group: Any = typer.main.get_command(app)
    uses = Counter(_item(p) for command in group.commands.values() for p in _parameters(command))
    shared = [item for item, count in uses.items() if count >= 3]
    sections = [_command(name, command, shared) for name, command in group.commands.items()]
    return "\n".join([NOTICE, COMMANDS, *sections, SHARED, *shared, ""])


def _command(name: str, command: Any, shared: list[str]) -> str:
    usage = [f"tunixctl {name}"]
    for parameter in _parameters(command):
        if _is_argument(parameter) or parameter.required:
            usage.append(_label(parameter))
        elif parameter.rich_help_panel == CREDENTIALS:
            usage.append("[CREDENTIALS]")
        elif _item(parameter) in shared:
            usage.append(f"[{_label(parameter)}]")
    lines = [f"## {name}\n", f"`{' '.join(dict.fromkeys(usage))}`\n"]
    lines.append(inspect.cleandoc(command.help) + "\n")
    if own := [item for item in map(_item, _parameters(command)) if item not in shared]:
        lines += [*own, ""]
    return "\n".join([*lines, f"Example: `{command.epilog.removeprefix('Example: ')}`\n"])


def _parameters(command: Any) -> list[Any]:
    return [parameter for parameter in command.params if not parameter.hidden]


def _is_argument(parameter: Any) -> bool:
    return isinstance(parameter, typer.core.TyperArgument)


def _values(parameter: Any) -> str:
    return "|".join(getattr(parameter.type_descriptor.annotation, "__members__", ()))


def _label(parameter: Any) -> str:
    if _is_argument(parameter):
        name = str(parameter.metavar or parameter.name.upper())
        return name if parameter.nargs == 1 else f"[{name}]..."
    value = parameter.metavar or _values(parameter) or parameter.name.rpartition("_")[2].upper()
    return str(max(parameter.opts, key=len)) + ("" if parameter.is_flag else f" {value}")


def _item(parameter: Any) -> str:
    meaning = " ".join((parameter.help or _values(parameter)).split())
    if str(parameter.default) not in ("None", "False", "") and not parameter.required:
        meaning += f" Default: {parameter.default}."
    return f"- `{_label(parameter)}`: {meaning}"


def main() -> None:
    for name, text in [("run-file.md", run_file_page()), ("commands.md", commands_page())]:
        if "--check" not in sys.argv:
            (DOCS / name).write_text(text, encoding="utf-8")
        elif (DOCS / name).read_text(encoding="utf-8") != text:
            sys.exit(f"docs/{name} is out of date. Run: make docs")


if __name__ == "__main__":
    main()
