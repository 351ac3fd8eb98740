"""Keeps a run's overrides in force when it is resumed.

Each lasts until its key is given again, or the run file's own value for that key changes. So leaving
one off the command line never changes the learning rate, or deletes a checkpoint.
"""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pydantic

from tunix_common.config import RunConfig
from tunix_common.config.syntax import Document, parse_value
from tunix_common.errors import InputError
from tunix_common.models.hub import STARTING_MODEL, origin_of

OVERRIDES_FILE = "overrides.json"


class _Record(pydantic.BaseModel):
    project: str
    """The run file's folder. Paths inside it follow the project when it moves."""
    overrides: dict[str, str]
    """Each override, in order, and what the run file said of its key when it was given."""


def still_in_force(run_dir: Path, run_file: Path, given: Sequence[str]) -> list[str]:
    """The overrides of the run's last start that neither `given` nor an edit has replaced."""
    path = run_dir / OVERRIDES_FILE
    try:
        record = _Record.model_validate_json(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return []
    except (OSError, pydantic.ValidationError) as error:
        raise InputError(
            f"{path} cannot be read. Delete it, and give again the overrides that the run should keep."
        ) from error
    keys, project = Document(run_file).value, run_file.resolve().parent
    return [
        override.replace(f'"{record.project}/', f'"{project}/')
        for override, said in record.overrides.items()
        if said == _file_says(keys, override)
        and not any(_key(override).startswith(_key(later)) for later in given)
    ]


def project_of(run_dir: Path) -> Path | None:
    """The folder of the run file with which `tunixctl train` last started this run."""
    try:
        return Path(_Record.model_validate_json((run_dir / OVERRIDES_FILE).read_bytes()).project)
    except (OSError, pydantic.ValidationError):
        return None


def remember(config: RunConfig, run_file: Path, overrides: Sequence[str]) -> None:
    keys = Document(run_file).value
    record = _Record(project=str(run_file.resolve().parent), overrides={})
    for override in overrides:
        if _key(override) != "run_dir.":
            lasting = _with_absolute_paths(override, config)
            record.overrides.pop(lasting, None)  # Of two that are equal, the later place counts.
            record.overrides[lasting] = _file_says(keys, override)
    draft = config.run_dir / f"{OVERRIDES_FILE}.tmp"
    with draft.open("w", encoding="utf-8") as file:
        file.write(record.model_dump_json(indent=1))
        file.flush()
        os.fsync(file.fileno())
    draft.replace(config.run_dir / OVERRIDES_FILE)


def _key(override: str) -> str:
    """It ends with a dot, so that a section's key begins those of its parts, and no others."""
    return f"{override.partition('=')[0]}."


def _file_says(value: Any, override: str) -> str:
    """The run file's own value for the key, and the name of each list item on the way to it."""
    names = []
    for part in override.partition("=")[0].split("."):
        if isinstance(value, list):
            items = {str(place): item for place, item in enumerate(value)}
            items |= {str(item.get("name")): item for item in value if isinstance(item, dict)}
            value = items.get(part)
            names.append(value.get("name") if isinstance(value, dict) else None)
        else:
            value = value.get(part) if isinstance(value, dict) else None
    return json.dumps([*names, value], default=str)


def _with_absolute_paths(override: str, config: RunConfig) -> str:
    """A path in an override is relative to the working directory, which the next start may not share."""
    origin = origin_of(config.run_dir / STARTING_MODEL)
    settings = config.model_dump_json() + json.dumps(origin and str(origin), ensure_ascii=False)

    def absolute(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: absolute(item) for key, item in value.items()}
        if isinstance(value, str) and value and "\0" not in value:
            # It is a path, or a reference to a file, if the settings have taken it for one.
            path = os.path.realpath(os.path.expanduser(value))
            if json.dumps(path, ensure_ascii=False) in settings:
                return path
        return value

    key, _, text = override.partition("=")
    value = parse_value(text)
    lasting = absolute(value)
    is_plain = lasting == value and not text.startswith("/")
    return override if is_plain else f"{key}={json.dumps(lasting, ensure_ascii=False)}"
