"""Slow tools: episodes a second against an ideal scheduler, and how busy a trainer stays.

Every run of a repeat meets the same latencies, and is timed over the same steps. Each is stopped
while its pipeline is still full. The runs mostly wait, so several go side by side. The ideal is the
same admission rule on the same latencies, with nothing else taking time.
"""

import heapq
import itertools
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np
import psutil

from benchmarks import slow_tools_env
from benchmarks.report import REPEATS, print_table, ratios, spread
from benchmarks.slow_tools_env import SLOW_STEP_SECONDS, latencies
from benchmarks.versus import Steps, after_step, run_ours
from tests.support.runs import write_run_file
from tests.support.tiny import write_model
from tunix_broker.scheduling.admission import Admission

WARM_UP, STEPS, GROUPS, GROUP_SIZE = 5, 40, 4, 4
LAST = WARM_UP + STEPS
TURN_TOKENS, LEARNING_RATE = 8, 1e-4
ENVIRONMENT = f"{slow_tools_env.__file__}:SlowTools"


@dataclass(frozen=True)
class Run:
    name: str
    max_staleness: int
    stragglers: str = "wait"
    step_seconds: float = 0


SYNCHRONOUS = Run("Synchronous", 0)
WAIT = Run("Staleness 4, `wait`", 4)
ALLOW = Run("Staleness 4, `allow`", 4, "allow")
BUSY = Run("Staleness 8, depth 8, slow trainer", 8, step_seconds=SLOW_STEP_SECONDS)

Results = dict[Run, list[Steps]]


def ideal_seconds(run: Run, repeat: int) -> float:
    """How long the timed steps take if only the tools and `step_seconds` take time."""
    admission = Admission(GROUPS, run.max_staleness, run.max_staleness, run.stragglers == "wait")
    groups, now, trainer_free = itertools.count(), 0.0, 0.0
    ends: list[tuple[float, int]] = []
    published, a_step = [now], -1
    while admission.published < LAST:
        while admission.can_start:
            admission.start(group := next(groups))
            heapq.heappush(ends, (now + group_seconds(repeat, group), group))
        if admission.can_close(tasks_left=True):
            admission.close()
            trainer_free = max(trainer_free, now) + run.step_seconds
            heapq.heappush(ends, (trainer_free, a_step))
        elif admission.join_next() is None:
            now, ended = heapq.heappop(ends)
            if ended == a_step:
                admission.published += 1
                published.append(now)
            else:
                admission.finish(ended)
    return published[LAST] - published[WARM_UP]


def group_seconds(repeat: int, group: int) -> float:
    return max(sum(latencies(repeat, group, index)) for index in range(GROUP_SIZE))


def measure(folder: Path, model: Path, run: Run, repeat: int) -> Steps:
    pipeline = {"max_staleness": run.max_staleness, "stragglers": run.stragglers}
    train = {"steps": 2 * LAST, "learning_rate": LEARNING_RATE}
    if run.step_seconds:
        pipeline["depth"] = run.max_staleness
        train["schedule"] = f"{slow_tools_env.__file__}:slow_schedule"
    run_file = write_run_file(
        folder,
        model,
        environment={"name": "slow", "class": ENVIRONMENT, "args": {"repeat": repeat}},
        rollout={"group_size": GROUP_SIZE, "max_turn_tokens": TURN_TOKENS},
        pipeline={"groups_per_step": GROUPS, **pipeline},
        train=train,
        faults={"drain_timeout": 0},
    )
    return run_ours(folder, run_file, until=after_step(LAST)).between(WARM_UP + 1, LAST)


def measure_all(scratch: Path) -> Results:
    """The long runs, which mostly sleep, go side by side. The others take turns in three lanes."""
    model, repeats = write_model(scratch / "model"), range(REPEATS)
    long = [[(SYNCHRONOUS, repeat)] for repeat in repeats]
    short = [[(run, repeat) for repeat in repeats] for run in (WAIT, BUSY, ALLOW)]

    def follow(lane: list[tuple[Run, int]]) -> list[tuple[Run, Steps]]:
        return [
            (run, measure(Path(tempfile.mkdtemp(dir=scratch), "files"), model, run, repeat))
            for run, repeat in lane
        ]

    results: Results = {}
    with ThreadPoolExecutor(len(long + short)) as threads:
        first = threads.map(follow, long)
        # Their start-ups would weigh on a short run's timed steps.
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline and psutil.cpu_percent(3) > 75:
            pass
        later = threads.map(follow, short)
        for run, steps in itertools.chain(*first, *later):
            results.setdefault(run, []).append(steps)
    return results


def speeds(results: Results) -> Iterator[list[str]]:
    rates = {run: [steps.rate for steps in repeats] for run, repeats in results.items()}
    for run in (SYNCHRONOUS, WAIT, ALLOW):
        ideal = [STEPS * GROUPS * GROUP_SIZE / ideal_seconds(run, n) for n in range(REPEATS)]
        against = spread(ratios(rates[run], rates[SYNCHRONOUS]))
        share = spread(ratios(rates[run], ideal), ".0%")
        yield [run.name, spread(rates[run]), against, spread(ideal), share]


def details(run: Run, repeats: list[Steps]) -> list[str]:
    seconds = [[episode[2] for episode in steps.episodes] for steps in repeats]
    added = [
        [took - sum(latencies(repeat, group, index)) for group, index, took in steps.episodes]
        for repeat, steps in enumerate(repeats)
    ]
    return [
        run.name,
        spread(steps.reward for steps in repeats),
        spread((steps.busy for steps in repeats), ".0%"),
        spread((steps.staleness for steps in repeats), ".1f"),
        spread((max(steps.values("staleness_max")) for steps in repeats), ".0f"),
        spread((np.percentile(one, 99) for one in seconds), ".1f"),
        spread(np.percentile(one, 99) for one in added),
        spread(steps.cores for steps in repeats),
        spread((steps.growth("compiles") for steps in repeats), ".0f"),
    ]


def report_busy(repeats: list[Steps]) -> None:
    """Only the fixed part of a step counts, so overhead cannot pass for work."""
    work = STEPS * SLOW_STEP_SECONDS
    busy = [work / steps.growth("time") for steps in repeats]
    ideal, synchronous = (
        [work / ideal_seconds(run, repeat) for repeat in range(REPEATS)]
        for run in (BUSY, Run("", 0, step_seconds=SLOW_STEP_SECONDS))
    )
    points = (100 * (best - ours) for best, ours in zip(ideal, busy, strict=True))
    mean = fmean(group_seconds(n, group) for n in range(REPEATS) for group in range(LAST * GROUPS))
    print(f"A slow trainer's step takes {SLOW_STEP_SECONDS} s, and a mean group {mean:.1f} s.\n")
    shares = [spread(one, ".1%") for one in (busy, ideal, synchronous)]
    print_table(
        ["Run", "Busy", "Ideal", "Ideal when synchronous", "Points below the ideal", "Episodes/s"],
        [[BUSY.name, *shares, spread(points, ".1f"), spread(steps.rate for steps in repeats)]],
    )


def main() -> None:
    before = psutil.cpu_times()
    with tempfile.TemporaryDirectory() as scratch:
        results = measure_all(Path(scratch))
    after = psutil.cpu_times()
    load = 1 - (after.idle - before.idle) / (sum(after) - sum(before))
    print(f"Steps {WARM_UP + 1} to {LAST}. With start-ups, the machine was {load:.0%} busy.\n")
    header = ["Run", "Episodes/s", "Against synchronous", "Ideal", "Share of ideal"]
    print_table(header, speeds(results))
    report_busy(results[BUSY])
    header = ["Run", "Reward", "Trainer busy", "Staleness: mean", "most", "Episode p99, s"]
    print_table(
        [*header, "Beyond its tools, p99, s", "Cores", "Compiles"],
        itertools.starmap(details, results.items()),
    )
