"""Computes the figures of an evaluation from the log.

An episode that failed has no reward. It is counted under its status, and in no score.
"""

import json
import math
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from tunix_broker.metrics.troubles import count_troubles
from tunix_broker.store.records import Row
from tunix_broker.store.run_store import RunStore
from tunix_common.config.pipeline import EvalConfig


def evaluation_metrics(store: RunStore, step: int, config: EvalConfig) -> dict[str, Any]:
    episodes = store.reports.evaluated_episodes(step)
    names = sorted({episode["environment"] for episode in episodes})
    sampled = [episode for episode in episodes if episode["sampled"]]
    return {
        "step": step,
        "time": time.time(),
        **_score(episodes, config),
        "oldest_version": min((episode["oldest_version"] for episode in sampled), default=None),
        "newest_version": max((episode["newest_version"] for episode in sampled), default=None),
        "environments": {
            name: _score([e for e in episodes if e["environment"] == name], config)
            for name in names
        },
    }


def pass_at(k: int, tasks: Sequence[Sequence[bool]]) -> float | None:
    """The chance that one of k episodes of a task passes, given whether each of its episodes did.

    For each task it is the mean over all ways to choose k of them, which has no bias. A task with
    fewer than k says nothing.
    """
    chances = [
        1 - math.comb(passed.count(False), k) / math.comb(len(passed), k)
        for passed in tasks
        if len(passed) >= k
    ]
    return fmean(chances) if chances else None


def _score(episodes: Sequence[Row], config: EvalConfig) -> dict[str, Any]:
    graded = [episode for episode in episodes if episode["reward"] is not None]
    parts: dict[str, float] = defaultdict(float)
    for episode in graded:
        for name, part in json.loads(episode["reward_parts"]).items():
            parts[name] += part
    passed = _passed(graded, config)
    sizes = sorted({config.samples, *(2**n for n in range(config.samples.bit_length()))})
    return {
        "episodes": len(graded),
        "reward": fmean(episode["reward"] for episode in graded) if graded else None,
        **{f"pass@{k}": pass_at(k, passed) for k in sizes},
        "reward_parts": {name: total / len(graded) for name, total in sorted(parts.items())},
        "statuses": dict(Counter(episode["status"] for episode in episodes)),
        "troubles": count_troubles(episodes),
    }


def _passed(graded: Sequence[Row], config: EvalConfig) -> list[list[bool]]:
    """For each task, whether each of its episodes has passed.

    An episode that lacks `pass_part` has 0 of it. But an environment in which none has it is left
    out, since a misspelt name must not look like a model that always fails.
    """
    key = config.pass_part
    scores = [json.loads(e["reward_parts"]).get(key) if key else e["reward"] for e in graded]
    pairs = list(zip(graded, scores, strict=True))
    scored = {episode["environment"] for episode, score in pairs if score is not None}
    passed = defaultdict(list)
    for episode, score in pairs:
        if episode["environment"] in scored:
            # Parts such as 0.7 + 0.2 + 0.1 add up to a hair less than 1.
            passed[episode["group_id"]].append((score or 0) >= config.pass_reward - 1e-6)
    return list(passed.values())
