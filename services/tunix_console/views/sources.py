"""Reads a run from its folder or through its broker. Both give the same views."""

import asyncio
import functools
import json
import re
import threading
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from tunix_broker.monitoring.views import read_view
from tunix_common.config import Credentials
from tunix_common.errors import InputError
from tunix_common.protos.telemetry_pb2 import ReadRequest
from tunix_common.protos.telemetry_pb2_grpc import TelemetryServiceStub
from tunix_common.rpc.channels import Channel, connect_remote


def is_address(text: str) -> bool:
    return bool(re.fullmatch(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+):\d+", text)) and not Path(text).is_dir()


@dataclass(frozen=True)
class Source:
    """A run that `status`, `trace` and the dashboard read, from its folder or its broker.

    A view is a named query, such as "status" or "curves". `tunix_broker.monitoring.views` answers
    it either way.
    """

    place: str
    """A run folder, or a broker's `host:port`."""
    credentials: Credentials

    def read(self, view: str, arguments: dict[str, Any] | None = None) -> Iterator[dict[str, Any]]:
        if not is_address(self.place):
            yield from read_view(Path(self.place), view, arguments or {})
            return
        request = ReadRequest(view=view, arguments_json=json.dumps(arguments or {}))
        for response in stream_from(
            "broker", self.place, self.credentials, lambda c: TelemetryServiceStub(c).Read(request)
        ):
            yield from json.loads(response.items_json)

    def status(self) -> dict[str, Any]:
        (status,) = self.read("status")
        return status


def sources_at(places: Sequence[str], credentials: Credentials) -> list[Source]:
    """A run that is named twice, as by overlapping patterns in a shell, counts once."""
    distinct = {place if is_address(place) else Path(place).resolve(): place for place in places}
    return [Source(place, credentials) for place in distinct.values()]


def stream_from(
    peer: str, address: str, credentials: Credentials, call: Callable[[Channel], Any]
) -> Iterator[Any]:
    """Yields the responses to one call. A failure becomes an InputError that says why."""

    async def responses() -> AsyncGenerator[Any, None]:
        async with connect_remote(address, credentials=credentials) as channel:
            try:
                async for response in call(channel):
                    yield response
            except grpc.aio.AioRpcError as error:
                raise InputError(await _explain(peer, address, channel, error)) from None

    async def following() -> Any:
        return await anext(stream, None)

    stream = responses()
    while (response := asyncio.run_coroutine_threadsafe(following(), _loop()).result()) is not None:
        yield response


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    """The dashboard reads from several threads, and gRPC works well with only one event loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


async def _explain(peer: str, address: str, channel: Channel, error: grpc.aio.AioRpcError) -> str:
    if why := await channel.explain(error):
        return (
            f"The {peer} at {address} refused the call: {why}. "
            "A run's own token is passed with --token-file RUN_DIR/token."
        )
    if error.code() == grpc.StatusCode.UNAVAILABLE:
        return f"No {peer} answers at {address}. Is the run still going?"
    if error.code() == grpc.StatusCode.UNIMPLEMENTED:
        return f"The server at {address} is not a {peer} with telemetry enabled."
    return f"The {peer} at {address} says: {error.details()}"
