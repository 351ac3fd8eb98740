"""Describes a step's episodes: those that it trained on, and those that ended while it ran.

The two differ when training is asynchronous. If the trained ones stay shorter or quicker than the
generated ones, the policy is learning from a biased sample.
"""

import json
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean, pstdev
from typing import Any

import numpy as np

from tunix_broker.metrics.troubles import count_cut_offs, count_troubles
from tunix_broker.store.records import Row
from tunix_broker.store.run_store import RunStore

Rows = Sequence[Row]


def step_metrics(
    store: RunStore, step: int, trainer: Mapping[str, float], depth: int
) -> dict[str, Any]:
    """The figures that every step has, with those that the trainer reported. Telemetry adds more."""
    episodes = store.reports.trained_episodes(step)
    sampled = [episode for episode in episodes if episode["sampled"]]
    tokens_sampled = sum(episode["sampled"] for episode in sampled)
    version_sum = sum(episode["mean_version"] * episode["sampled"] for episode in sampled)
    batches, slots, tokens, unshared = store.reports.micro_batch_totals(step)
    troubles = count_troubles(store.reports.troubled_since(store.reports.published_at(step - 1)))
    troubles["cut_off_by"] = count_cut_offs(episodes)  # These explain `cut_off_replies`.
    own = {
        "step": step,
        "time": time.time(),
        "episodes": len(episodes),
        "left_out": sum(episode["left_out"] for episode in episodes),
        "reward": fmean(episode["reward"] for episode in episodes),
        "reward_std": pstdev(episode["reward"] for episode in episodes),
        "groups_with_spread": len({e["group_id"] for e in episodes if e["advantage"]}),
        **reply_figures(episodes),
        "staleness_max": max((step - 1 - e["oldest_version"] for e in sampled), default=0),
        "staleness_mean": step - 1 - version_sum / tokens_sampled if tokens_sampled else 0.0,
        "depth": depth,
        "micro_batches": batches,
        "trained_tokens": int(tokens),
        "padding": 1 - tokens / slots if slots else 0.0,
        "prefix_sharing": unshared / tokens if tokens else 1.0,
        "troubles": troubles,
    }
    trainer = {name: x for name, x in trainer.items() if not name.startswith("environments/")}
    return own | {
        "trainer_busy": 0.0,
        **{name: value for name, value in sorted(trainer.items()) if name not in own},
        **{name: int(trainer.get(name, 0)) for name in ("compiles", "skipped_updates")},
    }


def episode_figures(trained: Rows, generated: Rows) -> dict[str, Any]:
    parts: Counter[str] = Counter()
    for row in trained:
        parts.update(json.loads(row["reward_parts"]))
    counts: Counter[str] = Counter()
    for row in generated:
        counts.update(json.loads(row["counts"]))
    endings = Counter(row["state"] for row in generated if row["is_last"])
    return {
        "failed_groups": endings["failed"],
        "filtered_groups": endings["filtered"],
        "statuses": dict(Counter(row["status"] for row in generated)),
        "latency": _percentiles([row["seconds"] for row in generated]),
        "trained": _sizes(trained),
        "generated": _sizes(generated),
        "reward_parts": {name: total / len(trained) for name, total in sorted(parts.items())},
        "counts": dict(sorted(counts.items())),
    }


def environment_figures(name: str, step: int, trained: Rows, generated: Rows) -> dict[str, Any]:
    trained = [row for row in trained if row["environment"] == name]
    generated = [row for row in generated if row["environment"] == name]
    rewards = [row["reward"] for row in trained]
    sampled = [row for row in trained if row["sampled"]]
    versions, tokens = [row["mean_version"] for row in sampled], [row["sampled"] for row in sampled]
    return {
        "groups": len({row["group_id"] for row in trained}),
        "groups_with_spread": len({row["group_id"] for row in trained if row["advantage"]}),
        "reward": fmean(rewards) if rewards else None,
        "reward_std": pstdev(rewards) if rewards else None,
        "staleness_max": max((step - 1 - row["oldest_version"] for row in sampled), default=None),
        "staleness_mean": step - 1 - fmean(versions, tokens) if sampled else None,
        **episode_figures(trained, generated),
    }


def _sizes(rows: Rows) -> dict[str, float | None]:
    def mean(column: str) -> float | None:
        values = [row[column] for row in rows if row[column] is not None]
        return round(fmean(values), 4) if values else None

    return {
        "episodes": len(rows),
        "reward": mean("reward"),
        "turns": mean("turns"),
        "tokens": mean("tokens"),
        "sampled_tokens": mean("sampled"),
        "seconds": mean("seconds"),
        **reply_figures(rows),
    }


def reply_figures(rows: Rows) -> dict[str, float | None]:
    """Each is None if no episode says, as none of format 1 does."""
    replies = sum(row["replies"] or 0 for row in rows)
    segments = [row["segments"] for row in rows if row["segments"] is not None]
    return {
        "cut_off_replies": sum(row["cut_off"] or 0 for row in rows) / replies if replies else None,
        "segments_per_episode": fmean(segments) if segments else None,
    }


def _percentiles(seconds: list[float]) -> dict[str, float | None]:
    values = np.percentile(seconds, [50, 95, 99]).round(4).tolist() if seconds else [None] * 3
    return dict(zip(("p50", "p95", "p99"), values, strict=True))
