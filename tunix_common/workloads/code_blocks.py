"""Finds the program in a reply.

Models do not write valid Markdown: a fence may open or close in the middle of a line, or be missing.
So no Markdown parser is used.
"""

import re
import textwrap
from collections.abc import Collection, Iterator

_FENCED = re.compile(
    r"""
    (?: ^(?P<indent>[ \t]*) | (?<![`~]) )
    (?P<fence>`{3,}|~{3,}) [ ]* (?P<language>[\w+#-]*) [^`\n]* \n
    (?P<code>.*?)
    (?: ^ (?P=indent)? [ ]{0,3} (?P=fence)  # A fence that is indented further is in a docstring.
      | (?<=[^\s`]) (?P=fence) (?=[ ]*$|</)
      | \Z
    )
    """,
    re.VERBOSE | re.DOTALL | re.MULTILINE,
)
_PYTHON = re.compile(r"(py(thon)?3?)?", re.IGNORECASE)
_DEFINITION = re.compile(r"^(?:(?:async +)?def +|class +|(?=\w+ *= *lambda))(\w+)", re.MULTILINE)
_IMPORT = re.compile(r"^(?:from \S+ )?import .*", re.MULTILINE)
_BEGINS_AS_CODE = re.compile(r"\s*(def |class |import |from \S+ import )|\n*    ")


def program_in(reply: str, wanted: Collection[str]) -> str:
    """The last block that defines one of the `wanted` names, with the earlier blocks that it needs.

    If none does, the reply is at best a function's body: its last indented block, or else its last.
    """
    blocks = list(_blocks(reply.replace("\r\n", "\n"))) or [reply]
    for place in reversed(range(len(blocks))):
        program = textwrap.dedent(blocks[place])
        if _defined(program).intersection(wanted):
            for earlier in map(textwrap.dedent, reversed(blocks[:place])):
                if (_offered(earlier) - _offered(program)) & set(re.findall(r"\w+", program)):
                    program = f"{earlier}\n{program}"
            return program
    bodies = [block for block in blocks if block.lstrip("\n").startswith((" ", "\t"))]
    return (bodies or blocks)[-1]


def _blocks(reply: str) -> Iterator[str]:
    """The Python in the reply, without the indentation of a list item around it."""
    # A model that takes the prompt's block to be still open writes only the closing fence.
    if _BEGINS_AS_CODE.match(reply) and (closing := re.search(r"^```\s*$", reply, re.MULTILINE)):
        before = reply[: closing.start()]
        if "```" not in before:
            yield before
            reply = reply[closing.end() :]
    for block in _FENCED.finditer(reply):
        if _PYTHON.fullmatch(block["language"]):
            yield _without_indent(block["code"], block["indent"] or "")


def _without_indent(code: str, indent: str) -> str:
    lines = code.split("\n")
    if all(line.startswith(indent) or not line.strip() for line in lines):
        return "\n".join(line.removeprefix(indent) for line in lines)
    return code


def _defined(code: str) -> set[str]:
    return set(_DEFINITION.findall(code))


def _offered(code: str) -> set[str]:
    """The names that the code defines or imports."""
    imported = {name for line in _IMPORT.findall(code) for name in re.findall(r"\w+", line)}
    return (_defined(code) | imported) - {"from", "import", "as"}
