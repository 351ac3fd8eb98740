"""Reads the Episode message."""

from collections.abc import Sequence

import numpy as np

from tunix_common.protos.episode_pb2 import Episode, Reply, Segment
from tunix_common.rpc.arrays import unpack_ints

GRADED = (Episode.STATUS_COMPLETED, Episode.STATUS_MAX_TURNS, Episode.STATUS_TRUNCATED)
NOT_SAMPLED = -1
"""The version of a token that came from a prompt."""


def status_name(status: int) -> str:
    return Episode.Status.Name(status).removeprefix("STATUS_").lower()


def sampled_positions(segment: Segment) -> np.ndarray:
    return np.flatnonzero(unpack_ints(segment.versions) != NOT_SAMPLED)


def duration(episode: Episode) -> float:
    """The seconds from its first span to its last."""
    times = [moment for span in episode.spans for moment in (span.start, span.end)]
    return max(times, default=0.0) - min(times, default=0.0)


def replies_of(episode: Episode) -> Sequence[Reply]:
    """If it was stored without replies, as in format 1, each run of sampled tokens counts as one.

    The last then gets the whole reward.
    """
    if episode.replies:
        return episode.replies
    replies: list[Reply] = []
    for place, segment in enumerate(episode.segments):
        sampled = unpack_ints(segment.versions) != NOT_SAMPLED
        edges = np.flatnonzero(np.diff(sampled, prepend=False, append=False))
        parent = None
        for start, end in edges.reshape(-1, 2).tolist():
            replies.append(Reply(segment=place, start=start, end=end, parent=parent))
            parent = len(replies) - 1
    if replies:
        replies[-1].reward = episode.reward
    return replies


SUSPECT_LOSSES = 3
"""Losing a service this often is more than chance, such as preemptions, is likely to bring about."""

IGNORED = "ignored: "
"""Begins the name of an episode's count of the calls in which a program asked for a setting in vain."""

MAX_SHOWN_ANSWER = 4000
"""Of a program's answer, the last so many characters are stored with its episode."""
