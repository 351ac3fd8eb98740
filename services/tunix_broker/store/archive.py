"""The archive's files: Parquet, with a row for each episode, in a folder or a bucket.

The figures, the task, the messages and the tokens have columns of their own, for pandas and DuckDB.
The column `rest` holds what is left of the `Episode` message, so that it reads back exactly. A group
is never split between row groups, and so reading an episode fetches a few megabytes of a large file.

A file's name begins with its run folder's id, so runs can share an archive. Their episodes' ids
then repeat, so choose one run's files by that prefix.
"""

import contextlib
import os
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq

from tunix_common.protos.episode_pb2 import Episode

_ARRAYS = ("tokens", "logprobs", "versions")
_FIGURES = [
    ("id", pa.int64()),
    ("environment", pa.string()),
    ("group", pa.int64()),
    ("index", pa.int32()),
    ("step", pa.int32()),
    ("evaluation", pa.int32()),
    ("status", pa.string()),
    ("reward", pa.float64()),
    ("advantage", pa.float64()),
    ("turns", pa.int32()),
    ("seconds", pa.float64()),
]
_SCHEMA = pa.schema(
    [
        *_FIGURES,
        ("task", pa.dictionary(pa.int32(), pa.string())),
        ("messages", pa.string()),
        *((name, pa.list_(pa.binary())) for name in _ARRAYS),
        ("rest", pa.binary()),
    ]
)
_RETRY_FOR = timedelta(seconds=30)


class ArchivePart:
    """One row group of a file, as it is filled with episodes."""

    def __init__(self) -> None:
        self._columns: dict[str, list[Any]] = {name: [] for name in _SCHEMA.names}
        self._tasks: dict[bytes, int] = {}

    def add(self, figures: Mapping[str, Any], task: bytes, body: bytes) -> None:
        episode, columns = Episode.FromString(body), self._columns
        for name, _ in _FIGURES:
            columns[name].append(figures[name])
        columns["task"].append(self._tasks.setdefault(task, len(self._tasks)))
        columns["messages"].append(episode.messages_json)
        episode.ClearField("messages_json")
        for name in _ARRAYS:
            columns[name].append([getattr(segment, name) for segment in episode.segments])
            for segment in episode.segments:
                setattr(segment, name, b"")
        columns["rest"].append(episode.SerializeToString())

    def table(self) -> pa.Table:
        tasks = pa.DictionaryArray.from_arrays(
            pa.array(self._columns["task"], pa.int32()), pa.array(list(self._tasks), pa.string())
        )
        return pa.table(self._columns | {"task": tasks}, _SCHEMA)


def write_file(location: str, parts: Iterable[ArchivePart]) -> None:
    """Replaces any file of that name. Once this returns, the file outlives a power cut."""
    with (
        _output(location) as output,
        pq.ParquetWriter(
            output,
            _SCHEMA,
            compression="zstd",
            compression_level=1,
            # The dictionary is what stores a task once for its group, however large it is.
            use_dictionary=["environment", "status", "task"],
            dictionary_pagesize_limit=2**30,
            write_statistics=[name for name, _ in _FIGURES],
            write_page_checksum=True,
            store_schema=False,
        ) as writer,
    ):
        for part in parts:
            writer.write_table(part.table())


def check_folder(folder: str) -> None:
    """Raises OSError unless a file can be written there."""
    # Readers of Parquet skip a name with a dot, so it does no harm where it cannot be deleted.
    probe = f"{folder.rstrip('/')}/.probe-{secrets.token_hex(8)}"
    write_file(probe, [])
    files, path = _file_system(probe)
    with contextlib.suppress(OSError):
        files.delete_file(path)


def read_part(location: str, row_group: int) -> pa.Table:
    # Not ParquetFile, which holds the GIL while a bucket answers. That would stop a broker's loop
    # whenever a dashboard asks it for an old episode.
    from pyarrow import dataset

    files, path = _file_system(location)
    parquet = dataset.ParquetFileFormat(
        dictionary_columns=["task"], pre_buffer=True, page_checksum_verification=True
    )
    return parquet.make_fragment(path, files, row_groups=[row_group]).to_table(use_threads=False)


def episode_in(part: pa.Table, id: int) -> Episode:
    row = _row(part, "id", id, ["rest", "messages", *_ARRAYS])
    episode = Episode.FromString(row["rest"])
    episode.messages_json = row["messages"]
    for name in _ARRAYS:
        for segment, array in zip(episode.segments, row[name], strict=True):
            setattr(segment, name, array)
    return episode


def task_in(part: pa.Table, group: int) -> str:
    return str(_row(part, "group", group, ["task"])["task"])


def _row(part: pa.Table, key: str, value: int, columns: Sequence[str]) -> dict[str, Any]:
    place = part[key].to_pylist().index(value)
    return {name: part[name][place].as_py() for name in columns}


def _file_system(location: str) -> tuple[pyarrow.fs.FileSystem, str]:
    if location.startswith("gs://"):
        return pyarrow.fs.GcsFileSystem(retry_time_limit=_RETRY_FOR), location.removeprefix("gs://")
    return pyarrow.fs.LocalFileSystem(), location


@contextlib.contextmanager
def _output(location: str) -> Iterator[pa.NativeFile]:
    files, path = _file_system(location)
    if "://" in location:
        # An object appears only once its upload is complete.
        with files.open_output_stream(path) as output:
            yield output
        return
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.draft")
    try:
        with files.open_output_stream(str(draft)) as output:
            yield output
        _sync(draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
    _sync(target.parent)
    _sync(target.parent.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
