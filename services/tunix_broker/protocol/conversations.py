"""The broker's side of its two streams: one with each rollout worker, and one with the trainer.

A conversation checks each message, holds its peer to the order in `broker.proto`, and tells the run
what has happened. A peer that breaks a rule is refused, and nothing else is affected.
"""

import logging
from collections.abc import Callable

import grpc

from tunix_broker.protocol.validation import (
    find_fault,
    find_scores_fault,
    find_status_fault,
    find_trainer_fault,
    find_worker_mismatch,
)
from tunix_broker.run import Run
from tunix_broker.scheduling.leases import Send
from tunix_broker.store.records import Group
from tunix_broker.training.feed import TrainerLink
from tunix_common.protos.broker_pb2 import (
    CollectRequest,
    CollectResponse,
    Hold,
    Receipt,
    Scores,
    Submit,
    TrainerHello,
    TrainRequest,
    TrainResponse,
)

_log = logging.getLogger(__name__)


class Refused(Exception):
    """This peer cannot take part in the run. Its stream is ended with `code` and the message."""

    code = grpc.StatusCode.FAILED_PRECONDITION


class Replaced(Refused):
    """Another process has taken this one's place. It should exit, and may start as a new one."""

    code = grpc.StatusCode.ABORTED


class Superseded(Refused):
    """A later stream has taken this one's place. The peer may connect again, as it may be its own."""

    code = grpc.StatusCode.UNAVAILABLE

    def __init__(self) -> None:
        super().__init__("A later stream is now the trainer's.")


class WorkerConversation:
    """One `Collect` stream. The worker reports its status, episodes and scores, and is sent leases."""

    def __init__(self, run: Run, send: Send) -> None:
        self._run = run
        self._leases = run.dispatcher.leases
        self._send = send
        self._worker = ""
        self._mismatch: str | None = None
        """Kept, since only the first status has the settings, and more may be on their way."""

    def hear(self, request: CollectRequest) -> None:
        if fault := find_status_fault(request.status):
            raise Refused(f"The worker's status is refused: {fault}.")
        if not self._worker:
            if not request.status.worker:
                raise Refused("The first message must be a WorkerStatus with a name.")
            self._mismatch = self._mismatch or find_worker_mismatch(
                request.status, self._run.config
            )
            if self._mismatch:
                raise Refused(
                    f"The rollout worker is refused: {self._mismatch}. "
                    "Restart it with the broker's run file."
                )
            self._worker = request.status.worker
            self._leases.connect(request.status, self._send)
        worker = self._leases.workers.get(self._worker)
        if worker is None or worker.send is not self._send:
            raise Replaced(f"Another worker has connected as `{self._worker}`.")
        worker.mark_alive()
        if request.HasField("submit"):
            self._send(CollectResponse(receipt=self._receive(request.submit)))
        elif request.HasField("scores"):
            self._send(CollectResponse(receipt=self._receive_scores(request.scores)))
        elif request.HasField("lost_host"):
            self._leases.lose_host(self._worker, request.lost_host)
        else:
            worker.update(request.status)
            if request.status.leaving:
                worker.capacity = 0
                self._leases.release_all(worker, lost=False)

    def _receive(self, submit: Submit) -> Receipt:
        """Stores the episode if it is new, sound, and played under its group's current lease."""
        run, episode = self._run, submit.episode
        receipt = Receipt(hold=Hold(group=episode.group, number=submit.lease), index=episode.index)
        if run.store.has_episode(episode.group, episode.index):
            return receipt
        group = self._leases.groups.get(episode.group)
        if group is None or (group.worker, group.lease) != (self._worker, submit.lease):
            receipt.refusal = "its lease has ended"
        elif episode.index not in group.missing:
            receipt.refusal = "its group has no such episode"
        elif fault := find_fault(
            episode,
            range(group.version, run.admission.open_step),
            run.vocabulary,
            run.max_tokens,
            run.routes,
        ):
            _log.warning("refused episode %d of group %d: %s", episode.index, group.id, fault)
            receipt.refusal = fault
            self._lease_again(group)
        else:
            run.dispatcher.add_episode(group, episode)
        return receipt

    def _receive_scores(self, scores: Scores) -> Receipt:
        """Stores them if they are sound, and made under their group's current lease."""
        run, receipt = self._run, Receipt(hold=scores.hold)
        group = self._leases.groups.get(scores.hold.group)
        if group is None:
            return receipt
        if not group.is_played or (group.worker, group.lease) != (self._worker, scores.hold.number):
            receipt.refusal = "it holds no lease to score that group"
            return receipt
        episodes = run.store.graded_episodes(group.id)
        if fault := find_scores_fault(
            scores, run.dispatcher.scoring_order(group), episodes.values()
        ):
            _log.warning("refused the scores of group %d: %s", group.id, fault)
            receipt.refusal = fault
            self._lease_again(group)
        else:
            run.dispatcher.add_scores(group, scores, episodes)
        return receipt

    def _lease_again(self, refused: Group) -> None:
        refused.refusals += 1
        self._leases.release(refused, lost=False)

    def hang_up(self) -> None:
        self._leases.disconnect(self._worker, self._send)


class TrainerConversation:
    """One `Train` stream. The trainer is sent micro-batches, and reports steps and checkpoints."""

    def __init__(self, run: Run, send: Callable[[TrainResponse | Refused], None]) -> None:
        self._run = run
        self._send = send
        self._link: TrainerLink | None = None

    def hear(self, request: TrainRequest) -> None:
        run = self._run
        if request.HasField("hello") != (self._link is None):
            raise Refused("The first message, and only the first, must be a TrainerHello.")
        if fault := find_trainer_fault(request, run.max_tokens, run.algorithm.columns):
            raise Refused(f"The trainer is refused: {fault}.")
        if self._link is None:
            self._link = self._admit(request.hello)
        elif self._link is not run.trainer:
            raise Superseded
        else:
            run.hear_trainer(self._link, request)

    def _admit(self, hello: TrainerHello) -> TrainerLink:
        fencing = self._run.fencing
        if reason := fencing.why_unfit(hello):
            raise Refused(reason)
        if not fencing.claim(hello.trainer):
            raise Replaced("Another trainer has taken this one's place.")
        return self._run.connect_trainer(hello, self._send, close=lambda: self._send(Superseded()))

    def hang_up(self) -> None:
        if self._link:
            self._run.disconnect_trainer(self._link)
