"""A service's log under `tunixctl train`, which stays within a fixed size whatever is printed.

When `NAME.log` is full it becomes `NAME.log.1`, in place of the one before.
"""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path

MAX_FILE_BYTES = 16 * 2**20
_CHUNK_BYTES = 2**16
_LAST_OUTPUT_SECONDS = 0.5


class CappedLog:
    """Copies what a process and its children print from a pipe to the log."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._older = path.with_name(f"{path.name}.1")
        self._copying: threading.Thread | None = None

    @contextlib.contextmanager
    def pipe(self) -> Iterator[int]:
        """Yields the descriptor to start the process with."""
        reading, writing = os.pipe()
        self._copying = threading.Thread(target=self._copy, args=[reading], daemon=True)
        self._copying.start()
        try:
            yield writing
        finally:
            os.close(writing)

    def catch_up(self) -> None:
        """Waits for the last output of a process that has ended. A child may still hold the pipe."""
        if self._copying:
            self._copying.join(_LAST_OUTPUT_SECONDS)

    def tail(self, size: int) -> str:
        self.catch_up()
        end = b""
        for path in (self._older, self._path):
            with contextlib.suppress(OSError), path.open("rb") as file:
                file.seek(max(path.stat().st_size - size, 0))
                end += file.read()
        return end[-size:].decode(errors="replace")

    def _copy(self, pipe: int) -> None:
        while chunk := os.read(pipe, _CHUNK_BYTES):
            # Output that cannot be written is lost. Left in the pipe, it would block the service.
            with contextlib.suppress(OSError):
                self._append(chunk)
        os.close(pipe)

    def _append(self, chunk: bytes) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        if self._path.exists() and self._path.stat().st_size + len(chunk) > MAX_FILE_BYTES:
            self._path.replace(self._older)
        with self._path.open("ab") as file:
            file.write(chunk)
