"""The arithmetic behind `tunixctl plan`: sizes, rates, the weights' latency and host memory."""

import math
import subprocess
import sys

import pytest
from jax.experimental.pallas import tpu as pltpu

from tests.support.families import FAMILIES, write_family
from tests.support.runs import make_config
from tests.support.sizes import write_config
from tunix_common.config.lora import LoraConfig
from tunix_common.models.config import read_model_config
from tunix_common.models.slices import CHIPS, find_slice
from tunix_common.models.tensors import tensor_shapes
from tunix_trainer.flops import flops_per_token
from tunix_trainer.learning.lora import adapted_decoder, trained_shapes
from tunix_trainer.planning import speeds
from tunix_trainer.planning.host_memory import host_memory_gib
from tunix_trainer.planning.sizes import model_sizes
from tunix_trainer.planning.weights import weight_latency

V6E_4, V6E_16 = find_slice("v6e-4"), find_slice("v6e-16")


@pytest.fixture
def qwen(tmp_path):
    return read_model_config(write_config(tmp_path / "model", "Qwen3-8B"))


@pytest.mark.parametrize("name", FAMILIES)
def test_the_sizes_are_those_of_the_decoder(tmp_path, name):
    model = read_model_config(write_family(tmp_path, name))
    lora = LoraConfig(rank=8, targets=["k_proj", "o_proj", "down_proj"])
    matrices = [math.prod(shape) for shape in tensor_shapes(model).values() if len(shape) > 1]
    full, adapted = model_sizes(model), model_sizes(model, lora)
    assert (full.trained, full.largest_tensor) == (sum(matrices), max(matrices))
    factors = trained_shapes(adapted_decoder(model, lora)).values()
    assert adapted.trained == sum(shape.size for shape in factors)
    assert full.training_flops == flops_per_token(model, frozen=False)
    assert adapted.training_flops == flops_per_token(model, frozen=True)


@pytest.mark.parametrize("chip", CHIPS, ids=lambda chip: chip.name)
def test_the_chips_rates_agree_with_jaxs(chip):
    version = pltpu.ChipVersion(chip.name.removeprefix("tpu"))
    core, speed = pltpu.get_tpu_info_for_chip(version, 1), speeds.SPEEDS[chip.name]
    cores = chip.count / chip.devices
    assert speed.flops == pytest.approx(cores * core.bf16_ops_per_second, rel=0.01)
    assert speed.memory_bytes == pytest.approx(0.8 * cores * core.mem_bw_bytes_per_second, rel=0.03)
    assert speed.matrix_unit == core.mxu_column_size


def test_sampling_rates(qwen):
    sizes = model_sizes(qwen)
    # 40% of 4 x 918 TFLOP/s, at 15.1 GFLOP a token.
    assert speeds.prefill_tokens_per_second(sizes, V6E_4) == pytest.approx(97_000, rel=0.01)
    # 15.1 GB of weights and 64 x 2,000 x 147 kB of cache at 4 x 1.29 TB/s, and 2 ms on the host.
    assert speeds.decode_step_seconds(sizes, V6E_4, 64, 2000) == pytest.approx(0.0086, rel=0.01)


def test_the_weights_latency(qwen):
    def latency(lora=None, **changes):
        setting = {"hosts": 4, "trainer_devices": 16, "samplers": 4, "sampler_devices": 4}
        setting["difference"] = True
        return weight_latency(model_sizes(qwen, lora), **setting | changes)

    usual = latency()
    stages = [usual.fetch, usual.patch, usual.assemble, usual.upload]
    before = usual.copy_off + usual.digest
    assert before + max(stages) < usual.first_sampler < before + sum(stages)
    assert usual.first_sampler < usual.last_sampler < 5
    assert latency(hosts=1).copy_off == pytest.approx(4 * usual.copy_off)
    # 16.4 GB at 1.5 GB/s.
    assert latency(difference=False).fetch == pytest.approx(10.9, rel=0.01)
    assert latency(LoraConfig(), difference=False).last_sampler < 0.5


def test_host_memory_follows_what_each_process_holds(tmp_path, qwen):
    def memory(tpu=V6E_16, lora=None, **sections):
        config = make_config(tmp_path, tmp_path / "model", **sections)
        found = host_memory_gib(config, model_sizes(qwen, lora), tpu)
        return found["trainer"] - 16, found["sampler"] - 16  # Less the runtime's own.

    # A copy is 15.26 GiB. The trainer has three, and a checkpoint of six, over its four hosts.
    # A sampler has two and a half, and three embeddings of 1.16 GiB.
    assert memory() == (35, 42)
    assert memory(find_slice("v6e-64")) == (9, 42)
    assert memory(deploy={"trainer": {"pathways": True}}) == (46, 42)
    assert memory(lora=LoraConfig()) == (1, 4)


def test_the_models_load_no_jax():
    modules = ", ".join(f"tunix_trainer.planning.{m}" for m in ("host_memory", "speeds", "weights"))
    script = f"import sys, {modules}; print('jax' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
