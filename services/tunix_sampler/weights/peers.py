"""Finds the run's other samplers, from which this one may download weights.

A sampler fetches only from addresses that `network.samplers` resolves to, whatever the trainer's
offer says.
"""

import asyncio
import contextlib
import socket

from tunix_common.config import RunConfig
from tunix_common.config.network import EVERY_INTERFACE
from tunix_common.rpc.pool import REFRESH_SECONDS, resolve


class Peers:
    """The addresses that `network.samplers` resolves to, kept current, and which one is ours."""

    def __init__(self, config: RunConfig, listening: str) -> None:
        self._resolved: dict[str, list[str]] = {name: [] for name in config.network.samplers}
        self._host, _, self._port = listening.rpartition(":")
        self.names: dict[str, str] = {}
        """Each sampler's address, and the name that resolved to it."""
        self.own = ""
        """The address at which other samplers reach this one. Empty if unknown, or if it is alone."""

    async def run(self) -> None:
        while True:
            await asyncio.sleep(REFRESH_SECONDS)
            await self.refresh()

    async def refresh(self) -> None:
        for name in self._resolved:
            with contextlib.suppress(OSError, TimeoutError):
                self._resolved[name] = await asyncio.wait_for(resolve(name), REFRESH_SECONDS)
        self.names = {found: name for name, all_ in self._resolved.items() for found in all_}
        own = [address for address in self.names if self._is_own(address)]
        self.own = own[0] if own and len(own) < len(self.names) else ""

    def _is_own(self, address: str) -> bool:
        host, _, port = address.rpartition(":")
        if port != self._port:
            return False
        if self._host not in EVERY_INTERFACE:
            return self._host in (host, self.names[address].rpartition(":")[0])
        # Only an address of this machine can be bound.
        try:
            with socket.socket(socket.AF_INET6 if "[" in host else socket.AF_INET) as trial:
                trial.bind((host.strip("[]"), 0))
        except OSError:
            return False
        return True
