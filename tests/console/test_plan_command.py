"""`tunixctl plan` as a user runs it. The real TPU compiler's part is in tests/tpu."""

import json
import re
import subprocess
import sys

import pytest

from tests.support.runs import write_run_file
from tests.support.sizes import write_config
from tunix_common.errors import EXIT_BAD_INPUT
from tunix_console.views.plan import describe_plan

# Where the command is told that it has a compiler, the CPU's compiles for CPU devices.
SCRIPT = """
import jax, runpy
from tunix_trainer.planning import absent_devices
absent_devices.has_tpu_compiler = lambda: {compiler}
absent_devices.absent_devices = lambda tpu: jax.devices()
runpy.run_module("tunix_console", run_name="__main__")
"""
SMALL = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 512, "num_hidden_layers": 2}


def plan(folder, *arguments, sizes=SMALL, compiler=False, status=0):
    run_file = write_run_file(folder, write_config(folder / "model", "Qwen3-8B", **sizes))
    command = [sys.executable, "-c", SCRIPT.format(compiler=compiler), "plan", run_file, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == status, result.stderr
    return result


def test_without_the_compiler_it_counts_and_writes_the_program_but_claims_no_fit(tmp_path):
    file = tmp_path / "step.hlo"
    arguments = ["--tpu", "v6e-4", "--hlo", file, "--json", "rollout.max_episode_tokens=1024"]
    report = json.loads(plan(tmp_path, *arguments).stdout)
    assert (report["fits"], report["needed_gib"], report["buckets"]) == (None, None, [])
    assert (report["rows"], report["row_tokens"], report["precision"]) == (4, 1024, "bfloat16")
    # 64 episodes of 1,024 tokens, four at a time.
    assert report["modelled"]["step_micro_batches"] == 16

    # One device's row of the four, with the TPU's kernels and the collectives between devices.
    program = file.read_text()
    assert "s32[1,1024]" in program.partition("\n")[0]
    assert "tpu_custom_call" in program and "all-gather" in program

    text = describe_plan(report)
    assert re.search(r"^Modelled, not measured: time.*(\n .*)*\n  MFU ", text, re.MULTILINE)
    assert "Whether it fits v6e-4 is not known" in text and "does not fit" not in text


def test_weights_that_overfill_a_chip_need_no_compiler_to_be_refused(tmp_path):
    said = plan(tmp_path, "--tpu", "v5e-1", sizes={}, status=1).stdout
    assert "It does not fit v5e-1" in said and "train.lora" in said
    assert re.search(r"interconnect +0\.0\n", said)


def test_activations_that_overfill_a_chip_need_none_either(tmp_path):
    arguments = ["--tpu", "v6e-16", "train.remat=false", "rollout.max_episode_tokens=32768"]
    said = plan(tmp_path, *arguments, sizes={}, status=1).stdout
    assert "kept activations" in said and "Remove `train.remat: false`" in said


@pytest.mark.lengthy
def test_with_a_compiler_every_bucket_is_fitted(tmp_path):
    arguments = ["--tpu", "v6e-1", "--json", "train.buckets=[32, 128]"]
    report = json.loads(plan(tmp_path, *arguments, compiler=True).stdout)
    short, long = report["buckets"]
    assert (short["row_tokens"], long["row_tokens"]) == (32, 128)
    assert short["needed_gib"] < long["needed_gib"] == pytest.approx(report["needed_gib"])
    assert report["needed_gib"] == pytest.approx(sum(report["parts_gib"].values()))
    assert report["fits"] and short["fits"] and long["fits"]
    assert describe_plan(report).endswith("It fits v6e-1.")


def test_a_file_that_cannot_be_written_is_named(tmp_path):
    file = tmp_path / "missing/step.hlo"
    result = plan(tmp_path, "--tpu", "v6e-1", "--hlo", file, status=EXIT_BAD_INPUT)
    assert f"--hlo: {file} cannot be written" in result.stderr
