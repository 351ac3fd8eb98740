"""Gives a service its telemetry: a recorder, and the ways in which that is read."""

import contextlib
import socket
from collections.abc import AsyncIterator

from tunix_common.config import RunConfig
from tunix_common.config.network import EVERY_INTERFACE
from tunix_common.protos import telemetry_pb2, telemetry_pb2_grpc
from tunix_common.rpc.server import Server
from tunix_common.telemetry import duty_cycle, prometheus, recorder
from tunix_common.telemetry.reporter import reporting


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
        recorder.gauge("open_episodes", lambda: len(notes.episodes))
    if service in ("trainer", "sampler"):
        _offer_profiles(config, service, server, notes)
        if duty_cycle.has_tpu_runtime():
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
