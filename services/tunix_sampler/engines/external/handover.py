"""Carries an update's tensors to an engine's own process, over a few Unix sockets.

A thread in that process reads each socket and stages what it brings, so the engine's loop takes no
part. A tensor crosses in one system call on each side, which releases the GIL. The sockets have a
path only while they connect, so a process that is killed later leaves nothing behind.
"""

import contextlib
import json
import logging
import queue
import socket
import struct
import tempfile
import threading
from collections.abc import Iterator
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np

from tunix_sampler.engines.base import EngineDead
from tunix_sampler.engines.updates import STAGING_THREADS, Staging

_LENGTH = struct.Struct("<I")
_DONE = b"."
_log = logging.getLogger(__name__)


class RemoteStaging:
    """The sampler's end: a `Staging` whose calls run in the process that called `serve_staging`."""

    def __init__(self) -> None:
        self._idle: queue.SimpleQueue[socket.socket] = queue.SimpleQueue()

    @contextlib.contextmanager
    def listening(self) -> Iterator[str]:
        """Yields a path that only this user can reach. Call `serve_staging` on it meanwhile."""
        with (
            tempfile.TemporaryDirectory(prefix="tunix-") as folder,
            socket.socket(socket.AF_UNIX) as listener,
        ):
            listener.bind(f"{folder}/weights")
            listener.listen(STAGING_THREADS)
            yield listener.getsockname()
            for _ in range(STAGING_THREADS):
                self._idle.put(listener.accept()[0])

    def stage(self, number: int, name: str, tensor: np.ndarray) -> None:
        header = {"number": number, "name": name, "shape": tensor.shape, "dtype": tensor.dtype.name}
        self._call(header, _bytes_of(np.ascontiguousarray(tensor)))

    def discard(self, number: int) -> None:
        self._call({"number": number}, b"")

    def _call(self, header: dict[str, Any], body: bytes | memoryview) -> None:
        text = json.dumps(header).encode()
        connection = self._idle.get()
        try:
            connection.sendall(_LENGTH.pack(len(text)) + text)
            if body:
                connection.sendall(body)
            _receive(connection, len(_DONE))
        except (OSError, EOFError) as error:
            raise EngineDead("its process has ended, or could not stage new weights") from error
        finally:
            self._idle.put(connection)


def serve_staging(path: str, staging: Staging) -> None:
    """The engine's end. Returns once it is connected, and serves until the sampler is gone."""
    for _ in range(STAGING_THREADS):
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(path)
        threading.Thread(target=_serve, args=(connection, staging), daemon=True).start()


def _serve(connection: socket.socket, staging: Staging) -> None:
    with connection:
        try:
            while True:
                _serve_call(connection, staging)
        except (EOFError, ConnectionError):
            return
        except Exception:
            _log.exception("could not stage new weights")


def _serve_call(connection: socket.socket, staging: Staging) -> None:
    (length,) = _LENGTH.unpack(_receive(connection, _LENGTH.size))
    header = json.loads(_receive(connection, length))
    if "name" in header:
        tensor = np.empty(header["shape"], header["dtype"])
        _fill(connection, _bytes_of(tensor))
        staging.stage(header["number"], header["name"], tensor)
    else:
        staging.discard(header["number"])
    connection.sendall(_DONE)


def _receive(connection: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    _fill(connection, memoryview(data))
    return data


def _fill(connection: socket.socket, buffer: memoryview) -> None:
    while buffer:
        count = connection.recv_into(buffer, 0, socket.MSG_WAITALL)
        if not count:
            raise EOFError
        buffer = buffer[count:]


def _bytes_of(tensor: np.ndarray) -> memoryview:
    return tensor.reshape(-1).view(np.uint8).data
