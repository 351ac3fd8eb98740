"""The gap between the sampler's and the trainer's logprobs in bfloat16, with and without router replay.

The model is a small mixture with random weights. It has 8 layers, each of
which chooses 8 of 64 experts. It plays through the five services at a learning rate of 0, so sampler
and trainer have the same weights and differ only by rounding. The repeats are a run's steps.
"""

import tempfile
from pathlib import Path

from benchmarks.report import print_table, ratios, spread
from tests.support.families import FAMILIES
from tests.support.runs import read_lines, tunixctl, write_run_file
from tests.support.tiny import write_model

SIZES = {"num_hidden_layers": 8, "num_experts": 64, "num_experts_per_tok": 8, "vocab_size": 512}
LAYERS = {
    "qwen3_moe": {},
    "qwen3_5_moe": {"layer_types": None, "full_attention_interval": 4},
}


def steps_of(family: str, replay: bool) -> list[dict]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = write_model(
            folder / "model", scale=0.1, **FAMILIES[family] | SIZES | LAYERS[family]
        )
        # With an entropy bonus, groups whose rewards are equal are trained too.
        train = {
            "learning_rate": 0,
            "entropy_bonus": 0.01,
            "buckets": [512],
            "router_replay": replay,
        }
        run_file = write_run_file(
            folder,
            model,
            precision="bfloat16",
            rollout={"group_size": 4, "max_turn_tokens": 64, "max_episode_tokens": 512},
            pipeline={"groups_per_step": 4, "max_staleness": 0},
            sampler={"max_sequences": 16},
            train=train,
        )
        tunixctl("train", run_file)
        return read_lines(folder / "run/metrics.jsonl")


def row(family: str) -> list[str]:
    free, replayed = steps_of(family, replay=False), steps_of(family, replay=True)
    gaps = [[line["logprob_gap"] for line in steps] for steps in (free, replayed)]
    shares = ratios(gaps[1], gaps[0])
    overruled = [line["routes_overruled"] for line in replayed]
    return [family, *(spread(gap, ".4f") for gap in gaps), spread(shares), spread(overruled, ".1%")]


def main() -> None:
    header = ["Family", "Mean gap, own routes", "With replay", "Ratio", "Routes overruled"]
    print_table(header, map(row, LAYERS))
