"""An episode's stream to its environment: the client's side of the contract."""

import asyncio
import contextlib
import math
import time

import grpc

from tunix_common.protos import environment_pb2_grpc
from tunix_common.protos.environment_pb2 import (
    Finish,
    Outcome,
    PlayRequest,
    PlayResponse,
    Reset,
    Result,
    Step,
    Timing,
)
from tunix_common.rpc.channels import PeerLost, broke_off
from tunix_common.rpc.pool import Pool, Replica
from tunix_common.rpc.streams import Stream
from tunix_common.rpc.values import MAX_REWARD
from tunix_common.telemetry.names import Cause, Detail, SpanName
from tunix_common.telemetry.timeline import Timeline

# Losing a replica during Reset uses up no retry. But after this many, the task is the likely cause.
_MAX_BREAKS = 3


class ContractError(Exception):
    """The environment's answer breaks the contract."""


class EnvironmentClient:
    """Sends one episode's Reset, Steps and Finish, and checks each answer against the contract."""

    def __init__(self, pool: Pool, timeline: Timeline, timeout: float) -> None:
        self._pool = pool
        self._timeline = timeline
        self.seconds_left = timeout
        """What remains of the episode's time. Waiting for a replica uses none of it."""
        self._held = contextlib.AsyncExitStack()
        self._replica: Replica
        self._stream: Stream[PlayRequest, PlayResponse]

    async def reset(self, reset: Reset) -> Outcome:
        """Waits for a replica that takes the episode. Its set-up has a time limit of its own."""
        breaks = 0
        while True:
            with self._timeline.span(Cause.ENVIRONMENT, Detail.NO_REPLICA):
                replica = await self._held.enter_async_context(self._pool.take(reset.group_id))
            self._replica = replica
            self._stream = Stream(
                environment_pb2_grpc.EnvironmentServiceStub(replica.channel).Play()
            )
            self._held.callback(self._stream.close)
            try:
                with self._timeline.span(Cause.ENVIRONMENT, "reset"):
                    response = await self._ask_in_time(PlayRequest(reset=reset))
                if not response.HasField("busy"):
                    return _check_first(_checked(response, "outcome", "Reset").outcome)
                self._pool.report_busy(replica)
            except (grpc.aio.AioRpcError, PeerLost) as error:
                breaks += broke_off(error)
                if not self._pool.can_move_on(replica, error) or breaks == _MAX_BREAKS:
                    raise
            await self.close()

    async def step(self, step: Step) -> Outcome:
        start = time.time()
        # The span names the tools. The environment's own timings come only afterwards, if at all.
        tools = ", ".join(sorted({call.name for call in step.tool_calls.calls}))[:100]
        detail = Detail.TOOL_PREFIX + tools if tools else "step"
        response = await self._ask(PlayRequest(step=step), Cause.ENVIRONMENT, detail)
        outcome = _checked(response, "outcome", "Step").outcome
        _check_rewards(outcome)
        end = time.time()
        for timing in outcome.timings[:256]:
            if 0 <= timing.start <= timing.start + timing.seconds <= end - start:
                name = Cause.REWARD if timing.kind == Timing.KIND_REWARD else SpanName.TOOL
                began = start + timing.start
                self._timeline.add(name, began, began + timing.seconds, timing.name[:100])
        return outcome

    async def finish(self, reason: "Finish.Reason") -> Result:
        response = await self._ask(
            PlayRequest(finish=Finish(reason=reason)), Cause.REWARD, "finish"
        )
        result = _checked(response, "result", "Finish").result
        _check_rewards(result)
        return result

    async def close(self) -> None:
        await self._held.aclose()

    async def _ask(self, request: PlayRequest, name: str, detail: str) -> PlayResponse:
        start = time.monotonic()
        with self._timeline.span(name, detail):
            response = await self._ask_in_time(request)
        self.seconds_left -= time.monotonic() - start
        return response

    async def _ask_in_time(self, request: PlayRequest) -> PlayResponse:
        try:
            async with asyncio.timeout(self.seconds_left):
                return await self._stream.ask(request)
        except TimeoutError:
            # If the whole replica is frozen, the retry must not be spent on it too.
            self._pool.report_lost(self._replica)
            raise


def _checked(response: PlayResponse, expected: str, request: str) -> PlayResponse:
    if (found := response.WhichOneof("response")) != expected:
        raise ContractError(
            f"{request} was answered with {found or 'nothing'}, not with {expected}"
        )
    return response


def _check_first(outcome: Outcome) -> Outcome:
    if outcome.terminated or outcome.truncated:
        raise ContractError("the answer to Reset ends the episode before the model has had a turn")
    return outcome


def _check_rewards(answer: Outcome | Result) -> None:
    for reward in (answer.reward, *answer.reward_parts.values()):
        if not math.isfinite(reward) or abs(reward) > MAX_REWARD:
            raise ContractError(f"the reward {reward} is not a number within ±{MAX_REWARD:g}")
