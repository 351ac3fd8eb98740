"""The broker's disk and rate over 100,000 episodes of 8,000 tokens, with an archive and without.

The two brokers take turns, a few steps each, so that a change in the machine's speed meets both
alike. `ARCHIVE_EPISODES` sets another number of episodes.
"""

import asyncio
import contextlib
import functools
import itertools
import json
import os
import tempfile
import time
from collections.abc import AsyncIterator
from pathlib import Path

import numpy as np
import psutil

from benchmarks.report import print_table
from benchmarks.servers import cpu_seconds, service
from tests.support.episodes import make_segment
from tests.support.runs import write_run_file
from tests.support.sizes import write_config
from tunix_broker.store.run_store import RunStore
from tunix_common.config import load_run_file
from tunix_common.protos.broker_pb2 import (
    Bucket,
    Checkpoint,
    CollectRequest,
    Consumed,
    Lease,
    StepApplied,
    TrainerHello,
    TrainRequest,
    WorkerStatus,
)
from tunix_common.protos.broker_pb2_grpc import BrokerServiceStub
from tunix_common.protos.episode_pb2 import Episode, Span
from tunix_common.rpc.channels import connect
from tunix_common.rpc.streams import Stream
from tunix_console.local.ports import reserve_addresses

EPISODES = int(os.environ.get("ARCHIVE_EPISODES", 100_000))
GROUP_SIZE, STEP_SIZE, VOCABULARY = 8, 200, 150_000
KEEP_STEPS, CHECKPOINT_EVERY = 10, 5
STEPS, WARM_STEPS, STEPS_IN_A_TURN = EPISODES // STEP_SIZE, 10_000 // STEP_SIZE, 10
PROMPT, TURNS, REPLY, OBSERVATION = 2000, 10, 300, 300
TOKENS = PROMPT + TURNS * (REPLY + OBSERVATION)
MAX_GROWTH, MIN_RATE = 0.02, 0.9


@functools.cache
def _episodes() -> list[list[Episode]]:
    """Groups with random tokens, logprobs and words, enough that no compressor sees one twice."""
    random = np.random.default_rng(0)
    words = [bytes(random.integers(97, 123, 3, np.uint8)).decode() for _ in range(2000)]
    sampled = [False] * PROMPT + ([False] * OBSERVATION + [True] * REPLY) * TURNS
    roles = [("user", PROMPT), *[("tool", OBSERVATION), ("assistant", REPLY)] * TURNS]
    names, now = ["generation", "environment", "tool"] * TURNS, time.time()

    def episode(prompt: np.ndarray, index: int) -> Episode:
        tokens = np.concatenate([prompt, random.integers(VOCABULARY, size=TOKENS - PROMPT)])
        messages = [{"role": r, "content": " ".join(random.choice(words, n))} for r, n in roles]
        return Episode(
            index=index,
            reward=index % 2,
            status=Episode.STATUS_COMPLETED,
            segments=[make_segment(tokens, sampled, -random.exponential(size=TOKENS))],
            messages_json=json.dumps(messages),
            turns=TURNS,
            spans=[Span(name=name, start=now + n, end=now + n + 1) for n, name in enumerate(names)],
        )

    prompts = random.integers(VOCABULARY, size=(32, PROMPT))
    return [[episode(prompt, index) for index in range(GROUP_SIZE)] for prompt in prompts]


@functools.lru_cache(4)
def _versions(version: int) -> bytes:
    at_zero = np.frombuffer(_episodes()[0][0].segments[0].versions, "<i4")
    return np.where(at_zero == 0, version, at_zero).astype("<i4").tobytes()


def _submit(lease: Lease, index: int) -> CollectRequest:
    request, group = CollectRequest(), lease.hold.group
    request.submit.lease = lease.hold.number
    request.submit.episode.CopyFrom(_episodes()[group % len(_episodes())][index])
    request.submit.episode.group = group
    request.submit.episode.segments[0].versions = _versions(lease.version)
    return request


def _bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


class _Run:
    """A real broker, whose one rollout worker and trainer answer at once."""

    def __init__(self, folder: Path, broker: psutil.Process, trainer: Stream) -> None:
        self.folder, self.broker, self._trainer = folder, broker, trainer
        self.step, self.seconds, self.cpu_seconds = 0, 0.0, 0.0
        self.disk: list[int] = []
        """The run folder's size after each turn."""

    async def take_turn(self, until: int) -> None:
        """Between turns the broker is stopped, so that its archiving cannot catch up for free."""
        self.resume()
        start, cpu = time.monotonic(), sum(map(cpu_seconds, self._processes()))
        while self.step < until:
            response = await self._trainer.receive()
            if response.HasField("micro_batch"):
                await self._trainer.send(TrainRequest(consumed=Consumed()))
            elif response.HasField("close"):
                self.step = response.close.step
                await self._trainer.send(TrainRequest(applied=StepApplied(step=self.step)))
                if self.step % CHECKPOINT_EVERY == 0:
                    saved = Checkpoint(step=self.step, trainer="stand-in")
                    await self._trainer.send(TrainRequest(saved=saved))
        for process in self._processes():
            process.suspend()
        self.seconds += time.monotonic() - start
        self.cpu_seconds += sum(map(cpu_seconds, self._processes())) - cpu
        self.disk.append(_bytes_in(self.folder / "run"))

    def resume(self) -> None:
        for process in self._processes():
            process.resume()

    def _processes(self) -> list[psutil.Process]:
        return [self.broker, *self.broker.children()]


async def _play(worker: Stream) -> None:
    await worker.send(CollectRequest(status=WorkerStatus(worker="w", capacity=2**30)))
    while True:
        response = await worker.receive()
        if response.HasField("revoke") or response.receipt.refusal:
            raise RuntimeError(f"The broker did not take an episode: {response}")
        for index in response.lease.indices:
            await worker.send(_submit(response.lease, index))


@contextlib.asynccontextmanager
async def _started(episodes: dict[str, object]) -> AsyncIterator[_Run]:
    (address,) = reserve_addresses(1)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_config(folder / "model", "Qwen3-8B", vocab_size=VOCABULARY)
        run_file = write_run_file(
            folder,
            folder / "model",
            rollout={"group_size": GROUP_SIZE, "max_episode_tokens": 8192},
            pipeline={
                "groups_per_step": STEP_SIZE // GROUP_SIZE,
                "depth": 1,
                "lease_timeout": 3600,
            },
            train={"steps": STEPS},
            episodes=episodes,
            network={"broker": address},
        )
        hello = TrainerHello(
            trainer="stand-in", buckets=[Bucket(rows=4, length=8192, targets=32768)]
        )
        config = load_run_file(run_file)
        with service("broker", run_file, address) as broker:
            async with (
                connect(config, address) as channel,
                asyncio.TaskGroup() as tasks,
            ):
                stub = BrokerServiceStub(channel)
                await (trainer := Stream(stub.Train())).ask(TrainRequest(hello=hello))
                playing = tasks.create_task(_play(Stream(stub.Collect())))
                broker.suspend()
                with contextlib.ExitStack() as ending:
                    # A child that is stopped could not end with its broker.
                    ending.callback((run := _Run(folder, broker, trainer)).resume)
                    yield run
                playing.cancel()


async def _measure() -> None:
    size = _submit(Lease(), 0).submit.episode.ByteSize()
    archive = {"keep_steps": KEEP_STEPS, "archive": "archive"}
    async with _started({}) as plain, _started(archive) as archived:
        # A stopped broker answers no ping, so a turn must end well before its peer gives it up.
        ends = sorted({*range(0, STEPS, STEPS_IN_A_TURN), WARM_STEPS, STEPS} - {0})
        for until, run in itertools.product(ends, (plain, archived)):
            await run.take_turn(until)
        later_bytes = (EPISODES - WARM_STEPS * STEP_SIZE) * size
        warm = ends.index(WARM_STEPS)
        growth = {run: (max(run.disk) - run.disk[warm]) / later_bytes for run in (plain, archived)}
        print(f"{EPISODES:,} episodes of {TOKENS:,} tokens and {size / 1e3:.0f} kB each.\n")
        print_table(
            [
                "Broker",
                "Episodes/s",
                "CPU ms an episode",
                "Run folder, GB",
                "Growth",
                "Archive, GB",
            ],
            (
                [
                    name,
                    f"{EPISODES / run.seconds:.0f}",
                    f"{run.cpu_seconds / EPISODES * 1e3:.2f}",
                    f"{run.disk[-1] / 1e9:.2f}",
                    f"{growth[run]:.2%}",
                    f"{_bytes_in(run.folder / 'archive') / 1e9:.2f}",
                ]
                for name, run in [("Keeps all", plain), ("With an archive", archived)]
            ),
        )
        archived.resume()
        with contextlib.closing(RunStore(archived.folder / "run")) as store:
            first = store.episode(1)
        rate = plain.seconds / archived.seconds
    print("Growth is after the first 10,000 episodes, as a share of the later ones' bytes.")
    print(f"With the archive, the rate is {rate:.0%} of that without.")
    if first.segments[0].tokens != _episodes()[first.group][first.index].segments[0].tokens:
        raise SystemExit("The first episode does not read back from the archive.")
    if growth[archived] >= MAX_GROWTH or rate < MIN_RATE:
        raise SystemExit(f"The growth must be under {MAX_GROWTH:.0%}, and the rate {MIN_RATE:.0%}.")


def main() -> None:
    if STEPS <= WARM_STEPS:
        raise SystemExit("ARCHIVE_EPISODES must be more than 10,000.")
    asyncio.run(_measure())
