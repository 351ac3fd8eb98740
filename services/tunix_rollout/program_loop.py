"""Answers the model calls of an environment that has an agent of its own: a program.

The program keeps the history, and sends all of it with each call. Its messages are put in one shape, so
that the reply tree recognises a reply however the program's SDK has written it back.
"""

import json
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jinja2

from tunix_common.agents.messages import Message, plain_message, with_system_text
from tunix_common.agents.parsers import FORMATS, Call, describe_tools, text_before_calls
from tunix_common.agents.reasoning import split_thought
from tunix_common.config.pipeline import RolloutConfig
from tunix_common.episodes import IGNORED, MAX_SHOWN_ANSWER
from tunix_common.errors import InputError
from tunix_common.protos.environment_pb2 import Finish, ModelCall, ModelReply, Refusal
from tunix_common.rpc.limits import parse_json
from tunix_common.user_code.conversion import to_text
from tunix_rollout.agent_loop import Environment, EpisodeLoop
from tunix_rollout.tokens.reply_tree import NoRoom, Replies, ReplyNode

_MAX_IGNORED = 16


class NothingToTrain(Exception):
    """The program has ended without one reply that could be trained."""


@dataclass(frozen=True)
class ProgramSettings:
    """What the run and its model decide about a program's calls."""

    limits: RolloutConfig
    temperature: float
    takes_tools: bool
    """Whether the chat template has a place for tool schemas."""
    call_format: str | None
    """The name of the model's syntax for tool calls, or None if it cannot be read."""


class ProgramLoop(EpisodeLoop):
    """One episode of a program. Call `run`, and then `finish`."""

    def __init__(
        self,
        environment: Environment,
        tree: Replies,
        side_tree: Replies,
        settings: ProgramSettings,
    ) -> None:
        """`side_tree` takes the calls that are not trained, and is thrown away."""
        super().__init__(environment, tree)
        self._side_tree = side_tree
        self._settings = settings
        self._counts: Counter[str] = Counter()
        self._max_turns = settings.limits.max_turns
        self._begun = 0
        """The replies that count toward `max_turns`, open ones among them."""
        self._replied = 0
        self._no_room: NoRoom | None = None
        self._last_refusal = ""

    @property
    def counts(self) -> Mapping[str, int]:
        return +(self._counts + Counter(forks=self._tree.segment_count - 1))

    async def messages(self) -> list[Message]:
        """The conversation of the last reply to end."""
        if not self._tree.replies:
            return []
        last = self._tree.replies[-1]
        return [*last.prompt, {"role": "assistant", "content": last.text}]

    async def run(self, answer: Callable[[ModelCall], Awaitable[ModelReply]] | None = None) -> None:
        """Raises NoRoom if not even the first prompt left room for a reply.

        `tunixctl play` gives its own `answer`, which asks a person before it calls this loop's.
        """
        outcome = await self._environment.run(answer or self.answer)
        self.turns = len(self._tree.replies)
        if not self.turns:
            raise self._no_room or NothingToTrain(self._why_no_reply())
        self._add_reward(outcome)
        self.answer_given = outcome.text[-MAX_SHOWN_ANSWER:]
        if self.ending is None:
            is_whole = outcome.terminated
            self.ending = Finish.REASON_COMPLETED if is_whole else Finish.REASON_TRUNCATED

    async def answer(self, call: ModelCall) -> ModelReply:
        """Several may be open at once. A call that cannot be answered is refused, and never raises."""
        limits = self._settings.limits
        try:
            if not call.count_only and self._begun >= self._max_turns:
                self.ending = self.ending or Finish.REASON_MAX_TURNS
                why = f"The episode has had its {self._max_turns} replies (rollout.max_turns)."
                return self._refuse(call, Refusal.REASON_MAX_TURNS, why)
            return await self._sample(call)
        except NoRoom as size:
            if not call.count_only:
                self._no_room, self.ending = size, Finish.REASON_TRUNCATED
            why = (
                f"This model's maximum context length is {limits.max_episode_tokens} tokens "
                f"(rollout.max_episode_tokens), and the prompt is too long: it has {size}."
            )
            return self._refuse(call, Refusal.REASON_CONTEXT_FULL, why)
        except (InputError, jinja2.TemplateError) as error:
            return self._refuse(call, Refusal.REASON_INVALID, f"{error}.")

    def shown_for(self, call: ModelCall) -> list[Message] | None:
        """The messages that the model would answer, or None if the call would sample nothing."""
        if call.count_only or self._begun >= self._max_turns:
            return None
        try:
            return self._prompt(call, [_tool(text) for text in call.tool_schemas_json])[0]
        except InputError:
            return None

    def cut_short(self) -> None:
        """Refuses all further calls."""
        self._max_turns, self.ending = self._begun, Finish.REASON_TRUNCATED

    async def _sample(self, call: ModelCall) -> ModelReply:
        schemas = [_tool(text) for text in call.tool_schemas_json]
        messages, tools = self._prompt(call, schemas)
        tree = self._side_tree if call.untrained else self._tree
        if call.count_only:
            count = await tree.count(messages, tools, call.prefill)
            return ModelReply(id=call.id, prompt_tokens=count)
        self._note_ignored(call)
        self._begun += 1
        try:
            reply = await tree.sample(
                messages,
                tools,
                call.prefill,
                max_tokens=max(call.max_tokens, 0),
                stops=[stop for stop in call.stop if stop],
            )
        except (NoRoom, InputError, jinja2.TemplateError):
            self._begun -= 1
            raise
        self._replied += 1
        self._counts["untrained_calls"] += call.untrained
        self.turns = len(self._tree.replies)
        return self._give(call, reply, schemas)

    def _prompt(
        self, call: ModelCall, schemas: list[Message]
    ) -> tuple[list[Message], list[Message]]:
        """The messages and the tools that the chat template is given."""
        settings = self._settings
        messages = read_call_messages(call.messages_json, keep_reasoning=settings.limits.rerender)
        if not schemas:
            return messages, []
        if settings.call_format is None:
            raise InputError("The model writes tool calls in a syntax that cannot be read")
        if settings.takes_tools:
            return messages, schemas
        return with_system_text(
            messages, describe_tools(schemas, FORMATS[settings.call_format])
        ), []

    def _give(self, call: ModelCall, reply: ReplyNode, schemas: list[Message]) -> ModelReply:
        """Takes the reply's text apart, and remembers the message that the program will make of it."""
        thought, said = split_thought(reply.text)
        calls = [] if call.no_tool_calls else self._calls_in(said, schemas)
        if calls:
            said = text_before_calls(said).strip()
        elif said != reply.text:
            said = said.lstrip()
        listed = [{"function": one._asdict()} for one in calls]
        reply.given = plain_message({"role": "assistant", "content": said, "tool_calls": listed})
        answer = ModelReply(
            id=call.id,
            text=to_text(said.removeprefix(call.prefill)),
            reasoning=to_text(thought),
            finish=ModelReply.FINISH_LENGTH if reply.cut_off else ModelReply.FINISH_END,
            prompt_tokens=reply.start,
            reply_tokens=reply.end - reply.start,
        )
        # To the program, a reply that holds one of the run's stop texts has ended by itself.
        if reply.stop and reply.stop in call.stop:
            answer.finish, answer.stop = ModelReply.FINISH_STOP_TEXT, reply.stop
        for place, one in enumerate(calls):
            name = f"call_{self._replied}_{place}"
            answer.tool_calls.add(id=name, name=to_text(one.name), arguments_json=one.arguments)
        return answer

    def _calls_in(self, said: str, schemas: list[Message]) -> list[Call]:
        if not schemas or self._settings.call_format is None:
            return []
        parameters = {s["function"]["name"]: s["function"].get("parameters") for s in schemas}
        calls = list(FORMATS[self._settings.call_format].parse(said, parameters))
        malformed = sum(call.is_malformed for call in calls)
        self._counts.update(tool_calls=len(calls), malformed_calls=malformed)
        return [] if malformed else calls

    def _note_ignored(self, call: ModelCall) -> None:
        names = list(call.ignored[:_MAX_IGNORED])
        if call.HasField("temperature") and call.temperature != self._settings.temperature:
            names.append("temperature")
        self._counts.update(IGNORED + name[:100] for name in names)

    def _refuse(self, call: ModelCall, reason: "Refusal.Reason", why: str) -> ModelReply:
        self._counts["refused_calls"] += 1
        self._last_refusal = why = to_text(why)[:1000]
        return ModelReply(id=call.id, refusal=Refusal(reason=reason, message=why))

    def _why_no_reply(self) -> str:
        if self._last_refusal:
            return f"the program's calls of the model were refused: {self._last_refusal}"
        if self._counts["untrained_calls"]:
            return "the program has marked all its calls of the model as not trained"
        return (
            "the program ended without calling the model. It must take its base URL and its key "
            "from those that it is given"
        )


def read_call_messages(text: str, keep_reasoning: bool) -> list[Message]:
    """Keeps only the keys that say something. SDKs add others, and not the same ones each time."""
    listed = _parsed("The messages", text)
    if not isinstance(listed, list) or not listed:
        raise InputError("The messages must be a list of at least one")
    keys = ["role", "content", "tool_calls", "tool_call_id"]
    if keep_reasoning:
        keys.append("reasoning_content")
    messages = []
    for message in listed:
        match message:
            case {"role": str()} if isinstance(message.get("tool_calls") or [], list):
                messages.append(plain_message({key: message.get(key) for key in keys}))
            case _:
                raise InputError(f"This is not a message: {json.dumps(message)[:100]}")
    return _in_call_order(messages)


def _in_call_order(messages: list[Message]) -> list[Message]:
    """Most templates show no ids, so order is all that ties a tool's output to its call."""
    for start, message in enumerate(messages, 1):
        if len(ids := [call.get("id") for call in message.get("tool_calls", ())]) > 1:
            outputs = messages[start : start + len(ids)]
            if all(output.get("tool_call_id", ...) in ids for output in outputs):
                outputs.sort(key=lambda output: ids.index(output["tool_call_id"]))
                messages[start : start + len(ids)] = outputs
    return messages


def _tool(text: str) -> Message:
    match schema := _parsed("A tool's schema", text):
        case {"type": "function", "function": {"name": str()}}:
            return dict(schema)
    raise InputError(f"This is not the schema of a function with a name: {text[:100]}")


def _parsed(what: str, text: str) -> Any:
    try:
        return parse_json(text)
    except ValueError as error:
        raise InputError(f"{what} cannot be read as JSON: {error}") from error
