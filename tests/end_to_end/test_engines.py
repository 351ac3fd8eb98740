"""Whole runs through the real vLLM and SGLang-Jax, and a run whose sampler fails its join check."""

import json
from pathlib import Path

import pytest
from huggingface_hub import try_to_load_from_cache

from tests.support.engines import engine_environment, engine_keys
from tests.support.families import FAMILIES, nest_as_published
from tests.support.runs import read_lines, tunixctl, write_run_file
from tests.support.tiny import write_model

CALCULATOR = Path(__file__).parents[2] / "examples/calculator/run.yaml"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_tiny_model_learns_through(engine, tmp_path):
    sampler = engine_keys(engine)
    model = write_model(tmp_path / "model", head_dim=128, num_attention_heads=2)
    run_file = write_run_file(tmp_path, model, eval_tasks=100, sampler=sampler, train={"steps": 40})
    tunixctl("train", run_file, env=engine_environment())
    before, after = read_lines(tmp_path / "run/evals.jsonl")
    assert before["reward"] < 0.25
    assert after["reward"] >= 0.8
    assert read_lines(tmp_path / "run/metrics.jsonl")[0]["logprob_gap"] < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_an_adapter_is_served_by(engine, tmp_path):
    sampler = engine_keys(engine)
    model = write_model(tmp_path / "model", head_dim=128, num_attention_heads=2)
    train = {"steps": 4, "learning_rate": 0.02, "lora": {"rank": 4}}
    run_file = write_run_file(
        tmp_path, model, sampler=sampler, train=train, pipeline={"max_staleness": 0}
    )
    tunixctl("train", run_file, env=engine_environment())
    metrics = read_lines(tmp_path / "run/metrics.jsonl")
    assert all(line["grad_norm"] > 0 and line["logprob_gap"] < 1e-3 for line in metrics)


@pytest.mark.slow
def test_an_adapter_on_a_mixture_is_served_by_vllm_and_trained_on_its_routes(tmp_path):
    sampler = engine_keys("vllm")
    keys = FAMILIES["qwen3_5_moe"] | {"architectures": ["Qwen3_5MoeForCausalLM"]}
    model = nest_as_published(
        write_model(tmp_path / "model", **keys | {"linear_value_head_dim": 16})
    )
    train = {"steps": 4, "learning_rate": 0.02, "lora": {"rank": 4}, "buckets": [128]}
    run_file = write_run_file(
        tmp_path, model, sampler=sampler, train=train, pipeline={"max_staleness": 0}
    )
    tunixctl("train", run_file, env=engine_environment())
    for line in read_lines(tmp_path / "run/metrics.jsonl"):
        assert line["grad_norm"] > 0 and line["logprob_gap"] < 1e-3
        assert line["routes_replayed"] == 1 and line["routes_overruled"] < 0.01


@pytest.mark.slow
def test_smollm2_trains_through_vllm(tmp_path):
    keys = engine_keys("vllm", cache_megabytes=512)
    if not isinstance(try_to_load_from_cache(SMOLLM2, "model.safetensors"), str):
        pytest.skip(f"{SMOLLM2} is not downloaded, and this test has no network")
    overrides = [f"sampler.{key}={json.dumps(value)}" for key, value in keys.items()]
    overrides += ["train.steps=2", "pipeline.max_staleness=0", "pipeline.groups_per_step=1"]
    # With a KL term, even a group with equal rewards is trained, and so has its logprobs compared.
    overrides += ["train.kl=0.01", "environments.0.eval_tasks=null", f"run_dir={tmp_path}"]
    tunixctl("train", CALCULATOR, *overrides, env=engine_environment())
    gaps = [line["logprob_gap"] for line in read_lines(tmp_path / "metrics.jsonl")]
    assert len(gaps) == 2
    assert max(gaps) < 1e-3


@pytest.mark.slow
def test_a_failed_join_check_stops_a_new_run(tiny_model, tmp_path):
    sampler = {"join_tolerance": 1e-30, "replicas": 2}
    result = tunixctl("train", write_run_file(tmp_path, tiny_model, sampler=sampler), status=1)
    assert "logprobs differ from the trainer's" in result.stderr
    assert not (tmp_path / "run/metrics.jsonl").exists() or not read_lines(
        tmp_path / "run/metrics.jsonl"
    )
