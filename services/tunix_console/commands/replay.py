"""tunixctl replay"""

import contextlib
from pathlib import Path
from typing import Annotated

import typer

from tunix_common.errors import InputError
from tunix_console.commands import RunDir


def replay(
    run_dir: RunDir,
    start: Annotated[
        int | None,
        typer.Option(
            "--from",
            metavar="STEP",
            help="The checkpoint to start from, or 0 for the model. By default, the oldest kept.",
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Write the result as a Hugging Face model folder."),
    ] = None,
) -> None:
    """Compute the weights again from the log, and compare them with the checkpoints."""
    from tunix_console.debug.replay import Replay, ReplayStore

    if output and output.exists() and (output.is_file() or any(output.iterdir())):
        raise InputError(f"{output} is not an empty folder. Choose another.")
    gaps = []
    with contextlib.closing(ReplayStore(run_dir)) as store:
        run = Replay(store, start)
        origin = f"the checkpoint of step {run.start}" if run.start else "the model"
        print(f"Replaying from {origin} to step {run.end}", flush=True)
        for step, gap in run.compare():
            verdict = f"differ by up to {gap:.1e} from" if gap else "equal, bit for bit, those of"
            print(f"After step {step}, the weights {verdict} the checkpoint", flush=True)
            gaps.append(gap)
        if not gaps:
            print("None of these steps has a checkpoint to compare with.")
        if output:
            run.export(output)
            print(f"The model after step {run.end} is in {output}")
    if any(gaps):
        raise typer.Exit(1)
