"""A record of what one episode spent its time on."""

import contextlib
import time
from collections.abc import Iterator

from tunix_common.protos.episode_pb2 import Span


class Timeline:
    """The spans of one episode, such as its waits, its replies and its tool calls.

    The rollout worker fills it, and the spans are stored with the episode.
    """

    def __init__(self) -> None:
        self.spans: list[Span] = []

    def add(self, name: str, start: float, end: float, detail: str = "") -> None:
        self.spans.append(Span(name=name, start=start, end=end, detail=detail))

    @contextlib.contextmanager
    def span(self, name: str, detail: str = "") -> Iterator[Span]:
        """Records the block. Until it ends, its span has no end."""
        span = Span(name=name, start=time.time(), detail=detail)
        self.spans.append(span)
        try:
            yield span
        finally:
            span.end = time.time()
