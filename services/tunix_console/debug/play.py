"""Plays one episode with a person in place of the model.

The agent and a hosted environment run in this process, so their exceptions show whole and
`breakpoint()` works. No limit on time or tokens applies.

Tools are always described in the system prompt, whereas in training they go through the model's
chat template if it takes them. The syntax of a call follows that template only if the model is on
disk.
"""

import asyncio
import contextlib
import logging
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import Console

from tunix_common.agents.messages import Message
from tunix_common.agents.parsers import DEFAULT_FORMAT, format_in
from tunix_common.config import EnvironmentConfig, RunConfig
from tunix_common.environments.program import LIVE_ERRORS, ProgramFailed
from tunix_common.episodes import IGNORED
from tunix_common.errors import InputError
from tunix_common.models.hub import local_model_folder, read_chat_templates
from tunix_common.protos.environment_pb2 import (
    Finish,
    ModelCall,
    ModelReply,
    Outcome,
    Reset,
    Result,
)
from tunix_common.rpc.arrays import pack_floats, pack_ints
from tunix_common.terminal import printable
from tunix_common.transcript import answer_notes
from tunix_console.debug.environments import HostedEnvironment, RemoteEnvironment
from tunix_console.local.earlier_run import with_base_model
from tunix_console.views.transcripts import about_ignored, doubt_about_parts, show_message
from tunix_environment.outcomes import describe
from tunix_rollout.agent_adapter import AgentAdapter, load_agent
from tunix_rollout.agent_loop import AgentLoop
from tunix_rollout.program_loop import NothingToTrain, ProgramLoop, ProgramSettings
from tunix_rollout.tokens.edits import holds_reply
from tunix_rollout.tokens.reply_tree import GrowingSegment, IsOver, ReplyTree

_STOP = sys.maxunicode + 1


def play_episode(
    config: RunConfig, environment: EnvironmentConfig, reset: Reset, console: Console
) -> None:
    make_agent = load_agent(environment)
    console.print(printable(f"Task: {reset.task_json}"), style="bold")
    console.print("Type each reply. End a line with \\ to go on, or press Ctrl-D to stop.\n")
    screen, model, limits = _Screen(console), _TypedModel(), config.rollout_of(environment)
    tree, call_format = model.new_tree(limits.stop), _call_format(config)
    instance = (
        RemoteEnvironment(environment) if environment.address else HostedEnvironment(environment)
    )
    loop: AgentLoop | ProgramLoop
    # The event loop runs only during a turn, so that Ctrl-C reaches the prompt.
    with asyncio.Runner() as runner:
        try:
            first = runner.run(instance.reset(reset))
            if first.calls_model:
                settings = ProgramSettings(limits, limits.temperature, False, call_format)
                loop = ProgramLoop(instance, tree, model.new_tree(limits.stop), settings)
                screen.at_a_fork = "Another conversation or branch, from its start:"
                with _showing_errors(console):
                    _play_program(loop, runner, screen, model)
                for note in answer_notes(loop.answer_given, runner.run(loop.messages())):
                    show_message(console, note)
                for warning in _doubts_about_program(loop):
                    console.print(printable(f"warning: {warning}"), style="yellow")
            else:
                agent = AgentAdapter(
                    environment, make_agent, reset.task_json, first, False, call_format
                )
                loop = AgentLoop(agent, instance, tree, first, limits.max_turns)
                screen.show(agent.messages())
                while (
                    loop.ending is None and (reply := screen.read_reply(agent.prefill)) is not None
                ):
                    model.next_reply = reply
                    outcome = runner.run(loop.take_turn())
                    screen.show(agent.messages())
                    screen.show_reward(outcome)
            screen.show_reward(runner.run(loop.finish()))
        finally:
            runner.run(instance.close())
    if doubt := doubt_about_parts(loop.reward_parts):
        console.print(f"warning: {doubt}", style="yellow")
    if environment.judge:
        console.print("The judge grades whole groups, so this reward is without it.", style="dim")
    assert loop.ending is not None
    status = Finish.Reason.Name(loop.ending).removeprefix("REASON_").lower()
    console.print(f"\n{status}, {_describe(loop.reward, loop.reward_parts)}", style="bold")


def _play_program(
    loop: ProgramLoop, runner: asyncio.Runner, screen: "_Screen", model: "_TypedModel"
) -> None:
    """Shows each call's messages, one call at a time. After Ctrl-D, every call is refused."""
    calls: asyncio.Queue[tuple[ModelCall, asyncio.Future[ModelReply]] | None] = asyncio.Queue()

    async def ask_the_person(call: ModelCall) -> ModelReply:
        calls.put_nowait((call, reply := asyncio.get_running_loop().create_future()))
        return await reply

    running = runner.get_loop().create_task(loop.run(ask_the_person))
    running.add_done_callback(lambda _: calls.put_nowait(None))
    try:
        while waiting := runner.run(calls.get()):
            call, reply = waiting
            if messages := loop.shown_for(call):
                screen.show(messages)
                typed = screen.read_reply(call.prefill)
                model.next_reply = typed or ""
                if typed is None:
                    loop.cut_short()
            answer = runner.run(loop.answer(call))
            if not reply.done():
                reply.set_result(answer)
        running.result()
    except NothingToTrain as error:
        raise InputError(f"There is nothing to train on: {error}.") from error
    except ProgramFailed as error:
        raise InputError(printable(describe(error))) from error
    finally:
        running.cancel()
        runner.run(asyncio.wait([running]))


def _doubts_about_program(loop: ProgramLoop) -> Iterator[str]:
    yield from (about_ignored(name) for name in loop.counts if name.startswith(IGNORED))
    if not loop.answer_given and not loop.reward and loop.ending == Finish.REASON_COMPLETED:
        yield "the program gave no answer. A command must print it, and a function must return it."


@contextlib.contextmanager
def _showing_errors(console: Console) -> Iterator[None]:
    """Shows a command's standard error as it comes, in whole lines."""
    unfinished = ""

    def show(text: str) -> None:
        if text.strip():
            show_message(console, {"role": "stderr", "content": text.rstrip()})

    class Show(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            nonlocal unfinished
            lines, _, unfinished = (unfinished + record.getMessage()).rpartition("\n")
            show(lines)

    console.print("The program is starting. Here it has no time limit.\n", style="dim")
    LIVE_ERRORS.addHandler(handler := Show())
    LIVE_ERRORS.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        LIVE_ERRORS.removeHandler(handler)
        LIVE_ERRORS.setLevel(logging.NOTSET)
        show(unfinished)


def _call_format(config: RunConfig) -> str | None:
    """The model's own syntax for calls, if its chat template is at hand. Nothing is downloaded."""
    with contextlib.suppress(InputError):
        if folder := local_model_folder(with_base_model(config).model):
            return format_in(read_chat_templates(folder)[1])
    return DEFAULT_FORMAT


class _TypedModel:
    """Stands in for the sampler and the tokenizer. Each typed character counts as one token."""

    def __init__(self) -> None:
        self.stop_tokens = [_STOP]
        self.longest_token = 1
        self.next_reply = ""

    def new_tree(self, stops: Sequence[str]) -> ReplyTree:
        most = sys.maxsize
        return ReplyTree(self, self.generate, max_tokens=most, max_reply_tokens=most, stops=stops)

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

    async def generate(
        self, segment: GrowingSegment, max_tokens: int, is_over: IsOver | None
    ) -> None:
        tokens = [*map(ord, self.next_reply), _STOP]
        zeros = [0] * len(tokens)
        segment.add_sampled(pack_ints(tokens), pack_floats(zeros), pack_ints(zeros))


def _describe(reward: float, parts: Any) -> str:
    named = ", ".join(f"{name} {part:g}" for name, part in sorted(parts.items()))
    return printable(f"reward {reward:g} ({named})" if named else f"reward {reward:g}")


def _begins_with(messages: list[Message], shown: list[tuple[str, str]]) -> bool:
    """A program keeps a typed reply with its tool calls taken out of the text."""
    return len(messages) >= len(shown) and all(
        (message["role"], message["content"]) == (role, text)
        or (role == "assistant" and "tool_calls" in message and holds_reply(message, text))
        for message, (role, text) in zip(messages, shown, strict=False)
    )


class _Screen:
    """Prints the conversation as it grows, and reads the person's replies."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._shown: list[tuple[str, str]] = []
        self.at_a_fork = "The agent has rewritten its history:"

    def show(self, messages: list[dict[str, Any]]) -> None:
        """Prints the messages that are new."""
        texts = [(message["role"], message["content"]) for message in messages]
        if not _begins_with(messages, self._shown):
            self._console.print(f"\n{self.at_a_fork}", style="bold")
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
