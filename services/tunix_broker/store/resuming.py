"""Records each version of the run file, and refuses to resume where that would do harm.

A new version governs the steps after the last checkpoint, because those are the ones that the next
trainer computes.
"""

import contextlib
import json
import math
import sqlite3
from pathlib import Path
from typing import Any

import xxhash

from tunix_broker.store.database import DATABASE_FILE, NoRun, Unreadable
from tunix_broker.store.journals import METRICS_FILE, last_journaled_step
from tunix_broker.store.run_store import RunStore
from tunix_common.config import RunConfig
from tunix_common.config.changes import TUNABLE, Keys, differences, recipe
from tunix_common.errors import InputError
from tunix_common.models.hub import is_unpinned, pinned, split_commit

_SAMPLE_BYTES = 2**20


def keys_of(config: RunConfig) -> dict[str, Any]:
    return config.model_dump(mode="json", by_alias=True, exclude={"network"})


def recorded_settings(run_dir: Path) -> dict[str, Any]:
    """The run file of the last start. Empty if there is no run, or its log cannot be read."""
    with (
        contextlib.suppress(InputError, sqlite3.DatabaseError),
        contextlib.closing(RunStore(run_dir)) as store,
    ):
        return store.config() or {}
    return {}


def pinned_model(config: RunConfig) -> str:
    """The run's model. A name on the Hub gets the commit that the run began with."""
    if config.eval.api:  # It is not used, so the Hub is not asked.
        return config.model
    recorded = str(recorded_settings(config.run_dir).get("model"))
    is_recorded = is_unpinned(config.model) and recorded.startswith(f"{config.model}@")
    return recorded if is_recorded else pinned(config.model)


def record_config(store: RunStore, config: RunConfig) -> None:
    _check_changes(store, config)
    keys, model = keys_of(config), _fingerprint(config.model)
    if (keys, model) != (store.config(), store.model_fingerprint()):
        store.add_config(keys, model, first_step=store.saved_step() + 1)


def check_resumable(config: RunConfig) -> None:
    """Refuses a log that has lost steps, or a run file that it rules out. It changes no file."""
    try:
        with contextlib.closing(RunStore(config.run_dir)) as store:
            _check_complete(config, store.published(), closed=store.open_step() - 1)
            _check_changes(store, config)
    except NoRun:
        _check_complete(config, published=0, closed=0)
    except (Unreadable, sqlite3.DatabaseError) as error:
        problem = f"{config.run_dir / DATABASE_FILE} cannot be read: {error.__cause__ or error}."
        raise InputError(_explain_loss(config, problem)) from error


def why_not_again(store: RunStore, config: RunConfig, version: int) -> str | None:
    """Says why a trainer that starts from this version could not take the logged steps again."""
    cure = f"Put the last checkpoint back in {config.checkpoint_dir}."
    if version < (gone := store.retention.last_step_gone()):
        if not store.retention.last_step_dropped():
            cure += (
                " Or compute the model from the archive: tunixctl replay RUN_DIR --output FOLDER"
            )
        return (
            f"The trainer starts from version {version}, but the episodes up to step {gone} have "
            f"left the run folder, under episodes.keep_steps. {cure}"
        )
    starts = store.config_changes(after=version)
    if starts or version < store.saved_step():
        current = recipe(keys_of(config))
        recipes = [recipe(store.config_at(step)) for step in {version + 1, *starts}]
        if keys := sorted({key for then in recipes for key in differences(then, current)}):
            return (
                f"The trainer starts from version {version}, but some of the steps since were "
                f"taken with another {' and '.join(keys)}. {cure}"
            )
    return None


def owns_checkpoint_dir(config: RunConfig) -> bool:
    """Whether the checkpoints are inside the run folder, where no other run can have any."""
    folder = config.checkpoint_dir
    return "://" not in folder and Path(folder).resolve().is_relative_to(config.run_dir)


def checkpoints_on_disk(config: RunConfig) -> list[Path]:
    """Those inside the run folder, logged or not. Each is named for its step."""
    paths = Path(config.checkpoint_dir).glob("*/*") if owns_checkpoint_dir(config) else []
    return [path for path in paths if path.name.isdecimal()]


def _check_complete(config: RunConfig, published: int, closed: int) -> None:
    """A step's line and its checkpoint are written after the log has it, so neither can be ahead."""
    ahead = {
        path: int(path.name) for path in checkpoints_on_disk(config) if int(path.name) > closed
    }
    if (journaled := last_journaled_step(config.run_dir)) > published:
        ahead[config.run_dir / METRICS_FILE] = journaled
    if not ahead:
        return
    holds = f"ends at step {published}" if published else "is missing or empty"
    message = _explain_loss(
        config,
        f"The run in {config.run_dir} reached step {max(ahead.values())}, but its log {holds}.",
    )
    if published:
        paths = ", ".join(str(path.relative_to(config.run_dir)) for path in sorted(ahead))
        message += f"\n  To go on from step {published}, move these out of the run folder: {paths}"
    raise InputError(message)


def _explain_loss(config: RunConfig, problem: str) -> str:
    return (
        f"{problem} Nothing has been changed.\n"
        f"  To resume, put back {DATABASE_FILE}, with {DATABASE_FILE}-wal if there was one.\n"
        f"  To recover the model from the newest checkpoint in {config.checkpoint_dir}: "
        "tunixctl export RUN.yaml FOLDER\n"
        "  To start again, add --fresh, which keeps this folder under another name."
    )


def _check_changes(store: RunStore, config: RunConfig) -> None:
    old = store.config()
    if old is None or not store.has_graded_episode():
        return
    new = keys_of(config)
    before, after = recipe(old), recipe(new)
    problems = [
        f"{key} was {json.dumps(before[key])} and is now {json.dumps(after[key])}. It cannot "
        "change during a run."
        for key in differences(before, after)
        if key not in TUNABLE
    ]
    # Release 0.1.0 recorded a name on the Hub without its commit.
    if store.model_fingerprint() not in (_fingerprint(config.model), split_commit(config.model)[0]):
        problems.append(
            f"model: {config.model} does not hold the model that the run began with, "
            f"from {old['model']}."
        )
    if config.rollout.max_episode_tokens < (longest := old["rollout"]["max_episode_tokens"]):
        problems.append(
            f"rollout.max_episode_tokens cannot fall below {longest}: stored episodes may be "
            "that long."
        )
    not_in_a_step = store.due_steps()
    if not_in_a_step or store.groups_in(store.published() + 1):
        # The step by which every group that has started can have trained.
        places = len(store.groups_in(store.open_step())) + len(not_in_a_step)
        drained = store.open_step() - 1 + math.ceil(places / old["pipeline"]["groups_per_step"])
        problems += _tightened(old["pipeline"], new["pipeline"], drained)
    if problems:
        lines = "".join(f"\n  {problem}" for problem in problems)
        raise InputError(
            f"The run in {config.run_dir} cannot go on with this run file:{lines}\n"
            "Undo the change, or start a new run with --fresh or another run_dir."
        )


def _tightened(old: Keys, new: Keys, drained: int) -> list[str]:
    """The groups under way were admitted under the old bounds, and might break tighter ones."""
    tighter = {key: new[key] < old[key] for key in ("groups_per_step", "max_staleness")}
    tighter["stragglers"] = (old["stragglers"], new["stragglers"]) == ("allow", "wait")
    return [
        f"pipeline.{key} can go from {old[key]} to {new[key]} only when no group is under way. "
        f"First finish those groups: resume with pipeline.{key}={old[key]} train.steps={drained}. "
        "Then resume with the new value and a higher train.steps."
        for key in tighter
        if tighter[key]
    ]


def _fingerprint(model: str) -> str:
    """A hub name as it is. For a folder, a hash that survives a move and is quick at any size."""
    folder = Path(model)
    if not folder.is_absolute():
        return model
    digest = xxhash.xxh3_64()
    for path in sorted([*folder.glob("config.json"), *folder.glob("*.safetensors")]):
        with path.open("rb") as file:
            for quarter in range(4):
                file.seek(path.stat().st_size * quarter // 4)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
