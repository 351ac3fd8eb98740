"""Recognizes the encoding of a file that a person saved."""

import math

import charset_normalizer

WESTERN = "cp1252"
CURLY_QUOTES = tuple("\u201c\u201d\u2018\u2019\u201e")
"""The quotation marks that a word processor substitutes for straight ones."""

# Lowest first. By its own ranking, the library would read an arrow in UTF-8 as Windows-1252.
_RANKS = {"utf_8": 0, "utf_16": 0, "utf_32": 0, WESTERN: 1, "utf_16_le": 2, "utf_16_be": 2}
_MESSY = 0.7
"""On the library's scale, Western text stays below this, and other scripts read as it do not."""


def find_encoding(data: bytes) -> str | None:
    """Returns the encoding of a whole file, or None if it is neither Unicode nor Windows-1252."""
    readings = charset_normalizer.from_bytes(
        data, cp_isolation=list(_RANKS), threshold=math.inf, preemptive_behaviour=False
    )
    texts = (reading for reading in readings if "\0" not in str(reading)[:2])
    best = min(texts, key=lambda reading: _RANKS[reading.encoding], default=None)
    if best is None or (
        best.encoding == WESTERN and (best.chaos > _MESSY or _is_nearly_utf8(data))
    ):
        return None
    return "utf_8_sig" if best.encoding == "utf_8" else best.encoding


def _is_nearly_utf8(data: bytes) -> bool:
    """UTF-8 with a damaged byte is valid Windows-1252 too, in which all its accents are garbled."""
    text = data.decode(errors="replace")
    return len(text) - len(text.encode("ascii", "ignore")) >= 2 * text.count("\ufffd")
