"""Slow tools, against Tunix: episodes a second, under a hard bound on staleness and without one.

The workload is that of `slow_tools`. Every run of a repeat has the same model, meets the same
latencies, and is timed over the same steps. The runs mostly sleep, so several go side by side.

Speed can be bought with staleness, or by dropping slow groups, so both are reported beside it.
"""

import functools
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from benchmarks.report import REPEATS, print_table, ratios, spread
from benchmarks.slow_tools_env import latencies
from benchmarks.versus import Steps, after_step, has_tunix, whole_lines
from benchmarks.versus_env import RECORD
from benchmarks.versus_tiny import EPISODES, SLOW_TOOLS, Ours, Setting, Tunix, side_by_side

WARM_UP, LAST = 5, 45

TUNIX_WAITS = Tunix(name="Tunix, `prompt_arrival`, bound 4", ahead=4, order="prompt_arrival")
TUNIX_DROPS = Tunix(name="Tunix, dropping past 4", ahead=4, order="trajectory_completion")
# `dist_rl` has only GRPO, whose smallest group is 2.
TUNIX_PAIRS = replace(TUNIX_DROPS, name="Tunix, dropping past 4, groups of 2", group_size=2)
WAIT = Ours(name="`wait`, bound 4", ahead=4, stragglers="wait")
ALLOW = Ours(name="`allow`, depth 4", ahead=4, stragglers="allow")
PPO = replace(ALLOW, name="`allow`, depth 4, PPO", group_size=1, train={"algorithm": "ppo"})
FRESH_PPO = replace(PPO, name="`allow`, depth 2, PPO", ahead=2)

WAVES = [[TUNIX_WAITS, WAIT, TUNIX_DROPS, ALLOW], [TUNIX_PAIRS, FRESH_PPO], [PPO]]
"""The runs that go side by side. Each wave takes about one core."""
TABLES = [[TUNIX_WAITS, WAIT], [TUNIX_DROPS, ALLOW, PPO, FRESH_PPO], [TUNIX_PAIRS, PPO, FRESH_PPO]]
"""In each, the others are set against the first."""


class Result(NamedTuple):
    steps: Steps
    duration_ratio: float
    """The mean time in tools of the trained episodes, over that of all that ended meanwhile."""


Results = dict[tuple[Setting, int], Result]
"""By setting and repeat."""


def measure(setting: Setting, repeat: int, folder: Path) -> Result:
    steps = setting.run(folder, SLOW_TOOLS, repeat, after_step(LAST)).between(WARM_UP + 1, LAST)
    start, end = steps.lines[0]["time"], steps.lines[-1]["time"]
    ended = [
        sum(latencies(repeat, *line["episode"]))
        for line in whole_lines(folder / RECORD)
        if line["event"] == "ended" and start < line["time"] <= end
    ]
    trained = [sum(latencies(repeat, group, index)) for group, index, _ in steps.episodes]
    return Result(steps, fmean(trained) / fmean(ended))


def measure_wave(settings: Sequence[Setting], repeat: int) -> Results:
    with tempfile.TemporaryDirectory() as scratch:
        runs = [functools.partial(measure, setting, repeat) for setting in settings]
        _, results = side_by_side(Path(scratch), runs)
    cores = sum(result.steps.cores for result in results)
    print(f"{len(runs)} runs side by side took {cores:.2f} cores while timed.\n", flush=True)
    return {(setting, repeat): one for setting, one in zip(settings, results, strict=True)}


def rows(results: Results, settings: Sequence[Setting]) -> Iterator[list[str]]:
    against = [results[settings[0], repeat].steps.rate for repeat in range(REPEATS)]
    for setting in settings:
        own = [results[setting, repeat] for repeat in range(REPEATS)]
        runs = [result.steps for result in own]
        dropped = [sum(steps.values("filtered_groups")) * setting.group_size for steps in runs]
        yield [
            setting.name,
            spread((steps.rate for steps in runs), ".1f"),
            spread(ratios((steps.rate for steps in runs), against)),
            spread((steps.staleness for steps in runs), ".1f"),
            spread((max(steps.values("staleness_max")) for steps in runs), ".0f"),
            spread((n / (n + EPISODES * (LAST - WARM_UP)) for n in dropped), ".0%"),
            spread(result.duration_ratio for result in own),
            spread((fmean(steps.values("turn_tokens")) for steps in runs), ".1f"),
            spread(steps.cores for steps in runs),
        ]


def report(results: Results, settings: Sequence[Setting]) -> None:
    header = ["Run", "Episodes/s", "Against the first", "Staleness: mean", "most", "Dropped"]
    header += ["Trained episodes' duration over all", "Tokens a turn", "Cores"]
    print_table(header, rows(results, settings))


def main() -> None:
    if not has_tunix():
        return
    results: Results = {}
    for repeat in range(REPEATS):
        for wave in WAVES:
            results |= measure_wave(wave, repeat)
    for settings in TABLES:
        report(results, settings)
