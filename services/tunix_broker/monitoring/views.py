"""Everything that can be asked about a run, from its folder or through its broker.

A view yields items that can be written as JSON. Those that the dashboard asks for have a bounded size,
and decode a bounded number of episodes and steps, however long the run is.
"""

import contextlib
import math
from collections.abc import Callable, Generator, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import pydantic

from tunix_broker.monitoring.intervals import flatten
from tunix_broker.monitoring.status import read_status
from tunix_broker.store.episodes import contents_of, read_episodes
from tunix_broker.store.reports import Order, Split
from tunix_broker.store.run_store import RunStore
from tunix_broker.store.span_store import read_spans
from tunix_common.episode_json import conversation_of
from tunix_common.errors import InputError
from tunix_common.transcript import transcript

Item = dict[str, Any]
Number = Annotated[int, pydantic.Field(ge=0, lt=2**62)]

_MAX_POINTS = 300
_MAX_LANES = 256
_MAX_SPANS = 4000
_PAGE = 25
# These are the largest part of a step's figures, and no curve is drawn from them.
_NOT_DRAWN = ("samplers", "waited_for", "counts", "reward_parts", "troubles")


def status(store: RunStore) -> Iterator[Item]:
    yield read_status(store)


def curves(store: RunStore) -> Iterator[Item]:
    """The figures of evenly spaced steps up to the last, and every evaluation's score."""
    published = store.published()
    stride = math.ceil(published / _MAX_POINTS) or 1
    steps = []
    for step in reversed(range(published, 0, -stride)):
        line = store.reports.step_metrics(step) or {}
        line["environments"] = {
            name: {"reward": figures["reward"]}
            for name, figures in line.get("environments", {}).items()
        }
        steps.append({key: value for key, value in line.items() if key not in _NOT_DRAWN})
    scores = [dict(row) for row in store.reports.evaluation_rewards()]
    yield {"stride": stride, "steps": steps, "evaluations": scores}


def timeline(store: RunStore, last: Number | None = None, steps: Number = 4) -> Iterator[Item]:
    """The episodes and the services' spans during so many steps, by default the latest."""
    last = min(last or store.published(), store.published())
    first = max(last - max(steps, 1), 0) + 1
    reports = store.reports
    start = reports.published_at(first - 1) or reports.first_group_started_at()
    end = reports.published_at(last) or reports.last_episode_ended_at()
    rows = reports.summaries_during(start, end)
    shown = sorted(rows[:_MAX_LANES], key=lambda row: (row["group"], row["index"]))
    yield {
        "start": start,
        "end": end,
        "first": first,
        "last": last,
        "published": {
            step: store.reports.published_at(step) for step in range(first, last + 1)[-100:]
        },
        "episode_count": len(rows),
        "episodes": [
            dict(row, stretches=[s[:4] for s in flatten(store.spans(row["id"]))]) for row in shown
        ],
        "spans": [span._asdict() for span in read_spans(store, start, end, _MAX_SPANS)],
    }


def browse(
    store: RunStore,
    environment: str | None = None,
    status: str | None = None,
    split: Split | None = None,
    step: Number | None = None,
    order: Order = "newest",
    page: Annotated[int, pydantic.Field(ge=0, lt=2**31)] = 0,
) -> Iterator[Item]:
    """One page of episodes, without their messages."""
    rows = store.reports.summaries(
        step=step,
        split=split,
        environment=environment,
        status=status,
        order=order,
        limit=_PAGE + 1,
        offset=page * _PAGE,
    )
    yield {"episodes": list(map(dict, rows[:_PAGE])), "more": len(rows) > _PAGE}


def episode(store: RunStore, id: Number) -> Iterator[Item]:
    if row := store.reports.summary(id):
        task_json, body = contents_of(store, row["group"], id)
        conversation = conversation_of(body)
        yield dict(
            row,
            # As text, because these may hold numbers that JavaScript cannot.
            task_json=task_json,
            messages=conversation["messages"],
            transcript=transcript(conversation),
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
    start = store.reports.published_at(min(first - 1, store.published()))
    end = (last and store.reports.published_at(last)) or math.inf
    for span in read_spans(store, start, end):
        yield span._asdict()
    for id in store.reports.episode_ids_during(start, end):
        row, spans = store.reports.summary(id), store.spans(id)
        assert row is not None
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
