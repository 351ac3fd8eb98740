"""tunixctl status"""

import contextlib
import json
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tunix_console.commands import OtherRuns, RunDirOrAddress
from tunix_console.commands.credentials import takes_credentials

if TYPE_CHECKING:
    from tunix_common.config import Credentials

_WATCH_SECONDS = 2


@takes_credentials
def status(
    run: RunDirOrAddress,
    others: OtherRuns = None,
    watch: Annotated[
        bool, typer.Option("--watch", help="Keep it current until every run has ended.")
    ] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print one object; with --watch, one on each line.")
    ] = False,
    *,
    credentials: "Credentials",
) -> None:
    """Show how a run is learning and what slows it, or compare several runs."""
    from rich.console import RenderableType
    from rich.live import Live

    from tunix_console.views.comparison import Comparison, side_by_side
    from tunix_console.views.overview import overview
    from tunix_console.views.sources import sources_at
    from tunix_console.views.transcripts import plain_console

    comparison = Comparison(sources_at([run, *(others or [])], credentials))
    are_several = len(comparison.sources) > 1
    console = plain_console()

    def updates() -> Iterator[dict[str, Any]]:
        while True:
            yield comparison.report() if are_several else comparison.statuses[0]
            if not watch or all(status["state"] != "running" for status in comparison.statuses):
                return
            time.sleep(_WATCH_SECONDS)
            comparison.refresh()

    def laid_out(update: dict[str, Any]) -> RenderableType:
        return side_by_side(update, console.width) if are_several else overview(update)

    with contextlib.suppress(KeyboardInterrupt):
        if watch and console.is_terminal and not as_json:
            with Live(console=console, auto_refresh=False) as live:
                for update in updates():
                    live.update(laid_out(update), refresh=True)
            return
        for update in updates():
            if as_json:
                print(json.dumps(update), flush=True)
            else:
                console.print(laid_out(update), soft_wrap=False)
