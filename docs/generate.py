"""Writes the two reference pages from the code, or with --check says whether they are current."""

import inspect
import json
import sys
import typing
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

Paths are relative to the file, except data paths inside `args`, which are passed on as they are.
Modules and packages beside the file can be imported, so `class: games.lake:Lake` works too. An
unknown key is an error that suggests the nearest one.

Commands that take a run file also take overrides, as in `train.steps=20` or
`environments.mine.weight=2`. The value is YAML, an item of a list goes by its name or its number,
and a path is relative to the working directory. Those of `tunixctl train`
[stay in force](fault-tolerance.md#resuming-with-changes) when the run is resumed.
"""

COMMANDS = """# Commands

`tunixctl --version` prints the installed version.

The exit status is 0 for success, 2 for input that was refused, 130 for a run stopped with Ctrl-C, and
1 for any other failure. `serve` adds 3 for a sampler whose engine disagrees with the trainer, and 75 for
a trainer that was interrupted and should be started again.
"""


def run_file_page() -> str:
    """One table for the top level, and one for each section with its nested keys."""
    fields = RunConfig.model_fields
    sections = {n: None if f.description else _section_in(f.annotation) for n, f in fields.items()}
    tables = [_table("Top level", [_row(n, f) for n, f in fields.items() if not sections[n]])]
    tables += [_table(f"`{n}`", list(_rows(inner, ""))) for n, inner in sections.items() if inner]
    return "\n".join([NOTICE, RUN_FILE, *tables])


def _rows(section: type[BaseModel], prefix: str) -> Iterator[str]:
    listed: dict[type[BaseModel], str] = {}
    for name, field in section.model_fields.items():
        key = prefix + (field.alias or name)
        inner = _section_in(field.annotation)
        if field.description or not inner:
            yield _row(key, field)
        if inner in listed:
            yield f"| `{key}.*` |  | As under `{listed[inner]}`. |"
        elif inner:
            listed[inner] = key
            yield from _rows(inner, f"{key}.")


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
    group: Any = typer.main.get_command(app)
    return "\n".join([NOTICE, COMMANDS, *(_command(*item) for item in group.commands.items())])


def _command(name: str, command: Any) -> str:
    usage, rows = [f"tunixctl {name}"], []
    for parameter in (p for p in command.params if not p.hidden):
        choices = "|".join(getattr(parameter.type_descriptor.annotation, "__members__", ()))
        if isinstance(parameter, typer.core.TyperArgument):
            label = parameter.metavar or parameter.name.upper()
            usage.append(label)
        else:
            value = parameter.metavar or choices or parameter.name.rpartition("_")[2].upper()
            label = max(parameter.opts, key=len) + ("" if parameter.is_flag else f" {value}")
            usage += [label] * parameter.required
        shown = str(parameter.default) not in ("None", "False", "") and not parameter.required
        meaning = (parameter.help or choices) + (f" Default: {parameter.default}." if shown else "")
        rows.append(f"| `{_cell(label)}` | {_cell(meaning)} |")
    lines = [f"## {name}\n", f"`{' '.join(usage)}`\n", inspect.cleandoc(command.help) + "\n"]
    lines.append(f"Example: `{command.epilog.removeprefix('Example: ')}`\n")
    return "\n".join([*lines, "| Argument | Meaning |", "|---|---|", *rows, ""])


def main() -> None:
    for name, text in [("run-file.md", run_file_page()), ("commands.md", commands_page())]:
        if "--check" not in sys.argv:
            (DOCS / name).write_text(text, encoding="utf-8")
        elif (DOCS / name).read_text(encoding="utf-8") != text:
            sys.exit(f"docs/{name} is out of date. Run: make docs")


if __name__ == "__main__":
    main()
