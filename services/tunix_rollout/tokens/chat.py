"""Renders messages to tokens with the model's own chat template.

Only the template writes control tokens. Text that looks like one, in a task or in a tool's output,
is encoded as plain text.
"""

import json
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from tunix_common.agents.messages import Message, plain_message
from tunix_common.agents.reasoning import THINK
from tunix_common.errors import InputError
from tunix_common.models.hub import read_chat_templates, read_end_tokens
from tunix_rollout.tokens.template import ChatTemplate

_RECENT_PROMPTS = 16
# Enough for an opening think tag and the space after it, at a token for each character.
_TAIL_TOKENS = 16

# Unguessable, so that neither a model nor a tool can write them.
_ESCAPE = f"escape{secrets.token_hex(8)}"
_CONTROL = f"control{secrets.token_hex(8)}"


class Chat:
    """A model's tokenizer and chat templates. One serves all of a worker's episodes."""

    def __init__(self, folder: Path, template_args: Mapping[str, Any]) -> None:
        if not (folder / "tokenizer.json").is_file():
            raise InputError(f"model: {folder} has no tokenizer.json.")
        plain, for_tools = read_chat_templates(folder)
        for name in template_args:
            if not re.search(rf"\b{re.escape(name)}\b", f"{plain} {for_tools}"):
                raise InputError(
                    f"rollout.template_args: the chat template of {folder} has no option `{name}`. "
                    "Check its spelling, or leave it out."
                )
        self._tokenizer: Any = PreTrainedTokenizerFast.from_pretrained(folder)
        apply = partial(self._tokenizer.apply_chat_template, tokenize=False, **template_args)
        self._plain = ChatTemplate(plain, apply, needs_tools=False)
        self._for_tools = ChatTemplate(for_tools, apply, needs_tools=for_tools != plain)
        self._may_think = THINK in plain or THINK in for_tools
        self.call_format = self._for_tools.call_format
        """The name of the model's syntax for tool calls, or None if it cannot be read."""

        self._backend: Tokenizer = self._tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        added = self._backend.get_added_tokens_decoder().values()
        self._added = _any_of([token.content for token in added if token.content.strip()])
        self._special = _any_of([token.content for token in added if token.special])
        self.stop_tokens = self._find_stop_tokens(folder)
        # A group's episodes begin at about the same time, and with the same text.
        self._encode_prompt = lru_cache(_RECENT_PROMPTS)(self._encode)

    def _find_stop_tokens(self, folder: Path) -> list[int]:
        stops = {self._tokenizer.eos_token_id, *read_end_tokens(folder)}
        end_of_turn = _tokenize(self._backend, self._plain.end_of_turn)[:1]
        stops |= set(end_of_turn) & self._backend.get_added_tokens_decoder().keys()
        return sorted(stops - {None})

    @cached_property
    def longest_token(self) -> int:
        """No token stands for more characters than this."""
        return max(map(len, self._backend.get_vocab()))

    @property
    def takes_tools(self) -> bool:
        """Whether the template has a place for tool schemas."""
        return self._for_tools.takes_tools

    def prompt(
        self, messages: Sequence[Message], tools: Sequence[Message] = (), prefill: str = ""
    ) -> list[int]:
        """The tokens of a whole conversation, up to where the model goes on with its reply."""
        template = self._for_tools if tools else self._plain
        escaped_tools = _map_text(list(tools), lambda text: _escape(self._added, text))
        text = template.prompt(
            self._escaped(messages), escaped_tools, _escape(self._special, prefill)
        )
        return list(self._encode_prompt(text))

    def continuation(
        self, messages: Sequence[Message], reply_stopped: bool, has_tools: bool = False
    ) -> list[int]:
        """The tokens between the model's last reply and its next, given the messages in between."""
        template = self._for_tools if has_tools else self._plain
        tokens = self._encode(template.continuation(self._escaped(messages)))
        # A reply that stopped by itself has ended its own turn.
        return tokens[1:] if reply_stopped and tokens and tokens[0] in self.stop_tokens else tokens

    def reply(self, message: Message, call_format: str | None, has_tools: bool) -> list[int]:
        """The tokens in which the model would write this message, up to its `end_token`."""
        template = self._for_tools if has_tools else self._plain
        return self._encode(template.reply(self._escaped([message])[0], call_format))

    @cached_property
    def end_token(self) -> int:
        """The stop token with which the chat template ends a reply."""
        usual = [*_tokenize(self._backend, self._plain.end_of_turn), self._tokenizer.eos_token_id]
        for token in [*usual, *self.stop_tokens]:
            if token in self.stop_tokens:
                return int(token)
        raise InputError("the model has no token that ends a reply")

    def opens_thought(self, prompt: Sequence[int]) -> bool:
        """Whether these tokens end with an opening think tag, as QwQ's prompts do."""
        return self._may_think and self.decode(prompt[-_TAIL_TOKENS:]).rstrip().endswith(THINK)

    def decode(self, reply: Sequence[int]) -> str:
        """The text of a reply, without its stop token. An id beyond the tokenizer has no text."""
        if reply and reply[-1] in self.stop_tokens:
            reply = reply[:-1]
        return str(self._backend.decode(list(reply), skip_special_tokens=False))

    def _escaped(self, messages: Sequence[Message]) -> list[Message]:
        # The agent's own text may show a worked example, in which <tool_call> is meant as that token.
        def escape(message: Message) -> Message:
            pattern = self._special if message["role"] in ("system", "assistant") else self._added
            if "tool_calls" in message or any(value is None for value in message.values()):
                message = plain_message(message)
            return dict(_map_text(message, lambda text: _escape(pattern, text)))

        return [escape(message) for message in messages]

    def _encode(self, text: str) -> list[int]:
        if _ESCAPE not in text:
            return _tokenize(self._backend, text)
        controls = iter(self._tokenizer.convert_tokens_to_ids(self._added.findall(text)))
        plain = re.sub(
            f"{_ESCAPE}([0-9a-f]+)x",
            lambda match: bytes.fromhex(match[1]).decode(),
            self._added.sub(_CONTROL, text),
        )
        marker = self._bare.token_to_id(_CONTROL)
        tokens = _tokenize(self._bare, plain)
        return [next(controls) if token == marker else token for token in tokens]

    @cached_property
    def _bare(self) -> Tokenizer:
        """The tokenizer with one marker in place of all its control tokens."""
        bare = Tokenizer.from_str(
            json.dumps(json.loads(self._backend.to_str()) | {"added_tokens": []})
        )
        bare.add_special_tokens([_CONTROL])
        return bare


def _any_of(tokens: list[str]) -> re.Pattern[str]:
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _tokenize(tokenizer: Tokenizer, text: str) -> list[int]:
    # `encode` keeps the interpreter's lock, so even in a thread it would stall the event loop.
    return list(tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)


def _escape(controls: re.Pattern[str], text: str) -> str:
    # The tokenizer refuses the lone surrogates that JSON can carry.
    text = text.encode(errors="replace").decode()
    return controls.sub(lambda match: f"{_ESCAPE}{match[0].encode().hex()}x", text)


def _map_text(value: Any, function: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return function(value)
    if isinstance(value, dict):
        return {_map_text(key, function): _map_text(item, function) for key, item in value.items()}
    return [_map_text(item, function) for item in value] if isinstance(value, list) else value
