"""Compares several runs: how each is doing, and the settings in which they differ."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from tunix_common.config.changes import changed_settings
from tunix_common.errors import InputError
from tunix_common.terminal import printable
from tunix_console.views.overview import Figures, longest_waits, number, step_of, text_table
from tunix_console.views.sources import Source

_SECRET = re.compile(r"\.args\.(.*[._])?(api_?key|secret|password|token)$", re.IGNORECASE)
_UNWRAPPED_WIDTH = 16
"""A longer text is wrapped, if that lets more runs stand side by side."""


class Comparison:
    """Reads one run or several, again and again, for `tunixctl status` and the dashboard."""

    def __init__(self, sources: Sequence[Source]) -> None:
        """Refuses a source that cannot be read now."""
        self.sources = sources
        self.statuses = [source.status() for source in sources]
        self._settings: dict[int, Figures] = {}

    def refresh(self) -> None:
        self.statuses = [
            _latest(source, last) for source, last in zip(self.sources, self.statuses, strict=True)
        ]

    def report(self) -> dict[str, Any]:
        """What `tunixctl status --json` prints for several runs."""
        statuses = self.statuses
        names = [status["run"] for status in statuses]
        if len(set(names)) < len(names):
            names = _without_common_folder([str(Path(source.place)) for source in self.sources], "")
        for place, source in enumerate(self.sources):
            # A run that is resumed may have other settings.
            try:
                (self._settings[place],) = source.read("settings")
            except InputError:
                if place not in self._settings:
                    raise
        differences = differing_settings([self._settings[place] for place in range(len(names))])
        return {
            "runs": [status | {"run": name} for status, name in zip(statuses, names, strict=True)],
            "settings": {
                key: {names[place]: value for place, value in sorted(values.items())}
                for key, values in differences.items()
            },
        }


def _latest(source: Source, last: dict[str, Any]) -> dict[str, Any]:
    try:
        return source.status()
    except InputError as error:
        # The broker exits when its run ends, so it may simply have finished.
        return last | {"state": "unknown", "reason": str(error), "waiting_for": []}


def differing_settings(run_files: Sequence[Figures]) -> dict[str, dict[int, Any]]:
    """For each dotted key that differs, its value in each run that has it, by the run's place."""
    found: dict[str, dict[int, Any]] = {}
    for (left, one), (right, other) in itertools.combinations(enumerate(run_files), 2):
        for key, old, new in changed_settings(one, other):
            found.setdefault(key, {}).update({left: _hide(key, old), right: _hide(key, new)})
    found.pop("run_dir", None)
    return dict(sorted(found.items()))


def _hide(key: str, value: Any) -> Any:
    """An environment's arguments may hold a credential, which a shared screen should not show."""
    if isinstance(value, dict):
        return {name: _hide(f"{key}.{name}", inner) for name, inner in value.items()}
    return "(hidden)" if value and _SECRET.search(key) else value


def _without_common_folder(paths: Sequence[str], mark: str) -> list[str]:
    folders = zip(*(path.split("/")[:-1] for path in paths), strict=False)
    common = [names[0] for names in itertools.takewhile(lambda n: len(set(n)) == 1, folders)]
    if not any(common):
        return list(paths)
    return [mark + path.removeprefix("/".join(common) + "/") for path in paths]


def comparison_rows(report: Figures) -> dict[str, list[list[str]]]:
    """The rows of `results` and of `settings`. Each is a label, and a text for each run."""
    runs = report["runs"]
    columns = [dict(_results(status)) for status in runs]
    results = [[label, *(column[label] for column in columns)] for label in columns[0]]
    settings = []
    for key, values in report["settings"].items():
        texts = [_as_text(value) for value in values.values()]
        if all(text.startswith("/") for text in texts):
            texts = _without_common_folder(texts, ".../")
        by_run = dict(zip(values, texts, strict=True))
        settings.append([key, *(by_run.get(status["run"], "-") for status in runs)])
    return {"results": [row for row in results if set(row[1:]) != {"-"}], "settings": settings}


def _as_text(value: Any) -> str:
    if isinstance(value, dict):  # A whole section, most of whose keys are usually not set.
        value = {key: inner for key, inner in value.items() if inner not in (None, {}, [])}
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text or '""'


def _results(status: Figures) -> Iterator[tuple[str, str]]:
    def score(evaluation: Figures | None) -> str:
        if not evaluation or evaluation["reward"] is None:
            return "-"
        return f"{number(evaluation['reward'])} (step {evaluation['step']})"

    recent, line = status["recent"] or {}, status["last_step"] or {}
    steps = recent["last_step"] - recent["first_step"] + 1 if recent else 0
    yield "state", status["state"]
    yield "step", step_of(status)
    yield "held-out reward", score(status["last_evaluation"])
    yield "best held-out reward", score(status.get("best_evaluation"))
    yield "first held-out reward", score(status.get("first_evaluation"))
    yield "recent training reward", number((recent or line).get("reward"))
    yield "last step's loss", number(line.get("loss"))
    yield "last step's entropy", number(line.get("entropy"))
    yield "seconds a step", number(recent["seconds"] / steps if steps else None)
    yield "trainer busy", number((recent or line).get("trainer_busy"), ".0%")
    yield "samplers busy", number(recent.get("sampler_busy"), ".0%")
    yield "trainer waits most for", next(longest_waits(recent), "-") if recent else "-"


def side_by_side(report: Figures, width: int) -> RenderableType:
    """A column for each run. Those that do not fit in `width` go into further tables."""
    rows = comparison_rows(report)
    heading = "Settings that differ" if rows["settings"] else "Their settings are the same."
    names = ["", *(status["run"] for status in report["runs"])]
    blank = [""] * len(report["runs"])
    grid = [names, *rows["results"], ["", *blank], [heading, *blank], *rows["settings"]]
    labels, *columns = zip(*grid, strict=True)

    label_width = min(max(map(len, labels)), max(width // 3, len(heading)))

    blocks: list[list[tuple[str, ...]]] = []
    room = 0
    for column in columns:
        needed = min(max(map(len, column)), _UNWRAPPED_WIDTH) + 2
        if not blocks or needed > room:
            blocks.append([labels])
            room = width - label_width
        blocks[-1].append(column)
        room -= needed
    parts: list[RenderableType] = []
    for block in blocks:
        header, *body = zip(*block, strict=True)
        table = text_table("", header, body)
        table.columns[0].width = label_width
        parts += [table, Text()]
    for status in report["runs"]:
        if status["reason"]:
            parts.append(Text(printable(f"{status['run']}: {status['reason']}"), "red"))
    return Group(*parts)
