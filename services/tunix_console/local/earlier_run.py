"""Lets a run's `model` name an earlier run's folder.

The first start exports that run's last checkpoint into this run's own folder. A mere step number would
not pin it, since the earlier run deletes its old checkpoints when it is resumed. From then on,
`RunConfig` reads the name as that copy, so every command finds it, even once the earlier run is gone.
"""

import contextlib
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from tunix_broker.store.database import NoRun
from tunix_broker.store.run_store import RunStore
from tunix_common.config import RunConfig
from tunix_common.errors import InputError
from tunix_common.models.hub import ORIGIN_FILE, STARTING_MODEL, is_run_folder, origin_of
from tunix_console.local.checkpoints import find_checkpoint


def run_to_copy(config: RunConfig, fresh: bool) -> Path | None:
    """The earlier run whose model this start has to copy, if any."""
    named, copy = Path(config.model), config.run_dir / STARTING_MODEL
    if fresh and named == copy:
        return origin_of(copy)
    if config.eval.api or not is_run_folder(config.model):
        return None
    if named.is_relative_to(config.run_dir):
        raise InputError(
            f"model: {named} is this run's own folder, or inside it. Give the later run a run_dir of "
            "its own."
        )
    if not fresh and copy.exists() and _has_begun(config.run_dir):
        raise InputError(
            f"model: the run in {config.run_dir} began from {origin_of(copy)}, and not from {named}. "
            "To resume, name that again, even if it is gone. To start again, add --fresh."
        )
    return named


def base_model(earlier: Path) -> str:
    """What that run began with. It has the same shapes and tokenizer, so it serves for checks."""
    try:
        return str(find_checkpoint(earlier).settings["model"])
    except InputError as error:
        raise InputError(f"model: {error}") from error


def with_base_model(config: RunConfig) -> RunConfig:
    """For a command that reads no weights, and so should copy none."""
    if not is_run_folder(config.model):
        return config
    return config.model_copy(update={"model": base_model(Path(config.model))})


def copy_model(
    earlier: Path, run_dir: Path, say: Callable[[str], None], step: str | None = None
) -> str:
    """Returns the copy's folder, which is either whole or absent. An adapter is merged."""
    copy, draft = run_dir / STARTING_MODEL, run_dir / f"{STARTING_MODEL}.tmp"
    say(f"Copying the model of {earlier} to {copy}")
    shutil.rmtree(draft, ignore_errors=True)
    # In a process of its own, so that this one holds neither JAX nor the weights while the run goes on.
    command = [sys.executable, "-P", "-m", "tunix_console", "export", str(earlier), str(draft)]
    if step is not None:
        command.append(f"--step={step}")
    export = subprocess.run(command, capture_output=True, text=True, check=False)
    if export.returncode:
        shutil.rmtree(draft, ignore_errors=True)
        cause = (
            export.stderr.rpartition("error: ")[2].strip() or "it was killed, perhaps for memory"
        )
        raise InputError(f"model: {earlier} cannot be exported: {cause}")
    say(export.stdout.partition("\n")[0])
    # The mark of an export would let another overwrite it, and would be copied into this run's own.
    (draft / "tunix-export.txt").unlink()
    (draft / ORIGIN_FILE).write_bytes(os.fsencode(os.path.relpath(earlier, run_dir)))
    shutil.rmtree(copy, ignore_errors=True)
    return str(draft.rename(copy))


def _has_begun(run_dir: Path) -> bool:
    with contextlib.suppress(NoRun), contextlib.closing(RunStore(run_dir)) as store:
        return store.has_graded_episode()
    return False
