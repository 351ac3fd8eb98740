"""tunixctl episodes"""

import enum
import json
from typing import TYPE_CHECKING, Annotated

import typer

from tunix_console.commands import RunDirOrAddress
from tunix_console.commands.credentials import takes_credentials

if TYPE_CHECKING:
    from tunix_common.config import Credentials

_SHOWN = 5


class Split(enum.StrEnum):
    """Training tasks, or held-out ones."""

    train = enum.auto()
    eval = enum.auto()


@takes_credentials
def episodes(
    run: RunDirOrAddress,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print them all, one object on each line.")
    ] = False,
    step: Annotated[
        int | None, typer.Option(help="Only those trained in, or scored after, this step.")
    ] = None,
    split: Annotated[
        Split | None, typer.Option(help="Only training or only evaluation episodes.")
    ] = None,
    last: Annotated[
        int | None,
        typer.Option(min=1, help=f"Only so many that ended last. Without --json, {_SHOWN}."),
    ] = None,
    *,
    credentials: "Credentials",
) -> None:
    """Show a run's episodes."""
    from tunix_console.views.sources import Source
    from tunix_console.views.transcripts import plain_console, show_episode

    console = plain_console()
    chosen = {
        "step": step,
        "split": split and split.value,
        "last": last or (None if as_json else _SHOWN),
    }
    episode = None
    for episode in Source(run, credentials).read("episodes", chosen):
        if as_json:
            print(json.dumps(episode))
        else:
            show_episode(console, episode)
    if episode is None and not as_json:
        console.print("The run has no such episodes.")
