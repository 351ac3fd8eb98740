"""Meshes: how one is chosen, which are refused, and that one computes what a single device does."""

import dataclasses
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.runs import make_config
from tests.support.sizes import write_config
from tunix_common.errors import InputError
from tunix_common.models.config import read_model_config
from tunix_common.models.mesh import MeshShape, sampler_mesh, trainer_mesh
from tunix_trainer.learning.batches import bucket_ladder


@pytest.mark.parametrize(
    ("mesh", "devices", "expected"),
    [
        ({}, 1, (1, 1, 1)),
        ({}, 16, (1, 16, 1)),
        ({"tensor": 2}, 16, (1, 8, 2)),
        ({"data": 4}, 16, (4, 4, 1)),
        ({"fsdp": 2, "tensor": 2}, 16, (4, 2, 2)),
        ({"context": 2, "tensor": 2}, 16, (1, 4, 2, 1, 2)),
        # The model's width is 64.
        ({"context": 4}, 256, (4, 16, 1, 1, 4)),
        ({}, 12, (3, 4, 1)),
        ({}, 256, (4, 64, 1)),
    ],
)
def test_axes_that_are_left_out_take_the_other_devices(
    tmp_path, tiny_model, mesh, devices, expected
):
    config = make_config(tmp_path, tiny_model, train={"mesh": mesh})
    assert trainer_mesh(config, read_model_config(tiny_model), devices) == MeshShape(*expected)


@pytest.mark.parametrize(
    ("mesh", "devices", "named"),
    [
        ({"tensor": 4}, 4, "train.mesh.tensor: 4 does not divide the model's num_key_value_heads"),
        ({"fsdp": 3}, 3, "train.mesh.fsdp: 3 does not divide the model's hidden_size (64)"),
        ({"tensor": 2}, 1, "tensor 2 does not fit the trainer's 1 device"),
        ({"data": 2, "fsdp": 2}, 8, "data 2 x fsdp 2 x tensor 1 does not fit the trainer's 8"),
        ({"expert": 2}, 2, "train.mesh.expert: the model has no experts"),
        ({"context": 8}, 8, "context: 8 does not divide the model's num_attention_heads (4)"),
        ({"context": 4, "tensor": 2}, 8, "4, times 2 for `tensor`, does not divide"),
        ({"context": 2}, 3, "tensor 1 x context 2 does not fit the trainer's 3"),
        ({"context": 2, "fsdp": 64}, 128, "fsdp: 64, times 2 for `expert` and `context`, does not"),
    ],
)
def test_a_mesh_that_does_not_divide_is_refused(tmp_path, tiny_model, mesh, devices, named):
    config = make_config(tmp_path, tiny_model, train={"mesh": mesh})
    with pytest.raises(InputError, match=re.escape(named)):
        trainer_mesh(config, read_model_config(tiny_model), devices)


@pytest.mark.parametrize(
    ("mesh", "changes", "named"),
    [
        ({"expert": 3}, {}, "train.mesh.expert: 3 does not divide the model's num_experts (256)"),
        (
            {"expert": 3},
            {"num_experts": 96},
            "expert 3 x context 1 does not divide the model's hid",
        ),
        ({"context": 16}, {"linear_num_key_heads": 8}, "the model's linear_num_key_heads (8)"),
    ],
)
def test_a_mesh_that_does_not_divide_a_hybrid_mixture_is_refused(tmp_path, mesh, changes, named):
    model = write_config(tmp_path / "model", "Qwen3.5-35B-A3B", **changes)
    config = make_config(tmp_path, model, train={"mesh": mesh})
    with pytest.raises(InputError, match=re.escape(named)):
        trainer_mesh(config, read_model_config(model), 48)


def test_rows_are_rounded_up_to_what_their_devices_divide(tmp_path, tiny_model):
    train = {"mesh": {"context": 2, "tensor": 2}, "buckets": [25, 28, 101]}
    config = make_config(tmp_path, tiny_model, train=train, rollout={"max_episode_tokens": 101})
    assert [bucket.length for bucket in bucket_ladder(config)] == [28, 104]


def test_a_sampler_takes_as_many_devices_as_divide_the_model(tmp_path, tiny_model):
    model, config = read_model_config(tiny_model), make_config(tmp_path, tiny_model)
    assert sampler_mesh(config, model, 8).tensor == 2
    config = make_config(tmp_path, tiny_model, sampler={"tensor_parallel": 2})
    with pytest.raises(InputError, match="tensor_parallel: 2 is more devices than this host has"):
        sampler_mesh(config, model, 1)
    with pytest.raises(InputError, match="intermediate_size"):
        sampler_mesh(config, dataclasses.replace(model, mlp_width=127), 2)


@pytest.mark.parametrize(
    ("file", "chosen"),
    [
        pytest.param("on_eight_devices.py", "not slow", marks=pytest.mark.lengthy),
        pytest.param("on_eight_devices.py", "slow", marks=pytest.mark.slow),
        pytest.param("families_on_eight_devices.py", "", marks=pytest.mark.slow),
    ],
)
def test_on_eight_devices(file, chosen):
    """JAX fixes its devices when it starts, so those tests have a process of their own."""
    tests = Path(__file__).with_name(file)
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", chosen, tests],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "8"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
