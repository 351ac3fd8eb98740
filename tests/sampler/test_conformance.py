"""What every engine must do. Each runs in a real sampler process, which follows a real publisher."""

import asyncio
import contextlib
import os
import re
import signal
import subprocess
import sys
from dataclasses import dataclass, field

import grpc
import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
import pytest_asyncio
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.engines import engine_environment, engine_keys
from tests.support.families import FAMILIES, nest_as_published
from tests.support.publishing import network, publishing
from tests.support.runs import write_run_file
from tests.support.tiny import END, write_model
from tunix_common.config import load_run_file
from tunix_common.models.config import read_model_config
from tunix_common.models.decoder import Decoder, Operators, bind, shapes_of
from tunix_common.models.routes import RouteFormat
from tunix_common.models.tensors import StoredTensors, stack_param, transpose_layers
from tunix_common.protos.sampler_pb2 import GenerateRequest, GenerateResponse
from tunix_common.protos.sampler_pb2_grpc import SamplerServiceStub
from tunix_common.rpc.arrays import pack_ints, unpack_floats, unpack_ints
from tunix_common.rpc.channels import connect
from tunix_common.rpc.streams import Stream
from tunix_trainer.attention.backends import plain_attention
from tunix_trainer.weights.probe import LENGTHS
from tunix_trainer.weights.publisher import Offer

pytestmark = pytest.mark.asyncio(loop_scope="module")

LONGEST, VOCABULARY, TEMPERATURE = 512, 128, 0.7
# The largest gap for any one token. The two sets of weights differ by over 1 on average.
TOLERANCES = {"float32": 2e-3, "bfloat16": 0.35}


def family(name, architecture, **keys):
    # On a CPU, SGLang-Jax works with no other head size.
    return (
        FAMILIES[name] | {"architectures": [f"{architecture}ForCausalLM"], "head_dim": 128} | keys
    )


_GEMMA = {"num_hidden_layers": 2, "query_pre_attn_scalar": 128}
_DENSE_BETWEEN = {"num_hidden_layers": 3, "mlp_only_layers": [1]}
# vLLM takes only square states.
_HYBRID = {"head_dim": 32, "linear_value_head_dim": 16}
# Each is the model's keys, the precision, and how many devices share the model.
MODELS = {
    "llama": (
        family("llama", "Llama", attention_bias=False, mlp_bias=False),
        "float32",
        1,
    ),
    "qwen3": (family("qwen3", "Qwen3", tie_word_embeddings=True), "bfloat16", 1),
    "qwen2": (family("qwen2", "Qwen2", num_hidden_layers=2, num_key_value_heads=1), "float32", 2),
    "gemma2": (family("gemma2", "Gemma2", **_GEMMA), "float32", 2),
    "gemma3": (family("gemma3", "Gemma3", sliding_window_pattern=2, **_GEMMA), "float32", 1),
    "qwen3_moe": (family("qwen3_moe", "Qwen3Moe", **_DENSE_BETWEEN), "float32", 2),
    "qwen3_5": (family("qwen3_5", "Qwen3_5", num_hidden_layers=3, **_HYBRID), "float32", 1),
    "qwen3_5_moe": (family("qwen3_5_moe", "Qwen3_5Moe", **_HYBRID), "float32", 2),
}
CASES = [
    pytest.param(
        (engine, name),
        id=f"{engine}-{name}",
        marks=[] if name in ("llama", "qwen3") else [pytest.mark.slow],
    )
    for engine in ("jax", "vllm", "sglang")
    for name in MODELS
    # The embedded engine does not repeat a key head to fill more devices, as the Qwen 2 case needs.
    if (engine, name) not in [("sglang", "gemma3"), ("jax", "qwen2")]
    and (engine != "sglang" or not name.startswith(("qwen3_moe", "qwen3_5")))
]
# These have room for 768 tokens, and so must preempt long replies.
SMALL_CACHES = [("vllm", "llama"), ("vllm", "qwen3_5_moe")]


@dataclass
class Reply:
    prompt: list
    temperature: float
    stream: Stream
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    versions: list = field(default_factory=list)
    routes: bytes = b""
    finish: int = 0

    async def read(self):
        response = await self.stream.receive()
        self.tokens += unpack_ints(response.tokens).tolist()
        self.logprobs += unpack_floats(response.logprobs).tolist()
        self.versions += unpack_ints(response.versions).tolist()
        self.routes += response.routes
        self.finish = response.finish
        return self

    async def read_all(self):
        while not self.finish:
            await self.read()
        self.stream.close()
        return self


class Rig:
    """Even versions have the model's own weights, and odd ones another model's."""

    def __init__(self, folders, precision, publisher, channel, process):
        self.version = -1
        self.process = process
        self._precision, self._publisher, self._channel = precision, publisher, channel
        model = read_model_config(folders[0])
        decoder, self.route_format = Decoder(model), RouteFormat.of(model)
        self._params = [
            {name: stack_param(name, tensors, model) for name in shapes_of(decoder)}
            for tensors in (StoredTensors(folder, model) for folder in folders)
        ]

        @jax.jit
        def forward(params, tokens):
            bound, positions = bind(decoder, params), jnp.arange(LONGEST)[None]
            ends = jnp.full_like(positions, LONGEST)
            attend = plain_attention(ends, positions, model.attention_cap)
            x, routes = bound.forward(tokens[None], positions, Operators(attend), dtype=precision)
            return bound.logits(x[0]), routes

        self._forward = lambda version, tokens: forward(
            self._params[version % 2], np.pad(tokens, (0, LONGEST - len(tokens)))
        )

    def logits(self, version, tokens):
        """The trainer's, after each token."""
        return np.asarray(self._forward(version, tokens)[0], np.float64)

    def publish(self):
        self.version += 1
        params = transpose_layers(self._params[self.version % 2])
        snapshot = {name: array.astype(self._precision) for name, array in params.items()}
        logits = self.logits(self.version, self._publisher.probe_tokens)[np.array(LENGTHS) - 1]
        self._publisher.offer(
            Offer(self.version, jax.device_put(snapshot), logits, self._precision)
        )

    async def ask(self, prompt, max_tokens, *, stops=(), temperature=TEMPERATURE, seed=0, **top):
        stream = Stream(SamplerServiceStub(self._channel).Generate())
        request = GenerateRequest(
            tokens=pack_ints(prompt),
            max_tokens=max_tokens,
            temperature=temperature,
            stop_tokens=stops,
            min_version=self.version,
            seed=seed,
            **top,
        )
        await stream.send(request)
        return Reply(list(prompt), temperature, stream)

    async def generate(self, *arguments, **named):
        return await (await self.ask(*arguments, **named)).read_all()

    def gaps(self, reply, versions):
        """How far each logprob is from the trainer's at these versions."""
        tokens = reply.prompt + reply.tokens
        logits = np.stack([self.logits(v, tokens) for v in (0, 1)]) / (reply.temperature or 1)
        table = logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
        sources = np.arange(len(reply.prompt), len(tokens)) - 1
        return np.abs(table[np.array(versions) % 2, sources, reply.tokens] - reply.logprobs)

    def check(self, reply):
        assert len(reply.tokens) == len(reply.logprobs) == len(reply.versions) > 0
        assert self.gaps(reply, reply.versions).max() < TOLERANCES[self._precision]

    def check_routes(self, reply, start):
        """Each position has the trainer's route, at the version that first passed over it."""
        tokens = reply.prompt + reply.tokens
        trainers = np.sort([self._forward(version, tokens)[1][0] for version in (0, 1)])
        versions = np.array(reply.versions[:1] * (len(reply.prompt) - 1) + reply.versions)
        expected = trainers[versions % 2, np.arange(len(versions))][start:]
        np.testing.assert_array_equal(self.route_format.unpack(reply.routes), expected)


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=CASES)
async def rig(request, tmp_path_factory):
    engine, name = request.param
    keys, precision, devices = MODELS[name]
    sampler = engine_keys(engine) | {"max_sequences": 3, "tensor_parallel": devices}
    if (engine, name) == ("vllm", "llama"):
        keys = keys | {"head_dim": 32}  # which vLLM pads
    if (engine, name) == ("vllm", "qwen2"):
        keys = keys | {"num_key_value_heads": devices}  # the fewest that it can load
        keys = keys | {"intermediate_size": 16384}  # so that only a part has room to be staged
    if (engine, name) == ("vllm", "qwen3_moe"):
        # Each device has whole experts. With Qwen3.5 it has a slice of every expert.
        sampler["options"] |= {"enable_expert_parallel": True}
    if (engine, name) == ("vllm", "qwen3_5_moe"):
        keys = keys | {"num_key_value_heads": 1}  # which vLLM repeats
    if (engine, name) in SMALL_CACHES:
        sampler["options"] |= {"block_size": 32, "num_gpu_blocks_override": 24}
    if engine == "vllm" and name.startswith("gemma"):
        precision = "bfloat16"  # the only one that it can load
    if engine != "jax" and name == "gemma2":
        # vLLM never applies this, and SGLang-Jax only in its TPU kernel.
        keys = keys | {"attn_logit_softcapping": None}
    folder = tmp_path_factory.mktemp(f"{engine}-{name}")
    models = [
        write_model(folder / str(seed), seed=seed, scale=0.12, vocab_size=VOCABULARY, **keys)
        for seed in (0, 1)
    ]
    if name == "qwen3_5_moe":
        nest_as_published(models[0])
    run_file = write_run_file(
        folder,
        models[0],
        precision=precision,
        rollout={"max_episode_tokens": LONGEST},
        sampler=sampler | {"cache_tokens": 4 * LONGEST},
        network=network(),
    )
    config, log = load_run_file(run_file), folder / "sampler.log"
    python = sampler.get("python", sys.executable)
    command = [python, "-P", "-m", "tunix_console", "serve", "sampler", run_file, "--tied"]
    flags = {"XLA_FLAGS": f"--xla_force_host_platform_device_count={devices}"}
    with (
        log.open("wb") as output,
        started(command, output, engine_environment() | flags) as process,
    ):
        async with (
            publishing(config) as publisher,
            connect(config, config.network.samplers[0]) as channel,
        ):
            rig = Rig(models, precision, publisher, channel, process)
            rig.engine, rig.model, rig.log = engine, name, log
            rig.publish()
            while not await is_ready(channel):
                assert process.poll() is None, log.read_text()[-5000:]
                await asyncio.sleep(0.2)
            yield rig


@contextlib.contextmanager
def started(command, output, environment):
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=output,
        env=environment,
        process_group=0,
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)


async def is_ready(channel):
    with contextlib.suppress(grpc.aio.AioRpcError):
        answer = await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        return answer.status == answer.SERVING
    return False


def prompt(length, seed=0):
    return np.random.default_rng(seed).integers(VOCABULARY, size=length).tolist()


async def test_logprobs_are_the_trainers_at_each_temperature(rig):
    temperatures = [TEMPERATURE, 1, 1.5, 0]
    replies = await asyncio.gather(
        *(rig.generate(prompt(9 + n, n), 12, temperature=t) for n, t in enumerate(temperatures))
    )
    for reply in replies:
        assert (len(reply.tokens), reply.finish) == (12, GenerateResponse.FINISH_LENGTH)
        rig.check(reply)


async def test_top_k_and_top_p_keep_only_the_likeliest_tokens(rig):
    async def ranks(**top):
        reply = await rig.generate(prompt(9), 40, temperature=2, **top)
        logits = rig.logits(rig.version, reply.prompt + reply.tokens)[8:48]
        return (logits > logits[np.arange(40), reply.tokens, None]).sum(-1)

    free, few, one = await asyncio.gather(ranks(), ranks(top_k=3), ranks(top_p=1e-3))
    # In bfloat16 the engine may rank close tokens otherwise.
    assert free.max() > 10 and few.max() <= 6 and one.max() <= 3
    assert 0.3 < few.mean() < 1.5 and one.mean() < 0.3


async def test_equal_prompts_get_different_replies(rig):
    replies = await asyncio.gather(*(rig.generate(prompt(9), 12, seed=n) for n in range(3)))
    assert len({tuple(reply.tokens) for reply in replies}) == 3


async def test_a_stop_token_ends_the_reply_and_is_part_of_it(rig):
    stops = [END, *range(20, 40)]
    reply = await rig.generate(prompt(9), 400, stops=stops, temperature=2)
    assert reply.finish == GenerateResponse.FINISH_STOP
    assert [token in stops for token in reply.tokens] == [False] * (len(reply.tokens) - 1) + [True]
    rig.check(reply)
    in_last_place = await rig.generate(prompt(9), 1, stops=range(VOCABULARY))
    assert in_last_place.finish == GenerateResponse.FINISH_STOP


async def test_a_cancelled_reply_gives_up_its_place(rig):
    # These fill the engine. If the last one ran on, a witness would be the first to make room.
    witnesses = [await rig.ask(prompt(9, n), 470, seed=n) for n in range(2)]
    ends = [asyncio.create_task(witness.read_all()) for witness in witnesses]
    cancelled = await (await rig.ask(prompt(9, 2), 500)).read()
    cancelled.stream.close()
    rig.check(await rig.generate(prompt(9, 3), 2))
    assert not any(end.done() for end in ends)
    for end, witness in zip(ends, witnesses, strict=True):
        end.cancel()
        witness.stream.close()


async def test_an_update_in_the_middle_of_a_reply(rig):
    old = rig.version
    reply = await (await rig.ask(prompt(12), LONGEST - 12)).read()
    rig.publish()
    await reply.read_all()
    assert len(reply.tokens) == LONGEST - 12
    assert reply.versions == sorted(reply.versions)
    assert set(reply.versions) == {old, old + 1}
    rig.check(reply)
    assert rig.gaps(reply, [old] * len(reply.tokens))[-20:].mean() > 0.5


async def test_no_prefix_is_stale_after_an_update(rig):
    # Long enough to fill whole pages of any engine's cache.
    for _ in range(2):
        rig.check(await rig.generate(prompt(300), 4))
    rig.publish()
    reply = await rig.generate(prompt(300), 4)
    assert set(reply.versions) == {rig.version}
    rig.check(reply)


async def test_routes_are_those_taken_in_a_cached_prefix_and_across_an_update(rig):
    if not rig.route_format:
        assert not (await rig.generate(prompt(9), 2, routes_from=0)).routes
        return
    assert not (await rig.generate(prompt(300, 5), 2)).routes
    for start in (0, 150, 300):
        rig.check_routes(await rig.generate(prompt(300, 5), 4, routes_from=start), start)
    replies = [await rig.ask(prompt(12, n), 300, seed=n, routes_from=n) for n in range(2)]
    await replies[0].read()
    rig.publish()
    for start, reply in enumerate(replies):
        rig.check_routes(await reply.read_all(), start)
        rig.check(reply)
    assert len(set(replies[0].versions)) == 2
    rig.check_routes(await rig.generate(prompt(300, 5), 4, routes_from=0), 0)


async def test_a_reply_that_is_preempted_goes_on_from_its_own_tokens(rig):
    if (rig.engine, rig.model) not in SMALL_CACHES:
        pytest.skip("its cache has room for every reply")
    replies = [await rig.ask(prompt(12, n), 400, seed=n, routes_from=0) for n in range(3)]
    for reply in await asyncio.gather(*(reply.read_all() for reply in replies)):
        rig.check(reply)
        if rig.route_format:
            rig.check_routes(reply, 0)


async def test_nothing_is_uploaded_in_a_pause_unless_it_has_no_room(rig):
    shares = re.findall(r"uploads (\d+)% of the model while", rig.log.read_text())
    if (rig.engine, rig.model) == ("vllm", "qwen2"):
        assert len(shares) == 1 and 0 < int(shares[0]) < 100
    else:
        assert not shares


async def test_the_sampler_ends_when_told_to_or_when_its_engine_dies(rig):
    """Must be the last."""
    if rig.engine == "vllm":
        for child in psutil.Process(rig.process.pid).children():
            child.kill()
    else:
        rig.process.terminate()
    assert await asyncio.to_thread(rig.process.wait) == (1 if rig.engine == "vllm" else 0)
