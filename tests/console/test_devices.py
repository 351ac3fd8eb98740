"""Which devices `tunixctl train` gives to the trainer and the samplers, and what it refuses."""

import ast
import math
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from tests.support.machines import T4, gpus, tpus
from tests.support.runs import make_config, tunixctl, write_run_file
from tests.support.sizes import write_config
from tests.support.tiny import write_tokenizer
from tunix_common.errors import InputError
from tunix_console.local.accelerators import MEMORY_FRACTION, Machine, Unit, find_machine
from tunix_console.local.devices import choose_devices
from tunix_console.local.processes import plan_processes

GIB = 2**30
LORA = {"lora": {"rank": 16}}


@pytest.fixture
def choose(tmp_path):
    def choose(machine, model="Qwen3-1.7B", variables=None, heads=8, tokens=2048, **keys):
        folder = write_config(tmp_path / "model", model, num_key_value_heads=heads)
        choose.config = make_config(
            tmp_path, folder, rollout={"max_episode_tokens": tokens}, **keys
        )
        return choose_devices(choose.config, machine, variables or {})

    return choose


def given(layout, name="TPU_VISIBLE_CHIPS"):
    return [variables.get(name) for variables in (layout.trainer, *layout.samplers)]


def test_on_a_cpu_the_default_is_a_process_for_each(choose, tmp_path):
    layout = choose(find_machine({}, tmp_path), sampler={"replicas": 2})
    assert layout.summary == "the CPU, as no TPU or NVIDIA GPU was found"
    assert (layout.trainer, layout.samplers, layout.sampler_bytes) == ({}, [{}, {}], None)


def test_on_a_cpu_too_a_mesh_that_does_not_divide_the_model_is_refused_at_once(choose, tmp_path):
    with pytest.raises(InputError, match=r"num_experts \(128\). Choose a divisor"):
        choose(find_machine({}, tmp_path), "Qwen3-30B-A3B", train={"mesh": {"expert": 3}})


@pytest.mark.parametrize(
    ("chips", "keys", "expected"),
    [
        (4, {}, ["0,1", "2,3"]),
        (8, {}, ["0,1,2,3", "4,5,6,7"]),
        (8, {"sampler": {"engine": "vllm"}}, ["0,1,2,3", "4,5,6,7"]),
        (8, {"sampler": {"engine": "sglang", "replicas": 2}}, ["0,1,2,3", "4,5", "6,7"]),
        (8, {"heads": 2}, ["0,1,2,3", "4,5", "6,7"]),
        (8, {"devices": {"trainer": 2, "sampler": 4}}, ["4,5", "0,1,2,3"]),
        (8, {"devices": {"trainer": 2, "sampler": 6}, "sampler": {"replicas": 3}}, None),
    ],
    ids=str,
)
def test_each_process_gets_chips_of_its_own(choose, tmp_path, chips, keys, expected):
    layout = choose(tpus(tmp_path, "v6e", chips), **keys)
    assert given(layout) == (expected or ["0,1", "2,3", "4,5", "6,7"])
    assert len(set(given(layout, "TPU_PROCESS_PORT"))) == len(given(layout))
    assert set(given(layout, "JAX_PLATFORMS")) == {"tpu,cpu"}
    assert layout.sampler_settings["tensor_parallel"] == len(given(layout)[1].split(","))


def taught(tmp_path, size="Qwen3-1.7B", **train):
    for folder in (tmp_path / "model", tmp_path / "teacher"):
        write_tokenizer(folder)
    return {"algorithm": "distill", "teacher": str(write_config(folder, size)), **train}


@pytest.mark.parametrize(
    ("chips", "size", "replicas", "devices", "expected"),
    [
        (8, "Qwen3-8B", 1, "auto", ["0,1,2,3", "4,5", "6,7"]),
        (8, "Qwen3-8B", 2, "auto", ["0,1,2,3", "4,5", "6", "7"]),
        (8, "Qwen3-32B", 1, "auto", ["0,1", "2,3", "4,5,6,7"]),
        (4, "Qwen3-8B", 1, "auto", ["0,1", "2", "3"]),
        (4, "Qwen3-8B", 1, "shared", ["0,1", "2,3"]),
        (8, "Qwen3-8B", 3, {"trainer": 2, "sampler": 1, "teacher": 3}, ["0,1", "2", "5", "6", "7"]),
    ],
    ids=str,
)
def test_teachers_get_chips_of_their_own(
    choose, tmp_path, chips, size, replicas, devices, expected
):
    train = taught(tmp_path, size, teacher_replicas=replicas, **LORA)
    layout = choose(tpus(tmp_path, "v6e", chips), train=train, devices=devices)
    processes = plan_processes(choose.config, Path("run.yaml"), [], layout)
    assert list(filter(None, (p.variables.get("TPU_VISIBLE_CHIPS") for p in processes))) == expected
    assert sum(process.service == "teacher" for process in processes) == replicas


@pytest.mark.parametrize(
    ("chips", "size", "devices", "cause"),
    [
        (1, "Qwen3-1.7B", "auto", "each teacher needs a device of its own"),
        (4, "Qwen3-32B", "auto", "The teacher does not fit"),
        (4, "Qwen3-1.7B", {"trainer": 2, "sampler": 2}, "add the teacher's"),
        (4, "Qwen3-1.7B", {"trainer": 2, "sampler": 2, "teacher": 1}, "the split takes 5"),
    ],
    ids=str,
)
def test_a_teacher_with_no_room_is_refused(choose, tmp_path, chips, size, devices, cause):
    with pytest.raises(InputError, match=cause):
        choose(tpus(tmp_path, "v5e", chips), train=taught(tmp_path, size), devices=devices)


def test_a_teacher_takes_a_share_of_the_only_card(choose, tmp_path):
    card = Machine("cuda", "H100", (Unit("0", 80 * GIB, 80 * GIB),), has_bfloat16=True)
    layout = choose(card, train=taught(tmp_path, "Qwen3-8B"))
    ours, theirs = (float(own[MEMORY_FRACTION]) for own in (layout.trainer, *layout.teachers))
    assert ours + theirs == pytest.approx(0.9, abs=0.002) and 8.2e9 * 2 < theirs * 80 * GIB < 30e9


def test_only_trainer_and_samplers_are_started_with_devices(choose, tmp_path):
    layout = choose(tpus(tmp_path, "tpu7x", 4))
    assert layout.summary.startswith(
        "of 4 TPU tpu7x chips, 2 for the trainer and 2 for the sampler"
    )
    processes = {p.service: p for p in plan_processes(choose.config, Path("run.yaml"), [], layout)}
    assert processes.pop("trainer").variables["TPU_VISIBLE_CHIPS"] == "0,1"
    assert "sampler.tensor_parallel=4" in processes.pop("sampler").command
    assert [p.variables for p in processes.values()] == [{"JAX_PLATFORMS": "cpu"}] * 3


@pytest.fixture(scope="module")
def isolate_as_tpu_inference():
    """Runs tpu-inference's own method, from its source, and returns the variables that it sets."""
    if not (python := os.environ.get("PYTHON_WITH_VLLM")):
        pytest.skip("PYTHON_WITH_VLLM is not set to a Python with vllm: see `make test-vllm`")
    find = "import importlib.util as u; print(u.find_spec('tpu_inference').origin)"
    package = Path(subprocess.check_output([python, "-c", find], text=True).strip()).parent
    nodes = ast.walk(ast.parse((package / "worker/tpu_worker.py").read_text()))
    (method,) = (n for n in nodes if getattr(n, "name", "") == "_setup_dp_chip_isolation")

    def isolate(chips, cores, devices, rank, port):
        tpu_info = SimpleNamespace(
            get_num_chips=lambda: chips, get_num_cores_per_chip=lambda: cores
        )
        names = {"os": SimpleNamespace(environ={}), "math": math, "logger": Mock()}
        names["jax_parallel_state"] = SimpleNamespace(BASE_TPU_PROCESS_PORT=port - rank)
        worker = Mock()
        worker.vllm_config.parallel_config.data_parallel_index = rank
        worker.vllm_config.sharding_config.total_devices = devices
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(sys.modules, "tpu_inference", SimpleNamespace(tpu_info=tpu_info))
            exec(ast.unparse(method), names)
            names[method.name](worker)
        return names["os"].environ

    return isolate


@pytest.mark.parametrize(
    ("kind", "chips", "replicas"),
    [("v6e", 4, 1), ("v6e", 4, 2), ("v6e", 8, 1), ("v5e", 8, 2), ("v6e", 8, 4), ("tpu7x", 4, 1)],
)
def test_the_variables_are_those_that_vllm_sets_on_a_tpu(
    choose, tmp_path, isolate_as_tpu_inference, kind, chips, replicas
):
    machine = tpus(tmp_path, kind, chips)
    layout = choose(machine, sampler={"replicas": replicas})
    half, cores = chips // 2, machine.devices_per_unit
    # It divides a VM into equal parts. The samplers' are those of its second half.
    parts = [(half, 0), *((half // replicas, replicas + n) for n in range(replicas))]
    for ours, (size, rank) in zip((layout.trainer, *layout.samplers), parts, strict=True):
        port = int(ours["TPU_PROCESS_PORT"])
        theirs = isolate_as_tpu_inference(chips, cores, size * cores, rank, port)
        assert ours == theirs | {"JAX_PLATFORMS": "tpu,cpu"}


def test_one_chip_is_shared_by_one_process(choose, tmp_path):
    layout = choose(tpus(tmp_path, "v5e", 1), train=LORA, sampler={"replicas": 3})
    assert layout.summary.startswith("trainer and sampler share 1 TPU v5e chip, in one process")
    assert "One sampler runs" in layout.summary
    processes = plan_processes(choose.config, Path("run.yaml"), [], layout)
    assert [p.service for p in processes] == ["trainer", "broker", "rollout", "environment"]
    assert processes[0].variables == {"JAX_PLATFORMS": "tpu,cpu"}


def test_the_cache_shrinks_to_what_a_shared_chip_has_left(choose, tmp_path):
    machine = tpus(tmp_path, "v5e", 1)
    weights, token = 2 * 1.72e9, 2 * 28 * 8 * 128 * 2
    roomy, tight = (choose(machine, train=LORA, tokens=tokens) for tokens in (1024, 8192))
    assert roomy.sampler_settings == {"cache_tokens": 16 * 1024}
    # Each of 64 sequences has a spare page of 64 tokens.
    assert roomy.sampler_bytes == pytest.approx(weights + (16 * 1024 + 64 * 64) * token, rel=0.01)
    assert 8192 <= tight.sampler_settings["cache_tokens"] < 8 * 8192
    assert weights + tight.sampler_bytes < 15.75 * GIB
    own = choose(machine, train=LORA, sampler={"cache_tokens": 3000})
    assert own.sampler_settings == {"cache_tokens": 3000}


def test_a_model_that_half_the_chips_cannot_train_shares_them_all(choose, tmp_path):
    layout = choose(tpus(tmp_path, "v6e", 8), "Qwen3-8B")
    assert layout.summary.startswith("trainer and sampler share 8 TPU v6e chips")
    assert "They cannot have half each. The model does not fit: the trainer" in layout.summary
    assert given(choose(tpus(tmp_path / "lora", "v6e", 8), "Qwen3-8B", train=LORA))[0] == "0,1,2,3"


def test_a_sampler_that_would_have_next_to_no_cache_shares_all_chips(choose, tmp_path):
    layout = choose(tpus(tmp_path, "v6e", 8), "Qwen3-32B", train=LORA)
    assert "They cannot have half each. The model does not fit: a sampler" in layout.summary
    assert layout.sampler_settings == {"cache_tokens": 16 * 2048}


def test_an_evaluation_gives_everything_to_the_sampler(choose, tmp_path):
    layout = choose(tpus(tmp_path, "v6e", 8), devices="shared", train={"steps": 0})
    assert (layout.samplers, layout.sampler_bytes) == ([{"JAX_PLATFORMS": "tpu,cpu"}], None)


def test_only_the_chips_that_the_user_names_are_used(choose, tmp_path):
    machine = tpus(tmp_path, "v6e", 8, TPU_VISIBLE_CHIPS="4,5,6,7")
    assert given(choose(machine)) == ["4,5", "6,7"]
    assert choose(machine, devices="shared").trainer["TPU_CHIPS_PER_PROCESS_BOUNDS"] == "1,4,1"
    with pytest.raises(InputError, match="the chips 1,2 do not make a slice"):
        choose(find_machine({"TPU_VISIBLE_CHIPS": "1,2"}, tmp_path), devices="shared")


def test_gpus_are_split_and_samplers_on_one_card_divide_its_memory(choose, tmp_path):
    cards, share = "CUDA_VISIBLE_DEVICES", "XLA_PYTHON_CLIENT_MEM_FRACTION"
    assert given(choose(gpus(tmp_path / "three", 3)), cards) == ["GPU-0abc,GPU-1abc", "GPU-2abc"]
    machine = gpus(tmp_path / "two", 2)
    layout = choose(machine, sampler={"replicas": 2})
    assert given(layout, cards) == ["GPU-0abc", "GPU-1abc", "GPU-1abc"]
    assert given(layout, share) == ["0.900", "0.450", "0.450"]
    assert given(layout, "JAX_PLATFORMS") == ["cuda,cpu"] * 3
    assert given(choose(machine, variables={share: ".6"}), share) == ["0.600", "0.600"]
    assert given(choose(gpus(tmp_path / "one", 1, used=8156)), share) == ["0.810"]


def test_a_card_without_bfloat16_is_budgeted_in_float32(choose, tmp_path):
    machine = gpus(tmp_path, 1, T4)
    assert choose(machine, train=LORA, precision="bfloat16").sampler_bytes
    with pytest.raises(InputError, match="does not fit"):
        choose(machine, train=LORA)


@pytest.mark.parametrize(
    ("chips", "keys", "message"),
    [
        (4, {"devices": {"trainer": 4, "sampler": 4}}, "takes 8, and this machine has 4 TPU v6e"),
        (4, {"devices": {"trainer": 3, "sampler": 1}}, "Give the trainer and each sampler 1 or 2,"),
        (8, {"devices": {"trainer": 2, "sampler": 6}}, "cannot take 6 of a VM's TPU chips"),
        (
            8,
            {"devices": {"trainer": 4, "sampler": 4}, "sampler": {"replicas": 3}},
            "3 samplers cannot divide 4 TPU v6e chips evenly",
        ),
        (
            4,
            {"sampler": {"engine": "vllm", "tensor_parallel": 4}},
            "4 is more than the 2 that each sampler is given",
        ),
        (1, {"sampler": {"engine": "vllm"}}, "`vllm` needs chips of its own"),
        (4, {"train": {"hosts": 4}}, "start each host of the slice with `tunixctl serve`"),
        (1, {"model": "Qwen3-8B"}, "which has 31.2. Use more devices, set `train.lora`"),
        (
            8,
            {"model": "Qwen3-32B", "devices": {"trainer": 4, "sampler": 1}, "train": LORA},
            "a sampler would need at least",
        ),
        (1, {"devices": "tpu"}, "`auto` finds any accelerator"),
        (1, {"devices": 4}, "devices: expected `auto`, `shared`, or counts"),
        (4, {"devices": {"trainer": 2}}, "devices.sampler: this key is required"),
        (4, {"devices": {"trainer": 2, "samplers": 2}}, "Did you mean `sampler`?"),
        (4, {"devices": {"trainer": 0, "sampler": 2}}, "devices.trainer: input should be greater"),
    ],
    ids=str,
)
def test_what_cannot_work_is_refused_with_the_cure(choose, tmp_path, chips, keys, message):
    with pytest.raises(InputError, match=re.escape(message)):
        choose(tpus(tmp_path, "v6e", chips), **keys)


def test_a_split_is_not_taken_to_the_cpu_in_silence(tmp_path, tiny_model):
    run_file = write_run_file(tmp_path, tiny_model, devices={"trainer": 4, "sampler": 4})
    refusal = tunixctl("train", run_file, status=2).stderr
    assert "this machine has 1 CPU device" in refusal
    assert "JAX_NUM_CPU_DEVICES=8" in refusal
    assert not (tmp_path / "run").exists()
