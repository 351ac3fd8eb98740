"""Records an XProf capture on request. While it does, each of our spans is also an annotation in it."""

import asyncio
import tempfile
import time
from collections.abc import AsyncIterator
from pathlib import Path

import grpc
import jax

from tunix_common.protos import telemetry_pb2_grpc
from tunix_common.protos.telemetry_pb2 import CaptureRequest, CaptureResponse
from tunix_common.telemetry.recorder import Recorder

MAX_SECONDS = 60
_PART_BYTES = 2**20


class Profiler(telemetry_pb2_grpc.ProfileServiceServicer):
    """The gRPC service behind `tunixctl profile`, on the trainer and on each sampler.

    It records one capture at a time, and streams the file back, so no shared disk is needed.
    """

    def __init__(self, notes: Recorder, refusal: str = "") -> None:
        """If `refusal` is given, every capture is refused with that message."""
        self._notes = notes
        self._refusal = refusal
        self._recording: asyncio.Future[bytes] | None = None

    async def Capture(
        self, request: CaptureRequest, context: grpc.aio.ServicerContext
    ) -> AsyncIterator[CaptureResponse]:
        if not 0 < request.seconds <= MAX_SECONDS:
            fault = f"A capture lasts more than 0 and at most {MAX_SECONDS} seconds."
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, fault)
        if self._refusal:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, self._refusal)
        # The profiler would initialize JAX's backend, which must not happen before the hosts of a
        # trainer have joined. A first compilation shows that they have.
        if "compile" not in self._notes.span_seconds:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "It is still starting.")
        if self._recording and not self._recording.done():
            await context.abort(grpc.StatusCode.ABORTED, "Another capture is being recorded.")
        self._recording = asyncio.ensure_future(asyncio.to_thread(self._record, request.seconds))
        capture = await asyncio.shield(self._recording)
        self._recording = None
        for start in range(0, len(capture), _PART_BYTES):
            yield CaptureResponse(data=capture[start : start + _PART_BYTES])

    def _record(self, seconds: float) -> bytes:
        options = jax.profiler.ProfileOptions()
        # Tracing each Python call would slow the service that is being measured.
        options.python_tracer_level = 0
        with tempfile.TemporaryDirectory() as folder:
            with jax.profiler.trace(folder, profiler_options=options):
                self._notes.annotate = self._annotation
                try:
                    with self._annotation("capture", ""):
                        time.sleep(seconds)
                finally:
                    self._notes.annotate = None
            return next(Path(folder).rglob("*.xplane.pb")).read_bytes()

    def _annotation(self, name: str, detail: str) -> jax.profiler.TraceAnnotation:
        # The span's start on the broker's clock, to line it up with `tunixctl trace`. It is passed
        # as text so that it keeps all its digits.
        when = f"{time.time() + self._notes.clock_offset:.6f} s"
        if detail.startswith("step "):
            step = int(detail.removeprefix("step "))
            return jax.profiler.StepTraceAnnotation(name, step_num=step, broker_time=when)
        return jax.profiler.TraceAnnotation(name, detail=detail, broker_time=when)
