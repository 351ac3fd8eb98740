"""tunixctl profile"""

import enum
import itertools
import re
import shlex
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tunix_common.errors import InputError
from tunix_console.commands.credentials import takes_credentials

if TYPE_CHECKING:
    from tunix_common.config import Credentials


class Target(enum.StrEnum):
    """The services that can be profiled: those that run JAX."""

    trainer = enum.auto()
    sampler = enum.auto()


@takes_credentials
def profile(
    target: Annotated[
        str,
        typer.Argument(
            metavar="RUN_DIR_OR_ADDRESS",
            help="The folder of a run that is going on, or a trainer's or sampler's host:port.",
        ),
    ],
    service: Annotated[
        Target, typer.Option(help="With a folder: whose capture to take.")
    ] = Target.trainer,
    seconds: Annotated[float, typer.Option(min=0.01, max=60, help="How long to record.")] = 3,
    output: Annotated[Path, typer.Option(help="The folder to give to XProf.")] = Path("profiles"),
    *,
    credentials: "Credentials",
) -> None:
    """Take a short XProf capture from a running trainer or sampler."""
    from tunix_common.protos.telemetry_pb2 import CaptureRequest
    from tunix_common.protos.telemetry_pb2_grpc import ProfileServiceStub
    from tunix_console.outputs import replacing
    from tunix_console.views.sources import is_address, stream_from

    address, peer = target, "trainer or sampler"
    if not is_address(target):
        (address, credentials), peer = _find(Path(target), service, credentials), service
    request = CaptureRequest(seconds=seconds)
    parts = stream_from(
        peer, address, credentials, lambda c: ProfileServiceStub(c).Capture(request)
    )
    first = next(parts)
    # This is where XProf looks for a capture.
    folder = output / "plugins" / "profile" / time.strftime("%Y_%m_%d_%H_%M_%S")
    with replacing(folder / (re.sub(r"\W", "_", address) + ".xplane.pb")) as file:
        file.writelines(part.data for part in itertools.chain([first], parts))
    print(f"The capture is in {folder}. To see it: xprof --logdir {shlex.quote(str(output))}")


def _find(run_dir: Path, service: str, given: "Credentials") -> tuple[str, "Credentials"]:
    """The address of the service's replica that reported most recently, and credentials for it."""
    from tunix_console.views.sources import Source

    status = Source(str(run_dir), given).status()
    replicas = [replica for replica in status["replicas"] if replica["service"] == service]
    if status["state"] != "running" or not replicas:
        raise InputError(f"{run_dir} has no running {service} to take a capture from.")
    if given.token_file is None and (run_dir / "token").is_file():
        given = given.model_copy(update={"token_file": run_dir / "token"})
    return max(replicas, key=lambda replica: replica["seen"])["address"], given
