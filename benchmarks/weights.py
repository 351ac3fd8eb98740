"""Weight transfer for a model of over 1 GB in bfloat16. It needs 8 GB of memory."""

import asyncio
import contextlib
import itertools
import json
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import grpc
import numpy as np

from benchmarks.report import REPEATS, print_table, ratios, spread
from benchmarks.servers import cpu_seconds, service

MODEL = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 11,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "vocab_size": 8192,
}
TOKENS, SAMPLERS, LEARNING_RATE = 32, 8, 1e-6


def master_weights(name, shape):
    """Yields a parameter's float32 weights in parts along its first axis, the same at each call."""
    random = np.random.default_rng(list(name.encode()))
    for part in np.array_split(np.arange(shape[0]), min(shape[0], 16)):
        values = random.standard_normal((len(part), *shape[1:]), np.float32)
        yield slice(part[0], part[-1] + 1), 0.02 * values + ("norm" in name)


def train_one_step(model):
    """Returns snapshots from before and after an Adam step on one sequence's gradient.

    It computes as the trainer does, but holds the float32 weights and moments a part at a time.
    """
    import jax
    import jax.numpy as jnp
    import optax

    from tunix_common.models.decoder import Decoder, bind, shapes_of
    from tunix_common.models.tensors import transpose_layers
    from tunix_trainer.attention.backends import plain_attention

    decoder, adam = Decoder(model), optax.adam(LEARNING_RATE)
    tokens = np.random.default_rng(0).integers(model.vocabulary, size=(1, TOKENS))

    def loss(params):
        bound, positions = bind(decoder, params), jnp.arange(TOKENS)[None]
        attend = plain_attention(jnp.full_like(positions, TOKENS), positions, None)
        logits = bound.logits(bound(tokens, positions, attend, dtype=jnp.bfloat16, keep=()))
        return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:]).mean()

    @jax.jit
    def step(master, gradient):
        update, _ = adam.update(gradient.astype(jnp.float32), adam.init(master))
        return (master + update).astype(jnp.bfloat16)

    def build(make):
        params = {name: np.empty(s.shape, jnp.bfloat16) for name, s in shapes_of(decoder).items()}
        for name, array in params.items():
            for part, master in master_weights(name, array.shape):
                array[part] = make(name, part, master)
        return params

    def snapshot(params):
        return {name: jnp.asarray(array) for name, array in transpose_layers(params).items()}

    params = build(lambda name, part, master: master)
    gradient = jax.device_get(jax.jit(jax.grad(loss))(params))
    before, params = snapshot(params), None
    return before, snapshot(build(lambda name, part, master: step(master, gradient[name][part])))


def receive(config, address, manifest, keep, size):
    """Runs in a second process. Returns the seconds that one transfer took, and its CPU seconds."""
    from tunix_common.protos.weights_pb2 import PieceManifest
    from tunix_common.rpc.channels import connect
    from tunix_common.weights.transfer import Download

    async def timed():
        async with connect(config, address) as channel:
            await channel.channel_ready()
            # A virtual machine gives idle memory back to its host, and getting it again would take
            # longer than the transfer. So each stream finds memory that has just been in use.
            np.ones(3 * size // 2, np.uint8)
            start, cpu = time.perf_counter(), time.process_time()
            if manifest is None:
                kept = [part async for part in channel.unary_stream("/bare/Send")(b"") if keep]
            else:
                kept = Download(2, PieceManifest.FromString(manifest), None)
                await kept.fetch(channel, kept.missing)
            assert bool(kept) == keep
            return time.perf_counter() - start, time.process_time() - cpu

    return asyncio.run(timed())


def follow(config, version, manifest, kept=[None]):  # noqa: B006 - It lasts from call to call.
    """Runs in a second process. Returns the CPU seconds that it takes to have every tensor ready."""
    from tunix_common.protos.weights_pb2 import PieceManifest
    from tunix_common.rpc.channels import connect
    from tunix_common.weights.transfer import Download

    async def update():
        download = Download(version, PieceManifest.FromString(manifest), kept[0])
        async with connect(config, config.network.trainer) as channel:
            await download.fetch(channel, download.missing)
        assert download.is_in_full == (kept[0] is None)
        download.drop_base()
        kept[0] = download
        async for _ in download.tensors():
            pass

    cpu = time.process_time()
    asyncio.run(update())
    return time.process_time() - cpu


async def measure_rate(config, publisher):
    """The bare stream sends the same bytes with no protobuf, checksums or arrays."""

    arrays = publisher.share.server.versions[2].arrays.values()
    size = sum(array.nbytes for array in arrays)

    async def send(request, context):
        for array in arrays:
            data = array.reshape(-1).view(np.uint8)
            for start in range(0, len(data), 2**20):
                yield data[start : start + 2**20].tobytes()

    methods = {"Send": grpc.unary_stream_rpc_method_handler(send)}
    bare = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("bare", methods)])
    port = bare.add_insecure_port("127.0.0.1:0")
    await bare.start()
    manifest = publisher._announced.manifest.SerializeToString()
    sources = {
        "Full transfer": (config.network.trainer, manifest, True),
        "Bare gRPC stream, kept in memory": (f"127.0.0.1:{port}", None, True),
        "Bare gRPC stream, dropped on arrival": (f"127.0.0.1:{port}", None, False),
    }
    rates, used = ({name: [] for name in sources} for _ in range(2))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other:
        # The first round is a warm-up. The sources take turns, so that a change of load hits all.
        for repeat, (name, source) in itertools.product(range(1 + REPEATS), sources.items()):
            cpu = time.process_time()
            seconds, their_cpu = await asyncio.wrap_future(
                other.submit(receive, config, *source, size)
            )
            if repeat:
                rates[name].append(size / 1e6 / seconds)
                used[name].append(their_cpu + time.process_time() - cpu)
    await bare.stop(None)
    print_table(
        ["Stream", "MB/s", "CPU seconds", "A full transfer's share of its rate (target: 70%)"],
        (
            [
                name,
                spread(rates[name], ".0f"),
                spread(used[name]),
                spread(ratios(rates["Full transfer"], rates[name]), ".0%"),
            ]
            for name in sources
        ),
    )


@contextlib.asynccontextmanager
async def fleet(config, snapshots, count):
    """Yields a function that publishes a version to samplers that only hold their weights."""
    from tests.support.publishing import UniformEngine, network, publishing, sampling
    from tunix_common.weights.pieces import HeldPieces
    from tunix_trainer.weights.publisher import Offer

    add_array = HeldPieces.add_array

    def share_memory(held, checksum, array):
        """Once a piece has passed its checksum, the trainer's array stands in for it."""
        owned = (version.arrays for version in publisher.share.server.versions.values())
        add_array(held, checksum, next((a[checksum] for a in owned if checksum in a), array))

    class Forgetful(UniformEngine):
        async def update(self, version, tensors):
            async for _ in tensors:
                pass
            self.versions.append(version)

    config = config.model_copy(update={"network": config.network.model_copy(update=network(count))})
    engines = [Forgetful(config) for _ in range(count)]
    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(mock.patch.object(HeldPieces, "add_array", share_memory))
        publisher = await stack.enter_async_context(publishing(config))
        tasks = [
            await stack.enter_async_context(sampling(config, address, engine))
            for address, engine in zip(config.network.samplers, engines, strict=True)
        ]

        async def publish(version):
            """Returns the bytes that the trainer sent."""
            sent = publisher.share.server.sent_bytes
            publisher.offer(Offer(version, snapshots[version - 1], engines[0].logits, "bfloat16"))
            while not all(engine.versions[-1] == version for engine in engines):
                for ended in (await asyncio.wait(tasks, timeout=0.1))[0]:
                    ended.result()
            return publisher.share.server.sent_bytes - sent

        yield config, publisher, publish


async def measure_traffic(config, snapshots):
    async with fleet(config, snapshots, 1) as (own, publisher, publish):
        full, difference = await publish(1), await publish(2)
        await measure_rate(own, publisher)
    changed = sum(
        np.count_nonzero(np.asarray(old).view("u2") != np.asarray(snapshots[1][name]).view("u2"))
        for name, old in snapshots[0].items()
    )
    print_table(
        ["Full copy", "Weights changed", "Exact difference", "Times smaller (target: 10)"],
        [
            [
                f"{full / 1e6:.0f} MB",
                f"{2 * changed / full:.1%}",
                f"{difference / 1e6:.1f} MB",
                f"{full / difference:.0f}",
            ]
        ],
    )
    sent = []
    for _ in range(REPEATS):
        async with fleet(config, snapshots, SAMPLERS) as (_, _, publish):
            sent.append((await publish(1) / full, await publish(2) / difference))
    print_table(
        ["Sent", f"The trainer's bytes with {SAMPLERS} samplers, against one (target: 2 at most)"],
        zip(["In full", "As a difference"], map(spread, zip(*sent, strict=True)), strict=True),
    )


async def measure_pause(config, snapshots):
    """Times the gaps between the embedded engine's decode steps while it takes full copies."""
    from tests.support.publishing import UniformEngine, background, publishing
    from tunix_sampler.engines.base import Request
    from tunix_sampler.engines.embedded.engine import EmbeddedEngine
    from tunix_sampler.engines.embedded.runner import Runner
    from tunix_sampler.weights.follower import WeightFollower
    from tunix_trainer.weights.publisher import Offer

    steps, run = [], Runner.run

    def timed_run(*arguments):
        start, result = time.perf_counter(), run(*arguments)
        steps.append((start, time.perf_counter()))
        return result

    async def generate():
        while True:
            async for _ in engine.generate(Request(np.arange(4), TOKENS - 4, 1, frozenset(), 0)):
                pass

    sampler = config.sampler.model_copy(update={"differences": "never"})
    config = config.model_copy(update={"sampler": sampler})
    engine, logits = EmbeddedEngine(config), UniformEngine(config).logits
    await engine.start()
    follower = WeightFollower(config, engine, config.network.samplers[0])
    follower.joined.set()

    async def run_steps(count):
        target = len(steps) + count
        while len(steps) < target:
            await asyncio.sleep(0.01)

    updates, counts, gaps = [], [], []
    with mock.patch.object(Runner, "run", timed_run):
        async with (
            publishing(config) as publisher,
            background(engine.run()),
            background(generate()),
            background(follower.run()),
        ):
            await run_steps(2)
            for version in range(1, 1 + REPEATS):
                start, first = time.perf_counter(), len(steps)
                publisher.offer(Offer(version, snapshots[version % 2], logits, "bfloat16"))
                await follower.pacing.reach(version)
                updates.append(time.perf_counter() - start)
                counts.append(len(steps) - first)
                await run_steps(1)
                pairs = itertools.pairwise(steps[first - 1 :])
                gaps.append(max(later[0] - earlier[1] for earlier, later in pairs))
    print_table(
        ["An update (s)", "Decode steps during it", "Longest pause (s)", "Share of the update"],
        [
            [
                spread(updates, ".1f"),
                spread(counts, "d"),
                spread(gaps, ".3f"),
                spread(ratios(gaps, updates), ".1%"),
            ]
        ],
    )


async def measure_host_work(run_file, config, snapshots):
    """A real sampler with no requests, in a process of its own, so all its CPU time is the update's.

    Its device is the CPU too, so that includes the device's work. `follow` is the rest alone.
    """
    from tests.support.network import until
    from tests.support.publishing import UniformEngine, publishing
    from tunix_trainer.weights.publisher import Offer

    logits, size = UniformEngine(config).logits, sum(a.nbytes for a in snapshots[0].values())
    # The probe's logits are not this model's, so the join check is told to pass anything.
    run_file.write_text(
        run_file.read_text().replace("sampler:", "sampler:\n  join_tolerance: 1000")
    )
    costs, host_costs = [], []
    with (
        service("sampler", run_file, config.network.samplers[0]) as sampler,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other,
    ):
        async with publishing(config) as publisher:
            for version in range(3 + REPEATS):
                before = cpu_seconds(sampler)
                publisher.offer(Offer(version, snapshots[version % 2], logits, "bfloat16"))
                await until(lambda version=version: publisher.oldest_served == version)
                costs.append((cpu_seconds(sampler) - before) / (size / 1e9))
                manifest = publisher._announced.manifest.SerializeToString()
                seconds = await asyncio.wrap_future(other.submit(follow, config, version, manifest))
                host_costs.append(seconds / (size / 1e9))
            largest = max(map(np.size, publisher.share.server.versions[version].arrays.values()))
    print_table(
        [
            "A sampler's core-seconds a GB: a full copy",
            "A difference (target: 2)",
            "The same, up to the upload",
            "Largest piece",
        ],
        [
            [
                f"{costs[1]:.2f}",
                spread(costs[3:]),
                spread(host_costs[3:]),
                f"{2 * largest / 1e6:.0f} MB",
            ]
        ],
    )


def main() -> None:
    from safetensors.numpy import save_file

    from tests.support.publishing import network
    from tests.support.runs import make_config
    from tests.support.tensors import unstack
    from tests.support.tiny import write_model
    from tunix_common.models.config import read_model_config

    with tempfile.TemporaryDirectory() as scratch:
        folder = write_model(Path(scratch, "model"))
        keys = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(keys | MODEL))
        model = read_model_config(folder)
        config = make_config(
            Path(scratch),
            folder,
            precision="bfloat16",
            rollout={"max_episode_tokens": TOKENS},
            sampler={"max_sequences": 1},
            network=network(),
        )
        snapshots = train_one_step(model)
        asyncio.run(measure_traffic(config, snapshots))
        stored = {name: np.asarray(array) for name, array in snapshots[0].items()}
        save_file(unstack(stored, model), folder / "model.safetensors")
        asyncio.run(measure_pause(config, snapshots))
        asyncio.run(measure_host_work(Path(scratch, "run.yaml"), config, snapshots))
