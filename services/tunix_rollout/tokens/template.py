"""Renders messages to text with one chat template, and makes up for what the template lacks.

Templates refuse some messages and silently drop others. So each is probed with a few small
conversations, and a message that it would not show is put in a form that it does.
"""

import secrets
from collections.abc import Callable, Sequence
from functools import cache, cached_property

import jinja2

from tunix_common.agents.messages import Message
from tunix_common.agents.parsers import DEFAULT_FORMAT, FORMATS, format_in
from tunix_common.errors import InputError

# Unguessable, so that neither a model nor a tool can write them.
_REPLY = f"reply{secrets.token_hex(8)}"
_PROBE = f"probe{secrets.token_hex(8)}"
_TOOL = f"tool{secrets.token_hex(8)}"

_USER: Message = {"role": "user", "content": "."}
_STAND_IN: list[Message] = [_USER, {"role": "assistant", "content": _REPLY}]
_PARAMETERS = {"type": "object", "properties": {}}
_STAND_IN_TOOLS: list[Message] = [
    {"type": "function", "function": {"name": _TOOL, "description": "", "parameters": _PARAMETERS}}
]
_SYNONYMS = {"developer": "system", "function": "tool", "ipython": "tool"}


class ChatTemplate:
    """One of a model's chat templates. Its messages must have the shape of `plain_message`."""

    def __init__(self, source: str, apply: Callable[..., object], needs_tools: bool) -> None:
        """`apply` is the tokenizer's `apply_chat_template`. A `tool_use` template `needs_tools`."""
        self._source = source
        self._apply = apply
        self._least_tools = _STAND_IN_TOOLS if needs_tools else None
        self.call_format = format_in(source)
        """The name of its syntax for tool calls, or None if it is one that cannot be read."""
        self._shows_role = cache(self._probe_role)
        self._shows_calls = cache(self._probe_calls)

    def prompt(self, messages: Sequence[Message], tools: Sequence[Message], prefill: str) -> str:
        """A whole conversation, up to where the model goes on."""
        if not prefill:
            return self._render(self._fitted(messages), tools)
        begun = [*self._fitted(messages), {"role": "assistant", "content": prefill}]
        return self._render(begun, tools, add_generation_prompt=False, continue_final_message=True)

    def continuation(self, messages: Sequence[Message]) -> str:
        """The text between the model's last reply and its next, given the messages in between.

        They are rendered after a stand-in conversation. So the cost does not grow with the history,
        and a template that would render past turns differently cannot change their tokens.
        """
        fitted = self._fitted(messages, at_start=False)
        return self._render([*_STAND_IN, *fitted]).partition(_REPLY)[2]

    def reply(self, message: Message, call_format: str | None) -> str:
        """What the model writes for this message of its own: its content, and then its calls.

        They are spelt as the template spells them, if it can, and `call_format` is its own.
        """
        content, calls = message["content"], message.get("tool_calls")
        if not calls:
            return str(content)
        if call_format == self.call_format and self._shows_calls(len(calls), has_text=True):
            marked = {"role": "assistant", "content": _REPLY, "tool_calls": calls}
            spelt = self._render([_USER, marked], add_generation_prompt=False).partition(_REPLY)[2]
            if spelt.endswith(self.end_of_turn) and (spelt := spelt.removesuffix(self.end_of_turn)):
                return f"{content}{spelt}" if content[-1:].strip() else content + spelt.lstrip()
        return str(self._with_calls_as_text(message, call_format)["content"])

    @cached_property
    def end_of_turn(self) -> str:
        """What follows a reply."""
        return self._render(_STAND_IN, add_generation_prompt=False).partition(_REPLY)[2]

    @cached_property
    def takes_tools(self) -> bool:
        """Whether it has a place for tool schemas."""
        return self._shows(_TOOL, [_USER], _STAND_IN_TOOLS)

    def _fitted(self, messages: Sequence[Message], at_start: bool = True) -> list[Message]:
        """The messages in the roles, and the order of roles, that the template takes."""
        fitted: list[Message] = []
        for message in messages:
            message = self._in_known_role(message, is_first=at_start and not fitted)
            calls = message.get("tool_calls")
            if calls and not self._shows_calls(len(calls), bool(message["content"])):
                message = self._with_calls_as_text(message, self.call_format)
            if self._must_alternate and fitted and fitted[-1]["role"] == message["role"]:
                joined = f"{fitted.pop()['content']}\n\n{message['content']}"
                message = message | {"content": joined}
            fitted.append(message)
        return fitted

    def _in_known_role(self, message: Message, is_first: bool) -> Message:
        role = message["role"]
        if role in ("user", "assistant"):
            return message
        if role in _SYNONYMS and f"'{role}'" not in self._source.replace('"', "'"):
            role = _SYNONYMS[role]
        if self._shows_role(role, is_first):
            return message | {"role": role}
        role = _SYNONYMS.get(role, role)
        if role not in ("system", "tool"):
            raise InputError(
                f"the chat template does not show a message whose role is `{role}`. "
                "Use `system`, `user`, `assistant` or `tool`"
            )
        label = "Tool result: " if role == "tool" else ""
        return {"role": "user", "content": f"{label}{message['content']}"}

    def _with_calls_as_text(self, message: Message, call_format: str | None) -> Message:
        write = FORMATS[call_format or DEFAULT_FORMAT].write
        functions = [call["function"] for call in message["tool_calls"]]
        calls = [write(function["name"], function["arguments"]) for function in functions]
        return {"role": "assistant", "content": "\n".join([message["content"], *calls]).lstrip()}

    def _probe_role(self, role: str, is_first: bool) -> bool:
        probe = {"role": role, "content": _PROBE}
        if role == "tool":
            probe["tool_call_id"] = "call_0_0"
            return self._shows(_PROBE, [*_STAND_IN, probe, probe])
        return self._shows(_PROBE, [probe, _USER] if is_first else [*_STAND_IN, probe, _USER])

    def _probe_calls(self, count: int, has_text: bool) -> bool:
        """Llama's template, for one, takes a single call, and drops any text beside it."""
        call = {"id": "call_0_0", "type": "function", "function": {"name": _PROBE, "arguments": {}}}
        message = {"role": "assistant", "content": _REPLY, "tool_calls": [call] * count}
        wanted = [_PROBE, _REPLY] if has_text else [_PROBE]
        return all(self._shows(text, [_USER, message]) for text in wanted)

    @cached_property
    def _must_alternate(self) -> bool:
        return not self._shows(_PROBE, [_USER, {"role": "user", "content": _PROBE}])

    def _shows(self, text: str, messages: Sequence[Message], tools: Sequence[Message] = ()) -> bool:
        try:
            return text in self._render(messages, tools)
        except (jinja2.TemplateError, TypeError):
            return False

    def _render(
        self, messages: Sequence[Message], tools: Sequence[Message] = (), **options: bool
    ) -> str:
        options.setdefault("add_generation_prompt", True)
        schemas = list(tools) or self._least_tools
        return str(
            self._apply(list(messages), tools=schemas, chat_template=self._source, **options)
        )
