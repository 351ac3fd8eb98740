"""An episode as a tree of the model's replies, with the exact tokens of each.

Sampled ids are never decoded and encoded again. To answer some messages, the tree finds the earlier
reply that they continue, and appends only the newer messages to that reply's ids:

- Usually that is the last reply of a segment, and the segment grows.
- If another reply already follows it, a new segment branches off. The branch marks the tokens that it
  inherits as not sampled, so that each reply is trained once.
- If the messages continue no reply, as when the agent has rewritten the start of its history, they
  are all rendered anew, in a new segment.
"""

import asyncio
import bisect
import copy
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from tunix_common.agents.messages import Message
from tunix_common.agents.reasoning import THINK, ends_open_thought
from tunix_common.episodes import NOT_SAMPLED
from tunix_common.protos.episode_pb2 import Episode, Reply, Segment
from tunix_common.rpc.arrays import INT, pack_floats, pack_ints, unpack_ints
from tunix_common.user_code.conversion import to_json, to_text
from tunix_rollout.tokens.edits import holds_reply, is_copy_of

# Longer text than this is tokenized in a thread, so that other episodes advance meanwhile.
_INLINE_CHARACTERS = 4000
_NO_LOGPROB, _NO_VERSION = pack_floats([0]), pack_ints([NOT_SAMPLED])


class Template(Protocol):
    """Converts between messages and token ids. `chat.Chat` does it with the model's tokenizer."""

    stop_tokens: list[int]

    @property
    def longest_token(self) -> int: ...

    def prompt(
        self, messages: Sequence[Message], tools: Sequence[Message], prefill: str
    ) -> list[int]: ...

    def continuation(
        self, messages: Sequence[Message], reply_stopped: bool, has_tools: bool
    ) -> list[int]: ...

    def opens_thought(self, prompt: Sequence[int]) -> bool: ...

    def decode(self, reply: Sequence[int]) -> str: ...


class NoRoom(Exception):
    """The prompt leaves no room for a reply. The message gives its size, such as `900 tokens`."""


class GrowingSegment:
    """One sequence of tokens, in which each prompt continues the reply before it."""

    def __init__(self, tools: Sequence[Message], inherited: bytes = b"", routed: int = 0) -> None:
        self.tools = list(tools)
        self.messages: list[Message] = []
        """Copies of the messages in its latest prompt."""
        self._tokens = bytearray()
        self._logprobs = bytearray()
        self._versions = bytearray()
        self.add_prompt(inherited)
        self.routed = self._routes_start = routed
        """How many tokens' routes through the experts are on record, here or in the parent's segment."""
        self._routes = bytearray()

    def __len__(self) -> int:
        return len(self._tokens) // INT.itemsize

    def add_prompt(self, tokens: bytes) -> None:
        count = len(tokens) // INT.itemsize
        self.add_sampled(tokens, _NO_LOGPROB * count, _NO_VERSION * count)

    def add_sampled(self, tokens: bytes, logprobs: bytes, versions: bytes) -> None:
        self._tokens += tokens
        self._logprobs += logprobs
        self._versions += versions

    def add_routes(self, routes: bytes, count: int) -> None:
        self._routes += routes
        self.routed += count

    def cut(self, length: int) -> None:
        for array in (self._tokens, self._logprobs, self._versions):
            del array[length * INT.itemsize :]
        if length < self.routed:
            token_bytes = len(self._routes) // (self.routed - self._routes_start)
            del self._routes[(length - self._routes_start) * token_bytes :]
            self.routed = length

    def tokens(self, start: int = 0, end: int | None = None) -> bytes:
        """The packed ids in this range."""
        end = len(self) if end is None else end
        return bytes(self._tokens[start * INT.itemsize : end * INT.itemsize])

    def to_proto(self) -> Segment:
        return Segment(
            tokens=bytes(self._tokens),
            logprobs=bytes(self._logprobs),
            versions=bytes(self._versions),
            routes=bytes(self._routes),
            routes_start=self._routes_start,
        )


@dataclass(eq=False)
class ReplyNode:
    """One call of the model. Its tokens are those of `segment` from `start` up to `end`."""

    segment: GrowingSegment
    start: int
    end: int
    parent: "ReplyNode | None"
    """The reply whose exact tokens its prompt continues."""
    position: int
    """Its place in the conversation, which is the number of messages in its prompt."""
    text: str
    """What was sampled, after any prefill or think tag with which the prompt began the reply."""
    cut_off: bool
    """Whether it reached a token limit before the model had ended it."""
    stop: str = ""
    """The stop text at which it ended. Its tokens spell that, but `text` holds only one of the run's."""
    given: Message | None = None
    """The message that a program was given for it, with its reasoning and tool calls set apart."""
    reward: float = 0.0

    @property
    def prompt(self) -> list[Message]:
        return self.segment.messages[: self.position]

    def is_continued_by(self, messages: list[Message], tools: Sequence[Message]) -> bool:
        """Whether these messages begin with this reply's prompt, and then hold it unedited."""
        return (
            len(messages) > self.position
            and self._is_held_by(messages[self.position])
            and messages[: self.position] == self.prompt
            and list(tools) == self.segment.tools
        )

    def _is_held_by(self, message: Message) -> bool:
        if self.given and is_copy_of(message, self.given, self.stop):
            return True
        return holds_reply(message, self.text)


IsOver = Callable[[], bool]
Generate = Callable[[GrowingSegment, int, IsOver | None], Awaitable[None]]
"""Samples at least one token onto the segment, and at most the given number.

It may end early once `IsOver` is true, since the segment is then cut back to a stop text.
"""


class Replies(Protocol):
    """What an episode's loop needs of a `ReplyTree`. An evaluation through an API has no tokens."""

    replies: list[ReplyNode]

    @property
    def segment_count(self) -> int: ...

    async def sample(
        self,
        messages: list[Message],
        tools: Sequence[Message] = (),
        prefill: str = "",
        *,
        max_tokens: int | None = None,
        stops: Sequence[str] = (),
    ) -> ReplyNode: ...

    async def count(
        self, messages: list[Message], tools: Sequence[Message], prefill: str
    ) -> int: ...


class ReplyTree:
    """Owns one episode's tokens and replies. Several calls of `sample` may be open at once."""

    def __init__(
        self,
        template: Template,
        generate: Generate,
        *,
        max_tokens: int,
        max_reply_tokens: int,
        rerender: bool = False,
        stops: Sequence[str] = (),
    ) -> None:
        """`max_tokens` limits each segment. With `rerender`, every prompt starts a new one.

        `stops` are the run's. They end any reply, and unlike a call's own they stay in its text.
        """
        self._stops = stops
        self._rerender = rerender
        self._template = template
        self._generate = generate
        self._max_tokens = max_tokens
        self._max_reply_tokens = max_reply_tokens
        self._segments: list[GrowingSegment] = []
        self.replies: list[ReplyNode] = []
        """In the order in which they ended."""
        self._by_position: list[ReplyNode] = []

    async def sample(
        self,
        messages: list[Message],
        tools: Sequence[Message] = (),
        prefill: str = "",
        *,
        max_tokens: int | None = None,
        stops: Sequence[str] = (),
    ) -> ReplyNode:
        """Has the model answer these messages, and records its reply. May raise NoRoom.

        A `prefill` is the start of the reply, from which the model goes on. It starts a new segment.
        If the call is cancelled, the tree is left as if it had not been made.
        """
        parent = None if prefill or self._rerender else self._find_parent(messages, tools)
        new_tokens = await self._tokenize(messages, tools, prefill, parent)
        if (length := len(new_tokens) + (parent.end if parent else 0)) >= self._max_tokens:
            raise NoRoom(f"{length} tokens")
        segment = self._segment_after(parent, tools)
        segment.add_prompt(pack_ints(new_tokens))
        segment.messages += map(_snapshot, messages[len(segment.messages) :])
        start, position = len(segment), len(segment.messages)
        all_stops = [*stops, *self._stops]

        def has_stopped(end: int | None = None) -> bool:
            text = self._template.decode(unpack_ints(segment.tokens(start, end)).tolist())
            return any(stop in text for stop in all_stops)

        room = min(max_tokens or self._max_tokens, self._max_reply_tokens, self._max_tokens - start)
        try:
            await self._generate(segment, room, has_stopped if all_stops else None)
        except asyncio.CancelledError:
            self._take_back(segment, parent)
            raise
        if all_stops:
            segment.cut(bisect.bisect_left(range(len(segment)), True, start, key=has_stopped))

        sampled = unpack_ints(segment.tokens(start)).tolist()
        text, stop = cut_at_stop(self._template.decode(sampled), stops, self._stops)
        text = prefill + text
        # Without the prompt's tag, unfinished reasoning would pass for an answer.
        if not prefill and self._template.opens_thought(new_tokens) and not ends_open_thought(text):
            text = f"{THINK}\n{text}"
        cut_off = not stop and sampled[-1] not in self._template.stop_tokens
        reply = ReplyNode(segment, start, len(segment), parent, position, text, cut_off, stop)
        self.replies.append(reply)
        bisect.insort(self._by_position, reply, key=lambda other: other.position)
        return reply

    async def count(self, messages: list[Message], tools: Sequence[Message], prefill: str) -> int:
        """The tokens of this prompt. Raises NoRoom only if it is far too long to be worth counting."""
        parent = None if prefill or self._rerender else self._find_parent(messages, tools)
        tokens = await self._tokenize(messages, tools, prefill, parent)
        return len(tokens) + (parent.end if parent else 0)

    @property
    def segment_count(self) -> int:
        return len(self._segments)

    def _take_back(self, segment: GrowingSegment, parent: ReplyNode | None) -> None:
        if parent and parent.segment is segment:
            segment.cut(parent.end)
            del segment.messages[parent.position :]
        else:
            self._segments.remove(segment)

    def _find_parent(self, messages: list[Message], tools: Sequence[Message]) -> ReplyNode | None:
        """The deepest reply that the messages continue, and of equally deep ones the latest."""
        for reply in reversed(self._by_position):
            if reply.is_continued_by(messages, tools):
                return reply
        return None

    async def _tokenize(
        self,
        messages: list[Message],
        tools: Sequence[Message],
        prefill: str,
        parent: ReplyNode | None,
    ) -> list[int]:
        """The tokens that come after the parent's, up to where the next reply begins."""
        new = messages[parent.position + 1 :] if parent else messages

        def render() -> list[int]:
            if parent:
                has_ended_turn = not (parent.cut_off or parent.stop)
                return self._template.continuation(new, has_ended_turn, bool(tools))
            return self._template.prompt(new, tools, prefill)

        characters = len(prefill) + sum(len(message["content"]) for message in new)
        # Tokenizing takes a hundred times the text's memory, so what cannot fit is not tried.
        if characters > self._max_tokens * self._template.longest_token:
            raise NoRoom(f"{characters:,} characters")
        return await asyncio.to_thread(render) if characters > _INLINE_CHARACTERS else render()

    def _segment_after(self, parent: ReplyNode | None, tools: Sequence[Message]) -> GrowingSegment:
        """A segment whose tokens end with the parent's."""
        if parent is None:
            segment = GrowingSegment(tools)
        elif len(parent.segment.messages) == parent.position:
            return parent.segment  # No other prompt follows the parent yet.
        else:
            routed = min(parent.segment.routed, parent.end - 1)
            segment = GrowingSegment(tools, parent.segment.tokens(0, parent.end), routed)
            segment.messages = parent.prompt
        self._segments.append(segment)
        return segment

    def write_replies(self, episode: Episode) -> None:
        """Fills in the episode's `segments` and `replies`."""
        episode.segments.extend(segment.to_proto() for segment in self._segments)
        segment_places = {segment: place for place, segment in enumerate(self._segments)}
        reply_places = {reply: place for place, reply in enumerate(self.replies)}
        for reply in self.replies:
            episode.replies.add(
                segment=segment_places[reply.segment],
                start=reply.start,
                end=reply.end,
                parent=reply_places[reply.parent] if reply.parent else None,
                message=reply.position,
                text=to_text(reply.text),
                finish=Reply.FINISH_LENGTH if reply.cut_off else Reply.FINISH_STOP,
                reward=reply.reward,
            )

    def write_rewritten_prompts(self, episode: Episode, final_messages: list[Message]) -> None:
        """Stores each segment's last prompt, unless the agent's final messages begin with it."""
        last_replies = {reply.segment: reply for reply in self.replies}
        for segment, stored in zip(self._segments, episode.segments, strict=True):
            reply = last_replies.get(segment)
            if reply and final_messages[: reply.position] != reply.prompt:
                stored.messages_json = to_json(reply.prompt)


def write_tools(episode: Episode, tree: Replies) -> None:
    """Stores the schemas that the last reply was shown, and those of any segment that had others."""
    last = tree.replies[-1].segment.tools if tree.replies else []
    episode.tools_json = to_json(last) if last else ""
    for node, reply in zip(tree.replies, episode.replies, strict=False):
        if node.segment.tools != last:
            episode.segments[reply.segment].tools_json = to_json(node.segment.tools)


def cut_at_stop(text: str, dropped: Sequence[str], kept: Sequence[str]) -> tuple[str, str]:
    """The text up to its first stop, and that stop. Without one, all of it and nothing.

    A stop that is only among the `kept` stays at the end of the text.
    """
    found = ((text.index(stop), stop) for stop in (*dropped, *kept) if stop in text)
    place, stop = min(found, default=(len(text), ""))
    return text[:place] + ("" if stop in dropped else stop), stop


def _snapshot(message: Message) -> Message:
    """A copy that the agent cannot change. Most messages hold only text, and need no deep one."""
    is_flat = all(type(value) is str for value in message.values())
    return dict(message) if is_flat else copy.deepcopy(message)
