"""Gives both systems the tiny model behind slow tools, and runs several of them side by side."""

import fcntl
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

import psutil

from benchmarks.drivers.tunix_cluster import Job, Order
from benchmarks.versus import Steps, Until, run_ours, run_tunix, usage
from benchmarks.versus_env import RECORD
from tests.support.runs import write_run_file
from tests.support.tiny import write_model
from tunix_common.workloads import seeds

T = TypeVar("T")
EPISODES = 16
"""In a step."""
EVALUATE_EVERY = 10
IDLE_CORES = 0.4
"""Runs that take less than this between them have stopped loading and compiling."""


@dataclass(frozen=True)
class Task:
    environment: str
    """A class of `versus_env.py`."""
    turn_tokens: int
    most_turns: int
    held_out: int = 0


SLOW_TOOLS = Task("RecordedSlowTools", turn_tokens=8, most_turns=3)


@dataclass(frozen=True, kw_only=True)
class Setting:
    """One system at one setting. Both start `ahead` steps' episodes beyond those of the next step."""

    name: str
    ahead: int
    group_size: int = 4
    rollout_workers: int = 1
    learning_rate: float = 1e-6
    """By default so low that replies stay equally long on both sides."""

    def run(self, folder: Path, task: Task, repeat: int, until: Until) -> Steps:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Ours(Setting):
    stragglers: Literal["wait", "allow"]
    train: dict[str, Any] = field(default_factory=dict, hash=False)

    def run(self, folder: Path, task: Task, repeat: int, until: Until) -> Steps:
        environment = {
            "class": f"benchmarks.versus_env:{task.environment}",
            "args": {"repeat": repeat, "folder": str(folder)},
        }
        sections = {}
        if task.held_out:
            args = {"count": task.held_out, "held_out": True}
            environment["eval_tasks"] = {"generator": "tunix_common.workloads:seeds", "args": args}
            sections["eval"] = {"every": EVALUATE_EVERY}
        run_file = write_run_file(
            folder,
            write_model(folder / "model", seed=repeat),
            seed=repeat,
            environment=environment,
            rollout={
                "group_size": self.group_size,
                "max_turn_tokens": task.turn_tokens,
                "replicas": self.rollout_workers,
            },
            pipeline={
                "groups_per_step": EPISODES // self.group_size,
                "max_staleness": self.ahead,
                "depth": self.ahead,
                "stragglers": self.stragglers,
            },
            train=self.train | {"steps": 10**6, "learning_rate": self.learning_rate},
            faults={"drain_timeout": 0},
            **sections,
        )
        return run_ours(folder, run_file, until=until)


@dataclass(frozen=True, kw_only=True)
class Tunix(Setting):
    order: Order
    survives_kills: bool = False

    def run(self, folder: Path, task: Task, repeat: int, until: Until) -> Steps:
        # The tiny template opens with 5 tokens, and has 5 between one reply and the next.
        turn = task.turn_tokens + 5
        job = Job(
            model=str(write_model(folder / "model", seed=repeat)),
            environment=f"benchmarks.versus_env:{task.environment}",
            args={"repeat": repeat, "folder": str(folder)},
            tasks=[{"id": 0}],
            eval_tasks=list(seeds(task.held_out, held_out=True)),
            eval_every=EVALUATE_EVERY,
            turn_tokens=task.turn_tokens,
            prompt_lengths=[5, 5 + (task.most_turns - 1) * turn],
            response_length=task.most_turns * turn,
            group_size=self.group_size,
            groups_per_step=EPISODES // self.group_size,
            micro_batch=EPISODES,
            order=self.order,
            staleness=self.ahead,
            learning_rate=self.learning_rate,
            seed=repeat,
            rollout_nodes=self.rollout_workers,
            survives_kills=self.survives_kills,
        )
        return run_tunix(folder, job, until)


def side_by_side(scratch: Path, runs: Sequence[Callable[[Path], T]]) -> tuple[float, list[T]]:
    """Calls each of `runs` with a folder. Returns the time at which all began, and their results.

    Episodes are held back until every run is ready, so that no start-up weighs on another's steps.
    """
    folders = [scratch / str(place) for place in range(len(runs))]
    with ThreadPoolExecutor(len(runs)) as threads:
        with (scratch / "gate").open("w") as gate:
            fcntl.flock(gate, fcntl.LOCK_EX)
            futures = [threads.submit(run, at) for run, at in zip(runs, folders, strict=True)]
            for future, folder in zip(futures, folders, strict=True):
                while not (future.done() or (folder / RECORD).exists()):
                    time.sleep(0.25)
            _wait_until_idle()
        began = time.time()
        return began, [future.result() for future in futures]


def _wait_until_idle(seconds: float = 2, attempts: int = 60) -> None:
    """Ours resets its first environments while its trainer and sampler still compile."""
    family = psutil.Process().children(recursive=True)
    for _ in range(attempts):
        _, before = usage(family)
        time.sleep(seconds)
        _, after = usage(family)
        if after - before < IDLE_CORES * seconds:
            return
