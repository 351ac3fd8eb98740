"""Hands freed memory back to the system."""

import ctypes


def release_freed_memory() -> None:
    """glibc keeps what a compiler or an old version of the weights has freed, which is gigabytes."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
