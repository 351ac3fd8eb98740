"""Turns the messages of one stream into events for the run, and holds a peer to their order."""

from collections.abc import Callable

from tunix_broker.protocol.refusals import Refused, Replaced
from tunix_broker.protocol.validation import find_status_fault, find_trainer_fault
from tunix_broker.run import Run, TrainerLink
from tunix_broker.scheduling.leases import Send
from tunix_common.protos.broker_pb2 import (
    CollectRequest,
    CollectResponse,
    TrainRequest,
    TrainResponse,
)


class WorkerConversation:
    def __init__(self, run: Run, send: Send) -> None:
        self._dispatcher = run.dispatcher
        self._send = send
        self._worker = ""

    def hear(self, request: CollectRequest) -> None:
        if fault := find_status_fault(request.status):
            raise Refused(f"The worker's status is refused: {fault}.")
        leases = self._dispatcher.leases
        if not self._worker:
            if not request.status.worker:
                raise Refused("The first message must be a WorkerStatus with a name.")
            self._worker = request.status.worker
            leases.connect(request.status, self._send)
        worker = leases.workers.get(self._worker)
        if worker is None or worker.send is not self._send:
            raise Replaced(f"Another worker has connected as `{self._worker}`.")
        worker.break_silence()
        if request.HasField("submit"):
            self._send(
                CollectResponse(receipt=self._dispatcher.submit(self._worker, request.submit))
            )
        else:
            worker.hear(request.status)
            if request.status.leaving:
                worker.capacity = 0
                leases.release_all(worker, lost=False)

    def hang_up(self) -> None:
        self._dispatcher.leases.disconnect(self._worker, self._send)


class TrainerConversation:
    def __init__(self, run: Run, send: Callable[[TrainResponse | Refused], None]) -> None:
        self._run = run
        self._send = send
        self._link: TrainerLink | None = None

    def hear(self, request: TrainRequest) -> None:
        if request.HasField("hello") != (self._link is None):
            raise Refused("The first message, and only the first, must be a TrainerHello.")
        if fault := find_trainer_fault(request, self._run.max_tokens):
            raise Refused(f"The trainer is refused: {fault}.")
        if self._link is None:
            self._link = self._run.connect_trainer(request.hello, self._send)
        else:
            self._run.hear_trainer(self._link, request)

    def hang_up(self) -> None:
        if self._link:
            self._run.disconnect_trainer(self._link)
