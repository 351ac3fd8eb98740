"""Plays one episode with a person in place of the model.

The agent and a hosted environment run in this process, so their exceptions show whole and
`breakpoint()` works. No limit on time or tokens applies.
"""

import asyncio
import contextlib
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import grpc
from rich.console import Console

from tunix_common.config import EnvironmentConfig, RunConfig
from tunix_common.errors import InputError
from tunix_common.protos import environment_pb2_grpc
from tunix_common.protos.environment_pb2 import (
    Finish,
    Outcome,
    PlayRequest,
    PlayResponse,
    Reset,
    Result,
)
from tunix_common.rpc.channels import PeerLost, connect_remote
from tunix_common.rpc.streams import Stream
from tunix_console.views.transcripts import printable, show_message
from tunix_environment.instance import Instance, load_environment
from tunix_rollout.agent_adapter import AgentAdapter, load_agent, turn_limit

Ask = Callable[[PlayRequest], PlayResponse]


def play_episode(
    config: RunConfig, environment: EnvironmentConfig, reset: Reset, console: Console
) -> None:
    make_agent = load_agent(environment)
    console.print(printable(f"Task: {reset.task_json}"), style="bold")
    console.print("Type each reply. End a line with \\ to go on, or press Ctrl-D to stop.\n")
    # The loop runs only while the environment does, so that Ctrl-C reaches the prompt.
    with asyncio.Runner() as runner, _open(environment, runner) as ask:
        outcome = ask(PlayRequest(reset=reset)).outcome
        dialogue = AgentAdapter(
            environment, make_agent, reset.task_json, outcome, takes_tools=False
        )
        screen = _Screen(console)
        screen.show(dialogue.messages())
        turns_left = turn_limit(config.rollout_of(environment).max_turns, outcome)
        while turns_left and not (outcome.terminated or outcome.truncated):
            if (reply := screen.read_reply()) is None:
                break
            turns_left -= 1
            outcome = ask(PlayRequest(step=dialogue.act(reply))).outcome
            dialogue.observe(outcome, last=not turns_left)
            screen.show(dialogue.messages())
            screen.earn(outcome)
        reason = _reason(outcome, turns_left)
        screen.earn(ask(PlayRequest(finish=Finish(reason=reason))).result)
    status = Finish.Reason.Name(reason).removeprefix("REASON_").lower()
    console.print(f"\n{status}, {_describe(screen.reward, screen.parts)}", style="bold")


def _reason(last: Outcome, turns_left: int) -> "Finish.Reason":
    if last.terminated:
        return Finish.REASON_COMPLETED
    return Finish.REASON_TRUNCATED if last.truncated or turns_left else Finish.REASON_MAX_TURNS


def _describe(reward: float, parts: Any) -> str:
    named = ", ".join(f"{name} {part:g}" for name, part in sorted(parts.items()))
    return printable(f"reward {reward:g}" + f" ({named})" * bool(named))


class _Screen:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._shown: list[tuple[str, str]] = []
        self.reward = 0.0
        self.parts: Counter[str] = Counter()

    def show(self, messages: list[dict[str, Any]]) -> None:
        """Prints the messages that are new."""
        texts = [(message["role"], message["content"]) for message in messages]
        if texts[: len(self._shown)] != self._shown:
            self._console.print("\nThe agent has rewritten its history:", style="bold")
            self._shown = []
        for message in messages[len(self._shown) :]:
            show_message(self._console, message)
        self._shown = texts

    def read_reply(self) -> str | None:
        """Returns None at the end of the input."""
        lines: list[str] = []
        try:
            while not lines or lines[-1].endswith("\\"):
                label = "" if lines else "assistant"
                lines.append(input(f"{label:>10}  " if sys.stdin.isatty() else ""))
        except EOFError:
            return None
        reply = "\n".join(line.removesuffix("\\") for line in lines)
        if not sys.stdin.isatty():
            show_message(self._console, {"role": "assistant", "content": reply})
        self._shown.append(("assistant", reply))
        return reply

    def earn(self, answer: Outcome | Result) -> None:
        self.reward += answer.reward
        self.parts.update(answer.reward_parts)
        if answer.reward or answer.reward_parts:
            self._console.print(
                " " * 12 + _describe(answer.reward, answer.reward_parts), style="dim"
            )


def _open(
    environment: EnvironmentConfig, runner: asyncio.Runner
) -> contextlib.AbstractContextManager[Ask]:
    return _remote(environment, runner) if environment.address else _hosted(environment, runner)


@contextlib.contextmanager
def _hosted(environment: EnvironmentConfig, runner: asyncio.Runner) -> Iterator[Ask]:
    player = Instance(load_environment(environment))
    try:
        yield lambda request: runner.run(player.answer(request))
    finally:
        runner.run(player.close())


@contextlib.contextmanager
def _remote(environment: EnvironmentConfig, runner: asyncio.Runner) -> Iterator[Ask]:
    assert environment.address
    address = environment.address[0]
    expected = {"reset": "outcome", "step": "outcome", "finish": "result"}

    async def connect() -> tuple[grpc.aio.Channel, Stream[PlayRequest, PlayResponse]]:
        channel = connect_remote(address, credentials=environment.credentials)
        return channel, Stream(environment_pb2_grpc.EnvironmentServiceStub(channel).Play())

    def ask(request: PlayRequest) -> PlayResponse:
        try:
            response = runner.run(stream.ask(request))
        except (grpc.aio.AioRpcError, PeerLost) as error:
            cause = error.details() if isinstance(error, grpc.aio.AioRpcError) else error
            raise InputError(printable(f"The environment at {address} failed: {cause}")) from error
        asked, answered = str(request.WhichOneof("request")), response.WhichOneof("response")
        if answered != expected[asked]:
            raise InputError(
                f"The environment at {address} answered {asked} with {answered or 'nothing'}. "
                f"To test it: tunixctl check-env {address}"
            )
        return response

    channel, stream = runner.run(connect())
    try:
        yield ask
    finally:
        runner.run(channel.close())
