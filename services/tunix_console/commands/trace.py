"""tunixctl trace"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tunix_common.errors import InputError
from tunix_console.commands import RunDirOrAddress
from tunix_console.commands.credentials import takes_credentials

if TYPE_CHECKING:
    from tunix_common.config import Credentials


@takes_credentials
def trace(
    run: RunDirOrAddress,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Such as run.pftrace.")],
    first: Annotated[int, typer.Option(min=1, help="Begin with this step.")] = 1,
    last: Annotated[int | None, typer.Option(min=1, help="End with this step.")] = None,
    *,
    credentials: "Credentials",
) -> None:
    """Write a run's spans as a Perfetto file."""
    from tunix_console.outputs import replacing
    from tunix_console.views.sources import Source
    from tunix_console.views.traces import write_trace

    source = Source(run, credentials)
    if last is not None and last < first:
        raise InputError(f"--last ({last}) comes before --first ({first}).")
    if first > (published := source.status()["published"]) + 1:
        raise InputError(f"--first is {first}, but the run has only {published} steps.")
    with replacing(file) as output:
        spans, episodes = write_trace(source.read("trace", {"first": first, "last": last}), output)
    print(f"Wrote {episodes} episodes and {spans} other spans to {file}. Open it in Perfetto.")
