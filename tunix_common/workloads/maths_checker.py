"""A script that reads [answer, reply] lines, and writes whether each pair agrees.

math-verify does the comparing. This makes up for three things that it gets wrong: it takes the e of
`3e-05` for Euler's number, it finds any two small values equal, and it computes `6.02 \\times 10^{23}`
with a rounding error.
"""

import json
import logging
import re
import signal
import sys
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

_E_NOTATION = re.compile(r"(?<![\d.^_])(?:\d+\.?\d*|\.\d+)[eE][+-]?\d{1,3}(?!\w|\.\d)")
_MAY_BE_EULER = re.compile(r"(?<![\d.])[1-9]\d*e[+-][1-9]\d*(?!\d)")
_DECIMALS, _SIGNIFICANT_DIGITS, _PRECISION = 6, 4, 15


def readings(text: str) -> list[Any]:
    """The values that the text may mean. `2e-1` is a fifth, or else one less than twice e."""
    import sympy
    from math_verify import parse

    spellings = {_E_NOTATION.sub(lambda number: f"{Decimal(number[0]):f}", text)}
    if _MAY_BE_EULER.search(text):
        spellings.add(text.replace("e+", "e +").replace("e-", "e -"))
    values = [value for spelling in spellings for value in parse(spelling, parsing_timeout=None)]
    exact = [
        value.xreplace({x: sympy.Rational(str(x)) for x in value.atoms(sympy.Float)})
        for value in values
        if isinstance(value, sympy.Expr) and value.has(sympy.Float)
    ]
    return values + exact


def leading_zeros(value: Any) -> Iterator[int]:
    """For each number in the value, how many zeros follow its decimal point."""
    import sympy

    if isinstance(value, sympy.Expr) and value.is_number:
        size = abs(value.doit().evalf())
        if size.is_Float and 0 < size < 1:
            yield int(-sympy.log(size, 10))
    elif isinstance(value, sympy.MatrixBase | sympy.Basic):
        for part in value.flat() if isinstance(value, sympy.MatrixBase) else value.args:
            yield from leading_zeros(part)


def agree(expected: list[Any], given: list[Any]) -> bool:
    from math_verify import verify

    if not verify(expected, given, _DECIMALS, _PRECISION, timeout_seconds=None):
        return False
    try:
        zeros = max((n for value in expected + given for n in leading_zeros(value)), default=0)
    except Exception:  # SymPy cannot evaluate all that it can compare, and raises what it likes.
        zeros = 0
    decimals = max(_DECIMALS, zeros + _SIGNIFICANT_DIGITS)
    return not zeros or verify(expected, given, decimals, _PRECISION + zeros, timeout_seconds=None)


def main(cpu_seconds: float) -> None:
    logging.disable(logging.WARNING)  # It warns that its own time limits are off.
    for line in sys.stdin:
        answer, reply = json.loads(line)
        expected = readings(f"\\boxed{{{answer.strip('$')}}}")
        # With no handler the signal ends the process, even in the middle of native code.
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        verdict = agree(expected, readings(reply))
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(bool(verdict) if expected else None), flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]))
