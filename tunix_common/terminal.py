"""Keeps outside text, such as a model's reply or an exception's, from commanding the terminal."""

import re
import sys
import traceback


def printable(text: str) -> str:
    """Spells out the characters that a terminal would act on, or could not encode."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda m: ascii(m[0])[1:-1], text)


def print_error(error: object) -> None:
    print(printable(f"error: {error}"), file=sys.stderr)


def print_traceback(error: BaseException) -> None:
    print(printable("".join(traceback.format_exception(error))), end="", file=sys.stderr)
