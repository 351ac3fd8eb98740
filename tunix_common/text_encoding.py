"""Recognizes the encoding of a file that a person saved."""

import charset_normalizer

WESTERN = "cp1252"
CURLY_QUOTES = tuple("\u201c\u201d\u2018\u2019\u201e")
"""The quotation marks that a word processor substitutes for straight ones."""

# Lowest first. By its own ranking, the library would read an arrow in UTF-8 as Windows-1252.
_RANKS = {"utf_8": 0, "utf_16": 0, "utf_32": 0, WESTERN: 1, "utf_16_le": 2, "utf_16_be": 2}
# On the library's scale, Western text stays below 0.5, other scripts in Windows-1252 pass 0.8, and
# UTF-16 that is read a byte at a time has 4.
_MESSY, _NOT_TEXT = 0.7, 3


def find_encoding(data: bytes) -> str | None:
    """Returns the encoding of a whole file, or None if it is neither Unicode nor Windows-1252."""
    readings = charset_normalizer.from_bytes(
        data, cp_isolation=list(_RANKS), threshold=_NOT_TEXT, preemptive_behaviour=False
    )
    best = min(readings, key=lambda reading: _RANKS[reading.encoding], default=None)
    if best is None or (best.encoding == WESTERN and best.chaos > _MESSY):
        return None
    return "utf_8_sig" if best.encoding == "utf_8" else best.encoding
