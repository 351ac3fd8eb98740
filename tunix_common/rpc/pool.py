"""Spreads episodes over the replicas of a service, as they come and go.

With no replica up, or only busy ones, a caller waits. It never fails for that reason. But when
the only replicas that answer keep refusing our credentials, `run` raises.
"""

import asyncio
import contextlib
import logging
import math
import socket
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tunix_common.rpc.auth.refusals import Refusals, is_refusal
from tunix_common.rpc.channels import OWN_CURE, is_outage

REFRESH_SECONDS = 3.0
_RETRY_SECONDS = 0.25
_PROMPT_SECONDS = 1
_log = logging.getLogger(__name__)


@dataclass(eq=False)
class Replica:
    """One server in a `Pool`, with this process's view of its health and load."""

    address: str
    name: str
    """The configured `host:port` that resolved to its address."""
    channel: grpc.aio.Channel
    ready: bool = False
    listed: bool = True
    """Its address is still among those that the pool's names resolve to."""
    groups: Counter[int] = field(default_factory=Counter)
    """Open episodes, by group."""
    load: int = 0
    limit: float = math.inf
    """The most episodes to give it. A busy answer lowers this, and each health check raises it."""
    refusals: Refusals = field(default_factory=Refusals)
    asked: float | None = None
    """When the health check that is under way was sent."""
    earlier_silence: float = 0
    large_message: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held while one is sent to it."""

    @property
    def silent_seconds(self) -> float:
        """For how long, in all, it has left health checks unanswered, as a frozen process does."""
        waited = 0 if self.asked is None else time.monotonic() - self.asked
        return self.earlier_silence + (waited if waited > _PROMPT_SECONDS else 0)


class Pool:
    """A rollout worker's load balancer, over the samplers or over one environment's hosts.

    Keep `run` going as a task: it resolves the names and checks each replica's health. An episode
    holds a replica for the length of a `take` block. It gets the least loaded one, unless
    `keep_groups` applies, and waiting episodes are served in arrival order.
    """

    def __init__(
        self,
        names: Sequence[str],
        connect: Callable[[str, str], grpc.aio.Channel],
        *,
        keep_groups: bool = False,
        cure: str = OWN_CURE,
    ) -> None:
        """`connect` is given an address and the name that resolved to it.

        With `keep_groups`, a group's episodes go to one replica, so that its prefix stays cached.
        `cure` tells the user what to change if the replicas refuse our credentials.
        """
        self._names = names
        self._connect = connect
        self._keep_groups = keep_groups
        self._cure = cure
        self._resolved: dict[str, list[str]] = {}
        self._replicas: dict[str, Replica] = {}
        self._waiters: deque[tuple[int, asyncio.Future[Replica]]] = deque()

    @property
    def ready(self) -> int:
        """How many replicas can take work."""
        return sum(replica.ready and replica.listed for replica in self._replicas.values())

    @contextlib.asynccontextmanager
    async def take(self, group: int) -> AsyncIterator[Replica]:
        """Waits for a replica, and counts one episode against it."""
        future: asyncio.Future[Replica] = asyncio.get_running_loop().create_future()
        self._waiters.append((group, future))
        self._assign()
        try:
            yield await future
        finally:
            if future.done() and not future.cancelled():
                replica = future.result()
                replica.load -= 1
                replica.groups[group] -= 1
                if not replica.groups[group]:
                    del replica.groups[group]
                self._assign()

    def report_busy(self, replica: Replica) -> None:
        """Call within `take`. The replica then gets a new episode only when one of its own ends."""
        replica.limit = min(replica.limit, replica.load - 1)

    def report_lost(self, replica: Replica) -> None:
        """Call within `take`. The replica gets no work until it next answers a health check."""
        replica.ready = False

    async def answers(self, replica: Replica) -> bool:
        """Whether the replica's process still answers at all, be it ready or not."""
        try:
            await _check_health(replica)
        except grpc.aio.AioRpcError as error:
            return _is_an_answer(error)
        return True

    def can_move_on(self, replica: Replica, error: BaseException) -> bool:
        """Whether the error is an outage or a refusal, so that another replica should be tried.

        If so, the replica is also reported lost. Call this within `take`.
        """
        if isinstance(error, grpc.aio.AioRpcError) and is_refusal(error):
            self._note_refusal(replica, error)
        elif not is_outage(error):
            return False
        self.report_lost(replica)
        return True

    async def run(self) -> None:
        """Follows the names and the replicas' health, for ever."""
        async with asyncio.TaskGroup() as tasks:
            while True:
                await asyncio.gather(*map(self._look_up, self._names))
                listed = {a: name for name in self._names for a in self._resolved[name]}
                for address, name in listed.items():
                    if address not in self._replicas:
                        self._replicas[address] = Replica(
                            address, name, self._connect(address, name)
                        )
                        tasks.create_task(self._follow(self._replicas[address]))
                for replica in self._replicas.values():
                    replica.listed = replica.address in listed
                await asyncio.sleep(REFRESH_SECONDS)

    async def _look_up(self, name: str) -> None:
        try:
            self._resolved[name] = await asyncio.wait_for(resolve(name), REFRESH_SECONDS)
        except (OSError, UnicodeError) as error:
            # A failed lookup says nothing about the replicas; their health checks will.
            if name not in self._resolved:
                _log.warning("%s cannot be resolved yet: %s", name, str(error) or "no answer")
                self._resolved[name] = []

    async def _follow(self, replica: Replica) -> None:
        try:
            while replica.listed or replica.load:
                replica.asked = time.monotonic()
                was_ready, replica.ready = replica.ready, await self._is_ready(replica)
                replica.earlier_silence, replica.asked = replica.silent_seconds, None
                if replica.ready != was_ready:
                    _log.info("%s is %s", replica.address, "up" if replica.ready else "down")
                # Other workers share the replica, so it may have room again without our knowing.
                # Raise its limit a little, and drop the limit once it is far above our load.
                if replica.limit > 2 * replica.load + 8:
                    replica.limit = math.inf
                else:
                    replica.limit += max(1, replica.limit // 8)
                self._check_access(replica)
                self._assign()
                await asyncio.sleep(_RETRY_SECONDS if self._waiters or not replica.ready else 1)
        finally:
            del self._replicas[replica.address]
            await replica.channel.close()

    async def _is_ready(self, replica: Replica) -> bool:
        try:
            check = _check_health(replica)
        except grpc.aio.AioRpcError as error:
            # The channel has found that TLS keeps it out.
            self._note_refusal(replica, error)
            return False
        try:
            return bool((await check).status == health_pb2.HealthCheckResponse.SERVING)
        except grpc.aio.AioRpcError as error:
            return _is_an_answer(error)

    def _note_refusal(self, replica: Replica, error: grpc.aio.AioRpcError) -> None:
        if not replica.refusals.ongoing:
            _log.warning("no access to %s: %s", replica.address, error.details())
        replica.refusals.note(error)

    def _check_access(self, replica: Replica) -> None:
        others = (r for r in self._replicas.values() if r.listed and not r.refusals.ongoing)
        if replica.refusals.lasting and not any(other.ready for other in others):
            raise replica.refusals.error(replica.name, self._cure)

    def _assign(self) -> None:
        while self._waiters:
            group, future = self._waiters[0]
            if not future.cancelled():
                free = [
                    r for r in self._replicas.values() if r.ready and r.listed and r.load < r.limit
                ]
                if not free:
                    return
                home = [r for r in free if self._keep_groups and group in r.groups]
                replica = min(home or free, key=lambda r: r.load)
                replica.load += 1
                replica.groups[group] += 1
                future.set_result(replica)
                # Among equals, the replica that was chosen longest ago goes first.
                self._replicas[replica.address] = self._replicas.pop(replica.address)
            self._waiters.popleft()


def _check_health(replica: Replica) -> Awaitable[health_pb2.HealthCheckResponse]:
    stub = health_pb2_grpc.HealthStub(replica.channel)
    check: Awaitable[health_pb2.HealthCheckResponse] = stub.Check(
        health_pb2.HealthCheckRequest(), timeout=10
    )
    return check


def _is_an_answer(error: grpc.aio.AioRpcError) -> bool:
    """A server that is up may have no health service, or rules of its own for it."""
    return not is_outage(error) and error.code() != grpc.StatusCode.DEADLINE_EXCEEDED


async def resolve(name: str) -> list[str]:
    host, _, port = name.rpartition(":")
    found = await asyncio.get_running_loop().getaddrinfo(
        host.strip("[]"), port, type=socket.SOCK_STREAM
    )
    places = {(str(place[0]), str(place[1])) for *_, place in found}
    return sorted(f"[{ip}]:{at}" if ":" in ip else f"{ip}:{at}" for ip, at in places)
