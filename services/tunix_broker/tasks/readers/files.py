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


def read_file(path: Path, reading: Reading) -> Rows:
    name = path.name.lower()
    try:
        with gzip.open(path) if name.endswith(".gz") else path.open("rb") as file:
            yield from _read(cast(BinaryIO, file), Path(name.removesuffix(".gz")).suffix, reading)
    except FileNotFoundError:
        raise InputError(
            f"{path} does not exist. Paths in a run file are relative to that file."
        ) from None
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
            "For a generator, write file.py:name."
        )
    cure = ", or name it, as in `tasks: {{file: ..., encoding: {}}}`"
    encoding = find_encoding(file, source, source.encoding, cure)
    if encoding == WESTERN and source.encoding != WESTERN:
        reading.notes.append("read as Windows-1252")
    reading.unit = "line"
    return _TEXT_READERS[suffix](io.TextIOWrapper(file, encoding), reading)
