"""Drives the broker's state machine by hand, as one rollout worker and one trainer."""

from tests.support.episodes import make_episode
from tunix_broker.monitoring.monitor import Monitor
from tunix_broker.protocol.conversations import TrainerConversation, WorkerConversation
from tunix_broker.run import Run
from tunix_broker.store.run_store import RunStore
from tunix_broker.tasks.inputs import read_inputs
from tunix_common.protos.broker_pb2 import (
    Bucket,
    CollectRequest,
    Consumed,
    Scores,
    StepApplied,
    Submit,
    TrainerHello,
    TrainRequest,
    WorkerStatus,
)


class HandBroker:
    def __init__(self, config, buckets=None, **hello):
        config.run_dir.mkdir(parents=True, exist_ok=True)
        self.store = RunStore(config.run_dir, write=True)
        self.monitor = Monitor(config, self.store)
        self.run = Run(config, self.store, read_inputs(config), self.monitor.step_figures)
        self.leases = {}
        """The latest lease of each group."""
        self.to_trainer = []
        self._worker = WorkerConversation(self.run, self._to_worker)
        self._trainer = TrainerConversation(self.run, self.to_trainer.append)
        top = config.rollout.max_episode_tokens
        buckets = buckets or [Bucket(rows=1, length=top, targets=4 * top)]
        hello = TrainerHello(trainer="t", buckets=buckets, **hello)
        self._hear(self._trainer, TrainRequest(hello=hello))
        assert self.to_trainer.pop(0).HasField("welcome")
        status = WorkerStatus(worker="w", capacity=10_000, scorers=config.scorers)
        self._hear(self._worker, CollectRequest(status=status))

    def _to_worker(self, response):
        if response.HasField("lease"):
            self.leases[response.lease.hold.group] = response.lease

    def _hear(self, conversation, request):
        conversation.hear(request)
        self.run.advance()

    def submit(self, episode):
        submit = Submit(lease=self.leases[episode.group].hold.number, episode=episode)
        self._hear(self._worker, CollectRequest(submit=submit))

    def score(self, group, **scores):
        self._hear(
            self._worker, CollectRequest(scores=Scores(hold=self.leases[group].hold, **scores))
        )

    def finish(self, group, rewards):
        for index, reward in enumerate(rewards):
            self.submit(make_episode(group, index, reward, version=self.leases[group].version))

    def take(self):
        """Answers the micro-batches sent so far and any that follow, up to the close of a step.

        Returns them, and the CloseStep or None.
        """
        batches = []
        while self.to_trainer:
            message = self.to_trainer.pop(0)
            if message.HasField("close"):
                self._hear(
                    self._trainer, TrainRequest(applied=StepApplied(step=message.close.step))
                )
                return batches, message.close
            if message.HasField("micro_batch"):
                batches.append(message.micro_batch)
                self._hear(self._trainer, TrainRequest(consumed=Consumed()))
        return batches, None
