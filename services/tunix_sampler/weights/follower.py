"""Keeps the engine at the trainer's newest version. It downloads while the engine serves.

A sampler asks for a version only when it is done with the last, so a slow one skips some. An update
that is not whole and intact is refused, and the old version keeps serving.
"""

import asyncio
import contextlib
import logging
import time

import grpc

from tunix_common.config import RunConfig
from tunix_common.errors import Mismatch
from tunix_common.protos.broker_pb2 import ReportMismatchRequest
from tunix_common.protos.broker_pb2_grpc import BrokerServiceStub
from tunix_common.protos.weights_pb2 import Probe, SubscribeRequest, SubscribeResponse
from tunix_common.protos.weights_pb2_grpc import VersionsServiceStub, WeightsServiceStub
from tunix_common.rpc.channels import connect, reconnecting
from tunix_common.rpc.streams import Stream
from tunix_common.telemetry import recorder
from tunix_common.telemetry.names import Gauge, SpanName
from tunix_common.weights.transfer import BadWeights, Weights, WeightsServer, fetch
from tunix_sampler.engines.base import Engine
from tunix_sampler.engines.updates import one_by_one
from tunix_sampler.weights.join_check import TOLERANCES, check_engine
from tunix_sampler.weights.peers import Peers

_PEER_SILENCE_SECONDS = 5
_log = logging.getLogger(__name__)

_Trainer = Stream[SubscribeRequest, SubscribeResponse]


class WeightFollower:
    """Subscribes to the trainer's versions, and loads each one that it is offered into the engine.

    The trainer's offer says where to download: from the trainer or from another sampler. On the
    first offer, the engine's logprobs are compared with the trainer's (`join_check`) before the
    sampler takes any work.
    """

    def __init__(self, config: RunConfig, engine: Engine, address: str) -> None:
        """`address` is where this sampler listens."""
        self.version = 0
        self.weights_server = WeightsServer()
        """Holds the last download, as the base of the next difference or for other samplers."""
        self.joined = asyncio.Event()
        """Set once the engine holds the published weights and agrees with the trainer."""
        self._config = config
        self._engine = engine
        self._peers = Peers(config, address)
        self._changed = asyncio.Condition()
        recorder.gauge(Gauge.VERSION, lambda: self.version)

    async def reach(self, version: int) -> None:
        """Returns once the engine serves this version or a later one."""
        if self.version < version:
            async with self._changed:
                await self._changed.wait_for(lambda: self.version >= version)

    async def run(self) -> None:
        """Follows the trainer for ever.

        Raises Mismatch, inside an ExceptionGroup, if the engine fails the join check.
        """
        await self._peers.refresh()
        async with (
            connect(self._config, self._config.network.trainer) as channel,
            asyncio.TaskGroup() as tasks,
        ):
            tasks.create_task(self._peers.run())
            await reconnecting("trainer", lambda: self._follow(channel))

    async def _follow(self, channel: grpc.aio.Channel) -> None:
        stream: _Trainer = Stream(VersionsServiceStub(channel).Subscribe())
        failed = False
        try:
            while True:
                joining = not self.joined.is_set()
                request = self._report_of(self.version)
                request.ask, request.joining, request.source_failed = True, joining, failed
                offer = await stream.ask(request)
                if offer.version > self.version:
                    failed = not await self._load_version(offer, stream, channel)
                else:
                    failed = False
                if joining and not failed:
                    await self._join(offer.probe)
        finally:
            stream.close()

    def _report_of(self, version: int) -> SubscribeRequest:
        """Tells the trainer which version this sampler holds, and whether it can pass it on."""
        # Before its first download a sampler has nothing to pass on, but soon will.
        passes_on = self.weights_server.weights is not None or version == 0
        return SubscribeRequest(version=version, address=self._peers.own if passes_on else "")

    async def _load_version(
        self, offer: SubscribeResponse, stream: _Trainer, trainer: grpc.aio.Channel
    ) -> bool:
        """Loads the version that is offered, and returns whether that worked."""
        start, source = time.monotonic(), offer.peer or "the trainer"
        try:
            with recorder.span("weights_download", f"version {offer.version}"):
                weights = await self._download(offer, trainer)
        except (grpc.aio.AioRpcError, TimeoutError) as error:
            # NOT_FOUND means that the source has already replaced this version with a newer one.
            moved_on = (
                isinstance(error, grpc.aio.AioRpcError)
                and error.code() == grpc.StatusCode.NOT_FOUND
            )
            if not offer.peer and not moved_on:
                raise
            _log.info("%s did not supply version %d", source, offer.version)
            return False
        except BadWeights as error:
            await self._refuse(offer, error)
            return False
        self.weights_server.weights = weights if offer.keep or self._peers.own else None
        await stream.send(self._report_of(offer.version))
        try:
            with recorder.span(SpanName.WEIGHTS_LOAD, f"version {offer.version}"):
                await self._engine.update(offer.version, one_by_one(weights.tensors))
        except BadWeights as error:
            await self._refuse(offer, error)
            return False
        self.version = offer.version
        form = "as a difference" if weights.differences else "in full"
        seconds = time.monotonic() - start
        _log.info(
            "serving version %d, from %s, %s, after %.2f s", self.version, source, form, seconds
        )
        async with self._changed:
            self._changed.notify_all()
        return True

    async def _download(self, offer: SubscribeResponse, trainer: grpc.aio.Channel) -> Weights:
        base, shapes = self.weights_server.weights, self._engine.shapes
        if base and base.checksum == offer.checksum:
            return base
        if not offer.peer:
            return await fetch(WeightsServiceStub(trainer), offer.checksum, shapes, base)
        if offer.peer not in self._peers.names:
            await self._peers.refresh()
        if (name := self._peers.names.get(offer.peer)) is None:
            raise BadWeights(f"{offer.peer} is not among network.samplers")
        async with connect(self._config, offer.peer, name) as channel:
            peer = WeightsServiceStub(channel)
            return await fetch(peer, offer.checksum, shapes, base, patience=_PEER_SILENCE_SECONDS)

    async def _refuse(self, offer: SubscribeResponse, error: BadWeights) -> None:
        _log.error("refused version %d, and stay at %d: %s", offer.version, self.version, error)
        if not offer.peer:
            # The base of a difference may be what is damaged. Drop it, to get a full copy next.
            self.weights_server.weights = None
            await asyncio.sleep(1)

    async def _join(self, probe: Probe) -> None:
        tolerance = self._config.sampler.join_tolerance or TOLERANCES[probe.precision]
        max_tokens = self._config.rollout.max_episode_tokens
        try:
            gap = await check_engine(self._engine, probe, tolerance, max_tokens)
        except Mismatch as error:
            async with connect(self._config, self._config.network.broker) as channel:
                request = ReportMismatchRequest(reason=str(error))
                with contextlib.suppress(grpc.aio.AioRpcError):
                    await BrokerServiceStub(channel).ReportMismatch(request, timeout=10)
            raise
        _log.info("joined at version %d, with a logprob gap of %.2g", self.version, gap)
        self.joined.set()
