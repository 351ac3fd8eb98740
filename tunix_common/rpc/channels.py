"""Opens channels, with options that agree with our servers', and reconnects when they fail."""

import asyncio
import functools
import logging
import random
import re
import time
from collections.abc import Awaitable, Callable
from typing import Any, Self, TypeVar

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tunix_common.config import Credentials, RunConfig
from tunix_common.errors import InputError, first_cause
from tunix_common.rpc.auth.refusals import Refusals, explain_handshake, is_refusal
from tunix_common.rpc.auth.secrets import (
    Certificates,
    TokenFile,
    own_credentials,
    watch_certificates,
)
from tunix_common.rpc.limits import MAX_MESSAGE_BYTES, OverLimit

KEEPALIVE_SECONDS = 10
_ANSWER_SECONDS = 20
OWN_CURE = "Give every service the same network.token_file and network.tls."

MESSAGE_OPTIONS = [
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
]

FAILED_WRITE = re.compile('Internal error from Core|Failed "execute_batch"')
"""What grpcio's versions say when a write fails because its call has ended."""
# What gRPC says, under another status than UNAVAILABLE, when a connection breaks during a call.
_BROKEN_CONNECTION = re.compile(f"{FAILED_WRITE.pattern}|Stream removed|(Received )?RST_STREAM")

_log = logging.getLogger(__name__)
T = TypeVar("T")
Options = list[tuple[str, int]]


def connect(config: RunConfig, address: str, name: str | None = None) -> "Channel":
    """A channel to one of the run's own services. `name` is what resolved to `address`."""
    return Channel(address, name, own_credentials(config), ping_options())


def connect_remote(
    address: str, name: str | None = None, *, credentials: Credentials | None = None
) -> "Channel":
    """A channel to any server, with these credentials and no others."""
    # By default a gRPC server hangs up on a client that pings more often than every five minutes.
    return Channel(address, name, credentials or Credentials(), ping_options(330, 60))


def ping_options(every: float | None = None, patience: float | None = None) -> Options:
    """How often to ping, and how long to wait for the answer. By default, as among our services."""
    wait = round((patience or _ANSWER_SECONDS) * 1000)
    return [
        ("grpc.keepalive_time_ms", round((every or KEEPALIVE_SECONDS) * 1000)),
        ("grpc.keepalive_timeout_ms", wait),
        # Without this, gRPC waits a minute, whatever the option above says.
        ("grpc.http2.ping_timeout_ms", wait),
        ("grpc.http2.max_pings_without_data", 0),
    ]


class Channel(grpc.aio.Channel):
    """A gRPC channel that gives each call the credentials that are in the files when it starts.

    Get one from `connect` or `connect_remote`. gRPC fixes a channel's certificates for life, so
    changed certificates open a new inner channel, while calls on the old one go on. The token is
    added here because an interceptor would put a queue and a task into every stream.

    While it cannot connect, it investigates in the background. If TLS is the cause, later calls
    raise UNAUTHENTICATED as they start, so that callers do not wait as they would for an outage.
    """

    def __init__(
        self, address: str, name: str | None, credentials: Credentials, pings: Options
    ) -> None:
        self._address = address
        self._host = credentials.server_name or (name or address).rpartition(":")[0].strip("[]")
        self._credentials = credentials
        self._inquiry: asyncio.Task[None] | None = None
        self._refusal: str | None = None
        self._tokens = TokenFile(credentials.token_file) if credentials.token_file else None
        self._certificates = watch_certificates(credentials) if credentials.uses_tls else None
        self._in_use: Certificates | None = None
        self._channels: list[grpc.aio.Channel] = []
        self._options = [
            *MESSAGE_OPTIONS,
            # Certificates and proxies know a server by its name, not by what the name resolved to.
            ("grpc.default_authority", credentials.server_name or name or address),
            *pings,
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 1000),
            # A restarted pod or container has a new address. By default gRPC looks every 30 s.
            ("grpc.dns_min_time_between_resolutions_ms", 1000),
            ("grpc.enable_http_proxy", 0),
            ("grpc.enable_retries", 0),
        ]
        if credentials.uses_tls:
            self._options.append(("grpc.ssl_target_name_override", self._host))

    def _current(self) -> grpc.aio.Channel:
        if self._certificates is None:
            if not self._channels:
                self._channels.append(grpc.aio.insecure_channel(self._address, self._options))
        elif (files := self._certificates.get()) != self._in_use:
            self._in_use = files
            tls = grpc.ssl_channel_credentials(files.ca, files.key, files.chain)
            self._channels.append(grpc.aio.secure_channel(self._address, tls, self._options))
        return self._channels[-1]

    async def explain(self, error: grpc.aio.AioRpcError) -> str | None:
        """If a call failed over credentials, says how. Otherwise None."""
        details = error.details() or ""
        if is_refusal(error):
            return details.rstrip(".")
        if error.code() != grpc.StatusCode.UNAVAILABLE or "connect to all addresses" not in details:
            return None
        return await asyncio.to_thread(
            explain_handshake, self._address, self._host, self._credentials, details
        )

    def _check_access(self, channel: grpc.aio.Channel) -> None:
        if channel.get_state() != grpc.ChannelConnectivity.TRANSIENT_FAILURE:
            self._refusal = None
            return
        if self._inquiry is None or self._inquiry.done():
            self._inquiry = asyncio.create_task(self._inquire(channel))
        if self._refusal:
            empty = grpc.aio.Metadata()
            raise grpc.aio.AioRpcError(
                grpc.StatusCode.UNAUTHENTICATED, empty, empty, self._refusal, None
            )

    async def _inquire(self, channel: grpc.aio.Channel) -> None:
        try:
            # On a channel that cannot connect, any call fails at once, with gRPC's account of why.
            await health_pb2_grpc.HealthStub(channel).Check(
                health_pb2.HealthCheckRequest(), timeout=1
            )
        except grpc.aio.AioRpcError as error:
            self._refusal = None if is_refusal(error) else await self.explain(error)
        await asyncio.sleep(1)

    def _method(self, kind: str, *method: Any, **codecs: Any) -> Any:
        def call(*request: Any, metadata: Any = None, **options: Any) -> Any:
            channel = self._current()
            self._check_access(channel)
            metadata = (*(metadata or ()), *([self._tokens.header] if self._tokens else ()))
            start = getattr(channel, kind)(*method, **codecs)
            return start(*request, metadata=metadata, **options)

        return call

    unary_unary: Any = functools.partialmethod(_method, "unary_unary")
    unary_stream: Any = functools.partialmethod(_method, "unary_stream")
    stream_unary: Any = functools.partialmethod(_method, "stream_unary")
    stream_stream: Any = functools.partialmethod(_method, "stream_stream")

    def get_state(self, try_to_connect: bool = False) -> grpc.ChannelConnectivity:
        return self._current().get_state(try_to_connect)

    async def wait_for_state_change(self, last_observed_state: grpc.ChannelConnectivity) -> None:
        await self._current().wait_for_state_change(last_observed_state)

    async def channel_ready(self) -> None:
        await self._current().channel_ready()

    async def close(self, grace: float | None = None) -> None:
        if self._inquiry:
            self._inquiry.cancel()
        for channel in self._channels:
            await channel.close(grace)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class PeerLost(Exception):
    """The other side ended a stream that should have gone on."""


def is_outage(error: BaseException) -> bool:
    """Whether the peer is gone or out of reach, as opposed to having refused the call."""
    if isinstance(error, BaseExceptionGroup):
        return all(is_outage(inner) for inner in error.exceptions)
    if isinstance(error, grpc.aio.AioRpcError):
        if error.code() in (grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN):
            return bool(_BROKEN_CONNECTION.match(error.details() or ""))
        return error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
    return isinstance(error, PeerLost)


def broke_off(error: BaseException) -> bool:
    """Whether the call had a connection and lost it, as opposed to never having reached a server."""
    details = error.details() if isinstance(error, grpc.aio.AioRpcError) else None
    return bool(_BROKEN_CONNECTION.match(details or ""))


async def reconnecting(peer: str, session: Callable[[], Awaitable[T]]) -> T:
    """Runs `session` until it returns, starting it again with backoff after each outage.

    Raises InputError if the peer keeps refusing our credentials, or a message is past a limit.
    """
    delay = 0.05
    refusals = Refusals()
    while True:
        started = time.monotonic()
        try:
            return await session()
        except Exception as error:
            cause = first_cause(error)
            if isinstance(cause, grpc.aio.AioRpcError) and is_refusal(cause):
                refusals.note(cause)
                if refusals.lasting:
                    raise refusals.error(f"the {peer}", OWN_CURE) from None
            elif limit := _passed_limit(cause):
                raise InputError(
                    f"A message to or from the {peer} is too large: {limit}."
                ) from None
            elif not is_outage(error):
                raise
        if time.monotonic() - started > 5:
            delay = 0.05
        if delay == 0.05:
            _log.info("waiting for the %s", peer)
        await asyncio.sleep(delay * random.uniform(0.5, 1))
        delay = min(2 * delay, 1)


def _passed_limit(error: BaseException) -> str | None:
    if isinstance(error, grpc.aio.AioRpcError) and "larger than max" in (error.details() or ""):
        return error.details()
    return str(error) if isinstance(error, OverLimit) else None
