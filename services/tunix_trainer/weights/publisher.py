"""Serves the newest weights to samplers. The trainer never waits for one of them."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

import grpc
import numpy as np

from tunix_common.config import RunConfig
from tunix_common.models.config import ModelConfig
from tunix_common.models.decoder import Params
from tunix_common.models.hub import model_folder
from tunix_common.models.tensors import unstack
from tunix_common.protos import weights_pb2, weights_pb2_grpc
from tunix_common.protos.weights_pb2 import Probe, SubscribeRequest, SubscribeResponse
from tunix_common.rpc.arrays import pack_floats, pack_ints
from tunix_common.rpc.server import Server
from tunix_common.telemetry import recorder
from tunix_common.weights.transfer import Weights, WeightsServer, describe, with_difference
from tunix_trainer.weights.probe import LENGTHS, probe_tokens
from tunix_trainer.weights.sources import Member, Sources

_LOOK_AGAIN_SECONDS = 0.25


@dataclass(frozen=True)
class Offer:
    """A new version that the training loop hands to the publisher. It may still be on the devices."""

    version: int
    snapshot: Params
    logits: np.ndarray
    """This version's logits on `Publisher.probe_tokens`, for a new sampler's join check."""
    precision: str


class Publisher(weights_pb2_grpc.VersionsServiceServicer):
    """Announces each new version to the samplers, and tells each one where to download it.

    The training loop calls `offer`, which returns at once. Only the newest version is kept, so a
    slow sampler skips some. Each sampler has one `Subscribe` stream, on which it reports what it
    holds and asks for the next version.
    """

    def __init__(self, config: RunConfig, model: ModelConfig) -> None:
        self.probe_tokens = probe_tokens(model_folder(config.model), model.vocabulary)
        self.weights_server = WeightsServer()
        self._model = model
        self._differences = config.sampler.differences
        self._offered: Offer
        self._offer_made = asyncio.Event()
        self._announcement = SubscribeResponse(version=-1)
        self._probe = Probe()
        self._sources = Sources()
        self._changed = asyncio.Condition()

    def add_to(self, server: Server) -> None:
        server.add(
            self, weights_pb2_grpc.add_VersionsServiceServicer_to_server, weights_pb2.DESCRIPTOR
        )
        self.weights_server.add_to(server)

    def offer(self, offer: Offer) -> None:
        self._offered = offer
        self._offer_made.set()

    async def run(self) -> None:
        """Copies each offered version to host memory and announces it, while the next step runs."""
        while await self._offer_made.wait():
            self._offer_made.clear()
            await self._publish(self._offered)

    async def _publish(self, offer: Offer) -> None:
        self.weights_server.weights = weights = await asyncio.to_thread(self._describe, offer)
        self._announcement = SubscribeResponse(
            version=offer.version, checksum=weights.checksum, keep=self._uses_differences(offer)
        )
        self._probe = Probe(
            tokens=pack_ints(self.probe_tokens),
            lengths=LENGTHS,
            logits=pack_floats(offer.logits),
            precision=offer.precision,
        )
        async with self._changed:
            self._changed.notify_all()

    def _uses_differences(self, offer: Offer) -> bool:
        # In float32 a step changes nearly every weight, so a sampler would keep a base for nothing.
        pays = self._differences == "auto" and offer.precision == "bfloat16"
        return pays or self._differences == "always"

    def _describe(self, offer: Offer) -> Weights:
        with recorder.span("weights_gather", f"version {offer.version}"):
            arrays = {name: np.asarray(array) for name, array in offer.snapshot.items()}
            weights = describe(unstack(arrays, self._model))
            if self.weights_server.weights is None or not self._uses_differences(offer):
                return weights
            always = self._differences == "always"
            return with_difference(weights, self.weights_server.weights, always=always)

    async def Subscribe(
        self, requests: AsyncIterator[SubscribeRequest], context: grpc.aio.ServicerContext
    ) -> None:
        member = Member()
        self._sources.members.append(member)
        try:
            async for request in requests:
                member.address = request.address
                now = time.monotonic()
                self._sources.report(member, request.version, now, failed=request.source_failed)
                async with self._changed:
                    self._changed.notify_all()
                if request.ask:
                    await context.write(await self._answer(member, request))
        finally:
            self._sources.members.remove(member)

    async def _answer(self, member: Member, request: SubscribeRequest) -> SubscribeResponse:
        # A joining sampler needs the probe, even if it already has the newest version.
        least = max(request.version if request.joining else request.version + 1, 0)
        async with self._changed:
            await self._changed.wait_for(lambda: self._announcement.version >= least)
            while not self._assign_source(member, request):
                # A download that we wait for may become overdue, or its sampler may die.
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_LOOK_AGAIN_SECONDS):
                        await self._changed.wait()
            response = SubscribeResponse(probe=self._probe if request.joining else None)
            if member.download and member.download.peer:
                response.peer = member.download.peer.address
            response.MergeFrom(self._announcement)
            return response

    def _assign_source(self, member: Member, request: SubscribeRequest) -> bool:
        """Sets `member.download`, if it needs one. Returns False if it must wait for a source."""
        version, weights = self._announcement.version, self.weights_server.weights
        if version == request.version or weights is None:
            return True
        # A sampler at version 0 has downloaded nothing, and so has no base.
        in_full = request.version == 0 or version - request.version > len(weights.differences)
        now = time.monotonic()
        download = self._sources.assign(
            member, version, weights.size, now, in_full=in_full, direct=request.source_failed
        )
        return download is not None
