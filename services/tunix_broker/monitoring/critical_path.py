"""Finds in the log what a step was waiting for, at each moment before it closed.

The awaited episode is the one whose end let the step close: no other could have made it close
sooner. Before its group started, the step waited for whatever kept that group from starting.
"""

import json
import sqlite3

from tunix_broker.monitoring.intervals import Stretch, clip, flatten
from tunix_broker.store.episodes import read_body
from tunix_broker.store.run_store import RunStore

# A group that starts this soon after a place came free is taken to have waited for that place.
_PROMPT_SECONDS = 0.5
_MAX_CHAIN = 64

# Episodes are numbered as they end, so this reads back from the newest and stops at the first match.
_LAST_TO_END = """
    SELECT episodes.id, idx, group_id, environment, version, state, started, groups.ended
    FROM episodes CROSS JOIN groups ON group_id = groups.id
    WHERE groups.ended <= ? AND {} ORDER BY episodes.id DESC LIMIT 1"""
_HOLDS_STEP_OPEN = "(step = ? OR state IN ('failed', 'filtered') OR evaluation = 0)"


def awaited_path(store: RunStore, step: int, since: float, closed: float) -> list[Stretch]:
    path: list[Stretch] = []
    rows = store.rows(_LAST_TO_END.format(_HOLDS_STEP_OPEN), closed, step)
    for _ in range(_MAX_CHAIN):
        if not rows or rows[0]["ended"] <= since:
            break
        awaited = rows[0]
        started = awaited["started"]
        path = clip(_activity(store, awaited), started, awaited["ended"]) + path
        published = published_at(store, awaited["version"])
        rows = store.rows(_LAST_TO_END.format("group_id != ?"), started, awaited["group_id"])
        if rows and not published < rows[0]["ended"] > started - _PROMPT_SECONDS:
            rows = []
        replaces = rows and rows[0]["state"] in ("failed", "filtered")
        if not replaces and started - published < _PROMPT_SECONDS:
            path.insert(0, Stretch(0, started, "staleness"))
            break
    return clip(path, since, closed)


def published_at(store: RunStore, version: int) -> float:
    """When the version was published. 0 for version 0."""
    metrics = store.value("SELECT metrics FROM steps WHERE step = ?", version)
    return json.loads(metrics)["time"] if metrics else 0.0


def _activity(store: RunStore, row: sqlite3.Row) -> list[Stretch]:
    episode = read_body(store, row["id"])
    return [
        stretch._replace(environment=row["environment"], group=row["group_id"], episode=row["idx"])
        for stretch in flatten(episode.spans)
    ]
