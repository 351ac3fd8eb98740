"""Runs this platform or Tunix, and times both in one way: from the end of a step to a later one's.

`PYTHON_WITH_TUNIX` names a Python that has google-tunix. It runs with no network but loopback.
"""

import contextlib
import json
import os
import subprocess
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import psutil

from tests.support.runs import TUNIXCTL
from tunix_broker.store.run_store import RunStore

ROOT = Path(__file__).parent.parent
_PATIENCE_SECONDS = 1200
"""A run that ends no step for this long has hung."""


@dataclass(frozen=True)
class Steps:
    """Lines of metrics. The first only marks when the clock starts."""

    lines: list[dict]
    peak_bytes: int
    """Resident, in all processes together, from their start to their end."""

    def between(self, first: int, last: int) -> "Steps":
        """Steps `first` to `last` of a whole run."""
        assert 2 <= first <= last <= len(self.lines)
        return replace(self, lines=self.lines[first - 2 : last])

    def each(self) -> list["Steps"]:
        return [replace(self, lines=list(pair)) for pair in pairwise(self.lines)]

    def values(self, name: str) -> list:
        return [line[name] for line in self.lines[1:]]

    def growth(self, name: str) -> float:
        return self.lines[-1][name] - self.lines[0][name]

    @property
    def rate(self) -> float:
        return sum(self.values("episodes")) / self.growth("time")

    @property
    def reward(self) -> float:
        return fmean(self.values("reward"))

    @property
    def busy(self) -> float:
        return fmean(self.values("trainer_busy"), [step.growth("time") for step in self.each()])

    @property
    def cores(self) -> float:
        return self.growth("cpu") / self.growth("time")

    @property
    def episodes(self) -> list[tuple[int, int, float]]:
        """Each one's group, index and seconds."""
        return [episode for step in self.values("seconds") for episode in step]


def why_no_tunix() -> str | None:
    if not os.environ.get("PYTHON_WITH_TUNIX"):
        return "PYTHON_WITH_TUNIX is not set"
    if subprocess.run([ROOT / "tests/support/offline.sh", "true"], check=False).returncode:
        return "this machine cannot make a network namespace"
    return None


def run_ours(folder: Path, run_file: Path, *overrides: str, stop_after: int | None = None) -> Steps:
    run_dir = folder / "run"
    command = [*TUNIXCTL, "train", run_file, f"run_dir={run_dir}", *overrides]
    steps = _watch(command, folder, run_dir / "metrics.jsonl", stop_after)
    with contextlib.closing(RunStore(run_dir)) as store:
        for line in steps.lines:
            rows = store.reports.trained_episodes(line["step"])
            line["seconds"] = [(row["group_id"], row["idx"], row["seconds"]) for row in rows]
            # By reward, as for Tunix. The run counts by advantage.
            rewards = Counter(group for group, _ in {(r["group_id"], r["reward"]) for r in rows})
            line["groups_with_spread"] = sum(count > 1 for count in rewards.values())
    return steps


def run_tunix(folder: Path, stop_after: int, **settings: object) -> Steps:
    """`settings` are those that drivers/tunix_grpo.py reads."""
    folder.mkdir(parents=True)
    (folder / "settings.json").write_text(json.dumps(settings))
    command = [
        ROOT / "tests/support/offline.sh",
        "env",
        f"PYTHONPATH={ROOT}",
        "JAX_PLATFORMS=cpu",
        f"JAX_COMPILATION_CACHE_DIR={Path.home() / '.cache/tunix-platform/xla-of-tunix'}",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0",
        "HF_HUB_OFFLINE=1",
        "WANDB_MODE=disabled",
        os.environ["PYTHON_WITH_TUNIX"],
        ROOT / "benchmarks/drivers/tunix_grpo.py",
        folder / "settings.json",
    ]
    return _watch(command, folder, folder / "metrics.jsonl", stop_after)


def _watch(command: Sequence, folder: Path, metrics: Path, stop_after: int | None) -> Steps:
    """Adds `cpu` to each line: the CPU seconds of all the processes when it appeared."""
    folder.mkdir(parents=True, exist_ok=True)
    output, lines, peak, heard = folder / "output.txt", [], 0, time.monotonic()
    with output.open("w") as file, psutil.Popen(command, stdout=file, stderr=file) as child:
        try:
            running, family = True, [child]
            while running and not (stop_after and len(lines) >= stop_after):
                time.sleep(0.25)
                running = child.poll() is None
                if not lines:
                    with contextlib.suppress(psutil.Error):
                        family = [child, *child.children(recursive=True)]
                resident, cpu = _usage(family)
                peak = max(peak, resident)
                text = metrics.read_text() if metrics.exists() else ""
                for line in text.split("\n")[len(lines) : -1]:
                    lines.append(json.loads(line) | {"cpu": cpu})
                    heard = time.monotonic()
                if time.monotonic() - heard > _PATIENCE_SECONDS:
                    raise RuntimeError(f"A run hung after {len(lines)} steps.")
        finally:
            if child.poll() is None:
                child.terminate()
    if len(lines) < stop_after if stop_after else child.returncode:
        raise RuntimeError(f"A run ended after {len(lines)} steps:\n{output.read_text()[-4000:]}")
    return Steps(lines, peak)


def _usage(processes: Sequence[psutil.Process]) -> tuple[int, float]:
    resident, cpu = 0, 0.0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            resident += process.memory_info().rss
            cpu += sum(process.cpu_times()[:2])
    return resident, cpu
