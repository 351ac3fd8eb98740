"""The run at a glance, as `tunixctl status` shows it."""

import time
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from tunix_broker.metrics.troubles import count_troubles
from tunix_broker.monitoring.advice import advise
from tunix_broker.store.run_store import RunStore
from tunix_broker.store.span_store import read_note
from tunix_common.telemetry.names import CAUSES

_RECENT_STEPS = 10
_STALE_SECONDS = 15
_NO_SITUATION: dict[str, Any] = {
    "time": 0,
    "state": "unknown",
    "reason": None,
    "archive_problem": None,
    "workers_full": 0,
    "replicas": [],
    "waiting_for": [],
}


def read_status(store: RunStore) -> dict[str, Any]:
    config = store.config() or {}
    environments = config.get("environments", [])
    situation = _NO_SITUATION | (read_note(store, "situation") or {})
    if situation["state"] == "running" and time.time() - situation["time"] > _STALE_SECONDS:
        situation["state"] = "stopped"
    if situation["state"] != "running":
        situation["waiting_for"] = []
    steps = store.reports.last_metrics("steps", _RECENT_STEPS)
    # The first step also holds the start of the other services, and the first evaluation.
    recent = _sum_up([line for line in steps if line["step"] > 1] or steps)
    hosted = [environment["name"] for environment in environments if environment["class"]]
    advice = advise(recent, situation, hosted, config.get("pipeline", {}))
    if config.get("train", {}).get("steps") == 0:
        advice = "There is no advice, because this run only evaluates."
    if not config.get("telemetry", {}).get("enabled", True):
        advice = "There is no advice, because telemetry.enabled is false."
    # A status is read every few seconds, so it does not go through all of a long run's episodes.
    before = max(store.published() - _RECENT_STEPS, 0)
    troubles = count_troubles(store.reports.troubled_since(store.reports.published_at(before)))
    scores = [dict(row) for row in store.reports.evaluation_rewards() if row["reward"] is not None]
    return {
        "run": store.run_dir.absolute().name,
        "model": (config.get("eval", {}).get("api") or config).get("model"),
        "algorithm": config.get("train", {}).get("algorithm"),
        "published": store.published(),
        "steps": config.get("train", {}).get("steps"),
        "groups_per_step": config.get("pipeline", {}).get("groups_per_step"),
        **situation,
        "advice": advice,
        "recent": recent,
        "troubles": troubles,
        "troubles_since_step": before + 1,
        "last_step": steps[-1] if steps else None,
        "last_evaluation": next(iter(store.reports.last_metrics("evaluations", 1)), None),
        "first_evaluation": scores[0] if scores else None,
        "best_evaluation": max(reversed(scores), key=lambda score: score["reward"], default=None),
        "mix": _mix(store, environments),
    }


def _sum_up(steps: Sequence[dict[str, Any]]) -> dict[str, Any] | None:
    if not (steps := [line for line in steps if line.get("seconds")]):
        return None
    seconds, busy, idle = _add(steps, "trainer_busy")
    names = sorted({name for line in steps for name in line["samplers"]})
    samplers = {}
    for name in names:
        parts = [line["samplers"][name] for line in steps if name in line["samplers"]]
        figures = zip(("seconds", "busy", "idle"), _add(parts, "busy"), strict=True)
        samplers[name] = dict(figures, duty_cycle=parts[-1]["duty_cycle"])
    waits: Counter[tuple[str, str, str | None]] = Counter()
    for wait in (wait for line in steps for wait in line["waited_for"]):
        waits[wait["cause"], wait["detail"], wait["environment"]] += wait["seconds"]
    return {
        "first_step": steps[0]["step"],
        "last_step": steps[-1]["step"],
        "seconds": seconds,
        "reward": fmean(line["reward"] for line in steps),
        "staleness_mean": fmean(line["staleness_mean"] for line in steps),
        "episode_seconds": fmean(line["trained"]["seconds"] for line in steps),
        "sampled_tokens_per_second": fmean(
            [line["sampled_tokens_per_second"] for line in steps],
            [line["seconds"] for line in steps],
        ),
        "trainer_busy": busy,
        "idle": idle,
        "waited_for": [
            {"cause": cause, "detail": detail, "environment": environment, "seconds": total}
            for (cause, detail, environment), total in waits.most_common()
        ],
        "sampler_busy": _add(list(samplers.values()), "busy")[1] if samplers else None,
        "samplers": samplers,
    }


def _add(parts: Sequence[dict[str, Any]], busy: str) -> tuple[float, float, dict[str, float]]:
    """The seconds, the busy share and the idle seconds of several periods together."""
    seconds = sum(part["seconds"] for part in parts)
    share = sum(part[busy] * part["seconds"] for part in parts) / seconds
    return (
        seconds,
        share,
        {cause: sum(part["idle"].get(cause, 0) for part in parts) for cause in CAUSES},
    )


def _mix(store: RunStore, environments: Sequence[dict[str, Any]]) -> dict[str, dict[str, float]]:
    groups = Counter(store.reports.groups_trained(up_to_step=store.published()))
    weights = sum(environment["weight"] for environment in environments)
    return {
        e["name"]: {
            "groups": groups[e["name"]],
            "share": groups[e["name"]] / max(groups.total(), 1),
            "weight": e["weight"] / weights if weights else 0,
        }
        for e in environments
    }
