"""The embedded engine as a TPU or a GPU gets it. CPU devices stand in, and interpret the kernels."""

import asyncio
import os
import re
import subprocess
import sys
from collections import Counter

import jax
import numpy as np
import pytest

from tests.support.families import FAMILIES, tree_logits, write_family
from tests.support.kernels import interpreted, lowering_for_absent_devices, standing_in
from tests.support.naive import NaiveModel
from tests.support.runs import make_config
from tests.support.sizes import write_config
from tests.support.tiny import write_model
from tunix_common.models.compiles import compile_count
from tunix_common.models.config import read_model_config
from tunix_common.models.placement import Placement
from tunix_common.runtime.sharing import Turns
from tunix_sampler.engines.base import Request
from tunix_sampler.engines.embedded import engine as engine_module
from tunix_sampler.engines.embedded.attention.choice import attention_for
from tunix_sampler.engines.embedded.batch import Batcher
from tunix_sampler.engines.embedded.engine import EmbeddedEngine
from tunix_sampler.engines.embedded.programs import DecodePrograms
from tunix_sampler.engines.embedded.runner import WholeStepRunner, make_attention
from tunix_sampler.engines.updates import one_by_one

KERNEL_CALLS = {"v6e": "tpu_custom_call", "H100": "triton"}


def lowered_step(folder, accelerator, model_name, sequences, tokens, **keys):
    config = make_config(
        folder,
        write_config(folder / "model", model_name, **keys),
        precision="bfloat16",
        rollout={"max_episode_tokens": 8192},
        sampler={"max_sequences": sequences},
    )
    model = read_model_config(folder / "model")
    placement = standing_in(accelerator, config, model)
    attention = make_attention(config, model, attention_for(placement))
    with lowering_for_absent_devices():
        blank = WholeStepRunner.batcher(attention).blank(tokens)
        return DecodePrograms(placement, attention).lower_step(blank).as_text()


def operations(text):
    return Counter(re.findall(r"stablehlo\.\w+|call @", text))


def check_loops(text):
    """The only loops are those of top-k and top-p, which go over the 32 bits of a logit."""
    limits = re.findall(
        r"stablehlo\.while.*\s+cond {\s+\S+ = stablehlo.constant dense<(\d+)>", text
    )
    assert limits == ["32"] * text.count("stablehlo.while")


@pytest.mark.parametrize("accelerator", KERNEL_CALLS)
def test_the_lowered_decode_step_has_no_loop_over_sequences(tmp_path, accelerator):
    """This sees what XLA is given. The kernel's grid is inside its one call for each layer."""
    many, few = (lowered_step(tmp_path, accelerator, "Qwen3-8B", n, n) for n in (256, 64))
    check_loops(many)
    assert len(re.findall(rf"custom_call @\S*{KERNEL_CALLS[accelerator]}", many)) == 1
    assert many.count("call @_layer_with_cache") == 36
    # Nor is such a loop unrolled.
    assert operations(many) == operations(few)
    # Each layer's cache is updated in its own memory.
    (main,) = re.findall(r"func.func public @main.*", many)
    assert len(re.findall("tf.aliasing_output|jax.buffer_donor", main)) == 36


@pytest.mark.slow
@pytest.mark.parametrize("accelerator", KERNEL_CALLS)
@pytest.mark.parametrize("tokens", [64, 2048])
@pytest.mark.parametrize(
    ("name", "keys", "kinds_of_layer"),
    [
        ("Gemma-2-2B", {}, 2),
        ("Qwen3-32B", {}, 1),
        ("Qwen3-1.7B", {"head_dim": 64, "num_attention_heads": 9, "num_key_value_heads": 3}, 1),
        ("Qwen3-8B", {"num_attention_heads": 28, "num_key_value_heads": 4}, 1),
    ],
)
def test_every_shape_of_head_lowers_to_a_kernel(
    tmp_path, accelerator, tokens, name, keys, kinds_of_layer
):
    text = lowered_step(tmp_path, accelerator, name, 256, tokens, **keys)
    check_loops(text)
    assert 1 <= text.count(KERNEL_CALLS[accelerator] + "(") <= kinds_of_layer


@pytest.mark.slow
@pytest.mark.parametrize("accelerator", KERNEL_CALLS)
@pytest.mark.parametrize(
    ("name", "arrays"), [("Qwen3-30B-A3B", 48), ("Qwen3.5-35B-A3B", 10 + 2 * 30)]
)
def test_a_mixture_lowers_and_updates_its_cache_in_place(tmp_path, accelerator, name, arrays):
    text = lowered_step(tmp_path, accelerator, name, 64, 64)
    assert ("ragged_dot" in text) == (accelerator == "v6e")
    (main,) = re.findall(r"func.func public @main.*", text)
    assert len(re.findall("tf.aliasing_output|jax.buffer_donor", main)) == arrays


@pytest.mark.skipif(jax.device_count() == 1, reason="test_the_same_with_tensor_parallelism runs it")
@pytest.mark.parametrize("name", ["Qwen3-8B", "Qwen3.5-35B-A3B"])
def test_a_step_gathers_the_logits_and_no_weights(tmp_path, name):
    layers = {"num_hidden_layers": 2, "full_attention_interval": 2}
    folder = write_config(tmp_path / "model", name, **layers)
    config, model = make_config(tmp_path, folder), read_model_config(folder)
    placement = standing_in("T4", config, model)
    attention = make_attention(config, model, attention_for(placement))
    blank = WholeStepRunner.batcher(attention).blank(64)
    with interpreted():
        text = DecodePrograms(placement, attention).lower_step(blank).compile().as_text()
    assert re.findall(r"= f32\[(.*?)\]\S* all-gather\(", text) == [f"64,{model.vocabulary}"]


def cases():
    for accelerator in ("v6e", "H100", "T4"):
        for family in FAMILIES:
            is_quick = (accelerator, family) == ("H100", "gemma2")
            yield pytest.param(accelerator, family, marks=[] if is_quick else [pytest.mark.slow])


def engine_as_on(accelerator, config, monkeypatch, turns=None):
    monkeypatch.setattr(
        engine_module, "sampler_placement", lambda *given: standing_in(accelerator, *given[:2])
    )
    # Two sizes, where an accelerator has six, since the interpreter is slow to compile.
    two_sizes = staticmethod(lambda attention: Batcher(attention, 8, 16, one_shape=True))
    monkeypatch.setattr(WholeStepRunner, "batcher", two_sizes)
    return EmbeddedEngine(config, turns)


async def check_episodes(engine, model, count):
    """Plays episodes of two turns from three prompts, and compares with the trainer's logprobs."""

    async def two_turns(prompt, seed):
        tokens, logprobs = prompt, {}
        for _ in range(2):
            request = Request(np.array(tokens, np.int32), 6, 1.0, frozenset(), seed)
            (reply,) = [chunk async for chunk in engine.generate(request)]
            logprobs |= dict(enumerate(reply.logprobs, len(tokens)))
            tokens = [*tokens, *reply.tokens, 1, 2, 3]
        return tokens, logprobs

    running, compiles = asyncio.create_task(engine.run()), compile_count()
    prompts = [np.random.default_rng(n).integers(0, 11, n).tolist() for n in (3, 60, 90)]
    episodes = await asyncio.gather(*(two_turns(prompts[n % 3], n) for n in range(count)))
    running.cancel()
    await asyncio.wait([running])
    assert compile_count() == compiles
    all_logits = tree_logits(model, [np.array(tokens, np.int32) for tokens, _ in episodes])
    for (tokens, logprobs), logits in zip(episodes, all_logits, strict=True):
        table = logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
        expected = [table[position - 1, tokens[position]] for position in logprobs]
        np.testing.assert_allclose(list(logprobs.values()), expected, atol=1e-3)


@pytest.mark.parametrize(("accelerator", "family"), list(cases()))
async def test_one_program_a_step_gives_the_trainers_logprobs(
    tmp_path, monkeypatch, accelerator, family
):
    model = write_family(tmp_path / "model", family)
    config = make_config(tmp_path, model, sampler={"max_sequences": 8})
    engine = engine_as_on(accelerator, config, monkeypatch)
    with interpreted():
        await engine.start()
    await check_episodes(engine, model, 10)


@pytest.mark.slow
@pytest.mark.parametrize("shares_devices", [False, True])
async def test_the_one_program_serves_new_weights(tmp_path, monkeypatch, shares_devices):
    old, new = (write_model(tmp_path / str(n), seed=n, scale=0.2) for n in (0, 1))
    config = make_config(tmp_path, old, sampler={"max_sequences": 8})
    engine = engine_as_on("v6e", config, monkeypatch, Turns() if shares_devices else None)
    with interpreted():
        await engine.start()
    await check_episodes(engine, old, 3)
    tensors = NaiveModel(new).tensors
    if shares_devices:
        await engine.take(1, jax.device_put(tensors))
    else:
        await engine.update(1, one_by_one(tensors))
    await check_episodes(engine, new, 3)


@pytest.mark.slow
async def test_a_gpu_that_cannot_compile_the_kernel_attends_without_it(
    tmp_path, monkeypatch, caplog
):
    model = write_family(tmp_path / "model", "gemma2")
    config = make_config(tmp_path, model, sampler={"max_sequences": 8})
    # The kernel is not interpreted here, and a CPU refuses it.
    monkeypatch.setattr(Placement, "lower", lambda _, program, *given: program.lower(*given))
    engine = engine_as_on("H100", config, monkeypatch)
    await engine.start()
    assert "did not compile for this GPU" in caplog.text
    await check_episodes(engine, model, 3)


@pytest.mark.slow
@pytest.mark.skipif(jax.device_count() > 1, reason="this is the run that it starts")
def test_the_same_with_tensor_parallelism():
    chosen = "lowered or lowers or gathers or new_weights or (program and (gemma2 or qwen3_5_moe))"
    command = [sys.executable, "-m", "pytest", "-q", "-m", "", __file__, "-k", chosen]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout
