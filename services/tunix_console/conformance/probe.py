"""Plays one episode against the server under test, and checks each answer against the contract."""

import asyncio
import math
from typing import Any, Self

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
)
from tunix_common.rpc.channels import PeerLost
from tunix_common.rpc.limits import parse_json
from tunix_common.rpc.streams import Stream
from tunix_common.rpc.values import MAX_REWARD, decode_observation

_CURES = {
    grpc.StatusCode.UNAUTHENTICATED: "Give its token with --token-file.",
    grpc.StatusCode.UNIMPLEMENTED: "It must serve tunix.environment.v1.EnvironmentService/Play.",
    grpc.StatusCode.RESOURCE_EXHAUSTED: "If it is full, it must answer Reset with Busy.",
}


class Fault(Exception):
    """The server has broken the contract. The message says how, and what to do."""


def check_first(outcome: Outcome) -> None:
    _check_json_fields(outcome)
    if outcome.WhichOneof("observation") is None:
        raise Fault("the answer to Reset has no observation. Set `text` or `json`.")
    if outcome.terminated or outcome.truncated:
        raise Fault("the answer to Reset ends the episode, so the model would never get a turn.")
    if outcome.max_steps < 0:
        raise Fault(f"`max_steps` is {outcome.max_steps}. Send 0 for no limit.")
    for text in outcome.tool_schemas_json:
        match _parse("a tool's schema", text):
            case {"type": "function", "function": {"name": str()}}:
                pass
            case _:
                raise Fault(
                    f"the tool's schema {text[:100]} is not of the form "
                    '{"type": "function", "function": {"name": ..., "parameters": ...}}.'
                )


def check_outcome(step: Step, outcome: Outcome) -> None:
    _check_json_fields(outcome)
    check_rewards(outcome)
    if outcome.terminated or outcome.truncated:
        return
    match decode_observation(outcome):
        case {"tool_outputs": dict(outputs)}:
            if missing := [call.id for call in step.tool_calls.calls if call.id not in outputs]:
                raise Fault(
                    f"`tool_outputs` has nothing for the call `{missing[0]}`. Answer every call "
                    "under its id, a bad one with an error text."
                )


def check_rewards(answer: Outcome | Result) -> None:
    parts = {f"the reward's part `{name}`": part for name, part in answer.reward_parts.items()}
    for what, reward in ({"the reward": answer.reward} | parts).items():
        if not math.isfinite(reward) or abs(reward) > MAX_REWARD:
            raise Fault(
                f"{what} is {reward}. It must be finite and within ±{MAX_REWARD:g}. If grading "
                "failed, end the stream with an error status."
            )


def _check_json_fields(outcome: Outcome) -> None:
    if outcome.HasField("json"):
        _parse("the observation's `json`", outcome.json, " Send plain text as `text`.")
    if outcome.info_json and not isinstance(_parse("`info_json`", outcome.info_json), dict):
        raise Fault(
            f"`info_json` must be a JSON object or empty, and is {outcome.info_json[:100]}."
        )


def _parse(what: str, text: str, cure: str = "") -> Any:
    try:
        return parse_json(text)
    except ValueError as error:
        raise Fault(f"{what} is not JSON ({error}): {text[:100]!r}.{cure}") from None


class Probe:
    """Plays one episode against the server under test, and checks every response.

    Call `reset`, then `step` until `ending` is set, then `finish`. Leaving the `with` block cancels
    the stream.
    """

    def __init__(self, channel: grpc.aio.Channel, timeout: float) -> None:
        self._stream: Stream[PlayRequest, PlayResponse] = Stream(
            environment_pb2_grpc.EnvironmentServiceStub(channel).Play()
        )
        self._timeout = timeout
        self.outcomes: list[Outcome] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stream.close()

    @property
    def ending(self) -> "Finish.Reason | None":
        """The reason with which the episode must now finish, or None if it can take a Step."""
        last = self.outcomes[-1]
        if last.terminated or last.truncated:
            return Finish.REASON_COMPLETED if last.terminated else Finish.REASON_TRUNCATED
        at_limit = 0 < self.outcomes[0].max_steps < len(self.outcomes)
        return Finish.REASON_MAX_TURNS if at_limit else None

    async def reset(self, reset: Reset) -> bool:
        """Returns False if the server is busy."""
        cure = "If it needs a real task, give one with --task."
        response = await self._ask(PlayRequest(reset=reset), ("outcome", "busy"), cure)
        if response.HasField("busy"):
            await self._expect_end("Busy")
            return False
        check_first(response.outcome)
        self.outcomes.append(response.outcome)
        return True

    async def step(self, step: Step) -> None:
        cure = "A model can write anything: answer a bad action with an observation."
        outcome = (await self._ask(PlayRequest(step=step), ("outcome",), cure)).outcome
        check_outcome(step, outcome)
        self.outcomes.append(outcome)

    async def finish(self, reason: "Finish.Reason") -> Result:
        cure = "Finish can come after any Outcome, and must be graded."
        response = await self._ask(PlayRequest(finish=Finish(reason=reason)), ("result",), cure)
        check_rewards(response.result)
        await self._expect_end("Result")
        return response.result

    async def _ask(
        self, request: PlayRequest, expected: tuple[str, ...], cure: str
    ) -> PlayResponse:
        name = str(request.WhichOneof("request")).title()
        try:
            async with asyncio.timeout(self._timeout):
                response = await self._stream.ask(request)
        except TimeoutError:
            raise Fault(
                f"{name} got no answer within {self._timeout:g} s. Answer each request as it "
                "arrives, and each stream apart from the others. If it is just slow, raise --timeout."
            ) from None
        except PeerLost:
            raise Fault(
                f"the stream ended before {name} was answered. Keep it open until Finish has had "
                "its Result, even once the episode is over."
            ) from None
        except grpc.aio.AioRpcError as error:
            cure = _CURES.get(error.code(), cure)
            raise Fault(f"{name} failed with {_status(error)}. {cure}") from None
        if (found := response.WhichOneof("response") or "an empty response") not in expected:
            raise Fault(
                f"{name} was answered with {found.capitalize()}, and needs {expected[0].title()}. "
                "Send exactly one response to each request."
            )
        return response

    async def _expect_end(self, last: str) -> None:
        try:
            async with asyncio.timeout(self._timeout):
                await self._stream.receive()
            fault = "it sent another response"
        except PeerLost:
            return
        except TimeoutError:
            fault = f"the stream was still open {self._timeout:g} s later"
        except grpc.aio.AioRpcError as error:
            fault = f"the stream failed with {_status(error)}"
        raise Fault(f"after {last}, {fault}. End the stream there, with status OK.")


def _status(error: grpc.aio.AioRpcError) -> str:
    return f"{error.code().name}: {(error.details() or 'no details')[:300].rstrip('.')}"
