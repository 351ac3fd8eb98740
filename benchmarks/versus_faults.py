"""A trainer, and then a rollout worker, killed in mid-run, against Tunix: what is lost, and how long.

Both train on slow tools under a hard bound of 4, with their default checkpoints: Tunix at every step,
and ours every 50. Each has two rollout workers, so that one can take over from the other. The repeats
are successive pairs of SIGKILLs in one run. `tunixctl train` restarts our services. Tunix leaves that to
Kubernetes, so its driver does it, at once. A restart keeps the cores busy, so the two runs take turns.
"""

import contextlib
import functools
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.report import REPEATS, print_table, ratios, spread
from benchmarks.versus import has_tunix, whole_lines
from benchmarks.versus_env import RECORD
from benchmarks.versus_tiny import EPISODES, SLOW_TOOLS, Ours, Setting, Tunix, side_by_side

ROLES = ("trainer", "rollout")
STEPS_BETWEEN = 6
"""One more than can be under way at a kill, so the last of them needs episodes begun after it."""
DELAY_SECONDS = 1
"""From a step's end to the kill, which so falls within the next one."""

TUNIX = Tunix(name="Tunix", ahead=4, order="prompt_arrival", rollout_workers=2, survives_kills=True)
OURS = Ours(name="Ours", ahead=4, stragglers="wait", rollout_workers=2)


class Kill(NamedTuple):
    role: str
    time: float
    step: int
    """The last that had ended."""


class Loss(NamedTuple):
    """What one kill cost."""

    role: str
    seconds_to_next_step: float
    seconds_to_recover: float
    """Until `STEPS_BETWEEN` more steps have ended."""
    finished_episodes: int
    """Played again, although they had ended."""
    running_episodes: int
    untrained_episodes: int
    """Missing from those steps, as their attempts failed."""


class Killer:
    """Kills each role in turn, `STEPS_BETWEEN` steps apart. It is the run's `Until`."""

    def __init__(self, metrics: Path, repeats: int) -> None:
        self._metrics = metrics
        self._roles = list(ROLES * repeats)
        self.kills: list[Kill] = []

    def __call__(self, lines: list[dict], launcher: psutil.Process) -> bool:
        due = STEPS_BETWEEN + (self.kills[-1].step if self.kills else 0)
        ends = [line["time"] for line in lines if line["step"] >= due]
        if not ends or time.time() < ends[0] + DELAY_SECONDS:
            return False
        if not self._roles:
            return True
        role = self._roles.pop(0)
        _find(launcher, role).kill()
        self.kills.append(Kill(role, time.time(), whole_lines(self._metrics)[-1]["step"]))
        return False


def _find(launcher: psutil.Process, role: str) -> psutil.Process:
    """In both systems, a process's role is one of its arguments."""
    for child in launcher.children():
        with contextlib.suppress(psutil.Error):
            if role in child.cmdline():
                return child
    raise RuntimeError(f"The run has no {role}.")


def loss_of(kill: Kill, lines: list[dict], record: list[dict]) -> Loss:
    # Tunix reports a step again if it has to repeat it, and the first report counts. A step that a
    # kill left unreported counts as ending with the next.
    later = [
        next(line for line in lines if line["step"] > kill.step + n) for n in range(STEPS_BETWEEN)
    ]
    events = defaultdict(list)
    for line in record:
        if line["time"] <= later[-1]["time"]:
            events[tuple(line["episode"])].append(line)
    lost = []
    for history in events.values():
        before = [line["event"] for line in history if line["time"] < kill.time]
        if before and any(line["event"] == "began" for line in history[len(before) :]):
            lost.append(before[-1])
    return Loss(
        kill.role,
        later[0]["time"] - kill.time,
        later[-1]["time"] - kill.time,
        lost.count("ended"),
        lost.count("began"),
        sum(EPISODES - line["episodes"] for line in later),
    )


def losses(setting: Setting, repeats: int, folder: Path) -> list[Loss]:
    killer = Killer(folder / "run/metrics.jsonl", repeats)
    steps = setting.run(folder, SLOW_TOOLS, 0, killer)
    return [loss_of(kill, steps.lines, whole_lines(folder / RECORD)) for kill in killer.kills]


def measure(setting: Setting, repeats: int = REPEATS) -> list[Loss]:
    with tempfile.TemporaryDirectory() as scratch:
        _, [result] = side_by_side(Path(scratch), [functools.partial(losses, setting, repeats)])
    return result


def report(results: dict[Setting, list[Loss]]) -> None:
    def row(role: str, setting: Setting) -> list[str]:
        own, tunix = (
            Loss(*zip(*(loss for loss in results[one] if loss.role == role), strict=True))
            for one in (setting, TUNIX)
        )
        return [
            role,
            setting.name,
            spread(own.finished_episodes, ".0f"),
            spread(own.running_episodes, ".0f"),
            spread(own.untrained_episodes, ".0f"),
            spread(own.seconds_to_next_step, ".1f"),
            spread(own.seconds_to_recover, ".1f"),
            spread(ratios(own.seconds_to_recover, tunix.seconds_to_recover)),
        ]

    header = ["Killed", "Run", "Played again: finished episodes", "running ones", "Never trained"]
    header += ["Seconds to the next step", f"To {STEPS_BETWEEN} more", "Over Tunix's"]
    print_table(header, (row(role, setting) for role in ROLES for setting in results))


def main() -> None:
    if has_tunix():
        report({setting: measure(setting) for setting in (TUNIX, OURS)})
