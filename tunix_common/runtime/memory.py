"""Hands freed memory back to the system."""

import ctypes


def release_freed_memory() -> None:
    """Trims glibc's heap, which can keep gigabytes after a compilation or a weight update."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
