"""An episode's stream to a sampler. If its sampler is lost, a reply goes on at another."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Sequence

import grpc
import numpy as np

from tunix_common.config.pipeline import Sampling
from tunix_common.protos import sampler_pb2_grpc
from tunix_common.protos.sampler_pb2 import GenerateRequest, GenerateResponse
from tunix_common.rpc.arrays import unpack_ints
from tunix_common.rpc.channels import PeerLost
from tunix_common.rpc.pool import Pool, Replica
from tunix_common.rpc.streams import Stream
from tunix_common.telemetry.names import Cause, Detail
from tunix_common.telemetry.timeline import Timeline
from tunix_rollout.tokens.reply_tree import GrowingSegment, IsOver


class Samplers:
    """The run's samplers as one worker sees them, shared by all its episodes."""

    def __init__(self, pool: Pool, places_each: int, stop_tokens: Sequence[int]) -> None:
        self.pool = pool
        self.stop_tokens = stop_tokens
        self.open_requests = 0
        self._places_each = places_each

    @property
    def load(self) -> float:
        """This worker's open requests, as a share of what the samplers can run at once."""
        ready = self.pool.ready
        return self.open_requests / (ready * self._places_each) if ready else 1


class SamplerClient:
    """Samples one episode's replies, one at a time.

    The sampler remembers the stream's last prompt and reply, so a turn sends only the new tokens.
    """

    def __init__(
        self,
        samplers: Samplers,
        timeline: Timeline,
        *,
        group: int,
        min_version: int,
        sampling: Sampling,
        seeds: np.random.Generator,
        records_routes: bool = False,
    ) -> None:
        self._records_routes = records_routes
        self._samplers = samplers
        self._timeline = timeline
        self._group = group
        self._min_version = min_version
        self._sampling = sampling
        self._seeds = seeds
        self._held = contextlib.AsyncExitStack()
        self._link: tuple[Replica, Stream[GenerateRequest, GenerateResponse]] | None = None
        # The segment whose first `_known` tokens the stream remembers.
        self._context: GrowingSegment | None = None
        self._known = 0

    async def generate(
        self, segment: GrowingSegment, max_tokens: int, is_over: IsOver | None = None
    ) -> float:
        """Adds a reply to the segment. Returns the seconds spent generating, as opposed to waiting."""
        start, limit = len(segment), len(segment) + max_tokens
        self._samplers.open_requests += 1
        try:
            while True:
                replica, stream = self._link or await self._connect()
                silent = replica.silent_seconds
                try:
                    seconds = await self._ask(stream, segment, limit, is_over)
                    return max(seconds - (replica.silent_seconds - silent), 0)
                except (grpc.aio.AioRpcError, PeerLost) as error:
                    if not self._samplers.pool.can_move_on(replica, error):
                        raise
                    await self.close()
                # The reply may be complete, if the sampler was lost just before it could say so.
                reply = unpack_ints(segment.tokens(start)).tolist()
                if reply and (len(segment) == limit or reply[-1] in self._samplers.stop_tokens):
                    return 0
                await asyncio.sleep(0.05)
        finally:
            self._samplers.open_requests -= 1

    def remembers(self, segment: GrowingSegment) -> bool:
        return segment is self._context

    async def close(self) -> None:
        self._link = self._context = None
        await self._held.aclose()

    async def _connect(self) -> tuple[Replica, Stream[GenerateRequest, GenerateResponse]]:
        with self._timeline.span(Cause.SAMPLER_QUEUE, Detail.NO_SAMPLER):
            replica = await self._held.enter_async_context(self._samplers.pool.take(self._group))
        self._link = (
            replica,
            Stream(sampler_pb2_grpc.SamplerServiceStub(replica.channel).Generate()),
        )
        self._held.callback(self._link[1].close)
        return self._link

    async def _ask(
        self,
        stream: Stream[GenerateRequest, GenerateResponse],
        segment: GrowingSegment,
        limit: int,
        is_over: IsOver | None,
    ) -> float:
        keep = self._known if segment is self._context else 0
        request = GenerateRequest(
            keep=keep,
            tokens=segment.tokens(keep),
            max_tokens=limit - len(segment),
            temperature=self._sampling.temperature,
            top_p=self._sampling.top_p,
            top_k=self._sampling.top_k,
            stop_tokens=self._samplers.stop_tokens,
            min_version=self._min_version,
            seed=int(self._seeds.integers(2**63)),
            routes_from=segment.routed if self._records_routes else None,
        )
        with self._timeline.span(Cause.GENERATION) as span:
            await stream.send(request)
            while True:
                response = await stream.receive()
                segment.add_sampled(response.tokens, response.logprobs, response.versions)
                segment.add_routes(response.routes, response.routed)
                if (has_stopped := bool(is_over and is_over())) or response.finish:
                    break
        self._context, self._known = segment, len(segment)
        if has_stopped:
            await self.close()  # That ends the reply. What the stream remembers is about to be cut.
        for name, seconds in [
            (Cause.WEIGHTS, response.weights_seconds),
            (Cause.SAMPLER_QUEUE, response.queue_seconds),
        ]:
            if seconds > 1e-3:
                start, span.start = span.start, min(span.start + seconds, span.end)
                self._timeline.add(name, start, span.start)
        return max(time.time() - span.start, 0)


class SamplerStreams:
    """Samples one episode's replies, with a stream for each that is open at once. Usually one is."""

    def __init__(self, make_client: Callable[[], SamplerClient]) -> None:
        self._make_client = make_client
        self._idle: list[SamplerClient] = []

    async def generate(
        self, segment: GrowingSegment, max_tokens: int, is_over: IsOver | None
    ) -> float:
        """As `SamplerClient.generate`. Cancelling it ends the reply."""
        self._idle.sort(key=lambda client: client.remembers(segment))
        client = self._idle.pop() if self._idle else self._make_client()
        try:
            seconds = await client.generate(segment, max_tokens, is_over)
        except BaseException:
            await client.close()
            raise
        self._idle.append(client)
        return seconds

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().close()
