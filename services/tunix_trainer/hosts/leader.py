"""Host 0 of the trainer, which has the other hosts repeat each operation on its devices."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Collection, Iterator, Sequence
from typing import Any

import grpc
import numpy as np

from tunix_common.config import RunConfig
from tunix_common.errors import Interrupted
from tunix_common.models.config import ModelConfig
from tunix_common.models.decoder import Params
from tunix_common.models.tensors import StoredTensors
from tunix_common.protos import hosts_pb2_grpc
from tunix_common.protos.broker_pb2 import Checkpoint, MicroBatch
from tunix_common.protos.hosts_pb2 import FollowRequest, FollowResponse
from tunix_common.protos.weights_pb2 import Piece
from tunix_common.rpc.arrays import pack_ints
from tunix_common.rpc.server import reachable_address
from tunix_trainer.checkpoints import Checkpoints
from tunix_trainer.hosts.joining import leave_devices, needing_every_host
from tunix_trainer.learning.batches import split_among_hosts
from tunix_trainer.learning.learner import Launched, Learner, State


class LeaderHost(hosts_pb2_grpc.HostsServiceServicer):
    """The gRPC service on host 0 that streams orders to each `FollowerHost`.

    `LeadingLearner` and `LeadingCheckpoints` send the orders, through `ordering`.
    """

    def __init__(self, hosts: int, draining: asyncio.Event) -> None:
        self._loop = asyncio.get_running_loop()
        self._draining = draining
        # These queues need no bound: the next collective blocks host 0 until the others catch up.
        self._orders = {host: asyncio.Queue[FollowResponse]() for host in range(1, hosts)}
        self._shares = {host: asyncio.Queue[Sequence[Piece]]() for host in self._orders}
        self._addresses: dict[int, str] = {}
        self._absent = set(self._orders)
        self.rows: dict[int, list[int]] = {}
        """For each of the other hosts, the rows of a micro-batch that its devices compute."""
        self.all_present = asyncio.Event()
        """Await this before the first collective, which would time out on a host still compiling."""
        self._lost: asyncio.Queue[int] = asyncio.Queue()

    @contextlib.contextmanager
    def ordering(self, **order: Any) -> Iterator[None]:
        """Sends an order to the other hosts. The block does the same work on this one.

        Any thread may call this.
        """
        response = FollowResponse(**order)
        for host in self._orders:
            self.order(host, response)
        with needing_every_host():
            yield

    def order(self, host: int, order: FollowResponse) -> None:
        """Sends an order to one host. Any thread may call this."""
        self._loop.call_soon_threadsafe(self._orders[host].put_nowait, order)

    async def shares(self) -> list[tuple[str, Sequence[Piece]]]:
        """Waits for each other host's pieces of the latest snapshot, and gives them with its address."""
        return [(self._addresses[host], await share.get()) for host, share in self._shares.items()]

    def keep(self, versions: Collection[int]) -> None:
        for host in self._orders:
            self.order(host, FollowResponse(keep={"versions": sorted(versions)}))

    async def watch(self) -> None:
        """Raises when a host is lost, which a collective might never notice."""
        raise Interrupted(f"Host {await self._lost.get()} of the trainer is gone.")

    async def stop(self) -> None:
        with self.ordering(stop={}):
            await asyncio.to_thread(leave_devices)

    async def Follow(
        self, requests: AsyncIterator[FollowRequest], context: grpc.aio.ServicerContext
    ) -> None:
        hello = await anext(requests, FollowRequest())
        host = hello.host
        if host not in self._absent:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"Host {host} has no place.")
        self._absent.remove(host)
        self.rows[host] = list(hello.rows)
        self._addresses[host] = reachable_address(hello.address, context.peer())
        if not self._absent:
            self.all_present.set()

        async def listen() -> None:
            async for request in requests:
                if request.HasField("pieces"):
                    self._shares[host].put_nowait(request.pieces.pieces)
                else:
                    self._draining.set()

        try:
            async with asyncio.TaskGroup() as tasks:
                listening = tasks.create_task(listen())
                while not (order := await self._orders[host].get()).HasField("stop"):
                    await context.write(order)
                listening.cancel()
        except BaseException:
            self._lost.put_nowait(host)
            raise
        await context.write(order)


class LeadingLearner(Learner):
    """Host 0's `Learner`. Each method first orders the other hosts to make the same call."""

    def __init__(self, config: RunConfig, model: ModelConfig, leader: LeaderHost) -> None:
        super().__init__(config, model)
        self._leader = leader
        self._ordering = leader.ordering

    def start_from(self, tensors: StoredTensors) -> None:
        with self._ordering(start={}):
            super().start_from(tensors)

    def load_frozen(self, tensors: StoredTensors) -> None:
        with self._ordering(load_frozen={}):
            super().load_frozen(tensors)

    def accumulate(self, message: MicroBatch) -> Launched:
        """Sends each host only its own rows, so that what host 0 sends does not grow with the hosts."""
        rows = self._leader.rows
        shares = split_among_hosts(message, self._programs.algorithm.columns, rows.values())
        for host, share in zip(rows, shares, strict=True):
            self._leader.order(host, FollowResponse(accumulate_share=share))
        with needing_every_host():
            launched = super().accumulate(message)
        return launched._replace(wait=needing_every_host()(launched.wait))

    def drop_partial_step(self) -> None:
        with self._ordering(drop_partial_step={}):
            super().drop_partial_step()

    def apply(self, denominator: float) -> dict[str, float]:
        with self._ordering(apply=denominator):
            return super().apply(denominator)

    def snapshot(self) -> Params:
        with self._ordering(snapshot={}):
            return super().snapshot()

    def probe(self, tokens: np.ndarray) -> np.ndarray:
        with self._ordering(probe=pack_ints(tokens)):
            return super().probe(tokens)


class LeadingCheckpoints(Checkpoints):
    """Host 0's `Checkpoints`. Every host takes part in each save and restore."""

    def __init__(self, folder: str, trainer: str, leader: LeaderHost) -> None:
        self._ordering = leader.ordering
        with self._ordering(trainer=trainer):
            super().__init__(folder, trainer)

    def begin_save(self, step: int, state: State) -> None:
        with self._ordering(save=step):
            super().begin_save(step, state)

    def restore(self, checkpoint: Checkpoint, shapes: State) -> State:
        with self._ordering(restore=checkpoint):
            return super().restore(checkpoint, shapes)
