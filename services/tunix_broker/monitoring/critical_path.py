"""Finds in the log what a step was waiting for, at each moment before it closed.

The awaited episode is the one whose end let the step close: no other could have made it close
sooner. Before its group started, the step waited for whatever kept that group from starting.
"""

from tunix_broker.monitoring.intervals import Stretch, clip, explain, flatten
from tunix_broker.store.records import Row
from tunix_broker.store.run_store import RunStore
from tunix_common.telemetry.names import Cause

# A group that starts this soon after a place came free is taken to have waited for that place.
_PROMPT_SECONDS = 0.5
_MAX_CHAIN = 64


def critical_path(store: RunStore, step: int, since: float, closed: float) -> list[Stretch]:
    """Follows the chain of waits back from the step's close, as far as `since`."""
    reports = store.reports
    path: list[Stretch] = []
    awaited = reports.last_to_hold_open(step, closed)
    for _ in range(_MAX_CHAIN):
        if awaited is None or awaited["ended"] <= since:
            break
        started = awaited["started"]
        path = clip(_activity(store, awaited), started, awaited["ended"]) + path
        # Its group started either when a version was published, or when another group made room.
        published = _last_published(store, awaited["version"], started)
        earlier = reports.last_to_end_besides(awaited["group_id"], started)
        if earlier and earlier["ended"] <= max(published, started - _PROMPT_SECONDS):
            earlier = None
        replaces_earlier = earlier is not None and earlier["state"] in ("failed", "filtered")
        if not replaces_earlier and started - published < _PROMPT_SECONDS:
            path.insert(0, Stretch(0, started, Cause.STALENESS))
            break
        awaited = earlier
    return clip(path, since, closed)


def _last_published(store: RunStore, version: int, before: float) -> float:
    """When the newest version before this time was published. A group's own may be an older one."""
    published = store.reports.published_at(version)
    while 0 < (later := store.reports.published_at(version + 1)) <= before:
        version, published = version + 1, later
    return published


def _activity(store: RunStore, row: Row) -> list[Stretch]:
    stretches = flatten(store.spans(row["id"]))
    if row["is_scored"]:
        # A scoring that waited for a worker, or was lost with one, has left no span.
        scoring = Stretch(row["played"], row["ended"], Cause.SCORING)
        after = explain([(scoring.start, scoring.end)], stretches, [scoring])
        stretches = clip(stretches, 0, scoring.start) + after
    return [
        stretch._replace(environment=row["environment"], group=row["group_id"], episode=row["idx"])
        for stretch in stretches
    ]
