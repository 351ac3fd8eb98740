"""Lays out an episode's tree of replies as one list of messages, for a person or a judge to read.

Every reply is in it once, as it was sampled, after the messages that the model was shown for it.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from tunix_common.episode_json import Json

NOTE = "note"
"""The role of what the list says about the conversation. No model was shown it."""


def transcript(episode: Mapping[str, Any]) -> list[Json]:
    """`episode` has the `messages`, `replies` and `segments` of `tunixctl episodes --json`."""
    final, replies = episode["messages"], episode.get("replies", [])
    by_segment: dict[int, list[Json]] = {}
    for reply in replies:
        by_segment.setdefault(reply["segment"], []).append(reply)
    # If only the last reply has a reward, it is the episode's, which is shown anyway.
    with_rewards = any(reply["reward"] for reply in replies[:-1])
    # Then a prompt may repeat earlier replies, and the note tells a sampled one from those.
    is_rewritten = len(by_segment) > 1

    entries: list[Json] = []
    final_shown = 0  # How many of the agent's final messages are in the list, as they are or were.
    for place, own in sorted(by_segment.items()):
        if is_rewritten:
            entries.append(_note(_heading(place, own[0], replies)))
        prompt = episode["segments"][place]["messages"] or final
        parent = replies[own[0]["parent"]] if own[0]["parent"] is not None else None
        shown = parent["message"] + 1 if parent else 0
        for reply in own:
            if reply["message"] is None:
                entries.append(_note(f"a reply of {_tokens(reply)}, whose text was not stored"))
                continue
            entries += prompt[shown : reply["message"]]
            entries += _reply_entries(reply, is_rewritten, with_rewards)
            shown = reply["message"] + 1
        final_shown = max(final_shown, shown if prompt is final else _common_length(prompt, final))
    is_continued = not replies or not episode["segments"][replies[-1]["segment"]]["messages"]
    if final[final_shown:] and not is_continued:
        entries.append(_note("the agent's last messages: it rewrote them after the last reply"))
    return entries + final[final_shown:] + answer_notes(episode.get("answer", ""), final)


def answer_notes(answer: str, messages: list[Json]) -> list[Json]:
    """Shows a program's answer, unless that is just the last message."""
    if not answer or (messages and str(messages[-1].get("content")).strip() == answer.strip()):
        return []
    return [_note(f"the program answered: {answer}")]


def _heading(segment: int, first: Json, replies: list[Json]) -> str:
    if first["parent"] is None:
        return f"segment {segment}: a conversation from its start"
    parent = replies[first["parent"]]
    return (
        f"segment {segment}: goes on from the first {parent['message'] + 1} messages of segment "
        f"{parent['segment']}"
    )


def _reply_entries(reply: Json, with_length: bool, with_reward: bool) -> Iterator[Json]:
    yield {"role": "assistant", "content": reply["text"]}
    facts = []
    if reply["finish"] == "length":
        facts.append(f"cut off after {_tokens(reply)}")
    elif with_length:
        facts.append(f"sampled {_tokens(reply)}")
    if with_reward:
        facts.append(f"reward {reply['reward']:g}")
    if facts:
        yield _note(", ".join(facts))


def _tokens(reply: Json) -> str:
    count = reply["end"] - reply["start"]
    return "1 token" if count == 1 else f"{count:,} tokens"


def _note(text: str) -> Json:
    return {"role": NOTE, "content": text}


def _common_length(first: list[Json], second: list[Json]) -> int:
    differing = (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))
