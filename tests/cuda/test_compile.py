"""The train and decode steps go through XLA's GPU compiler, and do not run: `make test-cuda`."""

import importlib.util
import json
import subprocess
import sys

import pytest

from tests.support.runs import write_run_file
from tests.support.sizes import write_config

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not importlib.util.find_spec("jax_cuda12_plugin"),
        reason="needs JAX's CUDA plugin: see `make test-cuda`",
    ),
]


@pytest.mark.parametrize(
    ("name", "train", "tokens", "card", "count"),
    [
        ("Qwen3-8B", {}, 8192, "H100", 8),
        ("Qwen3-8B", {}, 32_768, "H100", 8),
        ("Qwen3-32B", {"lora": {}, "mesh": {"tensor": 2}}, 8192, "H100", 4),
        ("Gemma-2-2B", {"lora": {}}, 8192, "L4", 1),
        ("Qwen3-1.7B", {"lora": {}}, 4096, "T4", 1),
    ],
)
def test_what_remat_keeps_fits_the_card(tmp_path, name, train, tokens, card, count):
    model = write_config(tmp_path / "model", name)
    run_file = write_run_file(tmp_path, model, rollout={"max_episode_tokens": tokens}, train=train)
    command = [sys.executable, "-m", "tests.cuda.compile_step", run_file, card, str(count)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    print(name, tokens, card, result.stdout)
    figures = json.loads(result.stdout)
    assert 0 < figures["working_gib"] <= figures["free_gib"]
    # The estimate is near enough that the trainer compiles a bucket twice at most.
    assert len(figures["estimated"]) - len(figures["kept"]) <= 1


@pytest.mark.parametrize(
    ("name", "precision", "card", "count", "attention"),
    [
        ("Qwen3-8B", "auto", "H100", 1, "GpuAttention"),
        ("Qwen3-32B", "auto", "H100", 2, "GpuAttention"),
        ("Gemma-2-2B", "auto", "L4", 1, "GpuAttention"),
        ("Qwen3-1.7B", "float32", "L4", 1, "GpuAttention"),
        ("Qwen3-1.7B", "auto", "T4", 1, "PlainGpuAttention"),
    ],
)
def test_the_decode_step_compiles_and_copies_neither_cache_nor_head(
    tmp_path, name, precision, card, count, attention
):
    """With two layers, and a cache so large that a copy of one layer's would stand out."""
    run_file = write_run_file(
        tmp_path,
        write_config(tmp_path / "model", name, num_hidden_layers=2),
        precision=precision,
        rollout={"max_episode_tokens": 8192},
        sampler={"max_sequences": 256, "cache_tokens": 2**19},
    )
    command = [sys.executable, "-m", "tests.cuda.compile_decode", run_file, card, str(count)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    print(name, precision, card, result.stdout)
    figures = json.loads(result.stdout)
    assert figures["attention"] == attention
    for step in (figures["decode"], figures["prefill"]):
        assert step["working"] < figures["layer_cache"]
        if attention == "GpuAttention":
            # Only top-k and top-p loop, each over the 32 bits of a logit.
            assert step["loops"] == [32, 32]
