"""tunixctl status"""

import contextlib
import json
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tunix_common.errors import InputError
from tunix_console.commands import RunDirOrAddress
from tunix_console.commands.credentials import takes_credentials

if TYPE_CHECKING:
    from tunix_common.config import Credentials
    from tunix_console.views.sources import Source

_WATCH_SECONDS = 2


@takes_credentials
def status(
    run: RunDirOrAddress,
    watch: Annotated[
        bool, typer.Option("--watch", help="Keep it current until the run has ended.")
    ] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print one object; with --watch, one on each line.")
    ] = False,
    *,
    credentials: "Credentials",
) -> None:
    """Show where a run's time goes, and what to scale."""
    from rich.live import Live

    from tunix_console.views.overview import overview
    from tunix_console.views.sources import Source
    from tunix_console.views.transcripts import plain_console

    source = Source(run, credentials)
    console = plain_console()
    updates = _updates(source) if watch else [source.status()]
    with contextlib.suppress(KeyboardInterrupt):
        if watch and console.is_terminal and not as_json:
            with Live(console=console, auto_refresh=False) as live:
                for update in updates:
                    live.update(overview(update), refresh=True)
            return
        for update in updates:
            if as_json:
                print(json.dumps(update), flush=True)
            else:
                console.print(overview(update), soft_wrap=False)


def _updates(source: "Source") -> Iterator[dict[str, Any]]:
    yield (update := source.status())
    while update["state"] == "running":
        time.sleep(_WATCH_SECONDS)
        try:
            update = source.status()
        except InputError as error:
            # The broker exits when its run ends, so it may simply have finished.
            update |= {"state": "unknown", "reason": str(error), "waiting_for": []}
        yield update
