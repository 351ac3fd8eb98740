"""Seconds from `tunixctl train` to the calculator example's first step, cold and warm.

Cold has an empty compilation cache, and warm has the one that the cold run left. Both find the model
on disk. The evaluation before training is left out.
"""

import os
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.report import REPEATS, print_table, ratios, spread
from tests.support.runs import TUNIXCTL
from tunix_common.config import load_run_file
from tunix_common.models.hub import model_folder

RUN_FILE = Path(__file__).parent.parent / "examples/calculator/run.yaml"
EVENTS = {
    "Services launched": "Model: ",
    "Trainer ready": "trainer: ready",
    "Sampler ready": "sampler: ready",
    "First step applied": "step 1/",
}
"""Each one's name, and what `tunixctl` prints when it happens."""


def start(run_dir: Path, cache: Path) -> dict[str, float]:
    """The seconds until each event."""
    keys = [f"run_dir={run_dir}", "environments.calculator.eval_tasks=null"]
    began, seconds = time.monotonic(), {}
    with subprocess.Popen(
        [*TUNIXCTL, "train", RUN_FILE, *keys],
        env=os.environ | {"JAX_COMPILATION_CACHE_DIR": str(cache), "PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        text=True,
    ) as launcher:
        for line in launcher.stdout:
            seconds |= {name: time.monotonic() - began for name, s in EVENTS.items() if s in line}
            if len(seconds) == len(EVENTS):
                # Its services end with it, and write no checkpoint.
                launcher.kill()
                return seconds
    raise SystemExit("The run ended before its first step.")


def main() -> None:
    model_folder(load_run_file(RUN_FILE).model, weights=True)
    cold, warm = [], []
    for _ in range(REPEATS):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
            folder = Path(name)
            cold.append(start(folder / "cold", folder / "cache"))
            warm.append(start(folder / "warm", folder / "cache"))

    def row(event: str) -> list[str]:
        first, second = ([run[event] for run in runs] for runs in (cold, warm))
        return [event, spread(first, ".1f"), spread(second, ".1f"), spread(ratios(second, first))]

    print_table(["Seconds until", "Cold", "Warm", "Warm over cold"], map(row, EVENTS))
