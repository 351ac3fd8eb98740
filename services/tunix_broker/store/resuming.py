"""Records each version of the run file, and refuses one that the run so far rules out.

A new version governs the steps after the last checkpoint, because those are the ones that the next
trainer computes.
"""

import contextlib
import json
import math
from pathlib import Path
from typing import Any

import xxhash

from tunix_broker.store.database import NoRun
from tunix_broker.store.run_store import RunStore
from tunix_common.config import RunConfig
from tunix_common.config.changes import TUNABLE, Keys, differences, recipe
from tunix_common.errors import InputError

_SAMPLE_BYTES = 2**20


def keys_of(config: RunConfig) -> dict[str, Any]:
    return config.model_dump(mode="json", by_alias=True, exclude={"network"})


def record_config(store: RunStore, config: RunConfig) -> None:
    _check_changes(store, config)
    keys, model = keys_of(config), _fingerprint(config.model)
    if (keys, model) != (store.config(), store.model_fingerprint()):
        store.add_config(keys, model, first_step=store.saved_step() + 1)


def check_resumable(config: RunConfig) -> None:
    """Refuses a run file that the run in `run_dir` rules out, before the folder is migrated."""
    with contextlib.suppress(NoRun), contextlib.closing(RunStore(config.run_dir)) as store:
        _check_changes(store, config)


def changes_since(store: RunStore, version: int, current: Keys) -> list[str]:
    """The keys in which the `current` recipe differs from that of any step after `version`."""
    starts = store.config_changes(after=version)
    steps = {version + 1, *starts} if starts else set()
    return sorted({key for s in steps for key in differences(recipe(store.config_at(s)), current)})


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
    if _fingerprint(config.model) != store.model_fingerprint():
        problems.append(
            f"model: {config.model} does not hold the model that the run began with, "
            f"from {old['model']}."
        )
    if config.rollout.max_episode_tokens < (longest := old["rollout"]["max_episode_tokens"]):
        problems.append(
            f"rollout.max_episode_tokens cannot fall below {longest}: stored episodes may be "
            "that long."
        )
    not_in_a_step = store.due_steps("running") | store.due_steps("finished")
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
