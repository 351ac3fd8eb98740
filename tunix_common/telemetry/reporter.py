"""Sends a service's recorder to the broker, with its times put on the broker's clock.

A report that cannot be delivered is dropped. The service never waits for one, except briefly as it ends.
"""

import asyncio
import contextlib
import heapq
import logging
import time
from collections import deque
from collections.abc import AsyncIterator

import grpc

from tunix_common.config import RunConfig
from tunix_common.protos.telemetry_pb2 import ReportRequest
from tunix_common.protos.telemetry_pb2_grpc import TelemetryServiceStub
from tunix_common.rpc.channels import connect
from tunix_common.telemetry import recorder
from tunix_common.telemetry.recorder import Recorder

# Waking up to report is most of telemetry's cost, so reports are rare. A sampler's are the most
# frequent, because only they feed a step's metrics.
_REPORT_SECONDS = {
    "sampler": 1,
    "teacher": 2,
    "trainer": 2,
    "rollout": 2,
    "broker": 5,
    "environment": 5,
}
_MAX_EPISODES = 256
_log = logging.getLogger(__name__)


class ClockOffset:
    """Estimates the broker's clock minus ours from the quickest of the recent round trips.

    The broker read its clock at some moment of the trip, so the error is at most half of it.
    """

    def __init__(self) -> None:
        self._samples: deque[tuple[float, float]] = deque(maxlen=64)

    def observe(self, sent: float, broker: float, received: float) -> float:
        trip, offset = abs(received - sent), broker - (sent + received) / 2
        # Two estimates that cannot both be right mean that a clock has been set.
        if any(abs(offset - old) > (trip + other) / 2 + 0.01 for other, old in self._samples):
            self._samples.clear()
        self._samples.append((trip, offset))
        trip, offset = min(self._samples)
        # An offset within the measurement's error counts as none, as on a single host.
        return offset if abs(offset) > trip / 2 else 0.0


class Reporter:
    """Sends the broker a service's spans, counters, gauges and running episodes, periodically.

    Each round trip also updates the estimate of the broker's clock.
    """

    def __init__(self, notes: Recorder, identity: ReportRequest, broker: TelemetryServiceStub):
        self._notes = notes
        self._identity = identity
        self._broker = broker
        self._clock = ClockOffset()
        self._in_touch = False

    async def run(self) -> None:
        loop, due = asyncio.get_running_loop(), asyncio.Event()

        def report_soon() -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(due.set)

        self._notes.report_soon = report_soon
        while True:
            due.clear()
            await self.report(timeout=10)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_REPORT_SECONDS[self._identity.service]):
                    await due.wait()

    async def report(self, timeout: float) -> None:
        try:
            # Until the broker has answered, its clock is unknown and the spans stay in the recorder.
            if not self._in_touch:
                for _ in range(3):
                    await self._send(ReportRequest(), timeout)
            await self._send(self._take(), timeout)
        except Exception as error:
            self._in_touch = False
            if not isinstance(error, grpc.aio.AioRpcError):
                _log.warning("a telemetry report was lost: %r", error)

    async def _send(self, request: ReportRequest, timeout: float) -> None:
        sent = time.time()
        try:
            response = await self._broker.Report(request, timeout=timeout, wait_for_ready=True)
        except grpc.aio.AioRpcError:
            self._notes.counters["dropped_spans"] += len(request.spans)
            raise
        self._notes.clock_offset = self._clock.observe(sent, response.time, time.time())
        self._in_touch = True

    def _take(self) -> ReportRequest:
        notes = self._notes
        report = ReportRequest(
            time=time.time() + notes.clock_offset,
            clock_offset=notes.clock_offset,
            spans=[notes.ended.popleft() for _ in range(len(notes.ended))],
            gauges=notes.read_gauges(),
            counters=dict(notes.counters, cpu_seconds=time.process_time()),
        )
        report.MergeFrom(self._identity)
        report.spans.extend(span for span in list(notes.open.values()) if not span.end)
        recorder.to_broker_clock(report.spans)
        for group, index in heapq.nsmallest(_MAX_EPISODES, notes.episodes):
            if spans := notes.episodes[group, index].spans:
                start = spans[0].start + notes.clock_offset
                running = report.episodes.add(group=group, index=index, start=start)
                running.doing.CopyFrom(next((s for s in reversed(spans) if not s.end), spans[-1]))
                recorder.to_broker_clock([running.doing])
        return report


@contextlib.asynccontextmanager
async def reporting(
    config: RunConfig, notes: Recorder, identity: ReportRequest
) -> AsyncIterator[None]:
    """Reports for as long as the block runs. Each report also has the fields of `identity`."""
    async with connect(config, config.network.broker) as channel:
        reporter = Reporter(notes, identity, TelemetryServiceStub(channel))
        task = asyncio.create_task(reporter.run())
        try:
            yield
            await reporter.report(timeout=0.2)
        finally:
            task.cancel()
