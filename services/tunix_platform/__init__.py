"""Trains and reads runs from Python.

    run = tunix_platform.train("run.yaml", overrides={"train.steps": 20})
    pandas.DataFrame(run.metrics()).plot(x="step", y="reward")

Training and exporting run `tunixctl` in a process of its own. So the caller never holds an accelerator,
may have an event loop running, as a notebook has, and each run reads the user's files afresh.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from tunix_broker.store.episodes import read_episodes
from tunix_broker.store.reports import Series
from tunix_broker.store.run_store import RunStore
from tunix_common.config.load import run_dir_of, temporary_run_file
from tunix_common.errors import InputError

__all__ = ["RunError", "TrainingRun", "open", "train"]

_Path = str | os.PathLike[str]
_Rows = list[dict[str, Any]]


class RunError(Exception):
    """An input was refused, or a run stopped before its end. The message says why."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback, which would lead only into this module."""
        return f"RunError: {self}".splitlines()


class TrainingRun:
    """A run folder, from `train` or `open`. Each method reads it anew, so the run may be going on.

    The results are lists of dicts, which `pandas.DataFrame` takes as they are.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def __repr__(self) -> str:
        return f"tunix_platform.open({str(self.folder)!r})"

    def metrics(self) -> _Rows:
        """The figures of each step, as in `metrics.jsonl`."""
        return self._lines("steps")

    def evaluations(self) -> _Rows:
        """The held-out scores, as in `evals.jsonl`."""
        return self._lines("evaluations")

    def episodes(
        self,
        *,
        step: int | None = None,
        split: Literal["train", "eval"] | None = None,
        last: int | None = None,
    ) -> _Rows:
        """The episodes, as `tunixctl episodes --json` prints them. Narrow a long run's down."""
        if split not in (None, "train", "eval"):
            raise RunError(f"split: expected 'train' or 'eval', found {split!r}.")
        with self._store() as store:
            return list(read_episodes(store, step=step, split=split, last=last))

    def export(
        self,
        folder: _Path,
        step: int | Literal["best"] | None = None,
        *,
        dtype: Literal["float32", "bfloat16"] = "float32",
        adapter: bool = False,
    ) -> Path:
        """Writes a checkpoint, by default the last, as a Hugging Face model. Returns the folder."""
        options = [f"--dtype={dtype}"]
        if step is not None:
            options.append(f"--step={step}")
        if adapter:
            options.append("--adapter")
        with _as_run_error():
            _tunixctl("export", *options, "--", self.folder, folder)
        return Path(folder)

    def _lines(self, series: Series) -> _Rows:
        with self._store() as store:
            return [json.loads(line) for _, line in store.reports.lines_after(series, -1)]

    @contextlib.contextmanager
    def _store(self) -> Iterator[RunStore]:
        with _as_run_error(), contextlib.closing(RunStore(self.folder)) as store:
            yield store


def open(run_dir: _Path) -> TrainingRun:
    """The run in this folder."""
    run = TrainingRun(Path(run_dir).expanduser().resolve())
    with run._store():
        return run


def train(
    run_file: _Path | Mapping[str, Any],
    overrides: Mapping[str, Any] | Sequence[str] = (),
    *,
    fresh: bool = False,
) -> TrainingRun:
    """Does what `tunixctl train` does, prints its progress, and returns when the run has ended.

    `run_file` is a path, or a dict of a run file's keys, whose paths start at the working directory.
    `overrides` is a dict such as `{"train.steps": 20}`, or a list such as `["train.steps=20"]`.
    An interrupt stops the run with a checkpoint, and the same call resumes it.
    """
    if isinstance(overrides, Mapping):
        overrides = [f"{key}={_to_json(value)}" for key, value in overrides.items()]
    elif isinstance(overrides, str):
        overrides = [overrides]
    file: contextlib.AbstractContextManager[Path]
    if isinstance(run_file, Mapping):
        file = temporary_run_file(_to_json(run_file), Path.cwd(), name="run")
    else:
        file = contextlib.nullcontext(Path(run_file).expanduser())
    with _as_run_error(), file as path:
        folder = run_dir_of(path, overrides)
        _tunixctl("train", *(["--fresh"] if fresh else []), "--", path, *overrides)
    return open(folder)


def _to_json(value: Any) -> str:
    def plain(other: Any) -> Any:
        if isinstance(other, os.PathLike):
            return os.fspath(other)
        if isinstance(other, Mapping):
            return dict(other)
        if hasattr(other, "tolist"):  # NumPy's numbers, as a sweep over `logspace` gives.
            return other.tolist()
        raise RunError(
            f"{other!r} cannot be a setting, since the services are other processes. Put code in a "
            "file, as a notebook's %%writefile does, and name it as in 'env.py:score'."
        )

    return json.dumps(value, default=plain, ensure_ascii=False)


@contextlib.contextmanager
def _as_run_error() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise RunError(str(error)) from None


def _tunixctl(*arguments: _Path) -> None:
    """Prints through `sys.stdout`, since a notebook does not show what a child writes itself."""
    with (
        tempfile.TemporaryFile("w+", encoding="utf-8") as errors,
        subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", "tunix_console", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=errors,
            encoding="utf-8",
            env=os.environ | {"PYTHONIOENCODING": "utf-8", "TYPER_USE_RICH": "0"},
            start_new_session=True,  # Or an interrupt would reach it twice, and cut its checkpoint.
        ) as child,
    ):
        try:
            for line in child.stdout or ():
                print(line, end="", flush=True)
            child.wait()
        except KeyboardInterrupt:
            print("Stopping. Make the same call again to resume.", flush=True)
            child.send_signal(signal.SIGINT)
            child.communicate()
            raise
        finally:
            child.kill()
        errors.seek(0)
        said = errors.read()
    if child.returncode:
        reason = said.strip().removeprefix("error: ")
        raise InputError(reason or f"tunixctl ended with the status {child.returncode}.")
    print(said, end="", file=sys.stderr)
