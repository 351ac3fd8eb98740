"""Renders messages to tokens with the model's own chat template.

Only the template writes control tokens. Text that looks like one, in a task or in a tool's output,
is encoded as plain text. If the template lacks a role, such messages become the user's.
"""

import json
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import jinja2
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from tunix_common.errors import InputError
from tunix_rollout.tokens.reply_tree import Message

_RECENT_PROMPTS = 16

# Unguessable, so that neither a model nor a tool can write them.
_REPLY = f"reply{secrets.token_hex(8)}"
_PROBE = f"probe{secrets.token_hex(8)}"
_ESCAPE = f"escape{secrets.token_hex(8)}"
_CONTROL = f"control{secrets.token_hex(8)}"
_STAND_IN: list[Message] = [
    {"role": "user", "content": "."},
    {"role": "assistant", "content": _REPLY},
]


class Chat:
    """A model's tokenizer and chat template. One serves all of a worker's episodes."""

    def __init__(self, folder: Path, template_args: Mapping[str, Any]) -> None:
        if not (folder / "tokenizer.json").is_file():
            raise InputError(f"model: {folder} has no tokenizer.json.")
        self._tokenizer: Any = PreTrainedTokenizerFast.from_pretrained(folder)
        if not self._tokenizer.chat_template:
            raise InputError(
                f"model: {folder} has no chat template. Use an instruction-tuned model."
            )
        for name in template_args:
            if not re.search(rf"\b{re.escape(name)}\b", str(self._tokenizer.chat_template)):
                raise InputError(
                    f"rollout.template_args: the chat template of {folder} has no option `{name}`. "
                    "Check its spelling, or leave it out."
                )
        self._template_args = template_args
        self._backend: Tokenizer = self._tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        added = self._backend.get_added_tokens_decoder().values()
        self._added = _any_of([token.content for token in added if token.content.strip()])
        self._special = _any_of([token.content for token in added if token.special])
        self._end_of_turn = self._backend.encode(
            self._render(_STAND_IN, prompt=False).partition(_REPLY)[2], add_special_tokens=False
        ).ids[:1]
        self.stop_tokens = self._find_stop_tokens(folder)
        # A group's episodes begin at about the same time, and with the same text.
        self._encode_prompt = lru_cache(_RECENT_PROMPTS)(self._encode)

    def _find_stop_tokens(self, folder: Path) -> list[int]:
        stops = {self._tokenizer.eos_token_id}
        stops |= set(self._end_of_turn) & self._backend.get_added_tokens_decoder().keys()
        if (path := folder / "generation_config.json").is_file():
            listed = json.loads(path.read_text(encoding="utf-8")).get("eos_token_id")
            stops |= set(listed) if isinstance(listed, list) else {listed}
        return sorted(stops - {None})

    @cached_property
    def longest_token(self) -> int:
        """No token stands for more characters than this."""
        return max(map(len, self._backend.get_vocab()))

    @cached_property
    def takes_tools(self) -> bool:
        """Whether the template has a place for tool schemas."""
        parameters = {"type": "object", "properties": {}}
        tool = {
            "type": "function",
            "function": {"name": _REPLY, "description": "", "parameters": parameters},
        }
        return self._shows(_REPLY, _STAND_IN[:1], [tool])

    @cached_property
    def _missing_roles(self) -> set[str]:
        system = {"role": "system", "content": _PROBE}
        tool = {"role": "tool", "tool_call_id": "call_0_0", "content": _PROBE}
        probes = {"system": [system, _STAND_IN[0]], "tool": [*_STAND_IN, tool, tool]}
        return {role for role, probe in probes.items() if not self._shows(_PROBE, probe)}

    @cached_property
    def _must_alternate(self) -> bool:
        return not self._shows(_PROBE, [_STAND_IN[0], {"role": "user", "content": _PROBE}])

    def _shows(self, text: str, messages: Sequence[Message], tools: Sequence[Message] = ()) -> bool:
        """Whether the text survives rendering. A template may refuse a message, or drop it."""
        try:
            return text in self._render(messages, tools)
        except (jinja2.TemplateError, TypeError):
            return False

    def _fitted(self, messages: Sequence[Message]) -> list[Message]:
        """The messages in the roles, and the order of roles, that the template takes."""
        fitted: list[Message] = []
        for message in messages:
            if message["role"] in self._missing_roles:
                label = "Tool result: " if message["role"] == "tool" else ""
                message = {"role": "user", "content": f"{label}{message['content']}"}
            if self._must_alternate and fitted and fitted[-1]["role"] == message["role"]:
                message = message | {
                    "content": f"{fitted.pop()['content']}\n\n{message['content']}"
                }
            fitted.append(message)
        return fitted

    def prompt(self, messages: Sequence[Message], tools: Sequence[Message] = ()) -> list[int]:
        """The tokens of a whole conversation, up to where the model's reply begins."""
        escaped_tools = _map_text(list(tools), lambda text: _escape(self._added, text))
        return list(self._encode_prompt(self._render(self._escaped(messages), escaped_tools)))

    def continuation(self, messages: Sequence[Message], reply_stopped: bool) -> list[int]:
        """The tokens between the model's last reply and its next, given the messages in between.

        They are rendered after a stand-in conversation. So the cost does not grow with the history,
        and a template that would render past turns differently cannot change their tokens.
        """
        text = self._render([*_STAND_IN, *self._escaped(messages)]).partition(_REPLY)[2]
        tokens = self._encode(text)
        # A reply that stopped by itself has ended its own turn.
        return tokens[1:] if reply_stopped and tokens and tokens[0] in self.stop_tokens else tokens

    def decode(self, reply: Sequence[int]) -> str:
        """The text of a reply, without its stop token. An id beyond the tokenizer has no text."""
        if reply and reply[-1] in self.stop_tokens:
            reply = reply[:-1]
        return str(self._backend.decode(list(reply), skip_special_tokens=False))

    def _render(
        self, messages: Sequence[Message], tools: Sequence[Message] = (), prompt: bool = True
    ) -> str:
        return str(
            self._tokenizer.apply_chat_template(
                list(messages),
                tools=list(tools) or None,
                add_generation_prompt=prompt,
                tokenize=False,
                **self._template_args,
            )
        )

    def _escaped(self, messages: Sequence[Message]) -> list[Message]:
        # The agent's own text may show a worked example, in which <tool_call> is meant as that token.
        def escape(message: Message) -> Message:
            pattern = self._special if message["role"] in ("system", "assistant") else self._added
            return dict(_map_text(message, lambda text: _escape(pattern, text)))

        return self._fitted([escape(message) for message in messages])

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
