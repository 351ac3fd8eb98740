"""Recognizes a full disk, which each library that writes for us reports in its own way."""

import re

_FULL = re.compile(
    "No space left on device|Dis[ck] quota exceeded|File too large|database or disk is full"
)


def is_disk_full(error: BaseException | None) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return any(map(is_disk_full, error.exceptions))
    return error is not None and (bool(_FULL.search(str(error))) or is_disk_full(error.__cause__))
