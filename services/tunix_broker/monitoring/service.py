"""The broker's telemetry service, and the writing of what it learns.

All of its disk and network work is done in threads, and a failure of that is logged and passed over.
So a full disk or a stalled export loses telemetry, and holds up nothing else.
"""

import asyncio
import contextlib
import json
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import grpc

from tunix_broker.monitoring import exports
from tunix_broker.monitoring.live_state import LiveState
from tunix_broker.monitoring.monitor import Monitor
from tunix_broker.monitoring.views import read_view
from tunix_broker.run import Run
from tunix_broker.store.span_store import SpanWriter, StoredSpan
from tunix_common.config import RunConfig
from tunix_common.errors import InputError
from tunix_common.protos import telemetry_pb2, telemetry_pb2_grpc
from tunix_common.protos.telemetry_pb2 import (
    ReadRequest,
    ReadResponse,
    ReportRequest,
    ReportResponse,
)
from tunix_common.rpc.server import Server, reachable_address
from tunix_common.telemetry import recorder
from tunix_common.telemetry.names import Gauge

_WRITE_SECONDS = 2
_LAST_WRITE_SECONDS = 2
_BATCH_CHARACTERS = 2**19
Context = grpc.aio.ServicerContext
_log = logging.getLogger(__name__)


class _Writer:
    """A thread for one destination. Nobody waits for it while the run goes on."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._thread = ThreadPoolExecutor(1, name)
        self.failing = False
        self.progress: object = None
        self.last: Future[None] = self._thread.submit(lambda: None)

    def submit(self, function: Callable[..., None], *arguments: Any) -> None:
        self.last = self._thread.submit(self._try, function, *arguments)

    def _try(self, function: Callable[..., None], *arguments: Any) -> None:
        try:
            function(*arguments)
            self.failing = False
        except Exception as error:
            if not self.failing:
                _log.warning("%s cannot be written, and training goes on: %r", self._name, error)
            self.failing = True


class TelemetryService(telemetry_pb2_grpc.TelemetryServiceServicer):
    """Takes the replicas' reports, answers the console's questions, and keeps the exports current."""

    def __init__(self, config: RunConfig, run: Run, monitor: Monitor, server: Server) -> None:
        self._config = config
        self._run = run
        self._monitor = monitor
        self._situation = LiveState(run, monitor, time.time())
        self._spans = SpanWriter(config.run_dir, config.telemetry.max_spans)
        self._spans_writer = _Writer("telemetry.db")
        figures = exports.PrometheusFigures(config.run_dir, run.admission.published)
        recorder.current.get().collectors.append(figures)
        self._exports: list[tuple[Any, _Writer]] = [(figures, _Writer("Prometheus's figures"))]
        if config.telemetry.tensorboard:
            self._exports.append((exports.TensorBoard(config.run_dir), _Writer("TensorBoard")))
        if config.telemetry.wandb:
            self._exports.append((exports.WeightsAndBiases(config), _Writer("Weights & Biases")))
        recorder.gauge(Gauge.VERSION, lambda: run.admission.published)
        recorder.gauge("depth", lambda: run.admission.depth)
        recorder.gauge(Gauge.RUNNING_GROUPS, lambda: len(run.dispatcher.leases.groups))
        server.add(
            self,
            telemetry_pb2_grpc.add_TelemetryServiceServicer_to_server,
            telemetry_pb2.DESCRIPTOR,
        )

    async def run(self) -> None:
        """Writes every few seconds, and a last time when it is cancelled."""
        if not self._config.telemetry.enabled:
            await asyncio.Event().wait()
        try:
            while True:
                self._write(final=False)
                await asyncio.sleep(_WRITE_SECONDS)
        finally:
            self._write(final=True)
            writers = [self._spans_writer, *(writer for _, writer in self._exports)]
            wait([writer.last for writer in writers], timeout=_LAST_WRITE_SECONDS)

    def _write(self, final: bool) -> None:
        if final or self._spans_writer.last.done():
            try:
                self._write_situation(final)
            except Exception:
                _log.exception("the run's situation cannot be described, and training goes on")
        # The figures change only when a step is published or an evaluation ends.
        progress = self._run.admission.published, len(self._run.dispatcher.evaluations.open)
        for export, writer in self._exports:
            if final or (writer.last.done() and (writer.failing or writer.progress != progress)):
                writer.progress = progress
                writer.submit(export.update)
        if final:
            for target, writer in [(self._spans, self._spans_writer), *self._exports]:
                writer.submit(target.close)

    def _write_situation(self, final: bool) -> None:
        situation = self._situation.describe(time.time())
        if final and situation["state"] == "running":
            situation["state"] = "stopped"
        spans = list(self._monitor.unsaved)
        self._monitor.unsaved.clear()
        self._spans_writer.submit(self._save, spans, situation)

    def _save(self, spans: list[StoredSpan], situation: dict[str, Any]) -> None:
        self._spans.write(spans, situation=situation)
        exports.write_targets(self._config.run_dir, situation["replicas"])

    async def Report(self, request: ReportRequest, context: Context) -> ReportResponse:
        response = ReportResponse(time=time.time())
        if request.replica and self._config.telemetry.enabled:
            request.address = reachable_address(request.address, context.peer())
            request.metrics_address = reachable_address(request.metrics_address, context.peer())
            self._monitor.hear(request)
        return response

    async def Read(self, request: ReadRequest, context: Context) -> AsyncIterator[ReadResponse]:
        arguments = None
        with contextlib.suppress(ValueError, RecursionError):
            arguments = json.loads(request.arguments_json or "{}")
        if not isinstance(arguments, dict):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "Expected a JSON object.")
        items = read_view(self._config.run_dir, request.view, arguments)
        # One thread for the whole call, because a SQLite connection belongs to its thread.
        thread = ThreadPoolExecutor(1)
        try:
            while batch := await asyncio.wrap_future(thread.submit(_next_batch, items)):
                yield ReadResponse(items_json=f"[{','.join(batch)}]")
        except InputError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        finally:
            thread.submit(items.close)
            thread.shutdown(wait=False)


def _next_batch(items: Iterator[dict[str, Any]]) -> list[str]:
    batch, size = [], 0
    while size < _BATCH_CHARACTERS and (item := next(items, None)) is not None:
        batch.append(json.dumps(item))
        size += len(batch[-1])
    return batch
