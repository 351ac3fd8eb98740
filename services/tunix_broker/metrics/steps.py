"""Computes a step's basic figures from the log. `monitoring` adds the others."""

import time
from collections.abc import Mapping
from statistics import fmean, pstdev
from typing import Any

from tunix_broker.store.run_store import RunLog


def step_metrics(
    log: RunLog, step: int, trainer: Mapping[str, float], depth: int
) -> dict[str, Any]:
    episodes = log.trained_episodes(step)
    sampled = [episode for episode in episodes if episode["sampled"]]
    tokens_sampled = sum(episode["sampled"] for episode in sampled)
    version_sum = sum(episode["mean_version"] * episode["sampled"] for episode in sampled)
    batches, slots, tokens, unshared = log.rows(
        """SELECT count(*), total(rows * length), total(tokens), total(unshared)
           FROM micro_batches WHERE step = ?""",
        step,
    )[0]
    own = {
        "step": step,
        "time": time.time(),
        "episodes": len(episodes),
        "reward": fmean(episode["reward"] for episode in episodes),
        "reward_std": pstdev(episode["reward"] for episode in episodes),
        "groups_with_spread": len({e["group_id"] for e in episodes if e["advantage"]}),
        "staleness_max": max((step - 1 - e["oldest_version"] for e in sampled), default=0),
        "staleness_mean": step - 1 - version_sum / tokens_sampled if tokens_sampled else 0.0,
        "depth": depth,
        "micro_batches": batches,
        "trained_tokens": int(tokens),
        "padding": 1 - tokens / slots if slots else 0.0,
        "prefix_sharing": unshared / tokens if tokens else 1.0,
    }
    trainer = {name: x for name, x in trainer.items() if not name.startswith("environments/")}
    return own | {
        "trainer_busy": 0.0,
        **{name: value for name, value in sorted(trainer.items()) if name not in own},
        **{name: int(trainer.get(name, 0)) for name in ("compiles", "skipped_updates")},
    }
