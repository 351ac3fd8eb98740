"""The tiny task behind slow tools, against Tunix: seconds to a held-out 0.9, each at its best setting.

The task is that of `groups`, with 16 episodes in a step. A repeat is a seed, which gives both the same
starting weights. The clock runs from the first training episode to the end of the first evaluation that
reaches the goal. At these depths a run takes one to two cores, so the runs take turns.

The settings had the best median times in a simulation of the learning under each system's rule, on other
seeds. It tried learning rates from 5e-4 to 2e-3, depths up to 16, and two group sizes. Tunix's GRPO has
no entropy bonus, and some seeds lose a letter for good. So it runs at two settings, and for each seed
the quicker one counts.
"""

import math
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.groups import GOAL, HELD_OUT, TRAIN
from benchmarks.report import REPEATS, print_table, ratios, spread
from benchmarks.versus import Steps, has_tunix, whole_lines
from benchmarks.versus_tiny import Ours, Setting, Task, Tunix, side_by_side

ECHO = Task("RecordedEcho", turn_tokens=1, most_turns=2, held_out=HELD_OUT)
MOST_STEPS = 200
"""The time of a run that has not reached the goal by then is infinite."""

TUNIX = [
    Tunix(
        name=f"Tunix, dropping past 16, groups of {size}",
        ahead=16,
        order="trajectory_completion",
        group_size=size,
        learning_rate=1e-3,
    )
    for size in (4, 2)
]
OURS = Ours(
    name="`allow`, depth 16, PPO",
    ahead=16,
    stragglers="allow",
    group_size=1,
    learning_rate=2e-3,
    train=TRAIN | {"algorithm": "ppo", "critic_learning_rate": 1e-3, "keep_best": False},
)


class Result(NamedTuple):
    seconds: float
    steps: float
    rate: float
    staleness: float
    cores: float
    best: float


def measure(setting: Setting, seed: int) -> Result:
    def run(folder: Path) -> tuple[Steps, list[dict]]:
        evals = folder / "run/evals.jsonl"

        def is_done(lines: list[dict], _: object) -> bool:
            return len(lines) >= MOST_STEPS or any(x["reward"] >= GOAL for x in whole_lines(evals))

        return setting.run(folder, ECHO, seed, is_done), whole_lines(evals)

    with tempfile.TemporaryDirectory() as scratch:
        began, [(steps, evaluations)] = side_by_side(Path(scratch), [run])
    never = {"time": math.inf, "step": math.inf}
    reached = next((line for line in evaluations if line["reward"] >= GOAL), never)
    best = max(line["reward"] for line in evaluations)
    seconds = reached["time"] - began
    return Result(seconds, reached["step"], steps.rate, steps.staleness, steps.cores, best)


def report(results: dict[Setting, list[Result]]) -> None:
    quickest = [min(results[one][seed].seconds for one in TUNIX) for seed in range(REPEATS)]

    def row(setting: Setting) -> list[str]:
        own = Result(*zip(*results[setting], strict=True))
        return [
            setting.name,
            spread(own.seconds, ".0f"),
            spread(ratios(own.seconds, quickest)),
            spread(own.steps, ".0f"),
            spread(own.rate, ".1f"),
            spread(own.staleness, ".1f"),
            spread(own.cores),
            spread(own.best),
        ]

    header = [
        "Run",
        f"Seconds to a held-out {GOAL}",
        "Over Tunix's quickest",
        "Steps",
        "Episodes/s",
    ]
    print_table([*header, "Mean staleness", "Cores", "Best held-out reward"], map(row, results))


def main() -> None:
    if not has_tunix():
        return
    results: dict[Setting, list[Result]] = {setting: [] for setting in [*TUNIX, OURS]}
    for seed in range(REPEATS):
        for setting, repeats in results.items():
            repeats.append(measure(setting, seed))
    report(results)
