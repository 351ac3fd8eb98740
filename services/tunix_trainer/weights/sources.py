"""Decides from whom each sampler fetches a version: the trainer, or another sampler.

The trainer sends a version once. A sampler that holds it passes it on, to one other at a time, so
the number of holders doubles in each round.

No sampler waits for another's download that takes much longer than the median. It then fetches from
a holder that is already sending to one other, or failing that from the trainer. Full copies and
differences have separate medians, since a difference takes a fraction of the time.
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
    """The version that it holds and can pass on."""
    download: "Download | None" = None
    seconds: float | None = None
    """How long its last download took."""
    in_full: bool = True
    """Whether that was a full copy."""


@dataclass(frozen=True)
class Download:
    """A transfer of one version to a sampler, assigned and not yet reported as over."""

    version: int
    peer: Member | None
    """The sampler that sends it, or None for the trainer."""
    began: float
    in_full: bool


class Sources:
    """Assigns each of the publisher's subscribers a source. It does no I/O and reads no clock."""

    def __init__(self) -> None:
        self.members: list[Member] = []

    def report(self, member: Member, version: int, now: float, *, failed: bool = False) -> None:
        """Records that the member holds this version, and that its download, if any, is over."""
        download, member.download, member.version = member.download, None, version
        if download and download.version == version:
            member.seconds, member.in_full = now - download.began, download.in_full
        elif failed and download and download.peer and download.peer.version == download.version:
            # Stop using the peer that failed. If it has a later version by now, that explains the
            # failure, and it stays a source.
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

        `size` is a full copy's, in bytes. With `direct`, the source is the trainer.
        """
        patience = {kind: self._patience(size, in_full=kind) for kind in (True, False)}
        quick = [other for other in self.members if (other.seconds or 0) <= patience[other.in_full]]
        # A quick sampler fetches only from quick ones. A slow one may also fetch from another slow
        # one, or all slow samplers would fetch from the trainer.
        trusted = quick if member in quick else self.members
        holders = [other for other in trusted if other.address and other.version == version]
        sending = [other.download.peer for other in self.members if other.download]
        free = [holder for holder in holders if holder not in sending]
        # Wait if a download that is on time will soon make a new holder, or free a busy one.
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
        """The seconds after which a download of this kind is overdue."""
        timed = [(m.in_full, m.seconds) for m in self.members if m.seconds is not None]
        alike = [seconds for kind, seconds in timed if kind == in_full]
        # Until a difference has been timed, full copies give an upper bound for it. The reverse
        # does not hold, so until a full copy has been timed, its time is estimated from its size.
        bounds = [seconds for kind, seconds in timed if kind]
        usual = statistics.median_low(alike or bounds or [size / _FIRST_BYTES_PER_SECOND])
        return _SLACK_SECONDS + _SLOW_FACTOR * usual
