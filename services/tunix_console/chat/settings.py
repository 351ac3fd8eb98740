"""Works out, from what the user has named, which weights to load and with which settings."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tunix_broker.store.database import DATABASE_FILE
from tunix_broker.store.resuming import keys_of, recorded_settings
from tunix_common.config import RunConfig, load_run_file
from tunix_common.config.load import check_keys, run_dir_of
from tunix_common.errors import InputError
from tunix_common.models.config import context_length
from tunix_common.models.hub import model_folder, read_config
from tunix_console.local.checkpoints import Checkpoint, find_checkpoint
from tunix_console.local.overrides import project_of, still_in_force

# The rest of a run file is about training, or about the machines that the run had.
_KEPT = ("model", "run_dir", "seed", "precision", "environments", "rollout", "eval")
_CONTEXT_TOKENS, _REPLY_TOKENS = 4096, 1024


def names_a_run(target: str) -> bool:
    """Whether it is a run's file or folder, as opposed to a model."""
    path = Path(target)
    return path.is_file() or path.suffix in (".yaml", ".yml") or (path / DATABASE_FILE).exists()


def run_settings(
    run: Path, overrides: Sequence[str], step: str | None = None
) -> tuple[RunConfig, Checkpoint | None]:
    """The override `model=` puts that model in place of the run's checkpoint."""
    if run.is_dir():
        keys, folder = recorded_settings(run), project_of(run) or Path.cwd()
    else:
        earlier = still_in_force(run_dir_of(run, []), run, overrides)
        keys, folder = keys_of(load_run_file(run, earlier)), run.absolute().parent
    keys = {name: keys[name] for name in _KEPT if name in keys} | {"train": {"steps": 0}}
    checkpoint = None
    if not any(override.startswith("model=") for override in overrides):
        checkpoint = find_checkpoint(run, step)
        keys["model"] = checkpoint.settings["model"]
        keys["train"]["lora"] = checkpoint.settings["train"].get("lora")
    return check_keys(keys, str(run), folder, overrides), checkpoint


def model_settings(model: str, overrides: Sequence[str]) -> RunConfig:
    """A run file for a bare model. Its one environment is never played."""
    if Path(model).is_dir() and not Path(model, "config.json").is_file():
        raise InputError(f"{model} has neither a run's {DATABASE_FILE} nor a model's config.json.")
    unplayed = {
        "name": "chat",
        "class": "tunix_common.environments:TaskEnvironment",
        "tasks": "none",
    }
    keys: dict[str, Any] = {"model": model, "run_dir": ".", "environments": [unplayed]}
    keys["train"] = {"steps": 0}
    folder = model_folder(check_keys(keys, "chat", Path.cwd(), []).model)
    context = min(context_length(read_config(folder)) or _CONTEXT_TOKENS, _CONTEXT_TOKENS)
    keys["rollout"] = {"max_episode_tokens": context, "max_turn_tokens": _REPLY_TOKENS}
    return check_keys(keys, "chat", Path.cwd(), overrides)
