"""Orbax checkpoints of the weights and the optimizer. One is either complete or not there.

A trainer writes only into a folder named for itself, so no two ever write to one place.
"""

import contextlib
import itertools
import logging
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import orbax.checkpoint as ocp
import tensorstore
from etils import epath

from tunix_common.cloud_storage import explaining, is_in_bucket, open_folder, prepare_folder
from tunix_common.config import RunConfig
from tunix_common.errors import InputError
from tunix_common.models.hub import split_commit
from tunix_common.protos.broker_pb2 import Checkpoint, Retain
from tunix_trainer.learning.learner import State

_log = logging.getLogger(__name__)
# TensorStore raises ValueError for a bucket that does not answer, as it does for a damaged file.
_MAY_PASS = re.compile("UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED|RESOURCE_EXHAUSTED|INTERNAL|UNKNOWN")
_MODEL_FILE = "model.txt"
# Orbax's own limit of 20 minutes is too short for a large model and an outage of its bucket. The
# trainer's loop has a limit that the run file sets.
_WRITE_SECONDS = 24 * 3600


class CheckpointError(Exception):
    """A checkpoint could not be written or read. Another attempt may succeed."""


def prepare_checkpoint_dir(config: RunConfig) -> None:
    """Refuses a folder that could not take a checkpoint, and notes there the model's commit."""
    folder = prepare_folder("train.checkpoint_dir", config.checkpoint_dir)
    if split_commit(config.model)[1]:
        (folder / _MODEL_FILE).write_text(config.model)


def model_of_checkpoints(folder: str, model: str) -> str:
    """Adds to a name on the Hub the commit that the checkpoints began from. It needs no log."""
    path = open_folder(folder) / _MODEL_FILE
    noted = path.read_text() if path.exists() else ""
    return noted if noted.startswith(f"{model}@") else model


class Checkpoints:
    """Saves this trainer's checkpoints in the background, and restores those of any trainer."""

    def __init__(self, folder: str, trainer: str) -> None:
        self.trainer = trainer
        """The name under which this trainer writes."""
        self._folder = open_folder(folder)
        # Pathways' workers can write their own shards, but not in Orbax's usual format, OCDBT.
        self._by_workers = os.environ.get("ENABLE_PATHWAYS_PERSISTENCE") == "1"
        handlers = ocp.handlers.DefaultCheckpointHandlerRegistry()
        for item in State._fields:
            handler = ocp.StandardCheckpointHandler(use_ocdbt=not self._by_workers)
            for arguments in (ocp.args.StandardSave, ocp.args.StandardRestore):
                handlers.add(item, arguments, handler)
        self._checkpointer = ocp.AsyncCheckpointer(
            ocp.CompositeCheckpointHandler(handler_registry=handlers),
            async_options=ocp.options.AsyncOptions(timeout_secs=_WRITE_SECONDS),
        )
        self._step = 0

    def exists(self, checkpoint: Checkpoint) -> bool:
        return bool(self._path_of(checkpoint).exists())

    def find(self, logged: Checkpoint) -> Checkpoint | None:
        """Looks in this trainer's `checkpoint_dir`, and then in the one that it was written to."""
        here = Checkpoint(step=logged.step, trainer=logged.trainer)
        return next(filter(self.exists, [here, logged] if logged.folder else [here]), None)

    def begin_save(self, step: int, state: State) -> None:
        """Returns once the state is copied. The writing goes on in the background."""
        self._step = step
        items = {name: ocp.args.StandardSave(item) for name, item in state._asdict().items()}
        with self._writing():
            self._checkpointer.save(
                self._folder / self.trainer / str(step), ocp.args.Composite(**items)
            )

    def wait(self) -> None:
        """Returns once the last save is complete, or raises why it failed."""
        with self._writing():
            self._checkpointer.wait_until_finished()

    def restore(self, checkpoint: Checkpoint, shapes: State) -> State:
        """`shapes` carry the shardings, which need not be those that it was saved with."""
        items = {name: ocp.args.StandardRestore(item) for name, item in shapes._asdict().items()}
        path = self._path_of(checkpoint)
        if self._by_workers and (path / "params/manifest.ocdbt").exists():
            raise InputError(
                f"{path} is in a format that Pathways' workers cannot read. For this run, set "
                "ENABLE_PATHWAYS_PERSISTENCE to 0 in deploy.trainer.env."
            )
        try:
            with _reading():
                return State(**self._checkpointer.restore(path, ocp.args.Composite(**items)))
        except Exception as error:
            kind = InputError if _is_damage(error) else CheckpointError
            raise kind(
                f"{path} cannot be read ({_cause(error)}). If it is damaged, delete it: its steps "
                "are then computed again from the log."
            ) from error

    def prune(self, retain: Retain) -> None:
        """Deletes what `retain.trainers` have written and the log does not name."""
        kept = {(checkpoint.trainer, str(checkpoint.step)) for checkpoint in retain.checkpoints}
        needed = {self.trainer, *(trainer for trainer, _ in kept)}
        try:
            for folder in list(self._folder.iterdir()) if self._folder.exists() else []:
                if folder.name not in retain.trainers:
                    continue
                if folder.name in needed:
                    for path in list(folder.iterdir()):
                        if (folder.name, path.name) not in kept and not self._is_ahead(
                            path, retain
                        ):
                            path.rmtree()
                else:
                    folder.rmtree()
        except Exception as error:  # A bucket's client has errors of its own.
            _log.warning("an old checkpoint could not be deleted: %s", error)

    def _is_ahead(self, path: epath.Path, retain: Retain) -> bool:
        """Whether this is a save of our own that the broker had not heard of yet."""
        step = path.name.partition(".")[0]
        return path.parent.name == self.trainer and (not step.isdigit() or int(step) > retain.step)

    def _path_of(self, checkpoint: Checkpoint) -> epath.Path:
        folder = open_folder(checkpoint.folder) if checkpoint.folder else self._folder
        return folder / checkpoint.trainer / str(checkpoint.step)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # On a full disk, the half that was written would keep the other services from writing.
            with contextlib.suppress(OSError):
                for draft in list((self._folder / self.trainer).glob(f"{self._step}.*")):
                    draft.rmtree()
            raise CheckpointError(
                f"The checkpoint of step {self._step} could not be written to {self._folder}. "
                "The earlier ones are intact."
            ) from error


def complete_checkpoints(folder: str) -> list[tuple[int, str]]:
    """Those in a `checkpoint_dir`, oldest first: each one's step, and its trainer's folder."""
    with explaining(f"{folder} cannot be read", folder, "objectViewer"):
        found = sorted(
            (int(path.name), str(path.parent))
            for path in open_folder(folder).glob("*/*")
            if path.name.isdigit() and ocp.utils.is_checkpoint_finalized(path)
        )
    if not found:
        raise InputError(f"{folder} holds no complete checkpoint.")
    return found


def read_params(folder: str, step: int, shapes: dict[str, Any]) -> dict[str, np.ndarray]:
    """Reads these parameters of a checkpoint into the host's memory. It changes no file."""
    arguments = ocp.args.PyTreeRestore(
        shapes,
        restore_args=dict.fromkeys(shapes, ocp.RestoreArgs(restore_type=np.ndarray)),
        partial_restore=True,
    )
    path = open_folder(folder) / str(step) / "params"
    with _explaining_damage(folder, step), _reading():
        return dict(ocp.PyTreeCheckpointer().restore(path, args=arguments))


def copy_param(folder: str, step: int, name: str, target: np.ndarray) -> None:
    """Reads a parameter into `target`, one stored chunk at a time.

    Orbax reads only whole arrays, and a mixture's experts are tens of GB each. So this opens the array
    in TensorStore, as Orbax's guide to its format does.
    """
    path = open_folder(folder) / str(step) / "params"
    place: Any = (
        f"{path}/" if is_in_bucket(folder) else {"driver": "file", "path": f"{path.resolve()}/"}
    )
    with _explaining_damage(folder, step):
        if not path.exists():
            raise FileNotFoundError(path)
        if (path / "manifest.ocdbt").exists():
            place = {"driver": "ocdbt", "base": place}
        spec = {"driver": "zarr", "kvstore": place, "path": name, "fill_missing_data_reads": False}
        stored = tensorstore.open(spec, read=True).result()
        if stored.shape != target.shape:
            raise ValueError(f"{name} has the shape {stored.shape}, and not {target.shape}")
        chunks: Any = stored.chunk_layout.read_chunk.shape
        ranges = (
            [slice(start, min(start + chunk, size)) for start in range(0, size, chunk)]
            for size, chunk in zip(stored.shape, chunks, strict=True)
        )
        for box in itertools.product(*ranges):
            target[box] = stored[box].read().result()


@contextlib.contextmanager
def _explaining_damage(folder: str, step: int) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise InputError(f"The checkpoint of step {step} is not in {folder}.") from error
    except Exception as error:
        raise InputError(
            f"{folder}/{step} cannot be read ({_cause(error)}). If it is damaged, use another "
            "step, or compute this one again with `tunixctl replay`."
        ) from error


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    """After one array fails, Orbax abandons the others, and each would print a traceback.

    They do so later, from other threads. So after a failure, which ends the process, the hook stays.
    """
    hook, sys.unraisablehook = sys.unraisablehook, lambda lost: _log.debug("%s", lost.exc_value)
    yield
    sys.unraisablehook = hook


def _is_damage(error: BaseException) -> bool:
    """Whether the files are at fault, so that a restart would only fail again."""
    error = _root(error)
    is_bad_data = isinstance(error, ValueError | KeyError | FileNotFoundError)
    return is_bad_data and not _MAY_PASS.match(str(error))


def _cause(error: BaseException) -> str:
    return f"{type(_root(error)).__name__}: {_root(error)}".splitlines()[0][:200]


def _root(error: BaseException) -> BaseException:
    return _root(error.__cause__) if error.__cause__ else error
