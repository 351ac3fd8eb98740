"""PPO without groups against GRPO with groups of 4: episodes a second, and the time to learn.

The tiny model learns to repeat a letter behind slow tools, with 16 episodes in a step, under `allow`.
Both run equally far ahead, which leaves PPO's tokens a little fresher, as none waits for a sibling.
The runs mostly wait, so a seed's two go side by side. More at once would fill two cores. Each is
stopped once its steps are timed and an evaluation has reached the goal.
"""

import math
import os
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import psutil

from benchmarks.report import REPEATS, print_table, ratios, spread
from benchmarks.versus import whole_lines
from tests.support.runs import TUNIXCTL, write_run_file
from tests.support.tiny import write_model

EPISODES, DEPTH = 16, 4
WARM_UP, LAST = 20, 120
"""The steps after the first of these, and up to the second, are timed."""
HELD_OUT, EVALUATE_EVERY, GOAL = 100, 10, 0.9
MOST_STEPS = 220
"""The time of a run that has not reached the goal by then is infinite."""
# With so few episodes in a step, the bonus keeps a seed from losing a letter for good.
TRAIN = {"learning_rate": 1e-3, "entropy_bonus": 0.02, "loss": "truncate", "buckets": [128]}
ROOT = Path(__file__).parents[1]


class Method(NamedTuple):
    name: str
    group_size: int
    train: dict[str, Any]


GROUPS = Method("GRPO, groups of 4", 4, {"algorithm": "grpo"})
ALONE = Method("PPO, no groups", 1, {"algorithm": "ppo", "critic_learning_rate": 1e-3})


class Result(NamedTuple):
    metrics: list[dict]
    evaluations: list[dict]

    @property
    def rate(self) -> float:
        seconds = self.metrics[LAST - 1]["time"] - self.metrics[WARM_UP - 1]["time"]
        return sum(line["episodes"] for line in self.metrics[WARM_UP:LAST]) / seconds

    @property
    def staleness(self) -> float:
        return fmean(line["staleness_mean"] for line in self.metrics[WARM_UP:LAST])

    @property
    def to_goal(self) -> tuple[float, float]:
        """Steps and seconds, from the end of the first evaluation to that of the first good one."""
        for line in self.evaluations:
            if line["reward"] >= GOAL:
                return line["step"], line["time"] - self.evaluations[0]["time"]
        return math.inf, math.inf


def read_result(run_dir: Path) -> Result:
    return Result(whole_lines(run_dir / "metrics.jsonl"), whole_lines(run_dir / "evals.jsonl"))


def write_run(folder: Path, method: Method, seed: int) -> Path:
    held_out = {"count": HELD_OUT, "held_out": True}
    return write_run_file(
        folder,
        write_model(folder / "model", seed=seed),
        seed=seed,
        environment={
            "class": "benchmarks.groups_env:SlowToolsEcho",
            "args": {"repeat": seed},
            "eval_tasks": {"generator": "tunix_common.workloads:seeds", "args": held_out},
        },
        rollout={"group_size": method.group_size},
        pipeline={
            "groups_per_step": EPISODES // method.group_size,
            "max_staleness": DEPTH,
            "depth": DEPTH,
            "stragglers": "allow",
        },
        eval={"every": EVALUATE_EVERY},
        train=TRAIN | method.train | {"steps": MOST_STEPS},
        faults={"drain_timeout": 0},
    )


def learn(run_file: Path) -> Result:
    run_dir, output = run_file.with_name("run"), run_file.with_name("output.txt")
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "services")])}
    command = [*TUNIXCTL, "train", str(run_file)]
    with (
        output.open("w") as file,
        subprocess.Popen(command, env=variables, stdout=file, stderr=file) as child,
    ):
        try:
            while (status := child.poll()) is None:
                so_far = read_result(run_dir)
                if len(so_far.metrics) >= LAST and so_far.to_goal[0] < math.inf:
                    return so_far
                time.sleep(3)
        finally:
            child.terminate()
    if status:
        raise RuntimeError(f"A run failed:\n{output.read_text()[-4000:]}")
    return read_result(run_dir)


def measure(scratch: Path, seed: int) -> list[Result]:
    run_files = [write_run(scratch / f"{m.group_size}-{seed}", m, seed) for m in (GROUPS, ALONE)]
    with ThreadPoolExecutor(len(run_files)) as threads:
        return list(threads.map(learn, run_files))


def row(method: Method, seeds: list[Result], against: list[Result]) -> list[str]:
    rates = [result.rate for result in seeds]
    return [
        method.name,
        spread(rates, ".1f"),
        spread(ratios(rates, [result.rate for result in against])),
        spread((result.staleness for result in seeds), ".2f"),
        spread((result.to_goal[0] for result in seeds), ".0f"),
        spread((result.to_goal[1] for result in seeds), ".0f"),
        spread(max(line["reward"] for line in result.evaluations) for result in seeds),
    ]


def main() -> None:
    psutil.cpu_percent()
    with tempfile.TemporaryDirectory() as scratch:
        pairs = [measure(Path(scratch), seed) for seed in range(REPEATS)]
    grouped, alone = map(list, zip(*pairs, strict=True))
    load = psutil.cpu_percent()
    print(f"Steps {WARM_UP + 1} to {LAST}. With start-ups, the machine was {load:.0f}% busy.\n")
    header = ["Run", "Episodes/s", "Against groups", "Mean staleness"]
    print_table(
        [*header, f"Steps to a held-out {GOAL}", "Seconds", "Best held-out reward"],
        [row(GROUPS, grouped, grouped), row(ALONE, alone, grouped)],
    )
