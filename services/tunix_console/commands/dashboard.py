"""tunixctl dashboard"""

import contextlib
from typing import TYPE_CHECKING, Annotated

import typer

from tunix_console.commands import RunDirOrAddress
from tunix_console.commands.credentials import takes_credentials

if TYPE_CHECKING:
    from tunix_common.config import Credentials


@takes_credentials
def dashboard(
    run: RunDirOrAddress,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="Its port on loopback. 0 takes a free one.")
    ] = 7480,
    *,
    credentials: "Credentials",
) -> None:
    """Serve a web page with a run's curves, timeline and episodes."""
    from tunix_console.dashboard.server import Dashboard
    from tunix_console.views.sources import Source

    source = Source(run, credentials)
    source.status()
    with Dashboard(source, port) as server, contextlib.suppress(KeyboardInterrupt):
        print(f"The dashboard is at {server.url} until you press Ctrl-C.", flush=True)
        server.serve_forever()
