"""Runs the episodes of this worker's leases, each in a task of its own, and scores groups likewise.

A result is kept until the broker has given its receipt, and the work goes on while the broker is
away, so a lost connection loses nothing.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

import grpc

from tunix_common.config import RunConfig
from tunix_common.errors import InputError, first_cause
from tunix_common.protos import broker_pb2_grpc
from tunix_common.protos.broker_pb2 import (
    CollectRequest,
    CollectResponse,
    Hold,
    Lease,
    Receipt,
    Submit,
    WorkerStatus,
)
from tunix_common.rpc.channels import reconnecting
from tunix_common.rpc.streams import Stream
from tunix_common.telemetry import recorder
from tunix_rollout.clients.environment import HostLost
from tunix_rollout.clients.sampler import Samplers
from tunix_rollout.episode import EpisodeSetup, run_episode
from tunix_rollout.scoring.scorer import Scorer

_STATUS_SECONDS = 0.5
_LEAVING_SECONDS = 2
_LOOKING_SECONDS = 1
_UNFIT = grpc.StatusCode.FAILED_PRECONDITION
_log = logging.getLogger(__name__)


@dataclass
class _Held:
    """A lease that this worker holds."""

    number: int
    tasks: dict[int, asyncio.Task[None]] = field(default_factory=dict)
    """By index, the episodes that have no receipt yet. A group's scoring has the index 0."""
    finished: dict[int, CollectRequest] = field(default_factory=dict)
    lost_host: bool = False
    """Whether it has been given back for that reason. The broker answers by revoking it."""


class RolloutWorker:
    """Keeps one stream to the broker: it takes leases, fulfils them and submits the results."""

    def __init__(
        self,
        name: str,
        config: RunConfig,
        setups: Mapping[str, EpisodeSetup],
        samplers: Samplers,
        scorer: Scorer,
        draining: asyncio.Event,
    ) -> None:
        self._name = name
        self._config = config
        self._setups = setups
        self._samplers = samplers
        self._scorer = scorer
        self._draining = draining
        self._held: dict[int, _Held] = {}
        self._outbox: asyncio.Queue[CollectRequest] = asyncio.Queue()
        self._sampler_load = 1.0
        self._leaving = False

    def is_idle(self) -> bool:
        return not self._held

    async def leave(self) -> None:
        """Gives back the leases that it holds, so that no other worker waits for them to expire."""
        self._leaving = True
        self._outbox.put_nowait(self._status())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LEAVING_SECONDS):
                while self._held:
                    await asyncio.sleep(0.05)

    async def run(self, broker: broker_pb2_grpc.BrokerServiceStub) -> None:
        await self._look_for_services()
        async with asyncio.TaskGroup() as episodes:
            try:
                await reconnecting(
                    "broker", lambda: self._converse(Stream(broker.Collect()), episodes)
                )
            except Exception as error:
                cause = first_cause(error)
                if isinstance(cause, grpc.aio.AioRpcError) and cause.code() == _UNFIT:
                    raise InputError(cause.details()) from None
                raise

    async def _look_for_services(self) -> None:
        """The broker suspects no group of killing a worker that last said it was waiting for these."""
        pools = [self._samplers.pool, *(setup.hosts for setup in self._setups.values())]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LOOKING_SECONDS):
                while self._scorer.lacks_teacher or not all(pool.ready for pool in pools):
                    await asyncio.sleep(0.02)

    async def _converse(
        self, stream: Stream[CollectRequest, CollectResponse], episodes: asyncio.TaskGroup
    ) -> None:
        self._outbox = asyncio.Queue()
        hello = self._status()
        hello.status.holds.extend(Hold(group=g, number=h.number) for g, h in self._held.items())
        hello.status.sampling.update(self._config.sampling_settings())
        hello.status.environments.extend(self._setups)
        hello.status.scorers.extend(self._config.scorers)
        self._outbox.put_nowait(hello)
        for group, held in self._held.items():
            for result in held.finished.values():
                self._outbox.put_nowait(result)
            if held.lost_host:
                self._give_back(Hold(group=group, number=held.number))
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._send_all(stream))
                tasks.create_task(self._report_status())
                while True:
                    response = await stream.receive()
                    if response.HasField("lease"):
                        self._take(response.lease, episodes)
                    elif response.HasField("receipt"):
                        self._forget(response.receipt)
                    else:
                        self._drop(response.revoke)
        finally:
            stream.close()

    async def _send_all(self, stream: Stream[CollectRequest, CollectResponse]) -> None:
        while True:
            await stream.send(await self._outbox.get())

    async def _report_status(self) -> None:
        while True:
            # A busy event loop makes each sleep longer, so the clock decides when to report.
            due = time.monotonic() + _STATUS_SECONDS
            while time.monotonic() < due:
                await asyncio.sleep(_STATUS_SECONDS / 5)
                self._sampler_load += 0.2 * (self._samplers.load - self._sampler_load)
            self._outbox.put_nowait(self._status())

    def _status(self) -> CollectRequest:
        status = WorkerStatus(
            worker=self._name,
            capacity=0 if self._draining.is_set() else self._config.rollout.max_episodes,
            sampler_load=self._sampler_load,
            no_sampler=self._config.needs_sampler and not self._samplers.pool.ready,
            absent_environments=[
                name
                for name, s in self._setups.items()
                if not s.hosts.ready and s.environment.is_played
            ],
            no_teacher=self._scorer.lacks_teacher,
            leaving=self._leaving,
        )
        return CollectRequest(status=status)

    def _take(self, lease: Lease, episodes: asyncio.TaskGroup) -> None:
        held = self._held[lease.hold.group] = _Held(lease.hold.number)
        if lease.HasField("scoring"):
            held.tasks[0] = episodes.create_task(self._score(lease, held))
        for index in lease.indices:
            held.tasks[index] = episodes.create_task(self._play(lease, index, held))

    async def _play(self, lease: Lease, index: int, held: _Held) -> None:
        try:
            with recorder.episode(lease.hold.group, index) as timeline:
                episode = await run_episode(self._setups[lease.environment], lease, index, timeline)
        except HostLost as error:
            if not held.lost_host:
                _log.warning("group %d is given back: its host %s", lease.hold.group, error)
                held.lost_host = True
                self._give_back(lease.hold)
            return
        recorder.to_broker_clock(episode.spans)
        held.finished[index] = CollectRequest(submit=Submit(lease=held.number, episode=episode))
        self._outbox.put_nowait(held.finished[index])

    async def _score(self, lease: Lease, held: _Held) -> None:
        scores = await self._scorer.score(lease)
        recorder.to_broker_clock(scores.spans)
        held.finished[0] = CollectRequest(scores=scores)
        self._outbox.put_nowait(held.finished[0])

    def _give_back(self, hold: Hold) -> None:
        self._outbox.put_nowait(CollectRequest(lost_host=hold))

    def _forget(self, receipt: Receipt) -> None:
        if receipt.refusal:
            _log.warning(
                "a result for group %d was refused: %s", receipt.hold.group, receipt.refusal
            )
        held = self._held.get(receipt.hold.group)
        if held and held.number == receipt.hold.number:
            held.tasks.pop(receipt.index, None)
            held.finished.pop(receipt.index, None)
            if not held.tasks:
                del self._held[receipt.hold.group]

    def _drop(self, hold: Hold) -> None:
        if hold.group in self._held and self._held[hold.group].number == hold.number:
            for task in self._held.pop(hold.group).tasks.values():
                task.cancel()
