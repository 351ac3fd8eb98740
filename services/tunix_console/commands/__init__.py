"""One module for each of tunixctl's commands, and the arguments that they share."""

from pathlib import Path
from typing import Annotated

import typer

RunFile = Annotated[Path, typer.Argument(metavar="RUN.yaml", help="The run file.")]
RunDir = Annotated[Path, typer.Argument(metavar="RUN_DIR", help="A run folder.")]
RunDirOrAddress = Annotated[
    str,
    typer.Argument(metavar="RUN_DIR_OR_ADDRESS", help="A run folder, or its broker's host:port."),
]
OtherRuns = Annotated[
    list[str] | None,
    typer.Argument(metavar="OTHER_RUN", help="More of those, to compare with it."),
]
Step = Annotated[
    str | None,
    typer.Option(
        metavar="N|best",
        help="The step, or the one with the best held-out reward. By default, the last.",
    ),
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="KEY=VALUE", help="Changes to the run file, such as train.steps=20."),
]
