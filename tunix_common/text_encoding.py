"""Finds the encoding of a file that a person saved.

Unicode is recognized for certain. Of the older encodings, which can only be guessed at, just
Windows-1252 is taken without being named, and only if the text reads well in it.
"""

import codecs
import itertools
import re
from typing import BinaryIO

from tunix_common.errors import InputError

WESTERN = "cp1252"
CURLY_QUOTES = tuple("\u201c\u201d\u2018\u2019\u201e")
"""The quotation marks that a word processor substitutes for straight ones."""

# UTF-32's mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_WINDOWS = [f"cp{page}" for page in (*range(1250, 1259), 874, 932, 949, 950)] + ["gb18030"]
# What text in other encodings looks like when it is read as Windows-1252.
_NOT_WESTERN = re.compile(
    r"""
    [a-z] [¡-¬®-³¶¸¹¼-¿ƒ†‡ˆ‰‹›˜] [a-z]    # a sign inside a word: Polish, or DOS
    | [a-z] [ŽŠŒŸÀ-ÖØ-Þ]                 # a capital inside a word: Mac OS
    | [ìù] [a-z] | [ðýþ]                 # Czech and Turkish
    | [À-ÿ]{4} | [^\x00-\x7f]{6}         # another script
    """,  # noqa: RUF001
    re.VERBOSE,
)
_SAMPLE_LINES = 1000


def find_encoding(file: BinaryIO, name: object, given: str | None = None, cure: str = "") -> str:
    """Returns an encoding in which all of the file can be read, and rewinds it.

    `name` is what errors call the file, and `given` is an encoding that the user has named. `cure`
    is appended to the error's advice to save the file as UTF-8, with {} for the likeliest encoding.
    """
    start = file.read(4)
    certain = next((code for mark, code in _MARKS.items() if start.startswith(mark)), given)
    if certain is None and start.count(0) in (1, 2) and 0 in start[:2]:
        certain = "utf-16-be" if start[0] == 0 else "utf-16-le"
    encoding = certain or "utf-8"
    if line := _first_unreadable_line(file, encoding):
        if certain:
            raise InputError(
                f"{name}, line {line}: this is not {certain.removesuffix('-sig').upper()} text. "
                "The file is damaged, or in another encoding. Save it as UTF-8."
            )
        encoding = _older_encoding(file, f"{name}, line {line}", cure)
    file.seek(0)
    return encoding


def _first_unreadable_line(file: BinaryIO, encoding: str) -> int | None:
    file.seek(0)
    decoder = codecs.getincrementaldecoder(encoding)("strict")
    line = 1
    try:
        while chunk := file.read(1 << 20):
            state = decoder.getstate()
            line += decoder.decode(chunk).count("\n")
        decoder.decode(b"", final=True)
    except UnicodeError:
        if chunk:
            decoder.setstate(state)
            decoder.errors = "replace"
            line += decoder.decode(chunk).partition("\ufffd")[0].count("\n")
        return line
    return None


def _older_encoding(file: BinaryIO, where: str, cure: str) -> str:
    import charset_normalizer

    file.seek(0)
    lines = list(itertools.islice((line for line in file if not line.isascii()), _SAMPLE_LINES))
    sample = b"".join(lines)
    if any(line.decode(errors="ignore").encode() == line for line in lines):
        raise InputError(
            f"{where}: this line is not UTF-8, though others are. Retype its special characters."
        )
    text = sample.decode(WESTERN, errors="replace")
    if not _NOT_WESTERN.search(text) and not _first_unreadable_line(file, WESTERN):
        return WESTERN
    best = charset_normalizer.from_bytes(sample, cp_isolation=_WINDOWS).best()
    raise InputError(
        f"{where}: this is not UTF-8 text, and its encoding can only be guessed. "
        f"Save the file as UTF-8{cure.format(best.encoding if best else 'cp1250')}."
    )
