"""tunixctl chat"""

import asyncio
import contextlib
import importlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tunix_common.errors import InputError
from tunix_console.commands import Overrides, Step

if TYPE_CHECKING:
    from tunix_common.config import EnvironmentConfig, RunConfig

# How many whole contexts the KV cache holds.
_CONTEXTS_TO_TALK, _CONTEXTS_TO_SERVE = 2, 8


def chat(
    target: Annotated[
        str,
        typer.Argument(
            metavar="RUN_OR_MODEL",
            help="A run folder or run file, for a checkpoint. Or a model's folder or name.",
        ),
    ],
    overrides: Overrides = None,
    name: Annotated[
        str | None,
        typer.Option(help="The environment whose prompt and tools to use. By default, the first."),
    ] = None,
    task: Annotated[
        int, typer.Option(min=1, help="The task on which the environment starts, from 1.")
    ] = 1,
    listen: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Serve the model in OpenAI's and Anthropic's APIs."),
    ] = None,
    token_file: Annotated[
        Path | None,
        typer.Option(
            help="The tokens that --listen accepts. By default it makes one, for loopback."
        ),
    ] = None,
    step: Step = None,
) -> None:
    """Talk to a trained model, with its run's system prompt and tools, or serve it.

    In the terminal, end a line with a backslash to continue it. Overrides such as
    rollout.max_turn_tokens=500 or eval.temperature=0 change how it replies. With --listen, a
    client's temperature and max_tokens apply, but its top_p does not.
    """
    from tunix_console.chat import settings
    from tunix_console.chat.server import Listening, ModelServer
    from tunix_console.views.transcripts import plain_console

    if token_file and listen is None:
        raise InputError("--token-file is for --listen.")
    listening = None if listen is None else Listening.checked(listen, token_file)
    is_run = settings.names_a_run(target)
    if is_run:
        config, checkpoint = settings.run_settings(Path(target), overrides or [], step)
    else:
        config, checkpoint = settings.model_settings(target, overrides or []), None
    if step is not None and checkpoint is None:
        raise InputError(
            f"--step chooses among a run's checkpoints, and {config.model} is a model."
        )
    names = [environment.name for environment in config.environments]
    if name is not None and not (is_run and name in names):
        choices = f" Choose from {', '.join(names)}." if is_run else ""
        raise InputError(f"--name: {target} has no environment `{name}`.{choices}")
    environment = config.environment(name) if name else max(config.environments, key=_has_tasks)
    limits = config.rollout_of(environment)
    task_json = (
        _task(config, environment, task)
        if is_run and not listening and _has_tasks(environment)
        else None
    )

    from tunix_console.chat.conversation import Conversation
    from tunix_console.chat.model import LocalModel

    console = plain_console()
    loaded = f"the checkpoint {checkpoint.folder}/{checkpoint.step}" if checkpoint else config.model
    console.print(f"Loading {loaded}", style="dim")
    model = LocalModel(config, checkpoint, _CONTEXTS_TO_SERVE if listening else _CONTEXTS_TO_TALK)

    async def main() -> None:
        async with model.running():
            if listening:
                await ModelServer(model, limits, console).serve(listening)
            else:
                await Conversation(model, environment, limits, task_json, console).run()

    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # Gives `input` line editing.
    asyncio.run(main())


def _has_tasks(environment: "EnvironmentConfig") -> bool:
    return bool(environment.tasks or environment.eval_tasks)


def _task(config: "RunConfig", environment: "EnvironmentConfig", place: int) -> str:
    from tunix_broker.tasks.inputs import open_source
    from tunix_console.local.preflight import check_code

    check_code(environment)
    tasks = open_source(config, environment, "tasks" if environment.tasks else "eval_tasks")
    if place > len(tasks):
        raise InputError(f"--task: `{environment.name}` has only {len(tasks)} tasks.")
    return tasks[place - 1]
