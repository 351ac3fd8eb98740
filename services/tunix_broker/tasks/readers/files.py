"""Opens a task file, and hands it to the reader of its format."""

import gzip
import io
import zlib
from pathlib import Path
from typing import BinaryIO, cast

from tunix_broker.tasks.readers.arrow import read_parquet
from tunix_broker.tasks.readers.csv import read_table
from tunix_broker.tasks.readers.json import read_json, read_json_lines
from tunix_broker.tasks.readers.rows import Reading, Rows
from tunix_common.errors import InputError
from tunix_common.text_encoding import WESTERN, find_encoding

_TEXT_READERS = {
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
    ".json": read_json,
    ".csv": read_table,
    ".tsv": read_table,
}
_NOT_TASKS = {
    b"PK\x03\x04": "a workbook or a zip archive. Save its table as CSV UTF-8",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save its table as CSV UTF-8",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the file with `git lfs pull`",
}
_RECOGNIZED_BYTES = 32 << 20
"""Recognizing an encoding takes the whole file in memory, so a larger one is UTF-8 unless named."""
_NAME_IT = "Save it as UTF-8, or name its encoding, as in `tasks: {file: ..., encoding: cp1250}`."


def read_file(path: Path, reading: Reading) -> Rows:
    name = path.name.lower()
    try:
        with gzip.open(path) if name.endswith(".gz") else path.open("rb") as file:
            yield from _read(cast(BinaryIO, file), Path(name.removesuffix(".gz")).suffix, reading)
    except FileNotFoundError:
        raise InputError(
            f"{path} does not exist. Paths in a run file are relative to that file."
        ) from None
    except UnicodeError as error:
        encoding = (reading.source.encoding or "UTF-8").upper()
        raise InputError(f"{path} is not {encoding} text. {_NAME_IT}") from error
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{path} cannot be read: {cause}.") from error


def _read(file: BinaryIO, suffix: str, reading: Reading) -> Rows:
    source = reading.source
    start = file.read(32)
    file.seek(0)
    for signature, what in _NOT_TASKS.items():
        if start.startswith(signature):
            raise InputError(f"{source} is {what}.")
    if suffix == ".parquet":
        return read_parquet(file, reading)
    if suffix not in _TEXT_READERS:
        raise InputError(
            f"{source}: a task file's name ends in .jsonl, .json, .csv, .tsv or .parquet. "
            "Rename a spreadsheet's .txt to .tsv, and remove one that Notepad has added. For a "
            "generator, write file.py:name."
        )
    reading.unit = "line"
    return _TEXT_READERS[suffix](io.TextIOWrapper(file, _encoding(file, reading)), reading)


def _encoding(file: BinaryIO, reading: Reading) -> str:
    if named := reading.source.encoding:
        return "utf-8-sig" if named == "utf-8" else named
    data = file.read(_RECOGNIZED_BYTES + 1)
    file.seek(0)
    encoding = find_encoding(data) if len(data) <= _RECOGNIZED_BYTES else "utf-8-sig"
    if encoding is None:
        raise InputError(f"{reading.source} is neither Unicode nor Windows-1252. {_NAME_IT}")
    if encoding == WESTERN:
        reading.notes.append("read as Windows-1252")
    return encoding
