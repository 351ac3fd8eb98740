"""A simulation of Qwen3-8B on a v6e-16 with four samplers, on the real services.

The model is tiny, and the trainer has four hosts. Device time, host copies, the network and swaps are
slowed to what `tunixctl plan` models for the real sizes: see `slice_delays`. So it shows whether the
services keep such a slice busy, if the model is right. It measures no TPU.

One episode here stands for eight, and so does one token. The repeats are thirds of one run after
its warm-up, so the last includes the final steps, in which the samplers have less to do.
"""

import json
import os
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean

import numpy as np

from benchmarks import slice_delays, slice_env
from benchmarks.report import REPEATS, print_table, spread
from benchmarks.slice_delays import CROWD, LENGTH
from tests.support.runs import read_lines, tunixctl, write_run_file
from tests.support.sizes import write_config
from tunix_common.models.config import read_model_config
from tunix_common.models.slices import find_slice
from tunix_trainer.planning.sizes import model_sizes

TRAINER_TPU, SAMPLER_TPU, HOSTS = "v6e-16", "v6e-4", 4
# As in examples/gke.
GROUPS, GROUP_SIZE, MAX_TOKENS, MAX_SEQUENCES = 64, 8, 8192, 256
STALL_SECONDS = 5
_CACHE_TOKENS = 2**18


@dataclass(frozen=True)
class Scenario:
    """Lengths are in the tiny model's tokens, without the three that the template adds to a message."""

    prompt: int
    reply: int
    observation: int
    turns: int
    warm_up: int
    """Steps that are left out: the first update is a full copy, and the depth is still settling."""
    steps: int
    slowdown: int
    """Real seconds for each modelled one. Twelve processes share two cores here, and at full speed
    those cores would be the limit, where a slice gives each process a host of its own."""
    max_staleness: int = 4
    samplers: int = 4


# About 150 tokens of its own after a prompt of 200, and 3,100 in all.
SHORT = Scenario(prompt=22, reply=6, observation=2, turns=2, warm_up=15, steps=45, slowdown=4)
LONG = Scenario(prompt=22, reply=24, observation=41, turns=6, warm_up=3, steps=12, slowdown=2)
# By the modelled rates, four samplers need longer for a step's long episodes than the trainer does.
LONG_WITH_SIX = replace(LONG, samplers=6, warm_up=6, steps=21)
# Every sampler takes every version, and nothing else holds it up.
SYNCHRONOUS = Scenario(
    prompt=22, reply=6, observation=2, turns=2, warm_up=2, steps=8, slowdown=2, max_staleness=0
)


@dataclass(frozen=True)
class Played:
    """The measured steps' lines of metrics.jsonl, and the events that the hooks wrote down."""

    lines: list[dict]
    trainer: list[dict]
    samplers: list[list[dict]]
    settings: dict

    def least_seconds(self, line: dict) -> float:
        """What the step would have computed for, had none of its micro-batches been too small."""
        tokens = line["trained_tokens"] * CROWD * LENGTH
        seconds = tokens * self.settings["token_seconds"] + self.settings["update_seconds"]
        return seconds * self.slowdown

    @property
    def slowdown(self) -> int:
        return self.settings["slowdown"]

    def windows(self) -> Iterator[list[dict]]:
        """Successive parts of the run, which stand in for repeats."""
        for places in np.array_split(range(len(self.lines)), REPEATS):
            yield [self.lines[place] for place in places]

    def time_of(self, kind: str, step: int) -> float:
        return next(e["time"] for e in self.trainer if (e["kind"], e["step"]) == (kind, step))


def modelled(folder: Path) -> dict:
    """The settings of `slice_delays` that come from `tunixctl plan`."""
    model = write_config(folder / "model", "Qwen3-8B")
    run_file = write_run_file(folder, model, rollout={"max_episode_tokens": MAX_TOKENS})
    plan = json.loads(tunixctl("plan", run_file, "--tpu", TRAINER_TPU, "--json").stdout)
    times = plan["modelled"]["best_overlap"]
    batches = plan["modelled"]["step_micro_batches"] * times["micro_batch_seconds"]
    print(f"The trainer is modelled at {times['mfu']:.0%} MFU.\n")
    return {
        "token_seconds": times["micro_batch_seconds"] / (plan["rows"] * plan["row_tokens"]),
        # However few its tokens, a micro-batch gathers every layer.
        "least_seconds": plan["modelled"]["parts_seconds"]["collectives"],
        "update_seconds": times["step_seconds"] - batches,
        "sizes": asdict(model_sizes(read_model_config(model))),
        "sampler_tpu": SAMPLER_TPU,
        "trainer_devices": find_slice(TRAINER_TPU).devices,
    }


def play(folder: Path, model: Path, scenario: Scenario, settings: dict) -> Played:
    shape = {name: getattr(scenario, name) for name in ("prompt", "observation", "turns")}
    longest = MAX_TOKENS // LENGTH // 2
    run_file = write_run_file(
        folder,
        model,
        tasks=1000,
        precision="bfloat16",
        environment={"class": f"{slice_env.__file__}:Shaped", "args": shape},
        rollout={"max_turn_tokens": scenario.reply, "max_episode_tokens": longest},
        pipeline={"groups_per_step": GROUPS // CROWD, "max_staleness": scenario.max_staleness},
        sampler={
            "replicas": scenario.samplers,
            "max_sequences": MAX_SEQUENCES // CROWD,
            "cache_tokens": _CACHE_TOKENS,
        },
        train={
            "steps": scenario.steps,
            "hosts": HOSTS,
            "learning_rate": 1e-6,
            "checkpoint_every": 1000,
        },
    )
    (events := folder / "events").mkdir()
    (folder / "sitecustomize.py").write_text(
        f"from {slice_delays.__name__} import plant\nplant()\n"
    )
    settings = settings | {
        "events": str(events),
        "slowdown": scenario.slowdown,
        "scale": settings["sizes"]["weights"] / model_sizes(read_model_config(model)).weights,
        "stalled_version": scenario.steps - 1 if scenario is LONG else None,
        "stall_seconds": STALL_SECONDS,
    }
    paths = [folder, Path(__file__).parents[1], *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    environment = {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        slice_delays.SETTINGS: json.dumps(settings),
    }
    tunixctl("train", run_file, env=os.environ | environment)
    return Played(
        read_lines(folder / "run/metrics.jsonl")[scenario.warm_up :],
        [event for path in events.glob("trainer-*") for event in read_lines(path)],
        [read_lines(path) for path in events.glob("sampler-*")],
        settings,
    )


def busy_row(name: str, played: Played) -> list[str]:
    computing, needed, lost, switches = [], [], [], []
    samplers = len(played.samplers)
    for lines in played.windows():
        seconds = sum(line["seconds"] for line in lines)
        computing.append(sum(line["trainer_busy"] * line["seconds"] for line in lines) / seconds)
        needed.append(sum(map(played.least_seconds, lines)) / seconds)
        end = lines[-1]["time"]
        events = [e for own in played.samplers for e in own if end - seconds < e["time"] <= end]
        swapping = played.slowdown * sum(e["seconds"] for e in events if e["kind"] == "lost")
        lost.append(swapping / samplers / seconds)
        switches.append(sum(e["kind"] == "switched" for e in events) / samplers / len(lines))
    step = fmean(line["trainer_busy"] * line["seconds"] for line in played.lines) / played.slowdown
    staleness = fmean(line["staleness_mean"] for line in played.lines)
    most = max(line["staleness_max"] for line in played.lines)
    shares = [spread(figures, ".0%") for figures in (computing, needed, lost)]
    return [name, f"{step:.1f} s", *shares, spread(switches), f"{staleness:.1f}, {most}"]


def latencies(played: Played) -> Iterator[float]:
    for line in played.lines[:-1]:
        switched = [
            e["time"]
            for own in played.samplers
            for e in own
            if e["kind"] == "switched" and e["version"] == line["step"]
        ]
        assert len(switched) == len(played.samplers)
        yield (max(switched) - played.time_of("applied", line["step"])) / played.slowdown


def main() -> None:
    from tests.support.tiny import write_model

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        settings = modelled(folder / "plan")
        model = write_model(folder / "model", all_bytes=True, max_position_embeddings=MAX_TOKENS)
        short, long, with_six, synchronous = (
            play(folder / str(number), model, scenario, settings)
            for number, scenario in enumerate([SHORT, LONG, LONG_WITH_SIX, SYNCHRONOUS])
        )
    print_table(
        [
            "Episodes",
            "A step computes for",
            "The trainer's time spent computing",
            "The same, without needless micro-batches",
            "A sampler's time lost to swaps",
            "Its swaps a step",
            "Staleness: mean, most",
        ],
        [
            busy_row("Short", short),
            busy_row("3,100 tokens", long),
            busy_row("The same, with six samplers", with_six),
        ],
    )
    gap = long.time_of("launched", LONG.steps) - long.time_of("applied", LONG.steps - 1)
    print(
        f"From a step to the last of four samplers: {spread(latencies(synchronous), '.1f')} s.\n"
        f"With {STALL_SECONDS} s of delay in the copy off the devices, the next micro-batch starts "
        f"after {1000 * gap:.0f} ms."
    )
