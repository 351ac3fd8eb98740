"""Answers a lease to score a group: it asks the judge and the teacher at once, and tries again.

Whatever goes wrong ends up in `Scores.error`, and never in a score. Waiting for a teacher that is down
uses up no attempt, as waiting for a sampler does not.
"""

import asyncio
import contextlib
import functools
import json
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import TypeVar

import grpc
import numpy as np

from tunix_common.config import RunConfig
from tunix_common.config.environments import RubricConfig
from tunix_common.episode_json import Json, conversation_with_tokens
from tunix_common.episodes import duration, sampled_positions, status_name
from tunix_common.errors import first_cause
from tunix_common.protos import teacher_pb2_grpc
from tunix_common.protos.broker_pb2 import Lease, Scores
from tunix_common.protos.episode_pb2 import Episode
from tunix_common.protos.teacher_pb2 import ScoredSequence, ScoreRequest
from tunix_common.rpc.arrays import pack_ints, unpack_floats
from tunix_common.rpc.channels import connect
from tunix_common.rpc.pool import Pool
from tunix_common.telemetry.names import Cause, Detail
from tunix_common.telemetry.timeline import Timeline
from tunix_rollout.episode import describe_error
from tunix_rollout.scoring.judges import FunctionJudge, Hopeless, Judge, ScoringFailed

T = TypeVar("T")
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30
_log = logging.getLogger(__name__)


class Scorer:
    """A worker's judges, by environment, and its way to the teachers. Keep `teachers.run` going."""

    def __init__(self, config: RunConfig, judges: Mapping[str, Judge]) -> None:
        self._config = config
        self._judges = judges
        addresses = config.network.teachers if config.teacher else []
        self.teachers = Pool(addresses, functools.partial(connect, config))

    @property
    def lacks_teacher(self) -> bool:
        return bool(self._config.teacher) and not self.teachers.ready

    async def score(self, lease: Lease) -> Scores:
        scores, timeline = Scores(hold=lease.hold), Timeline()

        async def judge() -> None:
            scores.rewards.extend(await self._persist(Detail.JUDGE, self._judge, lease, timeline))

        async def teach() -> None:
            logprobs = await self._persist(Detail.TEACHER, self._ask_teacher, lease, timeline)
            scores.teacher_logprobs.extend(logprobs)

        try:
            async with asyncio.TaskGroup() as tasks:
                if lease.scoring.judge:
                    tasks.create_task(judge())
                if lease.scoring.teacher:
                    tasks.create_task(teach())
        except* ScoringFailed as failures:
            scores = Scores(hold=lease.hold, error=str(first_cause(failures)))
        scores.spans.extend(timeline.spans)
        return scores

    async def _persist(
        self, who: str, ask: Callable[[Lease, int], Awaitable[T]], lease: Lease, timeline: Timeline
    ) -> T:
        attempt = 0
        with timeline.span(Cause.SCORING, who):
            while True:
                try:
                    return await ask(lease, attempt)
                except Exception as error:
                    is_ours = isinstance(error, ScoringFailed | grpc.aio.AioRpcError)
                    cause = f"the {who} failed: {_describe(error)}"
                    _log.warning("group %d: %s", lease.hold.group, cause, exc_info=not is_ours)
                    if isinstance(error, Hopeless) or attempt == self._config.rollout.retries:
                        raise ScoringFailed(cause) from None
                await asyncio.sleep(min(_FIRST_PAUSE * 2**attempt, _LONGEST_PAUSE))
                attempt += 1

    async def _judge(self, lease: Lease, attempt: int) -> list[float]:
        # Anew for each attempt, since a judge may change them. In a thread, since a group of long
        # episodes has millions of numbers.
        episodes = await asyncio.to_thread(
            lambda: [_as_json(episode, lease) for episode in lease.scoring.episodes]
        )
        random = np.random.default_rng([self._config.seed, lease.seed, attempt])
        judge = self._judges[lease.environment]
        return await judge.rewards(json.loads(lease.task_json), episodes, random)

    async def _ask_teacher(self, lease: Lease, attempt: int) -> list[bytes]:
        sequences = [
            ScoredSequence(tokens=segment.tokens, positions=pack_ints(sampled_positions(segment)))
            for episode in lease.scoring.episodes
            for segment in episode.segments
        ]
        request = ScoreRequest(sequences=sequences, temperature=self._config.rollout.temperature)
        logprobs = await self._call_a_teacher(request, lease.hold.group)
        if list(map(len, logprobs)) != [len(sequence.positions) for sequence in sequences]:
            raise ScoringFailed("it did not give one logprob for each sampled token")
        if not np.isfinite(unpack_floats(b"".join(logprobs))).all():
            raise ScoringFailed("it gave a logprob that is not finite. Are its weights damaged?")
        return logprobs

    async def _call_a_teacher(self, request: ScoreRequest, group: int) -> list[bytes]:
        while True:
            async with self.teachers.take(group) as replica:
                try:
                    stub = teacher_pb2_grpc.TeacherServiceStub(replica.channel)
                    return list((await stub.Score(request)).logprobs)
                except grpc.aio.AioRpcError as error:
                    if not self.teachers.can_move_on(replica, error):
                        raise
            await asyncio.sleep(0.05)


@contextlib.asynccontextmanager
async def open_scorer(config: RunConfig) -> AsyncIterator[Scorer]:
    """Raises InputError if a judge cannot be loaded. Environments with one rubric share its limit."""
    judges: dict[str, Judge] = {}
    async with contextlib.AsyncExitStack() as stack:
        for environment in config.environments:
            if isinstance(rubric := environment.judge, RubricConfig):
                # Only this judge needs the HTTP library.
                from tunix_rollout.clients.api import ApiClient
                from tunix_rollout.scoring.rubric import RubricJudge

                alike = [
                    judges[name] for name in judges if config.environment(name).judge == rubric
                ]
                if alike:
                    judges[environment.name] = alike[0]
                else:
                    section = f"environments.{environment.name}.judge"
                    client = ApiClient(rubric, config.rollout.replicas, section)
                    await stack.enter_async_context(client)
                    judges[environment.name] = RubricJudge(rubric, client)
            elif environment.judge:
                judges[environment.name] = FunctionJudge(config, environment)
        yield Scorer(config, judges)


def _as_json(episode: Episode, lease: Lease) -> Json:
    """What `tunixctl episodes --json` would print for it now."""
    return {
        "environment": lease.environment,
        "task": json.loads(lease.task_json),
        "split": "eval" if lease.evaluation else "train",
        "group": episode.group,
        "index": episode.index,
        "status": status_name(episode.status),
        "error": None,
        "reward": episode.reward,
        "reward_parts": dict(episode.reward_parts),
        "advantage": None,
        "step": None,
        "evaluation": lease.version if lease.evaluation else None,
        "turns": episode.turns,
        "attempts": episode.attempts,
        "seconds": duration(episode),
        **conversation_with_tokens(episode),
    }


def _describe(error: Exception) -> str:
    if isinstance(error, ScoringFailed):
        return str(error).encode(errors="replace").decode()
    return describe_error(error)
