"""Lays out a run's status for a terminal."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from tunix_common.telemetry.names import Cause, Gauge
from tunix_common.terminal import printable
from tunix_console.views.progress import describe_troubles

Figures = Mapping[str, Any]
_SHOWN_EPISODES = 8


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
        parts.append(Text(printable(f"Step {line['step']}: " + ", ".join(_step_facts(line)))))
        if "environments" in line:
            parts += _environment_tables(line, status["mix"])
    if status["replicas"]:
        parts.append(_replica_table(status))
    return Group(*(piece for part in parts for piece in (part, Text())))


def _number(value: float | None, form: str = ".3g") -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if form == ".3g" and abs(value) >= 1000 else format(value, form)


def _table(title: str, columns: Iterable[str], rows: Iterable[Iterable[object]]) -> Table:
    table = Table(title=title, title_justify="left", title_style="bold", box=None, pad_edge=False)
    table.header_style = "dim"
    for column in columns:
        table.add_column(Text(printable(column)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    table.min_width = len(title)
    return table


def _headline(status: Figures) -> Text:
    of = f" of {status['steps']}" if status["steps"] else ""
    text = f"{status['run']}: {status['state']}, step {status['published']}{of}"
    if status["state"] == "running" and (scoring := status.get("scoring")):
        text += f", {scoring} {'group' if scoring == 1 else 'groups'} being scored"
    if score := status["last_evaluation"]:
        text += f", held-out reward {_number(score['reward'])} after step {score['step']}"
    return Text(printable(text))


def _time_table(recent: Figures) -> Table:
    lanes = {"trainer": dict(recent, busy=recent["trainer_busy"])}
    lanes |= {f"sampler {name}": figures for name, figures in recent["samplers"].items()}
    rows = []
    for name, lane in lanes.items():
        shares = sorted(((s / lane["seconds"], c) for c, s in lane["idle"].items()), reverse=True)
        idle = ", ".join(f"{cause} {share:.0%}" for share, cause in shares if share >= 0.005)
        duty = lane.get("duty_cycle")
        busy = f"{lane['busy']:.0%}" + ("" if duty is None else f" (duty cycle {duty:.0%})")
        rows.append([name, busy, idle or "-"])
    steps = f"steps {recent['first_step']} to {recent['last_step']}"
    return _table(f"Time in {steps} ({recent['seconds']:.1f} s)", ["", "busy", "waiting for"], rows)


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
    return _table(f"{title}, and waits for", ["environment", "group", "episode", "age", "in"], rows)


def _activity(episode: Figures) -> str:
    if episode["detail"]:
        return f"{episode['cause']}: {episode['detail']}"
    return str(episode["cause"])


def _step_facts(line: Figures) -> Iterator[str]:
    for text, key, form in [
        ("reward {}", "reward", ".3g"),
        ("spread {}", "reward_std", ".3g"),
        ("{} s", "seconds", ".3g"),
        ("{} tokens/s sampled", "sampled_tokens_per_second", ".3g"),
        ("{} trained", "trained_tokens_per_second", ".3g"),
        ("MFU {}", "mfu", ".1%"),
        ("depth {}", "depth", "d"),
        ("logprob gap {}", "logprob_gap", ".1e"),
        ("entropy {}", "entropy", ".3g"),
        ("KL from the teacher {}", "teacher_kl", ".3g"),
        ("replies cut off {}", "cut_off_replies", ".0%"),
        ("{} segments an episode", "segments_per_episode", ".3g"),
        ("padding {}", "padding", ".0%"),
        ("prefix sharing {}x", "prefix_sharing", ".3g"),
    ]:
        if line.get(key) is not None:
            yield text.format(_number(line[key], form))


def _environment_tables(line: Figures, mix: Figures) -> Iterator[Table]:
    def pair(figures: Figures, key: str) -> str:
        return " / ".join(_number(figures[kind][key]) for kind in ("trained", "generated"))

    columns = {
        name: {
            "reward, spread": f"{_number(e['reward'])}, {_number(e['reward_std'])}",
            "ended": ", ".join(f"{n} {status}" for status, n in e["statuses"].items()) or "-",
            "groups failed, filtered": f"{e['failed_groups']}, {e['filtered_groups']}",
            "latency p50, p95, p99": ", ".join(map(_number, e["latency"].values())) + " s",
            "staleness mean, most": f"{_number(e['staleness_mean'])}, {_number(e['staleness_max'])}",
            "entropy, logprob gap": f"{_number(e.get('entropy'))}, {_number(e.get('logprob_gap'))}",
            "turns trained / generated": pair(e, "turns"),
            "tokens trained / generated": pair(e, "tokens"),
            "seconds trained / generated": pair(e, "seconds"),
            "run's share / weight": f"{mix[name]['share']:.0%} / {mix[name]['weight']:.0%}",
        }
        for name, e in line["environments"].items()
        if name in mix
    }
    names = list(columns)
    for start in range(0, len(names), 3):
        shown = names[start : start + 3]
        rows = ([label, *(columns[name][label] for name in shown)] for label in columns[shown[0]])
        yield _table("Environments", ["", *shown], rows)


def _replica_table(status: Figures) -> Table:
    shown = (Gauge.VERSION, Gauge.OPEN_REQUESTS, Gauge.OPEN_EPISODES, Gauge.RUNNING_GROUPS)
    rows = []
    for replica in status["replicas"]:
        gauges = replica["gauges"]
        notes = [f"{key.replace('_', ' ')} {gauges[key]:.0f}" for key in shown if key in gauges]
        if Cause.COMPILE in replica["doing"]:
            notes.append("compiling")
        if abs(replica["clock_offset"]) >= 0.05:
            notes.append(f"clock {-replica['clock_offset']:+.2f} s")
        if replica["dropped_spans"]:
            notes.append(f"{replica['dropped_spans']} spans dropped")
        if (silent := status["time"] - replica["seen"]) > 7:
            notes.append(f"silent for {silent:.0f} s")
        service = " ".join(filter(None, [replica["service"], replica["environment"]]))
        rows.append([service, replica["address"], f"{replica['cpu']:.0%}", ", ".join(notes)])
    title = "Replicas" if status["state"] == "running" else "Replicas, when last heard"
    return _table(title, ["service", "address", "CPU", ""], rows)
