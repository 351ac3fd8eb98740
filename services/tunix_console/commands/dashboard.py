"""tunixctl dashboard"""

import contextlib
from typing import TYPE_CHECKING, Annotated

import typer

from tunix_console.commands import OtherRuns, RunDirOrAddress
from tunix_console.commands.credentials import takes_credentials

if TYPE_CHECKING:
    from tunix_common.config import Credentials


@takes_credentials
def dashboard(
    run: RunDirOrAddress,
    others: OtherRuns = None,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="Its port on loopback. 0 takes a free one.")
    ] = 7480,
    *,
    credentials: "Credentials",
) -> None:
    """Serve a web page with a run's curves and episodes, or one that compares several runs."""
    from tunix_console.dashboard.server import Dashboard
    from tunix_console.views.sources import sources_at

    sources = sources_at([run, *(others or [])], credentials)
    with Dashboard(sources, port) as server, contextlib.suppress(KeyboardInterrupt):
        print(f"The dashboard is at {server.url} until you press Ctrl-C.", flush=True)
        server.serve_forever()
