"""Decides who may call a server, and where it may listen.

Every method needs the token, including any that is added later. The one exception is the health
check: Kubernetes' probes cannot send a token, and it tells only whether the server is up.
"""

import asyncio
import ipaddress
import socket
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from grpc_health.v1 import health

from tunix_common.config import RunConfig
from tunix_common.config.credentials import Credentials, TlsConfig
from tunix_common.errors import InputError
from tunix_common.rpc.auth.secrets import TokenFile, watch_certificates
from tunix_common.rpc.limits import MAX_OPEN_CALLS

OPEN_METHOD = f"/{health.SERVICE_NAME}/Check"


class Guard(grpc.aio.ServerInterceptor):
    """The interceptor on every server. It checks each call's token, and limits the open calls.

    With no token file it lets every caller in, which is the case under `network.insecure` or mutual
    TLS alone.
    """

    def __init__(self, tokens: TokenFile | None) -> None:
        self._tokens = tokens
        self._calls: set[asyncio.Task[Any]] = set()

    @property
    def open_calls(self) -> int:
        return len(self._calls)

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        details: grpc.HandlerCallDetails,
    ) -> Any:
        if details.method == OPEN_METHOD:
            return await continuation(details)
        header = dict(details.invocation_metadata or ()).get("authorization")
        if self._tokens and not self._tokens.accept(str(header)):
            cause = "the token is wrong" if header else "the server needs a bearer token"
            return _refusal(grpc.StatusCode.UNAUTHENTICATED, cause)
        if self.open_calls >= MAX_OPEN_CALLS:
            cause = f"the server has {MAX_OPEN_CALLS:,} open calls, which is its limit"
            return _refusal(grpc.StatusCode.RESOURCE_EXHAUSTED, cause)
        # grpc.aio runs this in a task that lasts as long as the call, so counting tasks counts
        # calls. gRPC's own limit would also count unauthenticated calls and refuse health checks,
        # and a busy service would then be restarted.
        task = asyncio.current_task()
        assert task is not None
        self._calls.add(task)
        task.add_done_callback(self._calls.discard)
        return await continuation(details)


def _refusal(code: grpc.StatusCode, cause: str) -> Any:
    async def refuse(_: object, context: grpc.aio.ServicerContext) -> None:
        await context.abort(code, cause)

    # A streaming handler answers any kind of method, and reads none of the caller's messages.
    return grpc.stream_stream_rpc_method_handler(refuse)


def server_credentials(tls: TlsConfig) -> grpc.ServerCredentials:
    """Each new connection gets the certificate that is in the files at that moment."""
    watched = watch_certificates(Credentials(ca=tls.ca, certificate=tls.certificate, key=tls.key))

    def current() -> grpc.ServerCertificateConfiguration:
        files = watched.get()
        assert files.key and files.chain
        return grpc.ssl_server_certificate_configuration([(files.key, files.chain)], files.ca)

    return grpc.dynamic_ssl_server_credentials(current(), current, tls.mutual)


def check_exposure(config: RunConfig, address: str) -> None:
    """Refuses to listen beyond loopback until the run file says who may call."""
    if config.network.uses_run_token and not is_loopback(address):
        raise InputError(
            f"{address} can be reached from other machines. Say who may call it: set "
            "network.token_file or network.tls.mutual, or network.insecure=true to let anyone in."
        )


def is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise InputError(f"Cannot listen on {address}: expected a known host and a port.") from None
    return all(ipaddress.ip_address(info[4][0]).is_loopback for info in found)
