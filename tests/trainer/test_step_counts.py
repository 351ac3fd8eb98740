"""Holds the train step to its counts on real slices. It needs no TPU and no libtpu.

The ceilings are today's counts, rounded up. Lower one when the step improves.
"""

import json
from pathlib import Path

import pytest

from tests.support.runs import tunixctl, write_run_file
from tests.support.sizes import SIZES, write_config

TOKENS = 8192
MIXTURE = Path(__file__).parents[2] / "examples/gke/mixture.yaml"


@pytest.mark.parametrize(
    ("name", "tpu", "tensor", "gigabytes", "teraflops", "calls", "steps", "mfu"),
    [
        ("Qwen3-8B", "v6e-16", 1, 43, 445, 2, 83_000, 0.37),
        ("Qwen3-32B", "v6e-64", 2, 130, 935, 2, 148_000, 0.42),
    ],
)
def test_a_micro_batch_costs_no_more_than_it_did(
    tmp_path, name, tpu, tensor, gigabytes, teraflops, calls, steps, mfu
):
    run_file = write_run_file(
        tmp_path,
        write_config(tmp_path / "model", name),
        rollout={"max_episode_tokens": TOKENS},
        train={"loss": "truncate", "mesh": {"tensor": tensor}},
    )
    report = json.loads(tunixctl("plan", run_file, "--tpu", tpu, "--json").stdout)
    counted, keys = report["counted"], SIZES[name]
    assert counted["left_out"] == []

    # The floors are what any such step must do, so a count that misses a part fails too. A chip
    # gathers its part of the weights for each pass, and scatters their gradient, at 2 bytes each.
    weights = (report["parameters"] - keys["vocab_size"] * keys["hidden_size"]) / tensor
    assert 0.85 * 3 * 2 * weights < counted["interconnect_bytes"] <= gigabytes * 1e9
    assert 0.99 * 6 * weights * TOKENS < counted["product_flops"] <= teraflops * 1e12
    assert 2 <= sum(counted["kernel_calls"].values()) / keys["num_hidden_layers"] <= calls
    assert 0 < counted["kernel_steps"] <= steps
    assert mfu <= report["modelled"]["best_overlap"]["mfu"] < 0.8


def test_a_long_rows_backward_calls_share_its_tiles(tmp_path):
    model = write_config(tmp_path / "model", "Qwen3-1.7B", num_hidden_layers=2)
    run_file = write_run_file(tmp_path, model, rollout={"max_episode_tokens": 4 * TOKENS})
    counted = json.loads(tunixctl("plan", run_file, "--tpu", "v6e-4", "--json").stdout)["counted"]
    assert counted["kernel_calls"] == {"tree_attention_forward": 2, "tree_attention_fused": 2 * 4}
    # Two layers, two passes, 16 heads, and the lower triangle of 32 blocks.
    assert counted["kernel_steps"] == 2 * 2 * 16 * (32 * 33 // 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "tokens", "context", "gigabytes", "teraflops", "seconds"),
    [("Qwen3-30B-A3B", 32_768, 4, 90, 202, 3.0), ("Qwen3.5-35B-A3B", 65_536, 8, 98, 188, 3.6)],
)
def test_a_mixture_with_long_rows_costs_no_more_than_it_did(
    tmp_path, name, tokens, context, gigabytes, teraflops, seconds
):
    model = write_config(tmp_path / "model", name)
    settings = f"model={model}", f"rollout.max_episode_tokens={tokens}"
    settings += (f"train.mesh.context={context}",)
    result = tunixctl("plan", MIXTURE, "--tpu", "v6e-64", "--json", *settings)
    # XLA says so if it can change an array's split only by gathering it on every device.
    assert "full rematerialization" not in result.stderr
    report, keys = json.loads(result.stdout), SIZES[name]
    counted = report["counted"]
    assert counted["left_out"] == []
    assert report["rows"] * report["row_tokens"] == 64 * TOKENS

    # A chip gathers a quarter of the experts, and its tokens are multiplied by 8 of them.
    expert = 3 * keys["hidden_size"] * keys["moe_intermediate_size"] * keys["num_hidden_layers"]
    gathered = expert * keys["num_experts"] / 4
    assert 0.9 * 3 * 2 * gathered < counted["interconnect_bytes"] <= gigabytes * 1e9
    active = report["parameters"] - expert * (keys["num_experts"] - 8)
    assert 6 * active * TOKENS < counted["product_flops"] <= teraflops * 1e12
    assert report["modelled"]["no_overlap"]["micro_batch_seconds"] <= seconds
    assert sum(report["parts_gib"].values()) < report["estimated_gib"] < report["available_gib"]
    assert report["advice"] == []


@pytest.mark.slow
def test_a_row_that_is_estimated_not_to_fit_gets_advice(tmp_path):
    model = write_config(tmp_path / "model", "Qwen3.5-35B-A3B")
    settings = f"model={model}", "rollout.max_episode_tokens=65536", "train.mesh.context=1"
    said = tunixctl("plan", MIXTURE, "--tpu", "v6e-64", *settings, status=None).stdout
    assert "does not fit" in said and "Set train.mesh.context=2" in said
