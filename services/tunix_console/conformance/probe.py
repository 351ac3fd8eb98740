"""One stream to the server under test, on which anything that breaks the contract is a Fault."""

import asyncio
from typing import Self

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
from tunix_common.rpc.streams import Stream
from tunix_console.conformance.answers import Fault, check_first, check_outcome, check_rewards

_CURES = {
    grpc.StatusCode.UNAUTHENTICATED: "Give its token with --token-file.",
    grpc.StatusCode.UNIMPLEMENTED: "It must serve tunix.environment.v1.EnvironmentService/Play.",
    grpc.StatusCode.RESOURCE_EXHAUSTED: "If it is full, it must answer Reset with Busy.",
}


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
