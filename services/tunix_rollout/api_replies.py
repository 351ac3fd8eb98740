"""An episode's replies from a model behind an API, in place of the tree of sampled tokens.

Agents and the program loop read tool calls from a reply's text, and an API keeps them apart. So each
reply is spelt out as a local model would have written it, and each prompt is taken apart again.

Tools go in the request's `tools`, so an agent's own `describe_tools` is not used. A prompt with a
prefill cannot be sent. The stored episode has `messages`, but no tokens or `replies`.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tunix_common.agents.messages import Message, plain_message
from tunix_common.agents.parsers import DEFAULT_FORMAT, FORMATS, Call, text_before_calls
from tunix_common.agents.reasoning import END_THINK, THINK, split_thought
from tunix_common.config.pipeline import RolloutConfig, Sampling
from tunix_common.errors import InputError
from tunix_common.telemetry.names import Cause
from tunix_common.telemetry.timeline import Timeline
from tunix_common.user_code.conversion import to_text
from tunix_rollout.tokens.reply_tree import GrowingSegment, NoRoom, ReplyNode, cut_at_stop

if TYPE_CHECKING:  # Only an evaluation through an API needs the HTTP library.
    from tunix_rollout.clients.api import ApiClient


class ApiError(Exception):
    """The API has not supplied a reply. The episode is an error, whatever its agent would do."""


@dataclass(frozen=True)
class ApiModel:
    """Takes the place of the tokenizer and its chat template, which are the server's business."""

    client: "ApiClient"
    call_format: str
    """The syntax in which the agent reads tool calls."""
    takes_tools: bool = True


@dataclass(frozen=True)
class Completion:
    """An API's reply. A count is 0 if the server gives none."""

    message: Message
    reasoning: str
    cut_off: bool
    prompt_tokens: int
    reply_tokens: int


def read_completion(answer: Any) -> Completion:
    """Raises ValueError, which says what the answer is instead."""
    match answer:
        case {"choices": [{"finish_reason": "error" | "content_filter" as reason}, *_]}:
            raise ValueError(f"a reply that was ended by `{reason}`")
        case {"choices": [{"message": dict(said)} as choice, *_]}:
            pass
        case _:
            raise ValueError("something other than a chat completion")
    try:
        content = said.get("content") or said.get("refusal")
        message = plain_message({"content": content, "tool_calls": said.get("tool_calls")})
        usage = answer.get("usage") or {}
        counts = [int(usage.get(f"{kind}_tokens") or 0) for kind in ("prompt", "completion")]
    except (InputError, TypeError, ValueError, AttributeError):
        raise ValueError("a malformed chat completion") from None
    reasoning = to_text(said.get("reasoning_content") or said.get("reasoning"))
    return Completion(message, reasoning, choice.get("finish_reason") == "length", *counts)


def sampling_keys(sampling: Sampling) -> dict[str, Any]:
    """A request's keys for these settings. Some servers refuse `top_k`, so it is sent only if set."""
    keys: dict[str, Any] = {"temperature": sampling.temperature}
    if sampling.top_p < 1:
        keys["top_p"] = sampling.top_p
    if sampling.top_k:
        keys["top_k"] = sampling.top_k
    return keys


class ApiReplies:
    """The `Replies` of one episode. They have the server's counts of tokens, and no tokens."""

    segment_count = 1

    def __init__(
        self, model: ApiModel, limits: RolloutConfig, sampling: Sampling, timeline: Timeline
    ) -> None:
        self._model = model
        self._limits = limits
        self._sampling = sampling
        self._timeline = timeline
        self.replies: list[ReplyNode] = []

    async def sample(
        self,
        messages: list[Message],
        tools: Sequence[Message] = (),
        prefill: str = "",
        *,
        max_tokens: int | None = None,
        stops: Sequence[str] = (),
    ) -> ReplyNode:
        limits = self._limits
        room = min(max_tokens or limits.max_turn_tokens, limits.max_turn_tokens)
        completion = await self._complete(messages, tools, prefill, room)
        if (start := completion.prompt_tokens) >= limits.max_episode_tokens:
            raise NoRoom(f"{start} tokens")
        # Stops are looked for here, since the API takes few, and does not say which it has met.
        text = _spelt_out(completion.message, self._model.call_format)
        text, stop = cut_at_stop(text, stops, limits.stop)
        if completion.reasoning:
            text = f"{THINK}\n{completion.reasoning}\n{END_THINK}\n\n{text}"
        segment = GrowingSegment(tools)
        segment.messages = list(messages)
        end = start + (completion.reply_tokens or (room if completion.cut_off else 1))
        cut_off = completion.cut_off and not stop
        self.replies.append(
            ReplyNode(segment, start, end, None, len(messages), text, cut_off, stop)
        )
        return self.replies[-1]

    async def count(self, messages: list[Message], tools: Sequence[Message], prefill: str) -> int:
        """Chat Completions counts a prompt only by answering it."""
        return (await self._complete(messages, tools, prefill, 1)).prompt_tokens

    async def _complete(
        self, messages: list[Message], tools: Sequence[Message], prefill: str, max_tokens: int
    ) -> Completion:
        if prefill:
            raise ApiError(
                "the prompt ends with the start of a reply, which this API cannot continue"
            )
        functions = [tool.get("function", tool) for tool in tools]
        keys = sampling_keys(self._sampling)
        keys["messages"] = _for_api(messages, functions, self._model.call_format)
        if functions:
            keys["tools"] = [{"type": "function", "function": function} for function in functions]
        with self._timeline.span(Cause.GENERATION):
            return await self._model.client.complete(keys, max_tokens)


def _spelt_out(message: Message, call_format: str) -> str:
    parts = [message["content"]] if message["content"] else []
    for call in message.get("tool_calls", ()):
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        # Arguments that are no object make a malformed call in any syntax, but not each can spell it.
        can_spell = isinstance(arguments, dict) or call_format != "qwen_xml"
        parts.append(FORMATS[call_format if can_spell else DEFAULT_FORMAT].write(name, arguments))
    return "\n".join(parts)


def _for_api(messages: list[Message], functions: list[Message], call_format: str) -> list[Message]:
    """The API insists on one output for each call, under its id. Any other output is the user's."""
    sent: list[Message] = []
    ids: list[str] = []
    numbers = itertools.count()
    for place, message in enumerate(messages):
        role, content = message["role"], message["content"]
        if role == "tool":
            author = {"role": role, "tool_call_id": ids.pop(0)} if ids else {"role": "user"}
            sent.append(author | {"content": content})
        elif role == "assistant":
            message = plain_message(message)
            thought, said = split_thought(content)
            if thought:
                message["content"] = said.lstrip()
            text, calls = _taken_apart(message, functions, call_format)
            outputs = itertools.takewhile(lambda m: m["role"] == "tool", messages[place + 1 :])
            if not calls or len(calls) != len(list(outputs)):
                sent.append({"role": role, "content": _spelt_out(message, call_format)})
                continue
            ids = [f"call{next(numbers):05}" for _ in calls]  # Mistral takes only nine characters.
            listed = [
                {"id": id, "type": "function", "function": call._asdict()}
                for id, call in zip(ids, calls, strict=True)
            ]
            sent.append({"role": role, "content": text or None, "tool_calls": listed})
        else:
            sent.append({"role": role, "content": content})
    return sent


def _taken_apart(
    message: Message, functions: list[Message], call_format: str
) -> tuple[str, list[Call]]:
    """What the assistant said, and its calls. It has none if one is malformed."""
    text = message["content"]
    listed = [call["function"] for call in message.get("tool_calls", ())]
    calls = [Call(call["name"], to_text(call["arguments"])) for call in listed]
    if functions and not calls:
        schemas = {function["name"]: function.get("parameters") for function in functions}
        text, calls = (
            text_before_calls(text).strip(),
            list(FORMATS[call_format].parse(text, schemas)),
        )
    return text, [] if any(call.is_malformed for call in calls) else calls
