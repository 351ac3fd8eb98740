"""What a host and its child process say to each other: frames of a kind, a length and bytes.

The host ends its side to have the environment closed. The child then ends its own, and waits to be
killed, so that the processes that it started can still be found.
"""

import asyncio
import enum
import struct

_HEADER = struct.Struct("<BQ")


class Kind(enum.IntEnum):
    """What a frame holds."""

    ENVIRONMENT = 1
    """To the child, first: what to load, as YAML."""
    REQUEST = 2
    RESPONSE = 3
    FAILURE = 4
    """In place of a response: the exception, as text."""


async def write_frame(writer: asyncio.StreamWriter, kind: Kind, body: bytes) -> None:
    writer.write(_HEADER.pack(kind, len(body)) + body)
    await writer.drain()


async def read_frame(reader: asyncio.StreamReader) -> tuple[Kind, bytes]:
    """Raises EOFError if the other side has ended."""
    kind, size = _HEADER.unpack(await reader.readexactly(_HEADER.size))
    return Kind(kind), await reader.readexactly(size)
