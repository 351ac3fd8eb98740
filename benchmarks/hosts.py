"""What each of four trainer hosts holds in memory, in copies of the model. It needs 8 GB of memory.

The run is real, with nothing slowed down, and the model is large enough to stand out in a process's
memory. A copy is the model in bfloat16, as a sampler gets it.
"""

import os
import re
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from benchmarks import slice_env
from benchmarks.report import print_table
from tests.support.runs import TUNIXCTL, read_lines, write_run_file

HOSTS, STEPS = 4, 6
MODEL = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 6}


def watch(launcher: subprocess.Popen, metrics: Path) -> Counter[int]:
    """Each host's most resident bytes from the end of step 1, until the last step's checkpoint."""
    peaks: Counter[int] = Counter()
    while launcher.poll() is None:
        if metrics.exists() and 0 < len(read_lines(metrics)) < STEPS:
            for child in psutil.Process(launcher.pid).children():
                if found := re.search(r"--host-index (\d+)", " ".join(child.cmdline())):
                    peaks[int(found[1])] = max(peaks[int(found[1])], child.memory_info().rss)
        time.sleep(0.05)
    if launcher.returncode:
        raise SystemExit("The run has failed.")
    return peaks


def main() -> None:
    from tests.support.tiny import write_model

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model = write_model(folder / "model", scale=0.02, **MODEL)
        copy = (model / "model.safetensors").stat().st_size / 2
        shape = {"prompt": 2, "observation": 1, "turns": 1}
        run_file = write_run_file(
            folder,
            model,
            precision="bfloat16",
            environment={"class": f"{slice_env.__file__}:Shaped", "args": shape},
            rollout={"group_size": 2, "max_episode_tokens": 16},
            pipeline={"groups_per_step": 1, "max_staleness": 0},
            train={"steps": STEPS, "hosts": HOSTS, "learning_rate": 1e-6},
        )
        # Freed arrays go back to the system at once, so that resident memory is memory in use.
        environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": str(2**17)}
        with subprocess.Popen(
            [*TUNIXCTL, "train", run_file], stdout=subprocess.DEVNULL, env=environment
        ) as launcher:
            peaks = watch(launcher, folder / "run/metrics.jsonl")
    least = min(peaks.values())
    print(f"A copy is {copy / 1e6:.0f} MB.\n")
    print_table(
        ["Host", "Most resident MB", "Copies beyond the smallest host (target: under 0.5)"],
        (
            [host, f"{n / 1e6:.0f}", f"{(n - least) / copy:.2f}"]
            for host, n in sorted(peaks.items())
        ),
    )
