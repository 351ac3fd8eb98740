"""tunixctl train and tunixctl eval"""

import contextlib
import json
import os
import shlex
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tunix_common.errors import InputError
from tunix_common.terminal import print_error
from tunix_console.commands import Overrides, RunFile, Step

if TYPE_CHECKING:
    from tunix_common.config import RunConfig


def train(
    run_file: RunFile,
    overrides: Overrides = None,
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Start again, and keep the old run as RUN_DIR.1.")
    ] = False,
) -> None:
    """Run all services on this machine. Run it again to resume."""
    config, published_before = _run(run_file, overrides or [], fresh)
    _summarize(config.run_dir, published_before)


def evaluate(
    run_file: Annotated[
        Path,
        typer.Argument(
            metavar="RUN.yaml",
            help="A run file, to score its `model`. Or a run folder, to score a checkpoint.",
        ),
    ],
    overrides: Overrides = None,
    step: Step = None,
) -> None:
    """Score a model on the held-out tasks, or the one that `eval.api.url` and `.model` name."""
    from tunix_common.config import load_run_file
    from tunix_common.models.hub import STARTING_MODEL
    from tunix_console.local.checkpoints import find_checkpoint

    overrides = [*(overrides or []), "train.steps=0"]
    with _settings_of(run_file) as file:
        config = load_run_file(file, overrides)
        if not any(environment.eval_tasks for environment in config.environments):
            raise InputError(
                f"{run_file}: no environment has `eval_tasks`, so there is nothing to score."
            )
        run_dir = run_file.resolve() if run_file.is_dir() else config.run_dir
        has_model = config.eval.api or any(o.startswith("model=") for o in overrides)
        if step is not None and has_model:
            raise InputError("--step chooses a checkpoint to score, so name no other model.")
        if step is not None or (run_file.is_dir() and not has_model):
            step = str(find_checkpoint(run_dir, step).step)
            overrides.append(_path_override("model", run_dir))
            print(f"Scoring the weights of step {step}")
        # A run folder of its own, so that the training run's record stays as it is.
        folder = run_dir / "evals" / time.strftime("%Y%m%d-%H%M%S")
        try:
            _run(file, [*overrides, _path_override("run_dir", folder)], model_step=step)
        finally:  # An evaluation is never resumed, so it need not keep its copy of a run's model.
            shutil.rmtree(folder / STARTING_MODEL, ignore_errors=True)
    print(f"To read the episodes: tunixctl episodes {shlex.quote(str(folder))}")


def _path_override(key: str, path: Path) -> str:
    return f"{key}={json.dumps(str(path), ensure_ascii=False)}"


@contextlib.contextmanager
def _settings_of(run: Path) -> Iterator[Path]:
    """A run file. For a run folder it has the recorded settings, and lies beside the run's code."""
    from tunix_broker.store.run_store import RunStore
    from tunix_common.config.load import temporary_run_file
    from tunix_console.local.overrides import project_of

    if not run.is_dir():
        yield run
        return
    with contextlib.closing(RunStore(run)) as store:
        text = json.dumps(store.config(), ensure_ascii=False)
    project = project_of(run)
    folder = project if project and project.is_dir() else Path.cwd()
    with temporary_run_file(text, folder, name=str(run)) as path:
        yield path


def _run(
    run_file: Path, overrides: list[str], fresh: bool = False, model_step: str | None = None
) -> tuple["RunConfig", int]:
    """Returns the run's settings, and the step that it had published before this start.

    If `model` is an earlier run's folder, `model_step` chooses among its checkpoints.
    """
    from tunix_broker.store.resuming import check_resumable, pinned_model
    from tunix_common.config import load_run_file
    from tunix_common.models.hub import pinned
    from tunix_console.local import earlier_run, run_folder
    from tunix_console.local.accelerators import check_usable, find_machine
    from tunix_console.local.devices import choose_devices
    from tunix_console.local.launcher import RunFailed, launch
    from tunix_console.local.overrides import remember
    from tunix_console.local.preflight import preflight
    from tunix_console.views.progress import Progress
    from tunix_console.views.transcripts import plain_console

    console = plain_console()
    if not fresh:
        overrides = [*_earlier_overrides(run_file, overrides, console.print), *overrides]
    config = load_run_file(run_file, overrides)
    if earlier := earlier_run.run_to_copy(config, fresh):
        model = earlier_run.base_model(earlier)
    else:
        model = pinned(config.model) if fresh else pinned_model(config)
    pin = [f"model={model}"] if model != config.model else []  # The log remembers this one.
    config = config.model_copy(update={"model": model})
    machine = find_machine()
    if not config.eval.api:
        check_usable(machine)
    layout = choose_devices(config, machine)
    with _variables_set(layout.others):  # It imports the user's code, which may import JAX.
        tasks = preflight(config, console.print)
    console.print(f"Devices: {layout.summary}")
    if fresh and (old := run_folder.set_aside(config, run_file)):
        console.print(f"The old run is now {old}")
    with run_folder.sole_use(config.run_dir):
        if earlier:  # From here on, the run file itself leads to the copy.
            copy = earlier_run.copy_model(earlier, config.run_dir, console.print, model_step)
            config, pin = config.model_copy(update={"model": copy}), []
        check_resumable(config)
        published = run_folder.published_step(config.run_dir)
        progress = Progress(config, console)
        run_folder.check_checkpoints(config, progress.warn)
        run_folder.report_settings(config, console.print)
        remember(config, run_file, overrides)
    run_folder.report_changes(config, run_file, tasks, progress.warn)
    try:
        with progress.spinner:
            launch(config, run_file, [*overrides, *pin], progress, layout)
    except RunFailed as failure:
        print_error(failure)
        raise typer.Exit(1) from None
    except KeyboardInterrupt:
        how = ", without --fresh," if fresh else ""
        print(f"Stopped. Run the same command again{how} to resume.", file=sys.stderr)
        raise typer.Exit(130) from None
    return config, published


@contextlib.contextmanager
def _variables_set(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


def _earlier_overrides(run_file: Path, given: list[str], say: Callable[[str], None]) -> list[str]:
    from tunix_common.config.load import run_dir_of
    from tunix_console.local.overrides import still_in_force

    earlier = still_in_force(run_dir_of(run_file, given), run_file, given)
    if earlier:
        say(f"Still in force from an earlier start: {shlex.join(earlier)}")
    return earlier


def _summarize(run_dir: Path, published_before: int) -> None:
    from tunix_broker.metrics.troubles import count_troubles
    from tunix_broker.store.episodes import read_episodes
    from tunix_broker.store.run_store import RunStore
    from tunix_broker.store.span_store import read_note
    from tunix_console.views.progress import describe_score, describe_troubles
    from tunix_console.views.transcripts import plain_console, show_episode

    console = plain_console()
    console.print()
    with contextlib.closing(RunStore(run_dir)) as store:
        trained = store.published() > published_before
        scores = [json.loads(line) for _, line in store.reports.lines_after("evaluations", -1)]
        # The very last to end is likelier than others to have gone wrong, so show a middling one.
        episodes = read_episodes(store, step=store.published() or None, last=100)
        graded = [e for e in episodes if e["reward"] is not None]
        if graded:
            show_episode(console, sorted(graded, key=lambda e: e["reward"])[len(graded) // 2])
        for line in describe_troubles(count_troubles(store.reports.troubled_since(0))):
            console.print(line)
        if problem := (read_note(store, "situation") or {}).get("archive_problem"):
            console.print(f"warning: {problem}", style="yellow")
        checkpoint = store.last_checkpoint()
    if published_before and not trained:
        console.print(
            f"Nothing was trained: the run had already finished, at step {published_before}. To go "
            "on, raise train.steps or train.epochs. To start again, add --fresh."
        )
    for score in scores[:1] + scores[1:][-1:]:
        when = f"after step {score['step']}" if score["step"] else "before training"
        console.print(f"Held-out score {when}: {describe_score(score)}")
    if checkpoint:
        console.print(f"The checkpoint of step {checkpoint[0]} is in {checkpoint[1]}")
        console.print(
            f"For a Hugging Face model folder: tunixctl export {shlex.quote(str(run_dir))} FOLDER"
        )
