"""Reads one row of an environment's `demonstrations`: a conversation, or a stored episode.

The broker keeps what `trimmed` leaves of a row, and a rollout worker renders its `turns`. In a
conversation, every assistant's message is a turn. In an episode, only those that the model wrote are,
so a worked example in its prompt is not trained.
"""

import itertools
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import pydantic

from tunix_common.agents.messages import Message, read_messages
from tunix_common.errors import InputError
from tunix_common.user_code.conversion import read_literal, to_text

Row = dict[str, Any]
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")


class Turn(NamedTuple):
    """One reply to learn, and what the model is shown before it."""

    prompt: list[Message]
    tools: list[Message]
    reply: Message
    parent: int | None
    """The earlier turn whose tokens the prompt continues."""
    cut_off: bool = False
    """Whether a token limit ended it. The model then does not learn to stop there."""


class _StoredReply(pydantic.BaseModel):
    """What is read of an episode's `replies`. Format 1 did not store the text of each."""

    segment: pydantic.NonNegativeInt = 0
    message: pydantic.PositiveInt | None = None
    parent: pydantic.NonNegativeInt | None = None
    text: str | None = None
    finish: Literal["stop", "length"] | None = None


def is_episode(row: Mapping[str, Any]) -> bool:
    """Whether `tunixctl episodes --json` has printed the row."""
    return row.keys() >= {"status", "split", "turns", "attempts"}


def trimmed(row: Mapping[str, Any]) -> Row | None:
    """The parts of the row that training reads, in one shape. Raises InputError if it is unfit.

    None is for an episode that has nothing to show: it failed, was dropped, or had no reply.
    """
    if is_episode(row) and (row["status"] in ("error", "timeout") or not row.get("messages")):
        return None
    kept = {"messages": _messages(_conversation_in(row)), "tools": _tools(row.get("tools"))}
    if isinstance(system := row.get("system"), str) and system.strip():
        _add_system_prompt(kept["messages"], system)
    if row.get("replies") and (is_episode(row) or "segments" in row):
        kept |= _stored_replies(row)
    elif is_episode(row):  # One that was played through an API has no replies.
        _mark_examples(kept["messages"], row["turns"])
    else:
        _check_roles(kept["messages"])
        _order_results(kept["messages"])
    if turns(kept):
        return kept
    if is_episode(row):
        return None
    if any(message["role"] == "assistant" for message in kept["messages"]):
        raise InputError(
            "the demonstration has no assistant message to learn from, since each has `weight: 0`. "
            "Remove the row"
        )
    roles = ", ".join(dict.fromkeys(f"`{message['role']}`" for message in kept["messages"]))
    raise InputError(
        f"the demonstration has no assistant message to learn from. Its roles are {roles}. Add the "
        "reply, with the role `assistant`, or remove the row"
    )


def turns(row: Row) -> list[Turn]:
    """Those of a row that `trimmed` has returned, with each after its parent."""
    return _episode_turns(row) if "replies" in row else _conversation_turns(row)


def _conversation_in(row: Mapping[str, Any]) -> Any:
    for column in ("messages", "conversations"):  # The second is ShareGPT's.
        if row.get(column) is not None:
            return row[column]
    raise InputError(
        f"the demonstration has no `messages`, but {', '.join(map(str, row)) or 'nothing'}. If one "
        "column holds the whole conversation, write `demonstrations: {file: ..., rename: {old: "
        "messages}}`. A prompt and its reply must first be joined into a list of messages"
    )


def _conversation_turns(row: Row) -> list[Turn]:
    messages = row["messages"]
    found: list[Turn] = []
    for place, message in enumerate(messages):
        # OpenAI's fine-tuning files mark a reply that is only context with a weight of 0.
        if message["role"] != "assistant" or message.get("weight") == 0:
            continue
        name = f"message {place + 1}, the assistant's,"
        if message.get("weight", 1) != 1:
            raise InputError(
                f"{name} has a `weight` that is neither 0 nor 1: {message['weight']!r:.40}"
            )
        if not place:
            raise InputError(
                f"{name} answers nothing. Put a prompt before it, or `weight: 0` in it"
            )
        if "function_call" in message:
            raise InputError(f"{name} has a `function_call`. Write it as one of `tool_calls`")
        if not _says_something(message):
            cure = ". Move its `refusal` to `content`" if "refusal" in message else ""
            raise InputError(f"{name} has neither `content` nor `tool_calls`{cure}")
        for call in message.get("tool_calls", ()):
            if not isinstance(arguments := call["function"]["arguments"], dict):
                raise InputError(f"{name} has arguments that are no object: {arguments!r:.80}")
        found.append(
            Turn(messages[:place], row["tools"], message, len(found) - 1 if found else None)
        )
    return found


def _episode_turns(row: Row) -> list[Turn]:
    found: list[Turn] = []
    places: dict[int | None, int] = {}
    for place, reply in enumerate(_StoredReply(**keys) for keys in row["replies"]):
        cut_off = reply.finish == "length"
        if reply.message is None or reply.text is None or (cut_off and not reply.text):
            continue
        segments = row["segments"]
        own: Row = row | (segments[reply.segment] if reply.segment < len(segments) else {})
        messages = own["messages"]
        follows = messages[reply.message : reply.message + 1]
        if reply.message > len(messages) or any(m["role"] != "assistant" for m in follows):
            raise InputError(
                "the episode's `replies` do not match its `messages`. If you have edited the "
                "messages, remove the `replies`"
            )
        places[place] = len(found)
        found.append(
            Turn(
                messages[: reply.message],
                own["tools"],
                {"role": "assistant", "content": reply.text},
                places.get(reply.parent) if reply.parent != place else None,
                cut_off,
            )
        )
    return found


def _stored_replies(row: Mapping[str, Any]) -> Row:
    """An episode's `replies` and `segments`, without their tokens and rewards."""
    try:
        replies = [_StoredReply.model_validate(reply).model_dump() for reply in row["replies"]]
        stored = [dict(segment) for segment in row.get("segments") or ()]
    except (ValueError, TypeError):
        raise InputError(
            "the episode's `replies` or `segments` are not as `tunixctl episodes --json` prints them"
        ) from None
    readers = {"messages": _messages, "tools": _tools}
    segments = [
        {key: read(segment[key]) for key, read in readers.items() if segment.get(key) is not None}
        for segment in stored
    ]
    return {"replies": replies, "segments": segments}


def _check_roles(messages: list[Message]) -> None:
    """A reply in a role such as `Assistant` or `model` would silently go untrained."""
    for place, message in enumerate(messages, 1):
        if message["role"] not in _ROLES:
            raise InputError(
                f"message {place} has the role `{message['role'][:40]}`. Write `system`, `user`, "
                "`assistant` or `tool`"
            )


def _order_results(messages: list[Message]) -> None:
    """Puts tools' results in the order of their calls. Few templates show the ids that pair them."""
    for place, message in enumerate(messages, 1):
        ids = [call.get("id") for call in message.get("tool_calls", ())]
        results = list(itertools.takewhile(lambda m: m["role"] == "tool", messages[place:]))
        if len(ids) > 1 and all(result.get("tool_call_id") in ids for result in results):
            results.sort(key=lambda result: ids.index(result.get("tool_call_id")))
            messages[place : place + len(results)] = results


def _add_system_prompt(messages: list[Message], system: str) -> None:
    """ShareGPT's data sets and Anthropic's requests keep it beside the messages."""
    if messages[0]["role"] not in ("system", "developer"):
        messages.insert(0, {"role": "system", "content": system})
    elif messages[0]["content"] != system:
        raise InputError("the demonstration has both a `system` and a system message. Remove one")


def _mark_examples(messages: list[Message], replies: Any) -> None:
    """Only the last so many of the assistant's messages were the model's own."""
    if not isinstance(replies, int):
        raise InputError(f"the episode's `turns` is not a number, but {replies!r:.80}")
    spoken = [message for message in messages if message["role"] == "assistant"]
    for place, message in enumerate(reversed(spoken)):
        if place >= replies or not _says_something(message):
            message["weight"] = 0


def _says_something(message: Message) -> bool:
    return bool(message["content"].strip() or message.get("tool_calls"))


def _messages(value: Any) -> list[Message]:
    if (messages := read_messages(value)) is None:
        found = to_text(value)[:80] or "empty"
        raise InputError(
            "the demonstration has no assistant message: `messages` must be a list of objects with "
            f"`role` and `content`, and is {found}"
        )
    return messages


def _tools(value: Any) -> list[Message]:
    """In OpenAI's shape. Data sets often store the list as text, since schemas differ by row."""
    try:
        tools = read_literal(value) if isinstance(value, str) and value.strip() else value
        functions = [tool.get("function", tool) for tool in tools or ()]
        if all(isinstance(function["name"], str) for function in functions):
            return [{"type": "function", "function": _without_type(f)} for f in functions]
    except (ValueError, TypeError, AttributeError, KeyError):
        pass
    raise InputError(
        f"`tools` must be a list of schemas with a `name`, and is {to_text(value)[:80]}"
    )


def _without_type(function: Message) -> Message:
    return {key: value for key, value in function.items() if key != "type"}
