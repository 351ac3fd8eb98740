"""Plays one episode with a person in place of the model.

The agent and a hosted environment run in this process, so their exceptions show whole and
`breakpoint()` works. No limit on time or tokens applies.
"""

import asyncio
import contextlib
import sys
from collections.abc import Sequence
from typing import Any

import grpc
from rich.console import Console

from tunix_common.agents.messages import Message
from tunix_common.agents.parsers import DEFAULT_FORMAT, format_in
from tunix_common.config import EnvironmentConfig, RunConfig
from tunix_common.errors import InputError
from tunix_common.models.hub import local_model_folder, read_chat_templates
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
from tunix_common.rpc.arrays import pack_floats, pack_ints
from tunix_common.rpc.channels import PeerLost, connect_remote
from tunix_common.rpc.streams import Stream
from tunix_common.terminal import printable
from tunix_console.views.transcripts import doubt_about_parts, show_message
from tunix_environment.instance import Instance, load_environment
from tunix_rollout.agent_adapter import AgentAdapter, load_agent
from tunix_rollout.agent_loop import AgentLoop
from tunix_rollout.tokens.reply_tree import GrowingSegment, ReplyTree

_STOP = sys.maxunicode + 1


def play_episode(
    config: RunConfig, environment: EnvironmentConfig, reset: Reset, console: Console
) -> None:
    make_agent = load_agent(environment)
    console.print(printable(f"Task: {reset.task_json}"), style="bold")
    console.print("Type each reply. End a line with \\ to go on, or press Ctrl-D to stop.\n")
    screen, model = _Screen(console), _TypedModel()
    tree = ReplyTree(model, model.generate, max_tokens=sys.maxsize, max_reply_tokens=sys.maxsize)
    instance = (
        _Remote(environment) if environment.address else Instance(load_environment(environment))
    )
    # The event loop runs only during a turn, so that Ctrl-C reaches the prompt.
    with asyncio.Runner() as runner:
        try:
            first = runner.run(instance.reset(reset))
            agent = AgentAdapter(
                environment,
                make_agent,
                reset.task_json,
                first,
                takes_tools=False,
                call_format=_call_format(config),
            )
            loop = AgentLoop(agent, instance, tree, first, config.rollout_of(environment).max_turns)
            screen.show(agent.messages())
            while loop.ending is None and (reply := screen.read_reply(agent.prefill)) is not None:
                model.next_reply = reply
                outcome = runner.run(loop.take_turn())
                screen.show(agent.messages())
                screen.show_reward(outcome)
            screen.show_reward(runner.run(loop.finish()))
        finally:
            runner.run(instance.close())
    if doubt := doubt_about_parts(loop.reward_parts):
        console.print(f"warning: {doubt}", style="yellow")
    assert loop.ending is not None
    status = Finish.Reason.Name(loop.ending).removeprefix("REASON_").lower()
    console.print(f"\n{status}, {_describe(loop.reward, loop.reward_parts)}", style="bold")


def _call_format(config: RunConfig) -> str | None:
    """The model's own syntax for calls, if its chat template is at hand. Nothing is downloaded."""
    with contextlib.suppress(InputError):
        if folder := local_model_folder(config.model):
            return format_in(read_chat_templates(folder)[1])
    return DEFAULT_FORMAT


class _TypedModel:
    """Stands in for the sampler and the tokenizer. Each typed character counts as one token."""

    def __init__(self) -> None:
        self.stop_tokens = [_STOP]
        self.longest_token = 1
        self.next_reply = ""

    def prompt(
        self, messages: Sequence[Message], tools: Sequence[Message], prefill: str
    ) -> list[int]:
        return [ord(character) for message in messages for character in message["content"]]

    def continuation(
        self, messages: Sequence[Message], reply_stopped: bool, has_tools: bool
    ) -> list[int]:
        return self.prompt(messages, (), "")

    def opens_thought(self, prompt: Sequence[int]) -> bool:
        return False

    def decode(self, reply: Sequence[int]) -> str:
        return "".join(map(chr, reply[:-1]))

    async def generate(self, segment: GrowingSegment, max_tokens: int) -> None:
        tokens = [*map(ord, self.next_reply), _STOP]
        zeros = [0] * len(tokens)
        segment.add_sampled(pack_ints(tokens), pack_floats(zeros), pack_ints(zeros))


def _describe(reward: float, parts: Any) -> str:
    named = ", ".join(f"{name} {part:g}" for name, part in sorted(parts.items()))
    return printable(f"reward {reward:g} ({named})" if named else f"reward {reward:g}")


class _Screen:
    """Prints the conversation as it grows, and reads the person's replies."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._shown: list[tuple[str, str]] = []

    def show(self, messages: list[dict[str, Any]]) -> None:
        """Prints the messages that are new."""
        texts = [(message["role"], message["content"]) for message in messages]
        if texts[: len(self._shown)] != self._shown:
            self._console.print("\nThe agent has rewritten its history:", style="bold")
            self._shown = []
        for message in messages[len(self._shown) :]:
            show_message(self._console, message)
        self._shown = texts

    def read_reply(self, prefill: str) -> str | None:
        """Returns what is typed after the prefill, or None at the end of the input."""
        if prefill:
            self._console.print(printable(f"The reply begins: {prefill}"), style="dim")
        lines: list[str] = []
        try:
            while not lines or lines[-1].endswith("\\"):
                label = "" if lines else "assistant"
                lines.append(input(f"{label:>10}  " if sys.stdin.isatty() else ""))
        except EOFError:
            return None
        reply = "\n".join(line.removesuffix("\\") for line in lines)
        if not sys.stdin.isatty():
            show_message(self._console, {"role": "assistant", "content": prefill + reply})
        self._shown.append(("assistant", prefill + reply))
        return reply

    def show_reward(self, answer: Outcome | Result) -> None:
        if answer.reward or answer.reward_parts:
            self._console.print(
                " " * 12 + _describe(answer.reward, answer.reward_parts), style="dim"
            )


class _Remote:
    """An environment behind an `address`. Unlike a rollout worker, it waits for no replica."""

    def __init__(self, environment: EnvironmentConfig) -> None:
        assert environment.address
        self._address = environment.address[0]
        self._credentials = environment.credentials
        self._open = contextlib.AsyncExitStack()
        self._stream: Stream[PlayRequest, PlayResponse]

    async def reset(self, reset: Reset) -> Outcome:
        channel = connect_remote(self._address, credentials=self._credentials)
        self._open.push_async_callback(channel.close)
        self._stream = Stream(environment_pb2_grpc.EnvironmentServiceStub(channel).Play())
        return (await self._ask(PlayRequest(reset=reset), "outcome")).outcome

    async def step(self, step: Step) -> Outcome:
        return (await self._ask(PlayRequest(step=step), "outcome")).outcome

    async def finish(self, reason: "Finish.Reason") -> Result:
        return (await self._ask(PlayRequest(finish=Finish(reason=reason)), "result")).result

    async def close(self) -> None:
        await self._open.aclose()

    async def _ask(self, request: PlayRequest, expected: str) -> PlayResponse:
        address = self._address
        try:
            response = await self._stream.ask(request)
        except (grpc.aio.AioRpcError, PeerLost) as error:
            cause = error.details() if isinstance(error, grpc.aio.AioRpcError) else error
            raise InputError(printable(f"The environment at {address} failed: {cause}")) from error
        if (answered := response.WhichOneof("response")) != expected:
            raise InputError(
                f"The environment at {address} answered {request.WhichOneof('request')} with "
                f"{answered or 'nothing'}. To test it: tunixctl check-env {address}"
            )
        return response
