"""Decides from whom each sampler fetches a version.

The trainer sends a version once. A sampler that holds it passes it on, to one other at a time, so
the holders double in each round. Nobody waits for a download that takes much longer than is usual.
A holder whose download is overdue then takes a second, before the trainer is asked again.
What is usual is kept apart for full copies and for differences, which take a fraction of the time.
"""

import statistics
from dataclasses import dataclass

_SLACK_SECONDS = 1
_SLOW_FACTOR = 3
_FIRST_BYTES_PER_SECOND = 100e6


@dataclass(eq=False)
class Member:
    """A sampler, for as long as it follows the trainer."""

    address: str = ""
    """Empty if it passes nothing on."""
    version: int | None = None
    """What it can pass on."""
    download: "Download | None" = None
    seconds: float | None = None
    """How long its last download took."""
    in_full: bool = True
    """Whether that was a full copy."""


@dataclass(frozen=True)
class Download:
    version: int
    peer: Member | None
    """None for the trainer."""
    began: float
    in_full: bool


class Sources:
    def __init__(self) -> None:
        self.members: list[Member] = []

    def report(self, member: Member, version: int, now: float, *, failed: bool = False) -> None:
        """The member holds this version, and is downloading nothing."""
        download, member.download, member.version = member.download, None, version
        if download and download.version == version:
            member.seconds, member.in_full = now - download.began, download.in_full
        elif failed and download and download.peer and download.peer.version == download.version:
            # A peer that has only moved on to a later version is still a source of that one.
            download.peer.version = None

    def assign(
        self,
        member: Member,
        version: int,
        size: int,
        now: float,
        *,
        in_full: bool = True,
        direct: bool = False,
    ) -> Download | None:
        """Starts the member's download, or returns None if it should wait.

        `size` is a full copy's, in bytes.
        """
        patience = {kind: self._patience(size, in_full=kind) for kind in (True, False)}
        quick = [other for other in self.members if (other.seconds or 0) <= patience[other.in_full]]
        # The slow rely on one another too, or each would ask the trainer.
        trusted = quick if member in quick else self.members
        holders = [other for other in trusted if other.address and other.version == version]
        sending = [other.download.peer for other in self.members if other.download]
        free = [holder for holder in holders if holder not in sending]
        # Each of these will soon make a new holder, or free one.
        worth_a_wait = any(
            (download := other.download)
            and download.version == version
            and now - download.began <= patience[in_full]
            and (other.address or download.peer)
            for other in trusted
        )
        if direct or free or not worth_a_wait:
            able = free or [holder for holder in holders if sending.count(holder) == 1]
            peer = able[0] if able and not direct else None
            member.download = Download(version, peer, now, in_full)
        return member.download

    def _patience(self, size: int, *, in_full: bool) -> float:
        timed = [(m.in_full, m.seconds) for m in self.members if m.seconds is not None]
        alike = [seconds for kind, seconds in timed if kind == in_full]
        # A difference takes no longer than a full copy, and says nothing about one.
        bounds = [seconds for kind, seconds in timed if kind]
        usual = statistics.median_low(alike or bounds or [size / _FIRST_BYTES_PER_SECOND])
        return _SLACK_SECONDS + _SLOW_FACTOR * usual
