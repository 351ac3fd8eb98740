"""Finds where a reply's reasoning begins and ends, so that a draft is not taken for an answer."""

import re

THINK, END_THINK = "<think>", "</think>"

# A tag inside a tool call or a quotation is text, as in code that handles such tags.
_TAG = re.compile(
    r"""
    (?P<tag></?think>)
    | <tool_call>(?:(?!<tool_call>).)*?</tool_call>
    | (?<!\\)"(?:\\.|[^"\\\n])*"
    | (?<!\w)r?'[^'\n]*'(?!\w)
    | (?<!`)`[^`\n]+`(?!`)
    """,
    re.VERBOSE | re.DOTALL,
)


def split_thought(reply: str) -> tuple[str, str]:
    """Splits a reply into its think blocks and the rest.

    A block that is never closed runs to the end. The first may lack its opening tag, which some
    chat templates put in the prompt.
    """
    thoughts, said = [], []
    if ends_open_thought(reply):
        tag = _first_tag(reply)
        assert tag is not None
        thoughts.append(reply[: tag.start()])
        reply = reply[tag.end() :]
    while tag := _first_tag(reply):
        said.append(reply[: tag.start()])
        reply = reply[tag.end() :]
        if tag[0] == THINK:
            thought, _, reply = reply.partition(END_THINK)
            thoughts.append(thought)
    return "\n".join(thoughts).strip(), "".join([*said, reply])


def ends_open_thought(reply: str) -> bool:
    """Whether the reply closes a think block that was opened before it."""
    tag = _first_tag(reply)
    return tag is not None and tag[0] == END_THINK


def _first_tag(text: str) -> re.Match[str] | None:
    if "think>" not in text:
        return None
    return next((match for match in _TAG.finditer(text) if match["tag"]), None)
