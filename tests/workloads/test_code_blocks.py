"""The program is found in a reply, however the model has fenced it."""

import textwrap

import pytest

from tunix_common.workloads import CodeEnvironment
from tunix_common.workloads.code_blocks import program_in

CODE = "def half(n):\n    return n // 2\n"
BODY = "    def inner():\n        return n // 2\n    return inner()\n"
STUB = 'def half(n):\n    """Halves."""\n'


def fenced(code, language="python"):
    return f"```{language}\n{code}```\n"


def in_list(text):
    return "1. Write it:\n" + textwrap.indent(text, "   ")


REPLIES = {
    "bare": CODE,
    "bare body": BODY,
    "body": fenced(BODY) + "Try:\n" + fenced("half(2)\n"),
    "body in a list": in_list(fenced(BODY)),
    "in a list": in_list(fenced(CODE)),
    "indented in its fence": fenced(textwrap.indent(CODE, "  ")),
    "closing fence only": f"{CODE}```\nThat halves it.",
    "closing fence, then a block": f"{CODE}```\nUse:\n{fenced('half(2)')}",
    "opening fence only": f"```python\n{CODE}",
    "fences within lines": f"Here: ```python\n{CODE.strip()}```",
    "in tags": f"<answer>```python\n{CODE}```</answer>",
    "tildes": f"~~~python\n{CODE}~~~",
    "a title": fenced(CODE, 'Python3 title="half.py"'),
    "windows": fenced(CODE).replace("\n", "\r\n"),
    "a test follows": fenced(CODE) + fenced("def test():\n    assert half(2) == 1\n"),
    "a draft comes first": fenced("import absent\ndef half(n): return 0\n") + fenced(CODE),
    "other languages": fenced("pip install x\n", "bash")
    + fenced(CODE)
    + fenced("def half(n)\n", "ruby"),
    "in pieces": fenced("import math\n")
    + fenced("def down(x): return math.floor(x)\n")
    + fenced("def half(n): return down(n / 2)\n"),
    "a fence in a string": fenced(f"MARK = '```'\n{CODE}"),
    "a fence in a docstring": fenced(
        'def half(n):\n    """Use:\n    ```\n    half(2)\n    ```\n    """\n    return n // 2\n'
    ),
}


@pytest.mark.parametrize("reply", REPLIES.values(), ids=REPLIES)
def test_the_program_runs(reply):
    names = {}
    exec(f"{STUB}\n{program_in(reply, {'half'})}", names)
    assert names["half"](9) == 4


def test_a_csv_file_holds_the_tests_as_text():
    task = {"text": "Halve.", "test_list": "['assert half(2) == 1', 'assert half(4) == 2']"}
    assert CodeEnvironment(task).reset()[0] == "Halve.\nIt must pass:\nassert half(2) == 1"
