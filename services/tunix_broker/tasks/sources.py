"""Checks every task of a source once, and keeps a copy in a temporary file.

Only each task's offset stays in memory (eight bytes), and editing the original file cannot disturb
a run that has started.
"""

import contextlib
import difflib
import itertools
import json
import tempfile
import weakref
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pydantic_core
import xxhash

from tunix_broker.tasks.readers.arrow import read_dataset
from tunix_broker.tasks.readers.files import read_file
from tunix_broker.tasks.readers.generators import read_generator
from tunix_broker.tasks.readers.harbor import read_harbor
from tunix_broker.tasks.readers.rows import Reading, Rows
from tunix_common.config.tasks import TaskSource
from tunix_common.errors import InputError
from tunix_common.rpc.limits import MAX_NESTING, MAX_TASK_BYTES, check_size, parse_json

_BYTES_IN_MEMORY = 4 << 20
_KINDS = {list: "a list", str: "text", int: "a number", float: "a number", type(None): "null"}

Convert = Callable[[dict[str, Any], str], dict[str, Any] | None]
"""Given a row and its place, such as `line 7`, returns what is kept of it, or None to leave it out."""


class Tasks(Sequence[str]):
    """The checked tasks of one source, each as the text of a JSON object. See `open_tasks`.

    Indexing reads from the temporary copy. `notes` lists what the reader had to guess, such as the
    encoding, for `tunixctl train` to show.
    """

    def __init__(self, texts: Iterator[bytes], notes: list[str]) -> None:
        self.notes = notes
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets = array("q", [0])
        digest = xxhash.xxh3_64()
        for text in texts:
            self._offsets.append(self._offsets[-1] + self._file.write(text))
            digest.update(text)
        self.digest = digest.hexdigest()
        """Equal for equal tasks in equal order, whatever their format."""

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, place: Any) -> Any:
        place = range(len(self))[place]
        self._file.seek(self._offsets[place])
        return self._file.read(self._offsets[place + 1] - self._offsets[place]).decode()


def open_tasks(
    source: TaskSource, seed: int = 0, convert: Convert | None = None, kind: str = "task"
) -> Tasks:
    """Reads and checks all of a source. `seed` seeds a generator function's random numbers."""
    reading = Reading(source)
    if source.file:
        rows = read_file(source.file, reading)
    elif source.generator:
        rows = read_generator(source.generator, reading, seed)
    elif source.harbor:
        rows = read_harbor(source.harbor, reading)
    else:
        rows = read_dataset(str(source.dataset), reading)
    try:
        with contextlib.closing(rows):
            tasks = Tasks(_texts(rows, reading, convert), reading.notes)
    except OSError as error:
        raise InputError(
            f"{source} cannot be copied to a temporary file: {error.strerror}. "
            "Set TMPDIR to a folder with room."
        ) from error
    except MemoryError:
        raise InputError(f"{source} has a task that is too large for the memory.") from None
    if not tasks:
        raise InputError(f"{source} holds no {kind}.")
    return tasks


def _texts(rows: Rows, reading: Reading, convert: Convert | None) -> Iterator[bytes]:
    rename = reading.source.rename
    unseen = set(rename)
    columns: dict[str, Any] = {}
    for number, task in itertools.islice(rows, reading.source.limit):
        try:
            if not isinstance(task, dict):
                found = _KINDS.get(type(task), f"a {type(task).__name__}")
                raise ValueError(f"expected an object with named values, found {found}")
            if unseen:
                unseen -= task.keys()
                columns = columns or task
            task = _renamed(task, rename) if rename else task
            if convert and (task := convert(task, f"{reading.unit} {number}")) is None:
                continue
            yield _encode(task)
        except (ValueError, InputError) as error:
            raise reading.error(number, f"{error}.") from error
    if unseen and columns:
        names = list(map(str, columns))
        nearest = difflib.get_close_matches(min(unseen), names)
        raise InputError(
            f"{reading.source} has no column `{min(unseen)}` to rename. "
            + (f"Did you mean `{nearest[0]}`?" if nearest else f"It has {', '.join(names)}.")
        )


def _renamed(task: dict[str, Any], rename: dict[str, str | None]) -> dict[str, Any]:
    renamed = {}
    for key, value in task.items():
        if (name := rename.get(key, key)) is not None:
            if name in renamed:
                raise ValueError(
                    f"`rename` would give two columns the name `{name}`. Rename the other one too"
                )
            renamed[name] = value
    return renamed


def _encode(task: dict[str, Any]) -> bytes:
    try:
        text = _to_json(task)
    except ValueError:
        for key, value in task.items():
            try:
                _to_json(value)
            except ValueError as error:
                cause = str(error).rpartition("Error: ")[2]
                raise ValueError(
                    f"`{key}` cannot be written as JSON ({cause}). Change it, or drop the column "
                    f"with `rename: {{{key}: null}}`"
                ) from error
        raise
    if len(text) > 2 * MAX_NESTING:
        check_size("the task", len(text), MAX_TASK_BYTES)
        if text.count(b"[") + text.count(b"{") > MAX_NESTING:
            parse_json(text.decode())
    return text


def _to_json(value: Any) -> bytes:
    text = pydantic_core.to_json(value, fallback=_from_numpy)
    if b"NaN" in text or b"Infinity" in text:
        json.loads(text, parse_constant=_refuse_constant)
    return text


def _from_numpy(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise ValueError(f"it holds a {type(value).__name__}")
    return value.tolist()


def _refuse_constant(name: str) -> None:
    raise ValueError(f"it holds {name}, where JSON has only null")
