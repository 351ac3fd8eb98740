"""Which keys of the run file may change during a run.

A key under `train` that is not listed here may not change, so a newly added key is frozen by default.
"""

from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

Keys = Mapping[str, Any]
"""A run file as JSON, with its defaults filled in."""

OPERATIONAL = {
    "train.steps",
    "train.epochs",
    "train.checkpoint_every",
    "train.checkpoint_seconds",
    "train.keep_checkpoints",
    "train.keep_best",
    "train.checkpoint_dir",
    "train.buckets",
    "train.mesh",
    "train.remat",
    "train.libtpu_flags",
    "train.hosts",
    "train.teacher_replicas",
    "train.filter_patience",
}
"""These say when and where steps are computed, not what they compute."""

TUNABLE = {
    "train.learning_rate",
    "train.min_learning_rate",
    "train.critic_learning_rate",
    "train.schedule",
    "train.warmup_steps",
    "train.decay_steps",
    "train.max_grad_norm",
}
"""These change what a step computes, but suit any checkpoint and any stored episode."""


def recipe(keys: Keys) -> dict[str, Any]:
    """The settings that decide which weights the logged steps produce, by dotted key."""
    chosen = {f"train.{name}": value for name, value in keys["train"].items()}
    chosen |= {"seed": keys["seed"], "rollout.temperature": keys["rollout"]["temperature"]}
    return {key: _portable(value) for key, value in chosen.items() if key not in OPERATIONAL}


def differences(old: Keys, new: Keys) -> list[str]:
    """The keys whose values differ between two recipes.

    A key that only one of them has, such as one added by a later release, does not count.
    """
    return [key for key in old if key in new and old[key] != new[key]]


def changed_settings(old: Any, new: Any, key: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each dotted key that differs between two run files, with its old and its new value."""
    if key == "environments":
        old, new = ({e["name"]: e for e in environments} for environments in (old, new))
        if list(old) != list(new):
            yield key, list(old), list(new)
    if isinstance(old, dict) and isinstance(new, dict):
        # Elsewhere, a key that only one has was added by a release or is a whole environment.
        names = old | new if "args" in key else [name for name in new if name in old]
        for name in names:
            yield from changed_settings(old.get(name), new.get(name), f"{key}.{name}".lstrip("."))
    elif old != new:
        yield key, old, new


def _portable(value: Any) -> Any:
    """Reduces absolute paths to file names, so that moving a project is not a change."""
    if isinstance(value, dict):
        return {name: _portable(inner) for name, inner in value.items()}
    is_path = isinstance(value, str) and PurePath(value).is_absolute()
    return PurePath(value).name if is_path else value
