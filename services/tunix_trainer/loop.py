"""The trainer's conversation with the broker.

On each new stream the trainer drops its partial sum and the step starts again, so a step's gradient
holds each of its micro-batches exactly once. A checkpoint counts once the broker has logged it.
"""

import asyncio
import contextlib
import functools
import json
import logging
import math
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from typing import Any, Protocol, TypeVar

import grpc

from tunix_common.config import RunConfig
from tunix_common.config.changes import recipe
from tunix_common.errors import InputError
from tunix_common.models.compiles import compile_count
from tunix_common.protos import broker_pb2_grpc
from tunix_common.protos.broker_pb2 import (
    Checkpoint,
    CloseStep,
    Consumed,
    ListCheckpointsRequest,
    Retain,
    StepApplied,
    TrainerHello,
    TrainRequest,
    TrainResponse,
)
from tunix_common.rpc.channels import reconnecting
from tunix_common.rpc.routes import RoutePieces
from tunix_common.rpc.streams import Stream
from tunix_common.runtime import watchdog
from tunix_common.runtime.sharing import Turns
from tunix_common.telemetry import recorder
from tunix_common.telemetry.names import Cause, Detail
from tunix_trainer.checkpoints import Checkpoints
from tunix_trainer.learning.learner import Launched, Learner
from tunix_trainer.step_timer import StepTimer
from tunix_trainer.weights.publisher import Compute

T = TypeVar("T")
_TICK_SECONDS = 0.1
# Multiples of `faults.stuck_timeout`. They are wide: a computation may have to compile first, and the
# checkpoint of a large model is hundreds of gigabytes.
_PATIENCE = {"a computation": 15, "a checkpoint": 120}
_log = logging.getLogger(__name__)


class Publishing(Protocol):
    """How the weights reach the samplers: over the network, or on shared devices."""

    @property
    def oldest_served(self) -> int | None:
        """The version that every sampler has reached, or None if there is no sampler."""

    def wants(self, version: int) -> bool: ...

    async def take(self, learner: Learner, compute: Compute) -> None:
        """Takes what it wants of the learner's version, which stays the same meanwhile."""


class NoPublisher:
    """For a run without a sampler, whose weights need not leave the devices at each step."""

    oldest_served = None

    def wants(self, version: int) -> bool:
        return False

    async def take(self, learner: Learner, compute: Compute) -> None:
        pass


class TrainingLoop:
    """Has the learner do what the broker sends, and offers each new version to the publisher."""

    def __init__(
        self,
        config: RunConfig,
        learner: Learner,
        checkpoints: Checkpoints,
        publisher: Publishing,
        draining: asyncio.Event,
        turns: Turns | None = None,
    ) -> None:
        """With `turns`, a sampler shares the learner's devices."""
        self._turns = turns
        self._config = config
        self._learner = learner
        self._checkpoints = checkpoints
        self._publisher = publisher
        self.run_is_over = False
        self._stopping = draining
        self._published: int | None = None
        """The broker's published version, once it has welcomed this trainer."""
        self._served: int | None = None
        """What the broker was last told of the samplers' version, on the current stream."""
        self._reports: deque[StepApplied] = deque(maxlen=2)
        self._stream: Stream[TrainRequest, TrainResponse] | None = None
        self._tasks = asyncio.TaskGroup()
        self._timer = StepTimer()
        # Held while the learner is in use: a step overwrites the arrays that a save would read.
        self._in_use = asyncio.Lock()
        # Ends when the devices have computed every micro-batch that they were given.
        self._computing: asyncio.Task[None] | None = None
        self._pruning = asyncio.Lock()
        # The last checkpoint that was begun, that is complete, and that the broker has logged.
        self._saving, self._saved, self._logged = 0, Checkpoint(), 0
        self._save: asyncio.Task[None] | None = None
        self._last_save = time.monotonic()

    async def restore(self, broker: broker_pb2_grpc.BrokerServiceStub) -> bool:
        """Gives the learner the run's last checkpoint. Returns False if there is none."""
        logged = await reconnecting(
            "broker", lambda: broker.ListCheckpoints(ListCheckpointsRequest())
        )
        learner = self._learner
        for candidate in reversed(logged.checkpoints):
            if checkpoint := await asyncio.to_thread(self._checkpoints.find, candidate):
                state = await asyncio.to_thread(
                    self._checkpoints.restore, checkpoint, learner.shapes
                )
                learner.state, learner.version = state, checkpoint.step
                self._saving, self._saved, self._logged = (
                    checkpoint.step,
                    checkpoint,
                    checkpoint.step,
                )
                return True
            _log.warning(
                "the checkpoint of step %d is not in %s, so its steps are computed again",
                candidate.step,
                candidate.folder or self._config.checkpoint_dir,
            )
        return False

    async def run(self, broker: broker_pb2_grpc.BrokerServiceStub) -> None:
        """Trains until the run is over or the service drains, and ends with a checkpoint."""
        async with self._tasks:
            conversation = self._tasks.create_task(self._stay_connected(broker))
            attending = self._tasks.create_task(self._attend_to_samplers())
            while not await self._save_if_due():
                await asyncio.sleep(_TICK_SECONDS)
            conversation.cancel()
            async with self._in_use:  # Not in the middle of an offer, which needs every host.
                attending.cancel()

    async def _stay_connected(self, broker: broker_pb2_grpc.BrokerServiceStub) -> None:
        try:
            await reconnecting("broker", lambda: self._converse(Stream(broker.Train())))
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.FAILED_PRECONDITION:
                raise InputError(error.details()) from error
            raise

    async def _converse(self, stream: Stream[TrainRequest, TrainResponse]) -> None:
        learner = self._learner
        try:
            async with self._in_use:
                await self._finish_micro_batches()
                await self._in_thread("a computation", learner.drop_partial_step)
            keys = self._config.model_dump(mode="json", by_alias=True)
            hello = TrainerHello(
                version=learner.version,
                trainer=self._checkpoints.trainer,
                buckets=learner.buckets,
                row_costs=learner.row_costs,
                shares_devices=self._turns is not None,
                applied=self._reports,
                saved=self._saved,
                recipe={key: json.dumps(value) for key, value in recipe(keys).items()},
            )
            self._stream = stream
            self._published = (await stream.ask(TrainRequest(hello=hello))).welcome.published
            self._served = None
            async with self._in_use:
                await self._offer_weights()
            pieces = RoutePieces()
            while True:
                if response := pieces.completed(await stream.receive()):
                    async with self._in_use:
                        await self._obey(response)
        finally:
            self._stream = None
            stream.close()

    async def _obey(self, response: TrainResponse) -> None:
        if response.HasField("retain"):
            self._logged = max(self._logged, response.retain.step)
            self._tasks.create_task(self._prune(response.retain))
        elif response.HasField("stop"):
            self.run_is_over = True
            self._stopping.set()
        elif self._stopping.is_set():
            return
        elif response.HasField("micro_batch"):
            async with self._on_the_devices():
                launched = await self._in_thread(
                    "a computation", self._learner.accumulate, response.micro_batch
                )
                self._computing = self._tasks.create_task(self._consume(launched, self._computing))
        elif response.HasField("close"):
            await self._apply(response.close)
        elif response.HasField("save"):
            await self._begin_save()

    async def _consume(self, launched: Launched, previous: asyncio.Task[None] | None) -> None:
        """Tells the broker once a micro-batch is computed. By then the next is queued behind it."""
        if previous:
            await previous
        step = self._learner.version + 1
        await self._in_thread("a computation", self._timer.wait_for, "micro_batch", step, *launched)
        await self._send(TrainRequest(consumed=Consumed()))

    async def _finish_micro_batches(self) -> None:
        if self._computing:
            await asyncio.shield(self._computing)

    async def _send(self, request: TrainRequest) -> None:
        """A report that finds no stream is not lost: the next stream's hello repeats it."""
        if self._stream:
            await self._stream.send(request)

    async def _apply(self, close: CloseStep) -> None:
        metrics = await self._compute("optimizer_step", self._learner.apply, close.denominator)
        if metrics["skipped_updates"]:
            _log.warning(
                "step %d has a gradient that is not finite, and changes nothing", close.step
            )
        metrics["compiles"] = compile_count()
        self._reports.append(self._timer.report(close.step, metrics))
        await self._send(TrainRequest(applied=self._reports[-1]))
        _log.info("applied step %d", close.step)
        await self._offer_weights()
        if self._has_checkpoint(close.step):
            await self._begin_save()

    def _has_checkpoint(self, step: int) -> bool:
        config = self._config
        intervals = [config.train.checkpoint_every]
        evaluates = any(environment.eval_tasks for environment in config.environments)
        if config.train.keep_best and evaluates and config.eval.every:
            intervals.append(config.eval.every)
        return any(step % interval == 0 for interval in intervals)

    async def _offer_weights(self) -> None:
        """Gives the publisher what it wants of the current version. Call this with `_in_use`."""
        if self._publisher_wants_more:
            await self._publisher.take(self._learner, functools.partial(self._compute, "snapshot"))

    @property
    def _publisher_wants_more(self) -> bool:
        version = self._learner.version
        # A trainer that is still catching up must not hand out a version that has been superseded.
        if self._published is None or version < self._published:
            return False
        return self._publisher.wants(version)

    async def _attend_to_samplers(self) -> None:
        """Offers weights in mid-step, and tells the broker which version the samplers have reached.

        The publisher may have been busy when the last step ended, or a new sampler may need the probe.
        Micro-batches leave the weights alone, so between any two they are still that step's.
        """
        while True:
            if self._publisher_wants_more:
                async with self._in_use:
                    await self._offer_weights()
            served = self._publisher.oldest_served
            if served is not None and served != self._served:
                self._served = served
                await self._send(TrainRequest(served=served))
            await asyncio.sleep(_TICK_SECONDS / 5)

    async def _save_if_due(self) -> bool:
        """Saves by the clock, and before stopping. Returns True once it is safe to stop."""
        interval = self._config.train.checkpoint_seconds or math.inf
        stopping = self._stopping.is_set()
        if stopping or time.monotonic() - self._last_save > interval:
            async with self._in_use:
                await self._begin_save()
        return stopping and self._logged == self._learner.version

    async def _begin_save(self) -> None:
        step = self._learner.version
        if step > self._saving:
            await self._finish_micro_batches()
            if self._save:
                with self._timer.waiting(Cause.CHECKPOINT, "the one before is still being written"):
                    await asyncio.shield(self._save)
            self._saving, self._last_save = step, time.monotonic()
            with self._timer.waiting(Cause.CHECKPOINT, "copying it off the devices"):
                await self._in_thread(
                    "a checkpoint", self._checkpoints.begin_save, step, self._learner.state
                )
            self._save = self._tasks.create_task(self._finish_save(step))

    async def _finish_save(self, step: int) -> None:
        with recorder.span("checkpoint_write", f"step {step}"):
            await self._in_thread("a checkpoint", self._checkpoints.wait)
        _log.info("saved the checkpoint of step %d", step)
        self._saved = Checkpoint(step=step, trainer=self._checkpoints.trainer)
        await self._send(TrainRequest(saved=self._saved))

    async def _prune(self, retain: Retain) -> None:
        async with self._pruning:
            await asyncio.to_thread(self._checkpoints.prune, retain)

    async def _compute(self, name: str, function: Callable[..., T], *arguments: Any) -> T:
        """Runs the learner's work in a thread, as a span of the step that it belongs to."""
        await self._finish_micro_batches()
        step = self._learner.version
        if name == "optimizer_step":
            step += 1
        async with self._on_the_devices():
            return await self._in_thread(
                "a computation", self._timer.run, name, step, function, *arguments
            )

    @contextlib.asynccontextmanager
    async def _on_the_devices(self) -> AsyncIterator[None]:
        """If a sampler shares them, waits for a turn, and keeps it until the block's work is done."""
        if self._turns is None:
            yield
            return
        async with contextlib.AsyncExitStack() as turn:
            with self._timer.waiting(Cause.GENERATION, Detail.SHARED_DEVICES):
                await turn.enter_async_context(self._turns.for_trainer())
            yield
            await self._finish_micro_batches()

    async def _in_thread(self, kind: str, function: Callable[..., T], *arguments: Any) -> T:
        """A hung device or collective never returns, and only a new process gets past it."""
        with watchdog.deadline(_PATIENCE[kind] * self._config.faults.stuck_timeout, kind):
            return await asyncio.to_thread(function, *arguments)
