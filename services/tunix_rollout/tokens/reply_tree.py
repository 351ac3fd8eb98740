"""Keeps an episode's exact tokens.

Sampled ids are never decoded and encoded again: the next prompt is the previous ids plus the newly
rendered messages. If the agent rewrites its history, a new segment starts.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

from tunix_common.episodes import NOT_SAMPLED
from tunix_common.protos.episode_pb2 import Segment
from tunix_common.rpc.arrays import INT, pack_floats, pack_ints, unpack_ints
from tunix_rollout.tokens.chat import Chat, Message

_NO_LOGPROB, _NO_VERSION = pack_floats([0]), pack_ints([NOT_SAMPLED])


class Tokens:
    """A segment that is still growing."""

    def __init__(self) -> None:
        self.tokens = bytearray()
        self._logprobs = bytearray()
        self._versions = bytearray()

    def __len__(self) -> int:
        return len(self.tokens) // INT.itemsize

    def add(self, tokens: bytes, logprobs: bytes, versions: bytes) -> None:
        self.tokens += tokens
        self._logprobs += logprobs
        self._versions += versions

    def add_prompt(self, tokens: Sequence[int]) -> None:
        self.add(pack_ints(tokens), _NO_LOGPROB * len(tokens), _NO_VERSION * len(tokens))

    def since(self, start: int) -> bytes:
        return bytes(self.tokens[start * INT.itemsize :])

    def to_segment(self) -> Segment:
        return Segment(
            tokens=bytes(self.tokens),
            logprobs=bytes(self._logprobs),
            versions=bytes(self._versions),
        )


@dataclass(frozen=True)
class _Reply:
    text: str
    stopped: bool


class Transcript:
    def __init__(self, chat: Chat, max_tokens: int) -> None:
        self._chat = chat
        self._max_tokens = max_tokens
        self.segments: list[Tokens] = []
        self._shown: list[Message] = []
        self._reply: _Reply | None = None

    @property
    def room(self) -> int:
        """How many more tokens the current segment can take."""
        return self._max_tokens - len(self.segments[-1])

    def new_tokens(
        self, messages: list[Message], tools: Sequence[Message]
    ) -> tuple[list[int], bool]:
        """What must be added to show `messages`, and whether it continues the current segment."""
        if self._reply and self._continues(messages, self._reply):
            later = messages[len(self._shown) + 1 :]
            return self._chat.continuation(later, self._reply.stopped), True
        return self._chat.prompt(messages, tools), False

    def add_prompt(self, messages: list[Message], tokens: list[int], continues: bool) -> bool:
        """Adds the result of `new_tokens`. Returns False if it would leave no room for a reply."""
        if len(tokens) >= (self.room if continues else self._max_tokens):
            return False
        if not continues:
            self.segments.append(Tokens())
            self._shown = []
        self.segments[-1].add_prompt(tokens)
        self._shown += map(_snapshot, messages[len(self._shown) :])
        return True

    def read_reply(self, start: int) -> str:
        """Returns the text of the reply that was added to the current segment from `start` on."""
        tokens = unpack_ints(self.segments[-1].since(start)).tolist()
        self._reply = _Reply(self._chat.decode(tokens), tokens[-1] in self._chat.stop_tokens)
        return self._reply.text

    def _continues(self, messages: list[Message], reply: _Reply) -> bool:
        count = len(self._shown)
        if len(messages) <= count or messages[:count] != self._shown:
            return False
        kept = messages[count]
        same_text = str(kept.get("content")).strip() == reply.text.strip()
        return kept["role"] == "assistant" and (same_text or "tool_calls" in kept)


def _snapshot(message: Message) -> Message:
    """A copy that the agent cannot change. Most messages hold only text, and need no deep one."""
    is_flat = all(type(value) is str for value in message.values())
    return dict(message) if is_flat else copy.deepcopy(message)
