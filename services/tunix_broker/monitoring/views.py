"""Everything that can be asked about a run, from its folder or through its broker.

A view yields items that can be written as JSON. Those that the dashboard asks for have a bounded size,
and decode a bounded number of episodes and steps, however long the run is.
"""

import contextlib
import json
import math
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from itertools import takewhile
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
_MAX_SIDE_BY_SIDE = 16
_MAX_REWARD_PARTS = 10
_TASK_WINDOW = 100_000
_TASK_CHARACTERS = 300
# These are the largest part of a line of metrics, and no curve is drawn from them.
_NOT_DRAWN = ("samplers", "waited_for", "counts", "troubles", "statuses")


def status(store: RunStore) -> Iterator[Item]:
    yield read_status(store)


def settings(store: RunStore) -> Iterator[Item]:
    """The run file as the broker last started with it, with its defaults filled in."""
    yield store.config() or {}


def curves(store: RunStore) -> Iterator[Item]:
    """The figures of evenly spaced steps up to the last, and likewise of the evaluations."""
    reports, published = store.reports, store.published()
    stride = math.ceil(published / _MAX_POINTS) or 1
    evaluated = _evenly_spaced([row["step"] for row in reports.evaluation_rewards()], _MAX_POINTS)
    yield {
        "stride": stride,
        "began": reports.began_at(),
        "steps": [_drawn(reports.step_metrics(n)) for n in reversed(range(published, 0, -stride))],
        "evaluations": [_drawn(reports.evaluation_metrics(step)) for step in evaluated],
    }


def _drawn(line: Item | None) -> Item:
    """What the curves need of a step's or an evaluation's line."""
    line = line or {}
    drawn = {key: value for key, value in line.items() if key not in _NOT_DRAWN}
    drawn["environments"] = {
        name: {"reward": figures["reward"]}
        for name, figures in line.get("environments", {}).items()
    }
    if "reward_parts" in line:
        drawn["reward_parts"] = dict(list(line["reward_parts"].items())[:_MAX_REWARD_PARTS])
    if "troubles" in line:
        drawn["troubles"] = {
            kind: sum(counts.values()) for kind, counts in line["troubles"].items()
        }
    return drawn


def _evenly_spaced(items: Sequence[Any], most: int) -> list[Any]:
    """The first and the last are among them."""
    if len(items) <= most:
        return list(items)
    return [items[round(place * (len(items) - 1) / (most - 1))] for place in range(most)]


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


def group(store: RunStore, id: Number) -> Iterator[Item]:
    """A group's episodes, best first. The messages that they all begin with are given once."""
    if not (rows := store.reports.summaries_of_group(id)):
        return
    shown: list[Item] = []
    prompts = []
    for row in _evenly_spaced(rows, _MAX_SIDE_BY_SIDE):
        task_json, body = contents_of(store, id, row["id"])
        conversation = conversation_of(body)
        messages = transcript(conversation)
        if conversation["replies"]:
            prompts.append(messages[: conversation["replies"][0]["message"] or 0])
        figures = store.reports.episode_figures(row["id"])
        shown.append(
            dict(
                row,
                transcript=messages,
                error=body.error,
                reward_parts=json.loads(figures["reward_parts"]),
                reply_advantages=json.loads(figures["reply_advantages"] or "null"),
                left_out=bool(figures["left_out"]),
            )
        )
    in_step = zip(*prompts, strict=False)
    shared = [each[0] for each in takewhile(lambda each: each.count(each[0]) == len(each), in_step)]
    for one in shown:
        if one["transcript"][: len(shared)] == shared:
            del one["transcript"][: len(shared)]
    yield {"size": len(rows), "task_json": task_json, "shared": shared, "episodes": shown}


def failing_tasks(store: RunStore) -> Iterator[Item]:
    """The tasks of which no episode has passed, by the rule of pass@k."""
    config = store.config() or {}
    rule = config.get("eval", {})
    passing, part = rule.get("pass_reward", 1.0), rule.get("pass_part")
    rows = store.reports.hardest_tasks(
        part=part,
        passing=passing - 1e-6,  # Parts such as 0.7 + 0.2 + 0.1 add up to a hair less than 1.
        window=_TASK_WINDOW,
        limit=_PAGE,
        # A demonstration is not graded, so it cannot fail.
        only_held_out=config.get("train", {}).get("algorithm") == "sft",
    )
    tasks = [
        {key: row[key] for key in ("environment", "last_group", "episodes", "errors", "best")}
        | {"reward": row["reward"], "split": "eval" if row["held_out"] else "train"}
        # One that is in the archive is fetched only when somebody opens its group.
        | {
            "text": store.task_json(row["last_group"])[:_TASK_CHARACTERS]
            if row["on_disk"]
            else None
        }
        for row in rows
        if row["never_passed"]
    ]
    yield {
        "pass_reward": passing,
        "pass_part": part,
        "window": _TASK_WINDOW if store.reports.summary(_TASK_WINDOW + 1) else None,
        "played": rows[0]["tasks"] if rows else 0,
        "failing": rows[0]["failing_tasks"] if rows else 0,
        "tasks": tasks,
    }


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
    view.__name__: view
    for view in (
        status,
        settings,
        curves,
        timeline,
        browse,
        episode,
        group,
        failing_tasks,
        episodes,
        trace,
    )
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
