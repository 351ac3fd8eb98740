"""Lays out a run's status for a terminal."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import zip_longest
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from tunix_common.telemetry.names import Cause, Gauge
from tunix_common.terminal import printable
from tunix_console.views.progress import describe_troubles

Figures = Mapping[str, Any]
_SHOWN_EPISODES = 8
_CAUSE_NAMES: dict[str, str] = {
    Cause.ENVIRONMENT: "environments",
    Cause.REWARD: "rewards",
    Cause.SAMPLER_QUEUE: "sampler's queue",
    Cause.WEIGHTS: "new weights",
    Cause.STALENESS: "staleness limit",
    Cause.COMPILE: "compiling",
    Cause.CHECKPOINT: "checkpoints",
    Cause.OTHER: "other work",
}
# The figures of a step's line that are shown: each one's label, key and format.
_LEARNING = [
    ("mean reward", "reward", ".3g"),
    ("its standard deviation", "reward_std", ".3g"),
    ("groups that teach", "groups_with_spread", "d"),
    ("entropy", "entropy", ".3g"),
    ("gradient norm", "grad_norm", ".3g"),
    ("tokens clipped", "clipped", ".1%"),
    ("replies cut off", "cut_off_replies", ".0%"),
    ("logprob gap to the sampler", "logprob_gap", ".1e"),
    ("routed unlike the sampler", "routes_overruled", ".1%"),
    ("busiest expert, over the mean", "expert_load", ".2f"),
    ("experts unused", "idle_experts", ".0%"),
    ("loss", "loss", ".3g"),
    ("critic's loss", "value_loss", ".3g"),
    ("KL from the teacher", "teacher_kl", ".3g"),
]
_SPEED = [
    ("seconds", "seconds", ".3g"),
    ("tokens sampled a second", "sampled_tokens_per_second", ".3g"),
    ("tokens trained a second", "trained_tokens_per_second", ".3g"),
    ("share of peak FLOPs (MFU)", "mfu", ".1%"),
    ("padding in the batches", "padding", ".0%"),
    ("gain from shared prefixes", "prefix_sharing", ".2f"),
    ("token sequences an episode", "segments_per_episode", ".3g"),
    ("steps started ahead", "depth", "d"),
]


def overview(status: Figures) -> RenderableType:
    parts: list[RenderableType] = [_headline(status), Text(printable(status["advice"]), "bold")]
    if status["reason"]:
        parts.append(Text(printable(status["reason"]), "red"))
    # The broker of an earlier release sends neither of these.
    if problem := status.get("archive_problem"):
        parts.append(Text(printable(problem), "yellow"))
    since = f"since step {status.get('troubles_since_step')}"
    if troubles := list(describe_troubles(status.get("troubles", {}), since)):
        parts.append(Text(printable("\n".join(troubles)), "yellow"))
    if status["recent"]:
        parts.append(_time_table(status["recent"]))
    if status["waiting_for"]:
        parts.append(_awaited_table(status))
    if line := status["last_step"]:
        parts.append(_step_table(line))
        if "environments" in line:
            parts += _environment_tables(line, status["mix"])
    if status["replicas"]:
        parts.append(_replica_table(status))
    return Group(*(piece for part in parts for piece in (part, Text())))


def number(value: float | None, form: str = ".3g") -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if form == ".3g" and abs(value) >= 1000 else format(value, form)


def text_table(title: str, columns: Iterable[str], rows: Iterable[Iterable[object]]) -> Table:
    table = Table(title=title, title_justify="left", title_style="bold", box=None, pad_edge=False)
    table.header_style = "dim"
    for column in columns:
        table.add_column(Text(printable(column)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    table.min_width = len(title)
    return table


def step_of(status: Figures) -> str:
    return str(status["published"]) + (f" of {status['steps']}" if status["steps"] else "")


def longest_waits(lane: Figures) -> Iterator[str]:
    """What a trainer or a sampler waited for, each with its share of the time, largest first."""
    for cause, seconds in sorted(lane["idle"].items(), key=lambda wait: -wait[1]):
        if (share := seconds / lane["seconds"]) >= 0.005:
            yield f"{_CAUSE_NAMES.get(cause, cause)} {share:.0%}"


def _headline(status: Figures) -> Text:
    text = f"{status['run']}: {status['state']}, step {step_of(status)}"
    if status["state"] == "running" and (scoring := status.get("scoring")):
        text += f", {scoring} {'group' if scoring == 1 else 'groups'} being scored"
    if last := status["last_evaluation"]:
        only_evaluates = status["steps"] == 0
        text += f"\nThe held-out reward is {_reward(last) if only_evaluates else _score(last)}."
        first, best = status.get("first_evaluation"), status.get("best_evaluation")
        if first and first["step"] != last["step"]:
            text += f" It was {_score(first)}."
        if best and best["reward"] != last["reward"] and best != first:
            text += f" Its best was {_score(best)}."
    return Text(printable(text))


def _score(evaluation: Figures) -> str:
    when = f"after step {evaluation['step']}" if evaluation["step"] else "before training"
    return f"{_reward(evaluation)} {when}"


def _reward(evaluation: Figures) -> str:
    return "unknown" if evaluation["reward"] is None else number(evaluation["reward"])


def _time_table(recent: Figures) -> Table:
    lanes = {"trainer": dict(recent, busy=recent["trainer_busy"])}
    lanes |= {f"sampler {name}": figures for name, figures in recent["samplers"].items()}
    rows = []
    for name, lane in lanes.items():
        duty = lane.get("duty_cycle")
        busy = f"{lane['busy']:.0%}" + ("" if duty is None else f" (its chips {duty:.0%})")
        rows.append([name, busy, ", ".join(longest_waits(lane)) or "-"])
    first, last = recent["first_step"], recent["last_step"]
    steps = f"steps {first} to {last}" if first < last else f"step {last}"
    title = f"Where the time went in {steps} ({recent['seconds']:.1f} s)"
    return text_table(title, ["", "busy", "idle, waiting for"], rows)


def _awaited_table(status: Figures) -> Table:
    episodes = sorted(status["waiting_for"], key=lambda episode: -episode["seconds"])
    title = (
        f"Step {status['open_step']} has {status['joined']} of {status['groups_per_step']} groups"
    )
    rows = (
        [
            e["environment"],
            e["group"],
            "all" if e["index"] is None else e["index"],
            f"{e['seconds']:.1f} s",
            f"{_activity(e)}, for {e['cause_seconds']:.1f} s",
        ]
        for e in episodes[:_SHOWN_EPISODES]
    )
    return text_table(
        f"{title}, and waits for", ["environment", "group", "episode", "age", "now in"], rows
    )


def _activity(episode: Figures) -> str:
    cause = _CAUSE_NAMES.get(episode["cause"], str(episode["cause"]))
    return f"{cause}: {episode['detail']}" if episode["detail"] else cause


def _step_table(line: Figures) -> Table:
    learning, speed = (
        [
            (label, number(line[key], form))
            for label, key, form in shown
            if line.get(key) is not None
        ]
        for shown in (_LEARNING, _SPEED)
    )
    rows = ([*left, *right] for left, right in zip_longest(learning, speed, fillvalue=("", "")))
    return text_table(f"Step {line['step']}", ["learning", "", "speed", ""], rows)


def _environment_tables(line: Figures, mix: Figures) -> Iterator[Table]:
    def pair(figures: Figures, key: str) -> str:
        return f"{number(figures['trained'][key])} ({number(figures['generated'][key])})"

    def both(mean: float | None, label: str, other: float | None) -> str:
        return "-" if mean is None else f"{number(mean)}, {label} {number(other)}"

    columns = {}
    for name, e in line["environments"].items():
        if name not in mix:
            continue
        ended = ", ".join(f"{count} {status}" for status, count in e["statuses"].items())
        columns[name] = {
            "episodes that ended": ended or "-",
            "groups not trained": f"{e['failed_groups']} failed, {e['filtered_groups']} filtered",
            "mean turns*": pair(e, "turns"),
            "mean tokens*": pair(e, "tokens"),
            "mean seconds*": pair(e, "seconds"),
            "95% end within": f"{number(e['latency']['p95'])} s",
            "staleness in steps": both(e["staleness_mean"], "at most", e["staleness_max"]),
        }
        if len(mix) > 1:  # Otherwise these repeat the step's own figures.
            columns[name] |= {
                "mean reward": both(e["reward"], "deviation", e["reward_std"]),
                "entropy": number(e.get("entropy")),
                "logprob gap": number(e.get("logprob_gap"), ".1e"),
                "share of all groups": f"{mix[name]['share']:.0%}, asked {mix[name]['weight']:.0%}",
            }
    names = list(columns)
    for start in range(0, len(names), 3):
        shown = names[start : start + 3]
        rows = ([label, *(columns[name][label] for name in shown)] for label in columns[shown[0]])
        table = text_table(f"Environments in step {line['step']}", ["", *shown], rows)
        if start + 3 >= len(names):
            table.caption = "* Of the trained episodes, and in brackets of all that ended."
            table.caption_justify, table.min_width = "left", len(table.caption)
        yield table


def _replica_table(status: Figures) -> Table:
    shown = {Gauge.VERSION: "weights of step {:.0f}"}
    # The last reports come from before the end, and would show work that has since been done.
    if status["state"] != "finished":
        shown |= {
            Gauge.OPEN_REQUESTS: "open requests: {:.0f}",
            Gauge.OPEN_EPISODES: "open episodes: {:.0f}",
            Gauge.RUNNING_GROUPS: "running groups: {:.0f}",
        }
    rows = []
    for replica in status["replicas"]:
        gauges = replica["gauges"]
        notes = [text.format(gauges[key]) for key, text in shown.items() if key in gauges]
        if Cause.COMPILE in replica["doing"]:
            notes.append("compiling")
        if abs(replica["clock_offset"]) >= 0.05:
            notes.append(f"its clock is off by {-replica['clock_offset']:+.2f} s")
        if replica["dropped_spans"]:
            notes.append(f"{replica['dropped_spans']} timings lost")
        if (silent := status["time"] - replica["seen"]) > 7:
            notes.append(f"silent for {silent:.0f} s")
        service = " ".join(filter(None, [replica["service"], replica["environment"]]))
        rows.append([service, replica["address"], f"{replica['cpu']:.0%}", ", ".join(notes)])
    title = "Services" if status["state"] == "running" else "Services, when they last reported"
    return text_table(title, ["service", "address", "CPU", ""], rows)
