"""Everything that can be asked about a run, from its folder or through its broker.

A view yields items that can be written as JSON. Those that the dashboard asks for have a bounded size,
and decode a bounded number of episodes and steps, however long the run is.
"""

import contextlib
import json
import math
from collections.abc import Callable, Generator, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic

from tunix_broker.monitoring.critical_path import published_at
from tunix_broker.monitoring.intervals import flatten
from tunix_broker.monitoring.status import read_status
from tunix_broker.store.episodes import read_body, read_episodes
from tunix_broker.store.run_store import RunStore
from tunix_broker.store.span_store import read_spans
from tunix_common.errors import InputError

Item = dict[str, Any]
Number = Annotated[int, pydantic.Field(ge=0, lt=2**62)]
Split = Literal["train", "eval"]

_MAX_POINTS = 300
_MAX_LANES = 256
_MAX_SPANS = 4000
_PAGE = 25
_SUMMARY = """SELECT episodes.id, environment, group_id AS "group", idx AS "index", status, reward,
                     step, evaluation, turns, tokens, seconds, started, episodes.ended
              FROM episodes CROSS JOIN groups ON group_id = groups.id"""
# These are the largest part of a step's figures, and no curve is drawn from them.
_NOT_DRAWN = ("samplers", "waited_for", "counts", "reward_parts")


def status(store: RunStore) -> Iterator[Item]:
    yield read_status(store)


def curves(store: RunStore) -> Iterator[Item]:
    """The figures of evenly spaced steps up to the last, and every evaluation's score."""
    published = store.published()
    stride = math.ceil(published / _MAX_POINTS) or 1
    steps = []
    for step in reversed(range(published, 0, -stride)):
        line = json.loads(store.value("SELECT metrics FROM steps WHERE step = ?", step))
        line["environments"] = {
            name: {"reward": figures["reward"]}
            for name, figures in line.get("environments", {}).items()
        }
        steps.append({key: value for key, value in line.items() if key not in _NOT_DRAWN})
    scores = """SELECT step, json_extract(metrics, '$.reward') AS reward FROM evaluations
                WHERE metrics IS NOT NULL ORDER BY step"""
    yield {"stride": stride, "steps": steps, "evaluations": list(map(dict, store.rows(scores)))}


def timeline(store: RunStore, last: Number | None = None, steps: Number = 4) -> Iterator[Item]:
    """The episodes and the services' spans during so many steps, by default the latest."""
    last = min(last or store.published(), store.published())
    first = max(last - max(steps, 1), 0) + 1
    start = published_at(store, first - 1) or store.value("SELECT min(started) FROM groups") or 0
    end = published_at(store, last) or store.value("SELECT max(ended) FROM episodes") or 0
    during = "episodes.ended > ? AND episodes.ended - seconds < ?"
    rows = store.rows(f"{_SUMMARY} WHERE {during} ORDER BY seconds DESC", start, end)
    shown = sorted(rows[:_MAX_LANES], key=lambda row: (row["group"], row["index"]))
    yield {
        "start": start,
        "end": end,
        "first": first,
        "last": last,
        "published": {step: published_at(store, step) for step in range(first, last + 1)[-100:]},
        "episode_count": len(rows),
        "episodes": [
            dict(row, stretches=[s[:4] for s in flatten(read_body(store, row["id"]).spans)])
            for row in shown
        ],
        "spans": [span._asdict() for span in read_spans(store.run_dir, start, end, _MAX_SPANS)],
    }


def browse(
    store: RunStore,
    environment: str | None = None,
    status: str | None = None,
    split: Split | None = None,
    step: Number | None = None,
    order: Literal["newest", "slowest", "best", "worst"] = "newest",
    page: Annotated[int, pydantic.Field(ge=0, lt=2**31)] = 0,
) -> Iterator[Item]:
    """One page of episodes, without their messages."""
    orders = {"slowest": "seconds DESC,", "best": "reward DESC,", "worst": "reward NULLS LAST,"}
    query = f"""{_SUMMARY}
        WHERE (?1 IS NULL OR environment = ?1) AND (?2 IS NULL OR status = ?2)
          AND (?3 IS NULL OR (evaluation IS NULL) = (?3 = 'train'))
          AND (?4 IS NULL OR step = ?4 OR evaluation = ?4)
        ORDER BY {orders.get(order, "")} episodes.id DESC LIMIT ?5 OFFSET ?6"""
    rows = store.rows(query, environment, status, split, step, _PAGE + 1, page * _PAGE)
    yield {"episodes": list(map(dict, rows[:_PAGE])), "more": len(rows) > _PAGE}


def episode(store: RunStore, id: Number) -> Iterator[Item]:
    for row in store.rows(f"{_SUMMARY} WHERE episodes.id = ?", id):
        body = read_body(store, id)
        yield dict(
            row,
            # As text, because these may hold numbers that JavaScript cannot.
            task_json=store.value("SELECT task_json FROM groups WHERE id = ?", row["group"]),
            messages=json.loads(body.messages_json or "[]", parse_constant=str),
            error=body.error,
            reward_parts=dict(body.reward_parts),
            stretches=[stretch[:4] for stretch in flatten(body.spans)],
        )


def episodes(
    store: RunStore,
    step: Number | None = None,
    split: Split | None = None,
    last: Number | None = None,
) -> Iterator[Item]:
    return read_episodes(store, step=step, split=split, last=last)


def trace(store: RunStore, first: Number = 1, last: Number | None = None) -> Iterator[Item]:
    """The services' spans, and then the episodes with theirs, each earliest first."""
    start = published_at(store, min(first - 1, store.published()))
    end = (last and published_at(store, last)) or math.inf
    for span in read_spans(store.run_dir, start, end):
        yield span._asdict()
    query = f"{_SUMMARY} WHERE episodes.ended > ? AND started < ? ORDER BY started, idx"
    # As in `read_episodes`, no query stays open at a yield.
    for id in [row["id"] for row in store.db.execute(query, (start, end))]:
        (row,) = store.rows(f"{_SUMMARY} WHERE episodes.id = ?", id)
        spans = read_body(store, id).spans
        yield dict(row, spans=[(s.name, s.start, s.end, s.detail) for s in spans if s.end])


_checked = pydantic.validate_call(config=pydantic.ConfigDict(arbitrary_types_allowed=True))
_VIEWS: dict[str, Callable[..., Iterator[Item]]] = {
    view.__name__: view for view in (status, curves, timeline, browse, episode, episodes, trace)
}


def read_view(
    run_dir: Path, view: str, arguments: Mapping[str, Any]
) -> Generator[Item, None, None]:
    if view not in _VIEWS:
        raise InputError(f"There is no view `{view}`. Choose from: {', '.join(_VIEWS)}.")
    with contextlib.closing(RunStore(run_dir)) as store:
        try:
            items = _checked(_VIEWS[view])(store, **arguments)
        except pydantic.ValidationError as error:
            fault = error.errors()[0]
            raise InputError(f"{view}: `{fault['loc'][0]}`: {fault['msg']}.") from None
        yield from items
