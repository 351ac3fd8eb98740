"""Padding in the broker's micro-batches: long-tailed lengths, and the trainer as the bottleneck.

The first step is left out: it begins with an idle trainer, which is sent whatever there is.
"""

import asyncio
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.broker_peers import GROUP_SIZE, VOCABULARY, run_broker
from benchmarks.report import REPEATS, print_table, spread
from tests.support.episodes import make_episode, make_segment
from tests.support.runs import make_config
from tunix_common.protos.broker_pb2 import CollectRequest, Lease, MicroBatch, RowCosts, Submit
from tunix_common.rpc.arrays import unpack_ints

STEP_SIZE, STEPS = 256, 9
LONGEST, MEDIAN, PROMPT = 8192, 1000, 200
ROWS = (1, 4, 16)
ON_A_TPU = RowCosts(min_length=2800, tile=1024)


class Figures(NamedTuple):
    padding: float
    worst_step: float
    slots_per_distinct_token: float
    """Also counts the prompts that are computed again because a group is split over rows."""
    fullest_tiles: float
    """Attention's tiles in the fullest row of each micro-batch, summed over a step."""
    imbalance: float
    """That sum, over the same for the mean row."""


def lengths_of(seed: int, group: int, median: int) -> np.ndarray:
    """Lognormal with sigma 1, half of whose variance is the task's, and cut off at the limit."""
    noise = np.random.default_rng([seed, group]).normal(0, 0.5**0.5, 1 + GROUP_SIZE)
    return np.clip(median * np.exp(noise[0] + noise[1:]), PROMPT + 2, LONGEST).astype(int)


async def measure(
    rows: int, seed: int, median: int = MEDIAN, costs: RowCosts | None = None
) -> Figures:
    from tunix_trainer.attention.kernel import make_mask
    from tunix_trainer.learning.batches import bucket_ladder

    slots, used, fullest, mean = np.zeros((4, STEPS))

    def play(lease: Lease, index: int) -> CollectRequest:
        group = lease.hold.group
        tokens = np.full(lengths_of(seed, group, median)[index], VOCABULARY - 1 - index)
        tokens[:PROMPT] = 1 + group
        segment = make_segment(tokens, np.arange(len(tokens)) >= PROMPT, version=lease.version)
        episode = make_episode(group, index, index % 2, [segment])
        return CollectRequest(submit=Submit(lease=lease.hold.number, episode=episode))

    def train(batch: MicroBatch) -> None:
        tokens = unpack_ints(batch.tokens)
        slots[batch.step - 1] += len(tokens)
        used[batch.step - 1] += np.count_nonzero(tokens)  # No episode has the id 0.
        trees = (unpack_ints(x).reshape(rows, 1, -1) for x in (batch.subtree_end, batch.positions))
        tiles = [
            int(make_mask(*tree, None, ON_A_TPU.tile).needed.sum())
            for tree in zip(*trees, strict=True)
        ]
        fullest[batch.step - 1] += max(tiles)
        mean[batch.step - 1] += np.mean(tiles)

    with tempfile.TemporaryDirectory() as folder:
        config = make_config(Path(folder), folder, rollout={"max_episode_tokens": LONGEST})
    await run_broker(
        play, train, bucket_ladder(config, rows), step_size=STEP_SIZE, steps=STEPS, costs=costs
    )
    slots, used = slots[1:], used[1:]
    groups = range(STEP_SIZE // GROUP_SIZE, STEPS * STEP_SIZE // GROUP_SIZE)
    # An episode's last token is only a target, and takes no slot.
    distinct = sum(
        PROMPT + (lengths_of(seed, group, median) - PROMPT - 1).sum() for group in groups
    )
    return Figures(
        padding=1 - used.sum() / slots.sum(),
        worst_step=max(1 - used / slots),
        slots_per_distinct_token=slots.sum() / distinct,
        fullest_tiles=fullest[1:].mean(),
        imbalance=fullest[1:].sum() / mean[1:].sum(),
    )


def main() -> None:
    def line(rows: int, median: int = MEDIAN, costs: RowCosts | None = None) -> list[object]:
        repeats = [runner.run(measure(rows, seed, median, costs)) for seed in range(REPEATS)]
        styles = (".1%", ".1%", ".2f", ".0f", ".2f")
        columns = zip(zip(*repeats, strict=True), styles, strict=True)
        packed = "for a TPU" if costs else "for padding"
        return [rows, median, packed, *(spread(values, style) for values, style in columns)]

    print(
        f"Steps 2 to {STEPS}, of {STEP_SIZE} episodes, of at most {LONGEST:,} tokens, "
        "in the default buckets.\n"
    )
    with asyncio.Runner() as runner:
        header = ["Rows", "Median", "Packed", "Padding", "In the worst step"]
        header += ["Slots for each distinct token", "Fullest rows' tiles", "Over the mean"]
        wide = [(16, MEDIAN, ON_A_TPU), (16, 3100, None), (16, 3100, ON_A_TPU)]
        print_table(header, [*map(line, ROWS), *(line(*setting) for setting in wide)])
