"""Writes run files for the tiny model, and runs tunixctl on them as a user would."""

import json
import subprocess
import sys
from pathlib import Path

import yaml

from tunix_common.config import load_run_file

ENVIRONMENTS = Path(__file__).with_name("environments.py")
TUNIXCTL = [sys.executable, "-m", "tunix_console"]


def write_run_file(folder, model, *, environment=None, tasks=64, eval_tasks=0, **sections):
    """A run of the Echo task. `environment` and `sections` are merged over its keys."""
    folder.mkdir(parents=True, exist_ok=True)
    entry = {"name": "echo", "class": f"{ENVIRONMENTS}:Echo"}
    for key, count in [("tasks", tasks), ("eval_tasks", eval_tasks)]:
        if count:
            entry[key] = f"{key}.jsonl"
            (folder / entry[key]).write_text("".join(f'{{"id": {n}}}\n' for n in range(count)))
    keys = {
        "model": str(model),
        "run_dir": "run",
        "environments": [entry | (environment or {})],
        "rollout": {"group_size": 8, "max_turn_tokens": 1, "max_episode_tokens": 128},
        "pipeline": {"groups_per_step": 8, "max_staleness": 1},
        "train": {"learning_rate": 2e-3, "steps": 3},
    }
    for name, section in sections.items():
        keys[name] = keys.get(name, {}) | section if isinstance(section, dict) else section
    (folder / "run.yaml").write_text(yaml.safe_dump(keys))
    return folder / "run.yaml"


def make_config(folder, model, **changes):
    return load_run_file(write_run_file(folder, model, **changes))


def tunixctl(*arguments, status=0, **options):
    """Runs the command to its end, and checks its exit status unless `status` is None."""
    command = [*TUNIXCTL, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert status in (None, result.returncode), result.stdout + result.stderr
    return result


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def stored_episodes(run_dir):
    return [
        json.loads(line) for line in tunixctl("episodes", run_dir, "--json").stdout.splitlines()
    ]
