"""A service's gRPC server, with health, reflection and an orderly stop.

The health service has two names. "" is readiness: the service can take work. "liveness" is true for
as long as the process answers, which includes the time in which it compiles or drains.
"""

import asyncio
import contextlib
import logging
import signal
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any
from urllib.parse import unquote

import grpc
from google.protobuf.descriptor import FileDescriptor
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from tunix_common.config import RunConfig
from tunix_common.config.network import EVERY_INTERFACE
from tunix_common.errors import InputError
from tunix_common.rpc.auth.guard import Guard, check_exposure, server_credentials
from tunix_common.rpc.auth.secrets import TokenFile, own_credentials
from tunix_common.rpc.channels import KEEPALIVE_SECONDS, MESSAGE_OPTIONS, ping_options
from tunix_common.rpc.limits import MAX_OPEN_CALLS

LIVENESS = "liveness"

_PROBE_OPTIONS = [("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", 1024)]
_Status = health_pb2.HealthCheckResponse
_log = logging.getLogger(__name__)


class Server:
    """The gRPC server of one service, with the run's authentication and TLS.

    A service calls `add` for each of its servicers, enters `running`, and calls `set_ready` once it
    can take work. It then passes its main tasks to `run`, with `drained` among them so that SIGTERM
    ends it.
    """

    def __init__(self, config: RunConfig, address: str, probes: str | None = None) -> None:
        """`probes` is a second address, which answers health checks alone and without TLS."""
        check_exposure(config, address)
        self._token_file = own_credentials(config).token_file
        self._guard = Guard(TokenFile(self._token_file) if self._token_file else None)
        self._probes = probes
        self._tls = server_credentials(config.network.tls) if config.network.tls else None
        self.address = address
        self._drain_timeout = config.faults.drain_timeout
        self.draining = asyncio.Event()
        """Set on SIGTERM: take no new work, finish what is held, and return."""
        self.was_ready = asyncio.Event()
        """Set once the service has first been ready."""
        self._health = health.aio.HealthServicer()
        self._names = [health.SERVICE_NAME, reflection.SERVICE_NAME]
        self._server = grpc.aio.server(
            interceptors=[self._guard],
            options=[
                *MESSAGE_OPTIONS,
                # Without this, a second service on the same port would silently get half the calls.
                ("grpc.so_reuseport", 0),
                *ping_options(),
                ("grpc.http2.min_ping_interval_without_data_ms", round(KEEPALIVE_SECONDS * 500)),
                # A step's episodes all open their streams in the same instant.
                ("grpc.server.max_pending_requests", MAX_OPEN_CALLS),
                ("grpc.server.max_pending_requests_hard_limit", MAX_OPEN_CALLS),
            ],
        )

    @property
    def open_calls(self) -> int:
        return self._guard.open_calls

    def add(self, servicer: object, register: Callable[..., None], file: FileDescriptor) -> None:
        """Adds a servicer, given its generated `add_..._to_server` function and its `.proto`."""
        register(servicer, self._server)
        self._names += [service.full_name for service in file.services_by_name.values()]

    async def set_ready(self, ready: bool) -> None:
        if ready:
            self.was_ready.set()
        await self._health.set("", _Status.SERVING if ready else _Status.NOT_SERVING)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Listens, live but not yet ready."""
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection(self._names, self._server)
        await self._health.set(LIVENESS, _Status.SERVING)
        await self.set_ready(False)
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(_listening(self._server, self.address, self._tls))
            if self._probes:
                probed = grpc.aio.server(handlers=[self._checks_alone()], options=_PROBE_OPTIONS)
                await stack.enter_async_context(_listening(probed, self._probes, None))
            _log.info(
                "listening on %s, %s TLS; callers need %s",
                self.address,
                "with" if self._tls else "without",
                f"the token in {self._token_file}" if self._token_file else "no token",
            )
            yield

    def _checks_alone(self) -> grpc.GenericRpcHandler:
        check = grpc.unary_unary_rpc_method_handler(
            self._health.Check, health_pb2.HealthCheckRequest.FromString, _Status.SerializeToString
        )
        return grpc.method_handlers_generic_handler(health.SERVICE_NAME, {"Check": check})

    async def run(self, *work: Coroutine[Any, Any, None]) -> None:
        """Runs tasks until the first returns. If one raises, so does this."""
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in work]
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in tasks:
                task.cancel()

    async def drained(self, is_idle: Callable[[], bool] = lambda: True) -> None:
        """Returns once the service has been told to stop, and holds no work or has no time left."""
        await self.draining.wait()
        await self.set_ready(False)
        _log.info("draining")
        try:
            async with asyncio.timeout(self._drain_timeout):
                while not is_idle():
                    await asyncio.sleep(0.05)
        except TimeoutError:
            _log.warning("stopping with unfinished work, after faults.drain_timeout")

    def drain_on_sigterm(self) -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self.draining.set)


def reachable_address(address: str, peer: str) -> str:
    """A caller's listening address. If it stands for every interface, gives the one it called from."""
    host, _, port = address.rpartition(":")
    if host not in EVERY_INTERFACE:
        return address
    return f"{unquote(peer).partition(':')[2].rpartition(':')[0]}:{port}"


@contextlib.asynccontextmanager
async def _listening(
    server: grpc.aio.Server, address: str, tls: grpc.ServerCredentials | None
) -> AsyncIterator[None]:
    try:
        if tls:
            server.add_secure_port(address, tls)
        else:
            server.add_insecure_port(address)
    except RuntimeError as error:
        raise InputError(f"Cannot listen on {address}. Is the port in use?") from error
    await server.start()
    try:
        yield
    finally:
        await server.stop(grace=0.1)
