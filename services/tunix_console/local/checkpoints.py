"""Finds the checkpoint that a command is to read, from a run folder or a run file."""

import contextlib
import re
import shlex
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal, NamedTuple

from tunix_broker.store.resuming import keys_of, owns_checkpoint_dir, recorded_settings
from tunix_broker.store.run_store import RunStore
from tunix_common.config import load_run_file
from tunix_common.errors import InputError
from tunix_console.deploy.layout import bucket_folder
from tunix_console.local.overrides import still_in_force

Wanted = int | Literal["best"] | None
"""A step, the best evaluated one, or the last."""


class Checkpoint(NamedTuple):
    """It is the folder `folder/step`."""

    settings: dict[str, Any]
    """The keys of the run file that it was trained with."""
    step: int
    folder: str


def find_checkpoint(run: Path, step: str | None = None) -> Checkpoint:
    """The one that `--step` names, or else the run's last. Raises InputError if it has none."""
    wanted = parse_step(step)
    return _from_run_file(run, wanted) if run.is_file() else _from_log(run, wanted)


def parse_step(step: str | None) -> Wanted:
    if step is None:
        return None
    if step == "best":
        return "best"
    if not re.fullmatch("[0-9]{1,18}", step):
        raise InputError(f"--step: expected a step's number or `best`, found `{step}`.")
    return int(step)


def best_step(store: RunStore, among: Collection[int]) -> int:
    """Of these steps, the one with the best held-out reward. It warns if another was better."""
    rewards = {row["step"]: row["reward"] for row in store.reports.evaluation_rewards()}
    best = store.reports.best_step(among)
    if best is None:
        raise InputError(
            f"--step best: no checkpoint of {store.run_dir} has a held-out score. For that, a run "
            "needs `eval_tasks`, and `eval.every` to score more steps than the last."
        )
    overall = store.reports.best_step(rewards)
    if overall is not None and rewards[overall] > rewards[best]:
        other = f"step {overall}, which has no checkpoint," if overall else "the untrained model"
        _warn(
            f"step {best} has a held-out reward of {rewards[best]:.3g}, and {other} had "
            f"{rewards[overall]:.3g}."
        )
    return best


def _from_log(run_dir: Path, wanted: Wanted) -> Checkpoint:
    with contextlib.closing(RunStore(run_dir)) as store:
        config, folders, published = store.config(), dict(store.checkpoints()), store.published()
        if config is None or not folders:
            raise InputError(f"{run_dir} has no checkpoint yet.")
        step = best_step(store, folders) if wanted == "best" else wanted
    if step is None:
        step = max(folders)
        if step < published:
            _warn(
                f"the run has taken {published} steps, and its last checkpoint is of step {step}. "
                "For all of them, resume the run or use `tunixctl replay --output`."
            )
    if step not in folders:
        cure = ""
        if step == 0:
            cure = f" Step 0 is the model that the run began from, {config['model']}."
        elif step <= published:
            again = ["tunixctl", "replay", str(run_dir), "--step", str(step), "--output", "FOLDER"]
            cure = f" To compute it from the log: {shlex.join(again)}"
        raise InputError(_not_kept(step, folders) + cure)
    return Checkpoint(config, step, folders[step])


def _from_run_file(run_file: Path, wanted: Wanted) -> Checkpoint:
    """The log may be lost, or gone with a deployed run's namespace, so this looks for checkpoints."""
    from tunix_trainer.checkpoints import model_of_checkpoints

    config = load_run_file(run_file)
    folder, may_be_shared = bucket_folder(config), False
    if (
        not folder or folder == config.checkpoint_dir
    ):  # Under `deploy.bucket`, each run has a folder.
        config = load_run_file(run_file, still_in_force(config.run_dir, run_file, []))
        folder, may_be_shared = config.checkpoint_dir, not owns_checkpoint_dir(config)
        if (may_be_shared or wanted is not None) and recorded_settings(config.run_dir):
            return _from_log(config.run_dir, wanted)
    if wanted == "best":
        raise InputError(
            f"--step best: the scores are in the run's log, which is not in {config.run_dir}. "
            "Give the step's number."
        )
    chosen, *others = _newest_of_each_trainer(folder, wanted)
    if may_be_shared and others:
        found = "".join(f"\n  {trainer}/{step}" for step, trainer in [chosen, *others])
        _warn(
            f"several trainers have written to {folder}, and no log says which were this run's. The "
            f"first is used:{found}\nFor another, copy its trainer's folder into an empty one, and "
            "name that as train.checkpoint_dir."
        )
    keys = keys_of(config) | {"model": model_of_checkpoints(folder, config.model)}
    return Checkpoint(keys, *chosen)


def _newest_of_each_trainer(folder: str, step: int | None) -> list[tuple[int, str]]:
    """Newest first, and only of this step if one is given: each one's step and parent folder."""
    from tunix_trainer.checkpoints import complete_checkpoints

    found = complete_checkpoints(folder)
    latest = {trainer: saved for saved, trainer in found if step in (None, saved)}
    if step is not None and not latest:
        raise InputError(_not_kept(step, {saved for saved, _ in found}))
    return sorted(((saved, trainer) for trainer, saved in latest.items()), reverse=True)


def _not_kept(step: int, kept: Collection[int]) -> str:
    choices = ", ".join(map(str, sorted(kept)))
    return f"--step: step {step} has no checkpoint. Choose from {choices}."


def _warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr)
