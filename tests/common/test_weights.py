"""Weights arrive bit for bit, in full or as differences, or are refused whole."""

import contextlib
from dataclasses import replace

import grpc
import jax
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.network import bare_config, free_address
from tunix_common.protos.weights_pb2_grpc import WeightsServiceStub
from tunix_common.rpc.channels import connect
from tunix_common.rpc.server import Server
from tunix_common.weights.differences import apply_patches, make_patches
from tunix_common.weights.transfer import (
    BadWeights,
    Difference,
    WeightsServer,
    describe,
    fetch,
    with_difference,
)

# The matrix spans several chunks and several patches.
SHAPES = {"matrix": (1100, 1000), "vector": (7,)}


def steps(count, size=1e-6):
    """bfloat16 copies of float32 weights, each of which moves by `size` in a step."""
    random = np.random.default_rng(0)
    master = {name: random.normal(0, 0.02, shape) for name, shape in SHAPES.items()}
    for _ in range(count):
        yield describe({name: array.astype(ml_dtypes.bfloat16) for name, array in master.items()})
        for array in master.values():
            array += random.choice([-size, size], array.shape)


def bits(weights):
    return {name: array.tobytes() for name, array in weights.tensors.items()}


@contextlib.asynccontextmanager
async def serving(folder, weights):
    config, weights_server = bare_config(folder), WeightsServer()
    weights_server.weights, server = weights, Server(config, free_address())
    weights_server.add_to(server)
    async with server.running(), connect(config, server.address) as channel:
        yield weights_server, WeightsServiceStub(channel)


@given(st.sampled_from([ml_dtypes.bfloat16, np.float32]), st.integers(1, 40), st.data())
def test_patches_restore_any_bits(dtype, length, data):
    size = length * np.dtype(dtype).itemsize
    old, new = (data.draw(st.binary(min_size=size, max_size=size)) for _ in range(2))
    array = np.frombuffer(old, dtype).copy()
    apply_patches(array, make_patches(array, np.frombuffer(new, dtype)))
    assert array.tobytes() == new


async def test_jax_takes_a_download_without_copying_it(tmp_path):
    (weights,) = steps(1)
    async with serving(tmp_path, weights) as (_, stub):
        fetched = await fetch(stub, weights.checksum, SHAPES)
    for array in fetched.tensors.values():
        assert jax.device_put(array).unsafe_buffer_pointer() == array.ctypes.data


@pytest.mark.parametrize("behind", [1, 3])
async def test_a_difference_is_exact_and_small_even_after_skipped_versions(tmp_path, behind):
    base, *later = steps(behind + 1)
    before, newest = bits(base), base
    for weights in later:
        newest = with_difference(weights, newest)
    async with serving(tmp_path, newest) as (weights_server, stub):
        received = await fetch(stub, newest.checksum, SHAPES, base)
    assert bits(received) == bits(newest) != before == bits(base)
    assert weights_server.sent_bytes < newest.size * behind / 20


@pytest.mark.parametrize("has_base", [False, True])
async def test_a_newcomer_or_an_unknown_base_gets_a_full_copy(tmp_path, has_base):
    stranger, old, new = steps(3)
    async with serving(tmp_path, with_difference(new, old)) as (weights_server, stub):
        received = await fetch(stub, new.checksum, SHAPES, stranger if has_base else None)
    assert bits(received) == bits(new)
    assert weights_server.sent_bytes > new.size


def test_no_difference_is_made_when_most_weights_change():
    old, new = steps(2, size=1e-3)
    assert not with_difference(new, old).differences
    assert with_difference(new, old, always=True).differences


def flipped_bit(new, old):
    matrix = new.tensors["matrix"].copy()
    matrix.view(np.uint16)[-1, -1] ^= 1
    return replace(new, tensors={**new.tensors, "matrix": matrix})


def patches_for(old, patches):
    return [Difference(old.checksum, patches)]


DAMAGE = {
    "matrix has a wrong checksum": flipped_bit,
    "vector is missing": lambda new, old: describe({"matrix": new.tensors["matrix"]}),
    "no float64 tensor": lambda new, old: describe({**new.tensors, "vector": np.zeros(7)}),
    "ended early": lambda new, old: replace(new, tensors={"matrix": new.tensors["matrix"]}),
    "wrong checksum": lambda new, old: replace(new, differences=patches_for(old, [[b""] * 3])),
    "patch": lambda new, old: replace(new, differences=patches_for(old, [[b"junk" * 9] * 3])),
}


@pytest.mark.parametrize("message", DAMAGE)
async def test_damaged_weights_are_refused(tmp_path, message):
    old, new = steps(2)
    damaged = DAMAGE[message](new, old)
    async with serving(tmp_path, damaged) as (_, stub):
        with pytest.raises(BadWeights, match=message):
            await fetch(stub, damaged.checksum, SHAPES, old)


async def test_weights_that_are_no_longer_held_are_not_found(tmp_path):
    old, new = steps(2)
    async with serving(tmp_path, new) as (_, stub):
        with pytest.raises(grpc.aio.AioRpcError, match="NOT_FOUND"):
            await fetch(stub, old.checksum, SHAPES)
