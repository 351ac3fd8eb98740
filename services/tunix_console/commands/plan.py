"""tunixctl plan"""

import json
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tunix_console.commands import Overrides, RunFile

if TYPE_CHECKING:
    from tunix_trainer.planning.plan import MemoryPlan


def plan(
    run_file: RunFile,
    tpu: Annotated[
        str, typer.Option(metavar="SLICE", help="Such as v5e-8, v6e-16, v5p-32 or tpu7x-8.")
    ],
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Compile the train step for a TPU slice, without one, and say whether it fits.

    The exit status is 1 if it does not.
    """
    from tunix_common.config import load_run_file
    from tunix_common.models.config import read_model_config
    from tunix_common.models.hub import model_folder
    from tunix_common.models.mesh import trainer_mesh
    from tunix_common.models.slices import find_slice

    config, chosen = load_run_file(run_file, overrides or []), find_slice(tpu)
    model = read_model_config(model_folder(config.model))
    trainer_mesh(config, model, chosen.chips * chosen.chip.devices)
    print(f"Compiling for {chosen.name}. A large model takes a few minutes.", file=sys.stderr)

    from tunix_trainer.planning.plan import advise, make_plan

    made = make_plan(config, model, chosen)
    report = _report(made, [] if made.fits else list(advise(made, config, model)))
    print(json.dumps(report) if as_json else _describe(report))
    raise typer.Exit(0 if made.fits else 1)


def _report(made: "MemoryPlan", advice: list[str]) -> dict[str, Any]:
    chip = made.tpu.chip
    parts = made.held | {"working memory": made.working}
    return {
        "slice": made.tpu.name,
        "chips": made.tpu.chips,
        "mesh": made.mesh._asdict(),
        "parameters": made.parameters,
        "precision": made.precision,
        "rows": made.rows,
        "row_tokens": made.length,
        "parts_gib": {name: size * chip.devices for name, size in parts.items()},
        "needed_gib": made.total * chip.devices,
        "available_gib": chip.device_gib * chip.devices,
        "fits": made.fits,
        "advice": advice,
    }


def _describe(report: dict[str, Any]) -> str:
    mesh = ", ".join(f"{axis} {size}" for axis, size in report["mesh"].items())
    sizes = report["parts_gib"] | {"in all": report["needed_gib"]}
    sizes["available"] = report["available_gib"]
    return "\n".join(
        [
            f"Model:        {report['parameters'] / 1e9:.2f} billion parameters, "
            f"computed in {report['precision']}",
            f"Mesh:         {mesh}",
            f"Micro-batch:  {report['rows']} x {report['row_tokens']:,} tokens",
            "",
            "GiB on each chip",
            *(f"  {name:<20}{size:7.2f}" for name, size in sizes.items()),
            "",
            f"It fits {report['slice']}."
            if report["fits"]
            else f"It does not fit {report['slice']}. Try one or more of these:",
            *(f"  - {line}" for line in report["advice"]),
        ]
    )
