"""Every trainer host except host 0. It carries out host 0's orders."""

import asyncio

import grpc

from tunix_common.config import RunConfig
from tunix_common.errors import Interrupted
from tunix_common.models.decoder import Params
from tunix_common.models.tensors import StoredTensors
from tunix_common.protos import hosts_pb2_grpc
from tunix_common.protos.hosts_pb2 import FollowRequest, FollowResponse
from tunix_common.rpc.arrays import unpack_ints
from tunix_common.rpc.channels import PeerLost, connect, reconnecting
from tunix_common.rpc.server import Server
from tunix_common.rpc.streams import Stream
from tunix_common.runtime.memory import release_freed_memory
from tunix_trainer.checkpoints import Checkpoints
from tunix_trainer.hosts.joining import leave_devices, needing_every_host
from tunix_trainer.learning.learner import Launched, Learner
from tunix_trainer.weights.share import HostShare

Orders = Stream[FollowRequest, FollowResponse]


class FollowerHost:
    """Repeats each of host 0's operations on this host's own learner and checkpoints.

    The orders arrive on one stream from `LeaderHost`. This host sends back the list of its pieces
    of each version, and that it got SIGTERM, so that the whole trainer drains.
    """

    def __init__(
        self, config: RunConfig, learner: Learner, tensors: StoredTensors, share: HostShare
    ) -> None:
        self._config = config
        self._learner = learner
        self._tensors = tensors
        self._share = share
        self._checkpoints: Checkpoints
        self._launched: Launched | None = None

    async def follow(self, host: int, server: Server) -> None:
        """Returns when host 0 stops, and raises if it is lost."""
        async with connect(self._config, self._config.network.trainer) as channel:

            async def introduce() -> tuple[Orders, FollowResponse]:
                stream: Orders = Stream(hosts_pb2_grpc.HostsServiceStub(channel).Follow())
                hello = FollowRequest(host=host, rows=self._learner.rows, address=server.address)
                return stream, await stream.ask(hello)

            stream, first = await reconnecting("trainer's host 0", introduce)
            self._checkpoints = Checkpoints(self._config.checkpoint_dir, first.trainer)
            await server.set_ready(True)
            async with asyncio.TaskGroup() as tasks:
                relay = tasks.create_task(_relay_draining(stream, server.draining))
                while not (order := await _receive(stream)).HasField("stop"):
                    if order.HasField("snapshot"):
                        snapshot = await asyncio.to_thread(self._learner.snapshot)
                        tasks.create_task(self._publish(self._learner.version, snapshot, stream))
                        del snapshot  # Its device memory is freed once it has been copied.
                    elif order.HasField("keep"):
                        self._share.keep(order.keep.versions)
                    else:
                        await asyncio.to_thread(self._obey, order)
                    if order.HasField("save"):
                        # Wait for the write in the background, so that a failure ends this host at
                        # once. Otherwise host 0 would learn of it only from a timeout.
                        tasks.create_task(asyncio.to_thread(self._checkpoints.wait))
                relay.cancel()
        await asyncio.to_thread(leave_devices)

    async def _publish(self, version: int, snapshot: Params, stream: Orders) -> None:
        pieces = await self._share.publish(version, snapshot)
        await stream.send(FollowRequest(pieces={"pieces": pieces}))

    @needing_every_host()
    def _obey(self, order: FollowResponse) -> None:
        learner = self._learner
        # As on host 0, only another micro-batch may be queued behind one that is being computed.
        if self._launched and not order.HasField("accumulate_share"):
            self._launched.wait()
        match order.WhichOneof("order"):
            case "start":
                learner.start_from(self._tensors)
                self._close_model()
            case "restore":
                learner.state = self._checkpoints.restore(order.restore, learner.shapes)
                learner.version = order.restore.step
            case "load_frozen":
                learner.load_frozen(self._tensors)
                self._close_model()
            case "accumulate_share":
                self._launched = learner.accumulate_share(order.accumulate_share)
            case "apply":
                learner.apply(order.apply)
            case "drop_partial_step":
                learner.drop_partial_step()
            case "probe":
                learner.probe(unpack_ints(order.probe))
            case "save":
                self._checkpoints.begin_save(order.save, learner.state)
            case _:
                raise RuntimeError("Host 0 runs another release of tunix-platform than this host.")

    def _close_model(self) -> None:
        del self._tensors  # It keeps the model's files mapped.
        release_freed_memory()


async def _receive(stream: Orders) -> FollowResponse:
    try:
        return await stream.receive()
    except (grpc.aio.AioRpcError, PeerLost) as error:
        raise Interrupted("Host 0 of the trainer is gone.") from error


async def _relay_draining(stream: Orders, draining: asyncio.Event) -> None:
    await draining.wait()
    await stream.send(FollowRequest(draining={}))
