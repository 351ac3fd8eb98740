"""Counts what went wrong in some episodes, by cause, so that nobody has to read transcripts for it."""

import json
from collections import Counter
from collections.abc import Iterable

from tunix_broker.store.records import Row

Troubles = dict[str, dict[str, int]]
"""For each kind of trouble, the counts by cause, largest first."""

_NAMED_CAUSES = 5


def count_troubles(episodes: Iterable[Row]) -> Troubles:
    """A failed group counts once, under the last of its errors. Its episodes count too."""
    kinds = ("failed_groups", "failed_episodes", "tool_errors", "cut_off_by")
    counts: dict[str, Counter[str]] = {kind: Counter() for kind in kinds}
    for episode in episodes:
        if episode["reward"] is None:
            counts["failed_episodes"][f"{episode['status']}: {episode['error']}"] += 1
        if episode["group_failure"]:
            counts["failed_groups"][episode["group_failure"]] += 1
        for kind, causes in json.loads(episode["troubles"] or "{}").items():
            counts[kind].update(causes)
    return {kind: _commonest(causes) for kind, causes in counts.items()}


def count_cut_offs(episodes: Iterable[Row]) -> dict[str, int]:
    limits: Counter[str] = Counter()
    for episode in episodes:
        limits.update(json.loads(episode["troubles"] or "{}").get("cut_off_by", {}))
    return _commonest(limits)


def _commonest(causes: Counter[str]) -> dict[str, int]:
    """An error's text may differ in every episode, so the rare ones are counted together."""
    named = dict(causes.most_common(_NAMED_CAUSES))
    if rest := causes.total() - sum(named.values()):
        named["other causes"] = rest
    return named
