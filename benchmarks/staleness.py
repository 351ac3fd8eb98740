"""What asynchrony costs in learning, by staleness and by off-policy correction.

The tiny model learns to repeat a letter, behind a slow tool. Each run starts as many steps ahead as its
bound allows, so its data is as stale as it may be. Draws `docs/staleness.png`.
"""

import itertools
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np

from benchmarks.report import REPEATS, print_table, spread
from tests.support.runs import read_lines, tunixctl, write_run_file
from tests.support.tiny import write_model

STEPS, HELD_OUT = 80, 256
# With fewer groups or a higher rate, some seeds lose a letter for good, which hides any other effect.
GROUPS, RATE = 8, 1e-3
STALENESS = (0, 1, 4, 8)
LOSSES = ("clip", "truncate", "dppo")
SIDE_BY_SIDE = 4
WINDOW, GOAL = 5, 0.9
ROOT = Path(__file__).parents[1]
PLOT = ROOT / "docs/staleness.png"


class Curve(NamedTuple):
    rewards: np.ndarray  # [steps], each the mean of the last WINDOW
    seconds: np.ndarray  # [steps], since the first step
    staleness: float
    held_out: float

    @property
    def steps_to_goal(self) -> float:
        return min(np.flatnonzero(self.rewards >= GOAL) + 1, default=np.inf)

    @property
    def seconds_to_goal(self) -> float:
        return min(self.seconds[self.rewards >= GOAL], default=np.inf)


def learn(scratch: Path, loss: str, staleness: int, seed: int) -> Curve:
    folder = scratch / f"{loss}-{staleness}-{seed}"
    run_file = write_run_file(
        folder,
        write_model(folder / "model", seed=seed),
        seed=seed,
        eval_tasks=HELD_OUT,
        environment={"class": "benchmarks.staleness_env:SlowEcho"},
        pipeline={"groups_per_step": GROUPS, "max_staleness": staleness, "depth": staleness},
        train={"steps": STEPS, "loss": loss, "learning_rate": RATE, "buckets": [128]},
    )
    tunixctl("train", run_file, env=os.environ | {"PYTHONPATH": str(ROOT)})
    metrics = read_lines(folder / "run/metrics.jsonl")
    rewards = [line["reward"] for line in metrics]
    return Curve(
        np.array([fmean(rewards[max(end - WINDOW, 0) : end]) for end in range(1, STEPS + 1)]),
        np.array([line["time"] - metrics[0]["time"] for line in metrics]),
        fmean(line["staleness_mean"] for line in metrics),
        read_lines(folder / "run/evals.jsonl")[-1]["reward"],
    )


def draw(curves: dict[tuple[str, int], list[Curve]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 6), layout="constrained")
    columns = figure.subplots(2, len(LOSSES), sharex="row", sharey=True).T
    for loss, (by_step, by_clock) in zip(LOSSES, columns, strict=True):
        for staleness in STALENESS:
            seeds = curves[loss if staleness else LOSSES[0], staleness]
            rewards = np.array([curve.rewards for curve in seeds])
            clock = np.mean([curve.seconds for curve in seeds], axis=0)
            for axes, x in (by_step, np.arange(1, STEPS + 1)), (by_clock, clock):
                axes.plot(x, rewards.mean(0), label=f"staleness {staleness}")
                axes.fill_between(x, rewards.min(0), rewards.max(0), alpha=0.15)
        by_step.set(title=f"loss: {loss}", xlabel="step")
        by_clock.set(xlabel="seconds")
    for axes in columns[0]:
        axes.set(ylabel="reward")
    columns[0][0].legend()
    figure.savefig(PLOT, dpi=90)


def main() -> None:
    # At staleness 0 every ratio is 1, and the three corrections have one gradient.
    settings = [(LOSSES[0], 0), *itertools.product(LOSSES, STALENESS[1:])]
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(SIDE_BY_SIDE) as threads:
        # Seed by seed, so that every setting meets about the same load from the others.
        futures = {
            (setting, seed): threads.submit(learn, Path(scratch), *setting, seed)
            for seed in range(REPEATS)
            for setting in settings
        }
        curves = {one: [futures[one, seed].result() for seed in range(REPEATS)] for one in settings}
    print_table(
        ["`loss`", "Bound", "Mean staleness", "Held-out reward", f"Steps to {GOAL}", "Seconds"],
        (
            [
                f"`{loss}`" if staleness else "any",
                staleness,
                f"{fmean(curve.staleness for curve in seeds):.1f}",
                spread(curve.held_out for curve in seeds),
                spread((curve.steps_to_goal for curve in seeds), ".0f"),
                spread((curve.seconds_to_goal for curve in seeds), ".0f"),
            ]
            for (loss, staleness), seeds in curves.items()
        ),
    )
    draw(curves)
