"""Takes a real broker through a run over gRPC, as its one rollout worker and its trainer.

The trainer is the bottleneck, however fast the machine: it answers nothing while an episode that has
been leased is not yet stored. So the broker packs from a backlog, which is its hardest case.
"""

import asyncio
import json
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from benchmarks.servers import cpu_seconds, service
from tests.support.runs import write_run_file
from tests.support.sizes import write_config
from tunix_common.config import RunConfig, load_run_file
from tunix_common.config.changes import recipe
from tunix_common.protos.broker_pb2 import (
    Bucket,
    CollectRequest,
    Consumed,
    Lease,
    MicroBatch,
    RowCosts,
    StepApplied,
    TrainerHello,
    TrainRequest,
    WorkerStatus,
)
from tunix_common.protos.broker_pb2_grpc import BrokerServiceStub
from tunix_common.rpc.channels import connect
from tunix_common.rpc.streams import Stream
from tunix_console.local.ports import reserve_addresses

GROUP_SIZE, VOCABULARY = 8, 150_000

Play = Callable[[Lease, int], CollectRequest]
"""Gives the submit of one of a lease's episodes."""
Train = Callable[[MicroBatch], None]


@dataclass
class Measures:
    seconds: float = 0
    """From the worker's first message until the last step is published."""
    cpu_seconds: float = 0
    resident_bytes: int = 0
    """The most that the broker had, as read at each message to the trainer."""
    receipt_seconds: list[float] = field(default_factory=list)


async def run_broker(
    play: Play,
    train: Train,
    buckets: Sequence[Bucket],
    *,
    step_size: int,
    steps: int,
    costs: RowCosts | None = None,
) -> Measures:
    """`step_size` is in episodes. Each is submitted as soon as the broker takes it."""
    (address,) = reserve_addresses(1)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_config(folder / "model", "Qwen3-8B", vocab_size=VOCABULARY)
        run_file = write_run_file(
            folder,
            folder / "model",
            rollout={"group_size": GROUP_SIZE, "max_episode_tokens": buckets[-1].length},
            pipeline={"groups_per_step": step_size // GROUP_SIZE, "depth": 1, "lease_timeout": 600},
            train={"steps": steps},
            network={"broker": address},
        )
        with service("broker", run_file, address) as broker:
            peers = _Peers(load_run_file(run_file), broker)
            await peers.run(play, train, buckets, costs)
    return peers.measures


class _Peers:
    def __init__(self, config: RunConfig, broker: psutil.Process) -> None:
        self._config = config
        self._broker = broker
        self._leases: asyncio.Queue[Lease] = asyncio.Queue()
        self._sent: dict[tuple[int, int], float] = {}
        self._unstored = 0
        self._all_stored = asyncio.Event()
        self.measures = Measures()

    async def run(
        self, play: Play, train: Train, buckets: Sequence[Bucket], costs: RowCosts | None
    ) -> None:
        config = self._config
        keys = recipe(config.model_dump(mode="json", by_alias=True))
        hello = TrainerHello(
            trainer="stand-in",
            buckets=buckets,
            row_costs=costs,
            recipe={k: json.dumps(v) for k, v in keys.items()},
        )
        async with connect(config, config.network.broker) as channel, asyncio.TaskGroup() as tasks:
            stub = BrokerServiceStub(channel)
            trainer, worker = Stream(stub.Train()), Stream(stub.Collect())
            await trainer.ask(TrainRequest(hello=hello))
            start, cpu = time.monotonic(), cpu_seconds(self._broker)
            await worker.send(CollectRequest(status=WorkerStatus(worker="w", capacity=2**30)))
            working = [
                tasks.create_task(self._submit(worker, play)),
                tasks.create_task(self._listen(worker)),
            ]
            await self._train(trainer, train)
            self.measures.seconds = time.monotonic() - start
            self.measures.cpu_seconds = cpu_seconds(self._broker) - cpu
            for task in working:
                task.cancel()

    async def _submit(self, worker: Stream, play: Play) -> None:
        while True:
            lease = await self._leases.get()
            for index in lease.indices:
                request = play(lease, index)
                self._sent[lease.hold.group, index] = time.monotonic()
                await worker.send(request)

    async def _listen(self, worker: Stream) -> None:
        while True:
            response = await worker.receive()
            if response.HasField("lease"):
                self._leases.put_nowait(response.lease)
                self._unstored += len(response.lease.indices)
                self._all_stored.clear()
            elif response.HasField("revoke") or response.receipt.refusal:
                raise RuntimeError(f"The broker did not take an episode: {response}")
            else:
                sent = self._sent.pop((response.receipt.hold.group, response.receipt.index))
                self.measures.receipt_seconds.append(time.monotonic() - sent)
                self._unstored -= 1
                if not self._unstored:
                    self._all_stored.set()

    async def _train(self, trainer: Stream, train: Train) -> None:
        while not (response := await trainer.receive()).HasField("save"):
            await self._all_stored.wait()
            resident = self._broker.memory_info().rss
            self.measures.resident_bytes = max(self.measures.resident_bytes, resident)
            if response.HasField("micro_batch"):
                train(response.micro_batch)
                await trainer.send(TrainRequest(consumed=Consumed()))
            else:
                await trainer.send(TrainRequest(applied=StepApplied(step=response.close.step)))
