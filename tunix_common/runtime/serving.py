"""The life of a service's process: its log, its address, its telemetry, and how it ends."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from pathlib import Path
from typing import Any, NoReturn

from tunix_common import outages
from tunix_common.config import RunConfig, load_run_file
from tunix_common.config.network import EVERY_INTERFACE
from tunix_common.errors import (
    EXIT_BAD_INPUT,
    EXIT_INTERRUPTED,
    EXIT_REMOVED,
    HAS_FAILED,
    InputError,
    Interrupted,
    Mismatch,
    device_memory_shortage,
    first_cause,
    is_disk_full,
)
from tunix_common.protos import telemetry_pb2, telemetry_pb2_grpc
from tunix_common.rpc.server import Server
from tunix_common.runtime import watchdog
from tunix_common.runtime.pinning import with_brokers_model
from tunix_common.telemetry import duty_cycle, prometheus, recorder
from tunix_common.telemetry.logs import configure_logs
from tunix_common.telemetry.names import Gauge
from tunix_common.telemetry.reporter import reporting
from tunix_common.terminal import print_error

_ROLLOUT_ADDRESS = "127.0.0.1:7403"

Serve = Callable[[RunConfig, Server], Coroutine[Any, Any, None]]
"""Runs a service on this server, and returns when the service is done."""


def run_service(
    service: str,
    load: Callable[[str | None], Serve],
    run_file: Path,
    overrides: Sequence[str],
    listen: str | None,
    name: str | None,
    probes: str | None,
    tied: bool,
) -> NoReturn:
    """Runs one service in this process, and exits with its status.

    `load` imports the service, and is given `name` with its default filled in. Importing can take
    seconds, so it comes after the run file is checked and the log is set up. With `tied`, the
    process and its children end when its standard input closes.
    """
    if tied:
        tie_to_parent()
    watchdog.log_fatal_stacks()
    config = load_run_file(run_file, overrides)
    configure_logs(service, config.telemetry.log_format, launched=tied)
    if service == "environment":
        name = _hosted_environment(config, name)
    address = listen or _own_address(config, service, name)
    serve = load(name)
    outages.never_give_up()
    if service in ("rollout", "sampler", "trainer", "teacher"):
        config = asyncio.run(with_brokers_model(config))

    async def watch(server: Server) -> None:
        await server.was_ready.wait()  # Loading and compiling take as long as they take.
        await watchdog.watch_event_loop(watchdog.silence_limit(config, service))

    async def main() -> NoReturn:
        server = Server(config, address, probes)
        server.drain_on_sigterm()
        try:
            async with observed(config, service, server, name):
                await server.run(serve(config, server), watch(server))
        except Exception as error:
            _exit(_report(error, server.was_ready.is_set()))
        _exit(0)

    asyncio.run(main())


def _hosted_environment(config: RunConfig, name: str | None) -> str:
    hosted = [environment.name for environment in config.environments if environment.cls]
    if name in hosted or (name is None and len(hosted) == 1):
        return name or hosted[0]
    raise InputError(
        f"--name must be an environment that has a `class`: {', '.join(hosted) or 'none does'}."
    )


def _own_address(config: RunConfig, service: str, name: str | None) -> str:
    if service == "environment":
        return config.addresses_of(config.environment(str(name)))[0]
    network = config.network
    addresses = {
        "broker": network.broker,
        "trainer": network.trainer,
        "sampler": network.samplers[0],
        "teacher": network.teachers[0],
    }
    return addresses.get(service, _ROLLOUT_ADDRESS)


def _report(error: BaseException, was_ready: bool) -> int:
    """Ends the log with the cause, and returns the exit status."""
    error = first_cause(error)
    if is_disk_full(error):
        error = InputError(f"The disk is full. Make room, and then resume the run. ({error})")
    if not was_ready and (shortage := device_memory_shortage(error)):
        error = InputError(
            f"The model does not fit on the devices ({shortage}). Use more of them, set "
            "`train.lora`, or lower rollout.max_episode_tokens or sampler.cache_tokens."
        )
    if isinstance(error, InputError):
        with contextlib.suppress(OSError):
            print_error(error)
        return EXIT_REMOVED if isinstance(error, Mismatch) else EXIT_BAD_INPUT
    if isinstance(error, Interrupted):
        logging.getLogger(__name__).error("%s", error)
        return EXIT_INTERRUPTED
    logging.getLogger(__name__).error(HAS_FAILED, exc_info=error)
    return 1


def _exit(status: int) -> NoReturn:
    # A normal exit would wait for threads that may never return: a compile, or a user's blocked tool.
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(status)


def tie_to_parent() -> None:
    """Ends this process and its group when its standard input closes."""
    pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def wait_for_parent() -> None:
        os.read(pipe, 1)
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=wait_for_parent, daemon=True).start()


@contextlib.asynccontextmanager
async def observed(
    config: RunConfig, service: str, server: Server, name: str | None = None
) -> AsyncIterator[None]:
    """Records and reports a service's telemetry while the block runs.

    For an environment host, `name` is its environment.
    """
    settings, notes = config.telemetry, recorder.Recorder()
    recorder.current.set(notes)
    if not settings.enabled:
        yield
        return
    if service == "rollout":
        recorder.gauge(Gauge.OPEN_EPISODES, lambda: len(notes.episodes))
    if service in ("trainer", "sampler", "teacher"):
        _offer_profiles(config, service, server, notes)
        duty_cycle.watch_duty_cycle(notes)
    identity = telemetry_pb2.ReportRequest(
        service=service,
        replica=_replica_name(server.address),
        address=server.address,
        environment=name if service == "environment" else None,
    )
    async with contextlib.AsyncExitStack() as stack:
        if settings.metrics_port is not None:
            offer = prometheus.offering(notes, settings.metrics_host, settings.metrics_port)
            identity.metrics_address = stack.enter_context(offer)
        await stack.enter_async_context(reporting(config, notes, identity))
        yield


def _replica_name(address: str) -> str:
    """Replicas in containers all listen on the same address, and differ in their host's name."""
    host, _, port = address.rpartition(":")
    return f"{socket.gethostname()}:{port}" if host in EVERY_INTERFACE else address


def _offer_profiles(
    config: RunConfig, service: str, server: Server, notes: recorder.Recorder
) -> None:
    from tunix_common.models.profiling import Profiler

    elsewhere = service == "sampler" and config.sampler.engine == "vllm"
    refusal = "vLLM holds the chips in a process of its own. Use its profiler." if elsewhere else ""
    register = telemetry_pb2_grpc.add_ProfileServiceServicer_to_server
    server.add(Profiler(notes, refusal), register, telemetry_pb2.DESCRIPTOR)
