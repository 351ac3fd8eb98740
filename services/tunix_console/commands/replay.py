"""tunixctl replay"""

import contextlib
from pathlib import Path
from typing import Annotated

import typer

from tunix_common.errors import InputError
from tunix_console.commands import RunDir, Step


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
    step: Step = None,
) -> None:
    """Compute the weights again from the log, and compare them with the checkpoints."""
    from tunix_console.debug.replay import Replay, ReplayStore
    from tunix_console.local.checkpoints import best_step, parse_step
    from tunix_console.views.model_card import write_model_card

    if output and output.exists() and (output.is_file() or any(output.iterdir())):
        raise InputError(f"{output} is not an empty folder. Choose another.")
    gaps = []
    with contextlib.closing(ReplayStore(run_dir)) as store:
        end = parse_step(step)
        if end == "best":  # Any step can be computed again, so it need not have a checkpoint.
            end = best_step(store, range(1, store.published() + 1))
        run = Replay(store, start, end)
        origin = f"the checkpoint of step {run.start}" if run.start else "the model"
        print(f"Replaying from {origin} to step {run.end}", flush=True)
        for saved, gap in run.compare():
            verdict = f"differ by up to {gap:.1e} from" if gap else "equal, bit for bit, those of"
            print(f"After step {saved}, the weights {verdict} the checkpoint", flush=True)
            gaps.append(gap)
        if not gaps:
            print("None of these steps has a checkpoint to compare with.")
        if output:
            run.export(output)
            write_model_card(output, store.config_at(run.end), run.end, run_dir)
            print(f"The model after step {run.end} is in {output}")
    if any(gaps):
        raise typer.Exit(1)
