"""Runs this platform or Tunix, and times both in one way: from the end of a step to a later one's.

`PYTHON_WITH_TUNIX` names a Python that has google-tunix[experimental]. Tunix always runs with no network
but loopback.
"""

import contextlib
import json
import os
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import psutil

from benchmarks.drivers.tunix_cluster import Job
from tests.support.runs import TUNIXCTL
from tunix_broker.store.run_store import RunStore

ROOT = Path(__file__).parent.parent
_PATIENCE_SECONDS = 1200
"""A run that ends no step for this long has hung."""

Until = Callable[[list[dict], psutil.Process], bool]
"""Whether to stop a run, given its lines of metrics so far and its first process."""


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
    def staleness(self) -> float:
        return fmean(self.values("staleness_mean"))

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


def has_tunix() -> bool:
    """If not, it prints why."""
    if not os.environ.get("PYTHON_WITH_TUNIX"):
        reason = "PYTHON_WITH_TUNIX is not set"
    elif subprocess.run([ROOT / "tests/support/offline.sh", "true"], check=False).returncode:
        reason = "this machine cannot make a network namespace"
    else:
        return True
    print(f"Tunix is skipped: {reason}.\n")
    return False


def after_step(last: int) -> Until:
    return lambda lines, _: len(lines) >= last


def run_ours(folder: Path, run_file: Path, *overrides: str, until: Until | None = None) -> Steps:
    run_dir = folder / "run"
    command = [*TUNIXCTL, "train", run_file, f"run_dir={run_dir}", *overrides]
    steps = _watch(command, run_dir, folder / "output.txt", until)
    with contextlib.closing(RunStore(run_dir)) as store:
        for line in steps.lines:
            rows = store.reports.trained_episodes(line["step"])
            line["seconds"] = [(row["group_id"], row["idx"], row["seconds"]) for row in rows]
            line["turn_tokens"] = sum(r["sampled"] for r in rows) / sum(r["replies"] for r in rows)
    return steps


def run_tunix(folder: Path, job: Job, until: Until) -> Steps:
    run_dir = folder / "run"
    run_dir.mkdir(parents=True)
    (run_dir / "job.json").write_text(json.dumps(asdict(job)))
    python = [ROOT / "tests/support/offline.sh", os.environ["PYTHON_WITH_TUNIX"]]
    command = [*python, "-m", "benchmarks.drivers.tunix_cluster", run_dir]
    steps = _watch(command, run_dir, folder / "output.txt", until)
    # Its first step is on-policy, so a gap would mean that the driver has given it two models.
    assert steps.lines[0]["logprob_gap"] < 1e-3, steps.lines[0]
    return steps


def whole_lines(path: Path) -> list[dict]:
    """Reads a JSON Lines file that is still being written, or is yet to be."""
    text = path.read_text() if path.exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def _watch(command: Sequence, run_dir: Path, output: Path, until: Until | None) -> Steps:
    """Adds `cpu` to each line: the CPU seconds of all the processes when it appeared."""
    output.parent.mkdir(parents=True, exist_ok=True)
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "services")])}
    lines: list[dict] = []
    peak, heard, has_enough = 0, time.monotonic(), False
    with (
        output.open("w") as file,
        psutil.Popen(command, env=variables, stdout=file, stderr=file) as child,
    ):
        try:
            running, family = True, [child]
            while running and not has_enough:
                time.sleep(0.25)
                running = child.poll() is None
                if not lines:
                    with contextlib.suppress(psutil.Error):
                        family = [child, *child.children(recursive=True)]
                resident, cpu = usage(family)
                peak = max(peak, resident)
                metrics = run_dir / "metrics.jsonl"
                text = metrics.read_text() if metrics.exists() else ""
                for line in text.split("\n")[len(lines) : -1]:
                    lines.append(json.loads(line) | {"cpu": cpu})
                    heard = time.monotonic()
                if time.monotonic() - heard > _PATIENCE_SECONDS:
                    raise RuntimeError(f"A run hung after {len(lines)} steps.")
                has_enough = until is not None and until(lines, child)
        finally:
            if child.poll() is None:
                child.terminate()
    if not has_enough and (until or child.returncode):
        raise RuntimeError(f"A run ended after {len(lines)} steps:\n{output.read_text()[-4000:]}")
    return Steps(lines, peak)


def usage(processes: Sequence[psutil.Process]) -> tuple[int, float]:
    """Their resident bytes, and their CPU seconds so far."""
    resident, cpu = 0, 0.0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            resident += process.memory_info().rss
            cpu += sum(process.cpu_times()[:2])
    return resident, cpu
