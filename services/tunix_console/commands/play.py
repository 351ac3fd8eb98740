"""tunixctl play"""

import contextlib
import importlib
import sys
from typing import Annotated

import typer

from tunix_common.errors import InputError
from tunix_console.commands import Overrides, RunFile
from tunix_console.commands.episodes import Split


def play(
    run_file: RunFile,
    overrides: Overrides = None,
    name: Annotated[
        str | None, typer.Option(help="The environment to play. By default, the first.")
    ] = None,
    split: Annotated[Split, typer.Option(help="Which tasks to choose from.")] = Split.train,
    task: Annotated[int, typer.Option(min=1, help="The task's place in its file, from 1.")] = 1,
    seed: Annotated[int, typer.Option(min=0, max=2**31 - 1, help="The environment's seed.")] = 0,
) -> None:
    """Play one episode, typing the model's part. No model is loaded."""
    from tunix_broker.tasks.inputs import open_source
    from tunix_common.config import load_run_file
    from tunix_common.protos.environment_pb2 import Reset
    from tunix_console.debug.play import play_episode
    from tunix_console.local.preflight import check_code, check_prompt
    from tunix_console.views.transcripts import plain_console

    config = load_run_file(run_file, overrides or [])
    names = [environment.name for environment in config.environments if environment.is_played]
    if not names:
        raise InputError(f"{run_file} has only demonstrations, and no environment to play.")
    if name is not None and name not in names:
        raise InputError(f"--name: {run_file} has no `{name}`. Choose from {', '.join(names)}.")
    environment = config.environment(name or names[0])
    if split == Split.eval and not environment.eval_tasks:
        raise InputError(f"--split: `{environment.name}` has no `eval_tasks`.")
    key = "tasks" if split == Split.train and environment.tasks else "eval_tasks"
    if not getattr(environment, key):
        raise InputError(f"`{environment.name}` has no `tasks` or `eval_tasks` to play.")
    check_code(environment)
    tasks = open_source(config, environment, key)
    if task > len(tasks):
        raise InputError(f"--task: `{environment.name}` has only {len(tasks)} such tasks.")
    check_prompt(environment, key, tasks[task - 1], task)
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # Gives `input` line editing.
    reset = Reset(environment=environment.name, task_json=tasks[task - 1], seed=seed)
    play_episode(config, environment, reset, plain_console())
