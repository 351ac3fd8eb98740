"""Chooses loopback ports for a local run, and keeps them free while a service starts or restarts."""

import socket
import sys

_reservations: list[socket.socket] = []


def reserve_addresses(count: int) -> list[str]:
    """The ports stay reserved for the life of this process."""
    sockets = [socket.socket() for _ in range(count)]
    for one in sockets:
        one.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        one.bind(("127.0.0.1", 0))
    addresses = [f"127.0.0.1:{one.getsockname()[1]}" for one in sockets]
    # Linux gives a bound port to nobody at random, yet lets a server listen on it. macOS would refuse
    # the server, but it gives out ports in turn, so one that was just used stays free for long.
    if sys.platform == "linux":
        _reservations.extend(sockets)
    else:
        for one in sockets:
            one.close()
    return addresses
