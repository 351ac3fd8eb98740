"""The broker's state machine with any number of hand-driven peers, any of which can be lost."""

import json

from tests.support.episodes import make_episode
from tunix_broker.protocol.conversations import Refused, TrainerConversation, WorkerConversation
from tunix_broker.run import Run
from tunix_broker.store.resuming import record_config
from tunix_broker.store.run_store import RunStore
from tunix_broker.tasks.inputs import read_inputs
from tunix_common.protos.broker_pb2 import (
    Bucket,
    Checkpoint,
    CollectRequest,
    Consumed,
    Scores,
    StepApplied,
    Submit,
    TrainerHello,
    TrainRequest,
    WorkerStatus,
)


class Broker:
    def __init__(self, config):
        self.store = None
        self.restart(config)

    def restart(self, config=None):
        """As after a kill: whatever was not committed is gone."""
        if self.store:
            self.store.close()
        self.config = config or self.config
        self.config.run_dir.mkdir(parents=True, exist_ok=True)
        self.store = RunStore(self.config.run_dir, write=True)
        self.store.db.execute("PRAGMA synchronous = OFF")
        record_config(self.store, self.config)
        self.run = Run(self.config, self.store, read_inputs(self.config))
        self.settle()

    def settle(self, seconds=0):
        self.run.pass_time(seconds)
        self.run.advance()
        self.store.commit()

    @property
    def progress(self):
        return self.run.progress()


class Worker:
    def __init__(self, broker, name="worker", capacity=10_000):
        self._broker, self._name, self._capacity = broker, name, capacity
        self.leases = {}
        """By group, those that it holds."""
        self.granted = []
        self.receipts = []
        self.connect()

    def connect(self):
        self._conversation = WorkerConversation(self._broker.run, self._receive)
        holds = [lease.hold for lease in self.leases.values()]
        self.report(holds=holds, scorers=self._broker.config.scorers)

    def hang_up(self):
        self._conversation.hang_up()

    def report(self, **status):
        self._say(status=WorkerStatus(worker=self._name, capacity=self._capacity, **status))

    def submit(self, lease, index, reward):
        """Returns why it was refused, or nothing."""
        episode = make_episode(lease.hold.group, index, reward, version=lease.version)
        self._say(submit=Submit(lease=lease.hold.number, episode=episode))
        return self.receipts[-1].refusal

    def score(self, group, **scores):
        """Returns why they were refused, or nothing."""
        self._say(scores=Scores(hold=self.leases.pop(group).hold, **scores))
        return self.receipts[-1].refusal

    def lose_host(self, lease):
        self._say(lost_host=lease.hold)

    def finish(self, group, fail=False):
        lease = self.leases.pop(group)
        for index in lease.indices:
            assert not self.submit(lease, index, None if fail else float(index))

    def finish_all(self, but=lambda lease: False):
        """Also finishes what it is given meanwhile."""
        while groups := [group for group, lease in self.leases.items() if not but(lease)]:
            self.finish(groups[0])

    def _say(self, **request):
        self._conversation.hear(CollectRequest(**request))
        self._broker.settle()

    def _receive(self, response):
        if response.HasField("lease"):
            self.leases[response.lease.hold.group] = response.lease
            self.granted.append(response.lease)
        elif response.HasField("receipt"):
            self.receipts.append(response.receipt)
        elif (held := self.leases.get(response.revoke.group)) and held.hold == response.revoke:
            del self.leases[response.revoke.group]


class Trainer:
    def __init__(self, broker, name="trainer", version=0, recipe=None):
        self._broker, self._name, self.version = broker, name, version
        self._recipe = {key: json.dumps(value) for key, value in (recipe or {}).items()}
        self.steps = {}
        """By step, the micro-batches that it applied."""
        self.retain = None
        self.connect()

    def connect(self):
        self.inbox, self._summed = [], []
        self._conversation = TrainerConversation(self._broker.run, self.inbox.append)
        buckets = [Bucket(rows=1, length=128, targets=512)]
        self._say(
            hello=TrainerHello(
                trainer=self._name, version=self.version, buckets=buckets, recipe=self._recipe
            )
        )

    def hang_up(self):
        self._conversation.hang_up()

    def save(self):
        self._say(saved=Checkpoint(step=self.version, trainer=self._name))

    def work(self):
        """Answers until the broker has nothing more for it."""
        while self.inbox:
            if isinstance(message := self.inbox.pop(0), Refused):
                raise message
            if message.HasField("micro_batch"):
                self._summed.append(message.micro_batch)
                self._say(consumed=Consumed())
            elif message.HasField("close"):
                self.version = message.close.step
                self.steps[self.version], self._summed = self._summed, []
                self._say(applied=StepApplied(step=self.version))
            elif message.HasField("save"):
                self.save()
            elif message.HasField("retain"):
                self.retain = message.retain

    def _say(self, **request):
        self._conversation.hear(TrainRequest(**request))
        self._broker.settle()


def train_until(step, worker, trainer):
    """One group at a time, so that it stops at that step."""
    while trainer.version < step:
        worker.finish(min(worker.leases))
        trainer.work()
