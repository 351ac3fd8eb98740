"""SmolLM2-135M in float32: tree rows against plain packing, and FLOP/s against XLA's multiply.

The episodes are those of the quickstart's run, which is trained first if it is not there. The layouts
are compared on all 32 episodes of its first step, which share the least, and on what each step really
trained. FLOP/s are from the former. Only the work that a token needs is counted (see `Model`): no
padding, nothing that is computed twice, and a shared token once. The multiply is timed before and
after each figure, and the faster counts.
"""

import asyncio
import contextlib
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

from benchmarks.report import REPEATS, print_table, ratios, spread
from tests.support.runs import tunixctl
from tunix_broker.store.run_store import RunStore
from tunix_broker.training.packing import (
    TrainingSegment,
    build_micro_batch,
    choose_layout,
    segments_of,
    write_columns,
)
from tunix_common.algorithms.registry import algorithm_of
from tunix_common.config import RunConfig, load_run_file
from tunix_common.models.config import read_model_config
from tunix_common.models.hub import model_folder
from tunix_common.protos.broker_pb2 import Bucket, MicroBatch
from tunix_common.rpc.arrays import pack_ints, unpack_ints
from tunix_console.local.processes import service_environment
from tunix_sampler.engines.base import Request

RUN_FILE = Path(__file__).parent.parent / "examples/calculator/run.yaml"
BATCH, REPLY_TOKENS = 32, 40


class Model:
    """Counts forward FLOPs, at two for each multiply and add. Training takes three times as many."""

    def __init__(self, config: RunConfig) -> None:
        self.folder = model_folder(config.model, weights=True)
        self.config = read_model_config(self.folder)

    def flops(self, positions: np.ndarray, predictions: int) -> int:
        """The layers' matrices at each token, attention over its ancestors, and the head."""
        c = self.config
        matrices = c.width * (2 * (c.heads + c.kv_heads) * c.head_size + 3 * c.mlp_width)
        attention = 2 * c.heads * c.head_size * int(np.sum(positions + 1))
        head = predictions * c.width * c.vocabulary
        return 2 * (c.layers * (len(positions) * matrices + attention) + head)


class Timing(NamedTuple):
    seconds: float
    multiply: float
    """The multiply's FLOP/s at the time."""


class Trained(NamedTuple):
    batches: list[tuple[MicroBatch, int]]
    timing: Timing
    """Of the micro-batches alone."""
    seconds: float
    """With the optimizer's step."""
    norm: float

    @property
    def tokens(self) -> int:
        return sum(real for _, real in self.batches)


def multiply_rate() -> float:
    """The best of a few tries, in a square shape and in that of a row through the MLP."""
    import jax

    multiply, best = jax.jit(jax.numpy.matmul), 0.0
    for m, k, n in [(1024, 1024, 1024), (512, 576, 1536)]:
        a, b = (jax.device_put(np.ones(shape, np.float32)) for shape in [(m, k), (k, n)])
        for _ in range(3):
            start = time.perf_counter()
            for _ in range(5):
                multiply(a, b).block_until_ready()
            best = max(best, 5 * 2 * m * k * n / (time.perf_counter() - start))
    return best


def timed(work: Callable[[], float]) -> Timing:
    """`work` returns its own seconds."""
    before = multiply_rate()
    return Timing(work(), max(before, multiply_rate()))


def rates(name: str, flops: int, timings: list[Timing]) -> list[str]:
    own, multiply = [flops / t.seconds / 1e9 for t in timings], [t.multiply / 1e9 for t in timings]
    return [name, spread(own, ".0f"), spread(multiply, ".0f"), spread(ratios(own, multiply), ".0%")]


def step_of(
    config: RunConfig, step: int, *, equal_rewards: bool = False
) -> tuple[list[TrainingSegment], float]:
    """Its segments and its denominator. A run skips groups with `equal_rewards`."""
    algorithm, segments = algorithm_of(config.train), []
    with contextlib.closing(RunStore(config.run_dir)) as store:
        for outcome in (row for group in store.groups_in(step) for row in store.outcomes(group)):
            advantage = outcome["advantage"]
            if advantage or (equal_rewards and advantage == 0):
                segments += segments_of(store.episode(outcome["id"]), advantage, algorithm)
        return segments, store.denominator(step)


def tree_rows(
    segments: list[TrainingSegment], buckets: list[Bucket]
) -> Iterator[tuple[MicroBatch, int]]:
    """As the broker packs them. With each micro-batch comes its count of real tokens."""
    pending = {segment.key: segment for segment in segments}
    while pending:
        layout = choose_layout(list(pending.values()), buckets, final=True)
        yield build_micro_batch(1, layout, {k: pending.pop(k) for row in layout.rows for k in row})


def plain_rows(
    segments: list[TrainingSegment], buckets: list[Bucket]
) -> Iterator[tuple[MicroBatch, int]]:
    """End to end, by first fit from the longest, each row in the smallest bucket that holds it."""
    rows: list[list[TrainingSegment]] = []
    for segment in sorted(segments, key=lambda s: -len(s.tokens)):
        room = buckets[-1].length - len(segment.tokens)
        if row := next((r for r in rows if sum(len(s.tokens) for s in r) <= room), None):
            row.append(segment)
        else:
            rows.append([segment])
    for row in rows:
        lengths, counts = [len(s.tokens) for s in row], [len(s.targets) for s in row]
        ends = np.cumsum(lengths)
        bucket = next(bucket for bucket in buckets if bucket.length >= ends[-1])
        padding = np.arange(ends[-1], bucket.length)
        batch = MicroBatch(
            bucket=bucket,
            tokens=pack_ints(np.concatenate([*(s.tokens for s in row), 0 * padding])),
            positions=pack_ints(np.concatenate([*map(np.arange, lengths), 0 * padding])),
            subtree_end=pack_ints(np.append(np.repeat(ends, lengths), padding + 1)),
            sources=pack_ints(
                np.concatenate([s.sources for s in row]) + np.repeat(ends - lengths, counts)
            ),
            targets=pack_ints(np.concatenate([s.targets for s in row])),
            episodes=pack_ints(np.repeat(range(len(row)), counts)),
        )
        write_columns(batch, row)
        yield batch, int(ends[-1])


def compare_layouts(config: RunConfig, folder: Path) -> list[tuple[Trained, Trained]]:
    """Prints the table of layouts for this model. Returns the first step's pairs, plain and tree."""
    from tunix_common.models.tensors import StoredTensors
    from tunix_trainer.learning.learner import Learner

    model = read_model_config(folder)
    learner = Learner(config, model)
    learner.start_from(StoredTensors(folder, model))

    def train(batches: list[tuple[MicroBatch, int]], denominator: float) -> Trained:
        def accumulate() -> float:
            start = time.perf_counter()
            for batch, _ in batches:
                learner.accumulate(batch).wait()
            return time.perf_counter() - start

        timing, start = timed(accumulate), time.perf_counter()
        norm = learner.apply(denominator)["grad_norm"]
        return Trained(batches, timing, timing.seconds + time.perf_counter() - start, norm)

    def compare(segments: list[TrainingSegment], denominator: float) -> tuple[Trained, Trained]:
        plain, tree = (
            train(list(rows(segments, learner.buckets)), denominator)
            for rows in (plain_rows, tree_rows)
        )
        if not abs(tree.norm - plain.norm) < 1e-3 * plain.norm:
            raise SystemExit(f"The gradients' norms are {plain.norm} and {tree.norm}.")
        return plain, tree

    def describe(name: str, pairs: list[tuple[Trained, Trained]]) -> list[str]:
        tokens = [sum(run.tokens for run in runs) for runs in zip(*pairs, strict=True)]
        slow, fast = ([run.seconds for run in runs] for runs in zip(*pairs, strict=True))
        speeds = [f"{sum(slow) / sum(fast):.1f}", spread(ratios(slow, fast), ".1f")]
        return [name, str(len(pairs)), f"{tokens[0] / tokens[1]:.1f}", f"{sum(fast):.0f}", *speeds]

    first = step_of(config, 1, equal_rewards=True)
    warm_up = [min(first[0], key=lambda segment: len(segment.tokens))]
    holding = [bucket for bucket in learner.buckets if bucket.length >= len(warm_up[0].tokens)]
    train([next(tree_rows(warm_up, [bucket])) for bucket in holding], 1)
    repeats = [compare(*first) for _ in range(REPEATS)]
    steps = [step_of(config, step) for step in range(1, config.train.steps + 1)]
    whole_run = [compare(segments, denominator) for segments, denominator in steps if segments]
    print_table(
        ["Episodes", "Steps", "Fewer tokens", "Seconds in tree rows", "Speed", "By step"],
        [describe("All of the first step", repeats), describe("What the run trained", whole_run)],
    )
    return repeats


def measure_trainer(config: RunConfig) -> list[list[str]]:
    """Prints the table of layouts, and returns the trainer's rows of the table of FLOP/s."""
    model = Model(config)
    repeats = compare_layouts(config, model.folder)

    def flops(batch: MicroBatch, real: int) -> int:
        predictions = len(set(unpack_ints(batch.sources)))
        return 3 * model.flops(unpack_ints(batch.positions)[:real], predictions)

    return [
        rates(
            f"Trainer, {name}",
            sum(flops(*batch) for batch in runs[0].batches),
            [run.timing for run in runs],
        )
        for name, runs in zip(
            ["plain packing", "tree rows"], zip(*repeats, strict=True), strict=True
        )
    ]


def measure_sampler(config: RunConfig) -> list[list[str]]:
    """Each reply has a question of its own, so that no two share a step's work."""
    from tunix_sampler.engines.embedded.engine import EmbeddedEngine

    model, engine = Model(config), EmbeddedEngine(config)
    first = step_of(config, 1, equal_rewards=True)[0][0]
    prompts = [
        np.append(first.tokens[: first.sources[0]], np.int32(1000 + n)) for n in range(BATCH)
    ]

    async def generate(tokens: int) -> float:
        async def reply(seed: int, prompt: np.ndarray) -> None:
            async for _ in engine.generate(Request(prompt, tokens, 1.0, frozenset(), seed)):
                pass

        running, start = asyncio.create_task(engine.run()), time.perf_counter()
        await asyncio.gather(*map(reply, range(BATCH), prompts))
        running.cancel()
        return time.perf_counter() - start

    with asyncio.Runner() as runner:
        runner.run(engine.start())
        # This leaves the prompts in the cache, so that each timed step computes 32 tokens.
        runner.run(generate(1))
        timings = [timed(lambda: runner.run(generate(REPLY_TOKENS))) for _ in range(REPEATS)]
    positions = np.tile(len(prompts[0]) - 1 + np.arange(REPLY_TOKENS), BATCH)
    return [rates(f"Sampler, batch {BATCH}", model.flops(positions, len(positions)), timings)]


def as_a_service(measure: Callable[[RunConfig], object], config: RunConfig):
    """Calls it in a process of its own, with the environment that `tunixctl train` would give it."""
    with (
        mock.patch.dict(os.environ, service_environment()),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):
        return process.submit(measure, config).result()


def main() -> None:
    tunixctl("train", RUN_FILE)
    # The rate is 0, so that both layouts meet the same weights.
    config = load_run_file(RUN_FILE, ["train.learning_rate=0"])
    rows = as_a_service(measure_trainer, config) + as_a_service(measure_sampler, config)
    print_table(["Work", "GFLOP/s", "The multiply's", "Share"], rows)
