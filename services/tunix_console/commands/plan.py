"""tunixctl plan"""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from tunix_common.errors import InputError
from tunix_console.commands import Overrides, RunFile


def plan(
    run_file: RunFile,
    tpu: Annotated[
        str, typer.Option(metavar="SLICE", help="Such as v5e-8, v6e-16, v5p-32 or tpu7x-8.")
    ],
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    hlo: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Write the partitioned program of one micro-batch at the longest row.",
        ),
    ] = None,
) -> None:
    """Count the train step's work on a TPU slice, without one, and model its time and memory.

    With the `tpu` extra it also compiles the step, and says whether it fits.
    The exit status is 1 if it does not.
    """
    from tunix_common.config import load_run_file
    from tunix_common.models.config import read_model_config
    from tunix_common.models.hub import model_folder
    from tunix_common.models.slices import find_slice
    from tunix_console.deploy.sizing import check_fit
    from tunix_console.local.earlier_run import with_base_model

    config, chosen = with_base_model(load_run_file(run_file, overrides or [])), find_slice(tpu)
    model = read_model_config(model_folder(config.model))
    check_fit(config, model, chosen)

    from tunix_console.views.plan import describe_plan
    from tunix_trainer.planning.absent_devices import has_tpu_compiler
    from tunix_trainer.planning.report import Planner

    planner = Planner(config, model, chosen)
    if hlo:
        _write(hlo, planner.hlo)
    if has_tpu_compiler():
        print(f"Compiling for {chosen.name}. Each bucket may take a few minutes.", file=sys.stderr)
    report = planner.report()
    print(json.dumps(report) if as_json else describe_plan(report))
    raise typer.Exit(1 if report["fits"] is False else 0)


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"--hlo: {path} cannot be written: {error.strerror}.") from error
