"""Decides from whom each sampler fetches a version, and when it may switch to it.

The trainer's hosts send a version once. A sampler passes each piece on as soon as it has arrived, so
the samplers form a chain, and the last is only a few pieces behind the first.

No sampler depends on one that is slow. A download that takes much longer than the median is overdue:
whoever fetches from that sampler takes the rest from the trainer. Full copies and differences have
separate medians, since a difference takes a fraction of the time.
"""

import statistics
from dataclasses import dataclass

_SLACK_SECONDS = 1
_SLOW_FACTOR = 3
_FIRST_BYTES_PER_SECOND = 100e6


@dataclass(eq=False)
class Member:
    """What the trainer knows of one sampler, for as long as its `Subscribe` stream is open."""

    address: str = ""
    """Where other samplers can fetch from it. Empty if it passes nothing on."""
    version: int | None = None
    """The version that it can pass on, which may still be arriving."""
    serving: int | None = None
    """The version that it samples with. None until it has joined the run."""
    transfer: "Transfer | None" = None
    seconds: float | None = None
    """How long its last timed download took."""
    in_full: bool = True
    """Whether that was a full copy."""


@dataclass(frozen=True)
class Transfer:
    """A download of one version, assigned and not yet reported as over."""

    version: int
    peer: Member | None
    """The sampler that sends it, or None for the trainer."""
    began: float
    patience: float
    """The seconds after which it is overdue."""
    in_full: bool


class Sources:
    """Assigns each of the publisher's subscribers a source. It does no I/O and reads no clock."""

    def __init__(self) -> None:
        self.members: list[Member] = []
        self._next_turn = 0.0

    def end_transfer(self, member: Member, version: int, now: float, *, failed: bool) -> None:
        """The member now holds this version. `failed` says that its peer did not supply it all."""
        transfer, member.transfer, member.version = member.transfer, None, version
        if transfer and failed:
            # Stop using the peer, unless it has moved on to a later version, which explains the failure.
            if transfer.peer and transfer.peer.version == transfer.version:
                transfer.peer.version = None
        elif transfer and transfer.version == version:
            member.seconds, member.in_full = now - transfer.began, transfer.in_full

    def assign(
        self, member: Member, version: int, size: int, now: float, *, in_full: bool = True
    ) -> Transfer | None:
        """Starts the member's download, or returns None if it should wait a moment.

        `size` is a full copy's, in bytes.
        """
        patience = {kind: self._patience(size, in_full=kind) for kind in (True, False)}
        quick = [other for other in self.members if (other.seconds or 0) <= patience[other.in_full]]
        # A quick sampler fetches only from quick ones. A slow one may also fetch from another slow
        # one, or all slow samplers would fetch from the trainer.
        trusted = quick if member in quick else self.members
        able = [other for other in trusted if _can_supply(other, version, now, in_full)]
        sending = [other.transfer.peer for other in self.members if other.transfer]
        ready = [other for other in able if other.version == version]
        peer = min(ready, key=sending.count, default=None)
        # The end of the chain has just been told of the version, and is about to say that it is ready.
        if (peer is None or peer in sending) and len(ready) < len(able):
            return None
        if peer and sending.count(peer) > 1:
            peer = None
        member.transfer = Transfer(version, peer, now, patience[in_full], in_full)
        return member.transfer

    def book_turn(self, swap_seconds: float, now: float) -> float:
        """The seconds by which a sampler should put off its switch, so that no two overlap."""
        start = max(self._next_turn, now)
        self._next_turn = start + swap_seconds
        return start - now

    def _patience(self, size: int, *, in_full: bool) -> float:
        timed = [(m.in_full, m.seconds) for m in self.members if m.seconds is not None]
        alike = [seconds for kind, seconds in timed if kind == in_full]
        # Until a difference has been timed, full copies give an upper bound for it. The reverse
        # does not hold, so until a full copy has been timed, its time is estimated from its size.
        bounds = [seconds for kind, seconds in timed if kind]
        usual = statistics.median_low(alike or bounds or [size / _FIRST_BYTES_PER_SECOND])
        return _SLACK_SECONDS + _SLOW_FACTOR * usual


def _can_supply(member: Member, version: int, now: float, in_full: bool) -> bool:
    """Whether it has the version or is getting it in good time. A full copy holds no differences."""
    transfer = member.transfer
    if not member.address:
        return False
    if transfer is None:
        return member.version == version and (in_full or not member.in_full)
    allowed = transfer.patience if member.version == version else _SLACK_SECONDS
    on_time = now - transfer.began <= allowed
    return transfer.version == version and on_time and (in_full or not transfer.in_full)
