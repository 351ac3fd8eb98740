"""The teacher's gRPC service. The sequences of all open calls wait in one queue, and share batches."""

import asyncio
import logging
from collections.abc import Callable, Sequence

import grpc
import jax
import numpy as np

from tunix_common.config import RunConfig
from tunix_common.errors import InputError
from tunix_common.models.compiles import keep_compilations
from tunix_common.models.config import ModelConfig
from tunix_common.models.placement import teacher_placement
from tunix_common.models.teacher import check_teacher, teacher_folder
from tunix_common.models.tensors import StoredTensors
from tunix_common.protos import teacher_pb2, teacher_pb2_grpc
from tunix_common.protos.teacher_pb2 import ScoredSequence, ScoreRequest, ScoreResponse
from tunix_common.rpc.arrays import INT, pack_floats, unpack_ints
from tunix_common.rpc.server import Server
from tunix_common.runtime.memory import release_freed_memory
from tunix_common.runtime.watchdog import deadline
from tunix_common.telemetry import recorder
from tunix_common.telemetry.names import Cause, Gauge
from tunix_trainer.teacher.model import Query, TeacherModel, TeacherPrograms

# In units of faults.stuck_timeout, as for one of the trainer's micro-batches.
_BATCH_PATIENCE = 15
_log = logging.getLogger(__name__)


class Teacher(teacher_pb2_grpc.TeacherServiceServicer):
    """Serves `Score`, for as long as `run` is kept going."""

    def __init__(self, config: RunConfig, vocabulary: int) -> None:
        self._config = config
        self._vocabulary = vocabulary
        self._queue: list[tuple[Query, asyncio.Future[np.ndarray]]] = []
        self._work = asyncio.Event()
        self.accepting = False
        self.open_requests = 0
        recorder.gauge(Gauge.OPEN_REQUESTS, lambda: self.open_requests)

    async def Score(
        self, request: ScoreRequest, context: grpc.aio.ServicerContext
    ) -> ScoreResponse:
        if not self.accepting:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "This teacher takes no work now.")
        if request.temperature != (own := self._config.rollout.temperature):
            await context.abort(
                grpc.StatusCode.FAILED_PRECONDITION,
                f"Its rollout.temperature is {own:g}, and the run's is {request.temperature:g}. "
                "Restart it with the broker's run file.",
            )
        for sequence in request.sequences:
            if fault := self._find_fault(sequence):
                await context.abort(grpc.StatusCode.INVALID_ARGUMENT, fault)
        answers = [self._ask(sequence) for sequence in request.sequences]
        self.open_requests += 1
        try:
            return ScoreResponse(logprobs=map(pack_floats, await asyncio.gather(*answers)))
        except Exception as error:
            await context.abort(grpc.StatusCode.ABORTED, f"{type(error).__name__}: {error}"[:1000])
        finally:
            self.open_requests -= 1
            for answer in answers:
                answer.cancel()

    def _ask(self, sequence: ScoredSequence) -> "asyncio.Future[np.ndarray]":
        answer: asyncio.Future[np.ndarray] = asyncio.get_running_loop().create_future()
        if len(positions := unpack_ints(sequence.positions)):
            tokens = unpack_ints(sequence.tokens)[: positions[-1] + 1]
            self._queue.append((Query(tokens, positions), answer))
            self._work.set()
        else:
            answer.set_result(np.zeros(0))
        return answer

    async def run(self, score_some: Callable[[Sequence[Query]], list[np.ndarray]]) -> None:
        """Computes batch after batch. If one raises, the oldest query fails, and the others go on."""
        patience = _BATCH_PATIENCE * self._config.faults.stuck_timeout
        while await self._work.wait():
            self._queue = [(query, answer) for query, answer in self._queue if not answer.done()]
            if not self._queue:
                self._work.clear()
                continue
            queries, answers = zip(*self._queue, strict=True)
            try:
                with deadline(patience, "a batch"), recorder.span(Cause.SCORING):
                    scored = await asyncio.to_thread(score_some, queries)
            except Exception as error:
                _log.exception("a batch has failed")
                if not answers[0].done():
                    answers[0].set_exception(error)
                continue
            for answer, logprobs in zip(answers, scored, strict=False):
                if not answer.done():
                    answer.set_result(logprobs)
            recorder.count("scored_tokens", sum(map(len, scored)))

    def _find_fault(self, sequence: ScoredSequence) -> str | None:
        if len(sequence.tokens) % INT.itemsize or len(sequence.positions) % INT.itemsize:
            return "`tokens` and `positions` must be int32 arrays."
        tokens, positions = unpack_ints(sequence.tokens), unpack_ints(sequence.positions)
        if len(tokens) > (longest := self._config.rollout.max_episode_tokens):
            return f"A sequence has {len(tokens)} tokens, and its max_episode_tokens is {longest}."
        if np.any((tokens < 0) | (tokens >= self._vocabulary)):
            return f"A token id is outside its vocabulary of {self._vocabulary}."
        if np.any(np.diff(positions, prepend=0, append=max(len(tokens), 1)) <= 0):
            return "`positions` must rise, from 1 up to the last token's."
        return None


async def serve(config: RunConfig, server: Server) -> None:
    if not config.train.teacher:
        raise InputError(
            "This run has no teacher. Set `train: {algorithm: distill, teacher: MODEL}`."
        )
    model = await asyncio.to_thread(check_teacher, config)
    teacher = Teacher(config, model.vocabulary)
    server.add(
        teacher, teacher_pb2_grpc.add_TeacherServiceServicer_to_server, teacher_pb2.DESCRIPTOR
    )

    async def work() -> None:
        with recorder.span(Cause.COMPILE, "teacher start"):
            loaded = await asyncio.to_thread(_load, config, model)
        if not server.draining.is_set():
            teacher.accepting = True
            await server.set_ready(True)
        await teacher.run(loaded.score_some)

    async def drain() -> None:
        await server.draining.wait()
        teacher.accepting = False
        await server.drained(lambda: not teacher.open_requests)

    async with server.running():
        await server.run(work(), drain())


def _load(config: RunConfig, model: ModelConfig) -> TeacherModel:
    keep_compilations()
    tensors = StoredTensors(teacher_folder(config, weights=True), model)
    placement = teacher_placement(config, model, jax.local_devices())
    loaded = TeacherModel(TeacherPrograms(config, model, placement), tensors)
    release_freed_memory()
    return loaded
