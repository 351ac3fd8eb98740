"""Meshes: how one is chosen, which are refused, and that one computes what a single device does."""

import dataclasses
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.runs import make_config
from tunix_common.errors import InputError
from tunix_common.models.config import read_model_config
from tunix_common.models.mesh import sampler_mesh, trainer_mesh


@pytest.mark.parametrize(
    ("mesh", "devices", "expected"),
    [
        ({}, 1, (1, 1, 1)),
        ({}, 16, (1, 16, 1)),
        ({"tensor": 2}, 16, (1, 8, 2)),
        ({"data": 4}, 16, (4, 4, 1)),
        ({"fsdp": 2, "tensor": 2}, 16, (4, 2, 2)),
        # The model's width is 64.
        ({}, 12, (3, 4, 1)),
        ({}, 256, (4, 64, 1)),
    ],
)
def test_axes_that_are_left_out_take_the_other_devices(
    tmp_path, tiny_model, mesh, devices, expected
):
    config = make_config(tmp_path, tiny_model, train={"mesh": mesh})
    assert trainer_mesh(config, read_model_config(tiny_model), devices) == expected


@pytest.mark.parametrize(
    ("mesh", "devices", "named"),
    [
        ({"tensor": 4}, 4, "train.mesh.tensor: 4 does not divide the model's num_key_value_heads"),
        ({"fsdp": 3}, 3, "train.mesh.fsdp: 3 does not divide the model's hidden_size (64)"),
        ({"tensor": 2}, 1, "tensor 2 does not fit the trainer's 1 device"),
        ({"data": 2, "fsdp": 2}, 8, "data 2 x fsdp 2 x tensor 1 does not fit the trainer's 8"),
    ],
)
def test_a_mesh_that_does_not_divide_is_refused(tmp_path, tiny_model, mesh, devices, named):
    config = make_config(tmp_path, tiny_model, train={"mesh": mesh})
    with pytest.raises(InputError, match=re.escape(named)):
        trainer_mesh(config, read_model_config(tiny_model), devices)


def test_a_sampler_takes_as_many_devices_as_divide_the_model(tmp_path, tiny_model):
    model, config = read_model_config(tiny_model), make_config(tmp_path, tiny_model)
    assert sampler_mesh(config, model, 8).tensor == 2
    config = make_config(tmp_path, tiny_model, sampler={"tensor_parallel": 2})
    with pytest.raises(InputError, match="tensor_parallel: 2 is more devices than this host has"):
        sampler_mesh(config, model, 1)
    with pytest.raises(InputError, match="intermediate_size"):
        sampler_mesh(config, dataclasses.replace(model, mlp_width=127), 2)


@pytest.mark.parametrize(
    "chosen",
    [
        pytest.param("not slow", marks=pytest.mark.lengthy),
        pytest.param("slow", marks=pytest.mark.slow),
    ],
)
def test_on_eight_devices(chosen):
    """JAX fixes its devices when it starts, so those tests have a process of their own."""
    tests = Path(__file__).with_name("on_eight_devices.py")
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", chosen, tests],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "8"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
