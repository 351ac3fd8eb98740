"""tunixctl's commands. Each imports what it needs when it runs, so that the others start quickly."""

import os
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from tunix_common.errors import EXIT_BAD_INPUT, InputError
from tunix_common.terminal import print_error, print_traceback
from tunix_console.commands import (
    chat,
    check_env,
    dashboard,
    doctor,
    episodes,
    export,
    init,
    manifests,
    plan,
    play,
    profile,
    replay,
    serve,
    status,
    trace,
    train,
)

app = typer.Typer(
    help="Train tool-using language models by reinforcement learning.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
# By the heading under which `--help` lists them: each command, and an example of its arguments.
_COMMANDS: dict[str, list[tuple[Callable[..., None], str]]] = {
    "Start and train": [
        (init.init, "init my-project"),
        (play.play, "play run.yaml --task 3"),
        (train.train, "train run.yaml train.steps=20 train.learning_rate=1e-5"),
        (train.evaluate, "eval runs/first --step best"),
    ],
    "Watch a run": [
        (status.status, "status runs/first --watch"),
        (dashboard.dashboard, "dashboard runs/first"),
        (episodes.episodes, "episodes runs/first --split eval --last 3"),
        (trace.trace, "trace runs/first run.pftrace"),
        (profile.profile, "profile runs/first --service sampler"),
    ],
    "Use the result": [
        (chat.chat, "chat runs/first --step best"),
        (export.export, "export runs/first my-model --step best --dtype bfloat16"),
        (replay.replay, "replay runs/first --from 0 --step 5 --output model-5"),
    ],
    "Scale up": [
        (plan.plan, "plan run.yaml --tpu v6e-16"),
        (doctor.doctor, "doctor run.yaml"),
        (manifests.manifests, "manifests run.yaml | kubectl apply -f -"),
        (serve.serve, "serve sampler run.yaml --listen 0.0.0.0:7402"),
        (check_env.check_env, "check-env localhost:7500"),
    ],
}
for _heading, _commands in _COMMANDS.items():
    for _function, _example in _commands:
        _name, _epilog = _example.split()[0], f"Example: tunixctl {_example}"
        app.command(_name, epilog=_epilog, rich_help_panel=_heading)(_function)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"tunixctl {version('tunix-platform')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version and exit."
        ),
    ] = False,
) -> None:
    """Declares the options that go before a command."""


def main() -> None:
    # gRPC's own log lines would end up in the output of an environment's subprocesses.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    # We use only its tokenizers, so its notice that torch is missing would mislead.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        app()
    except InputError as error:
        print_error(error)
        sys.exit(EXIT_BAD_INPUT)
    except Exception as error:
        print_traceback(error)
        sys.exit(1)
