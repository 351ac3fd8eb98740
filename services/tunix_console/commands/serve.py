"""tunixctl serve"""

import enum
import importlib
from typing import TYPE_CHECKING, Annotated

import typer

from tunix_console.commands import Overrides, RunFile

if TYPE_CHECKING:
    from tunix_common.runtime.serving import Serve


class Service(enum.StrEnum):
    """Each service is the package `tunix_<name>`, but the teacher is part of the trainer's."""

    broker = enum.auto()
    rollout = enum.auto()
    environment = enum.auto()
    sampler = enum.auto()
    trainer = enum.auto()
    teacher = enum.auto()


def serve(
    service: Service,
    run_file: RunFile,
    overrides: Overrides = None,
    listen: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT", help="By default, the service's address under `network`."
        ),
    ] = None,
    name: Annotated[
        str | None,
        typer.Option(help="Which environment to host, or a rollout worker's lasting name."),
    ] = None,
    host_index: Annotated[
        int,
        typer.Option(
            min=0,
            envvar="JOB_COMPLETION_INDEX",
            help="Which of the trainer's `train.hosts` this is, from 0.",
        ),
    ] = 0,
    probes: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT", help="Also answer health checks here, without TLS, for Kubernetes."
        ),
    ] = None,
    tied: Annotated[bool, typer.Option("--tied", hidden=True)] = False,
    sampler_bytes: Annotated[int | None, typer.Option(hidden=True)] = None,
) -> None:
    """Run one service."""
    from tunix_common.runtime.serving import run_service

    def load(own_name: str | None) -> "Serve":
        if sampler_bytes is not None:
            from tunix_console.local import one_process

            return lambda config, server: one_process.serve(config, server, sampler_bytes)
        # Only this service is imported, since the others may need JAX.
        package = "tunix_trainer.teacher" if service == Service.teacher else f"tunix_{service}"
        module = importlib.import_module(f"{package}.service")
        if service in (Service.environment, Service.rollout):
            return lambda config, server: module.serve(config, server, own_name)
        if service == Service.trainer:
            return lambda config, server: module.serve(config, server, host_index)
        return module.serve

    run_service(service, load, run_file, overrides or [], listen, name, probes, tied)
