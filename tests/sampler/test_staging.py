"""How weights get onto an engine's devices. The last test repeats some others on four devices."""

import asyncio
import gc
import math
import os
import subprocess
import sys
import weakref

import jax
import numpy as np
import pytest
from ml_dtypes import bfloat16

from tests.support import engine_arrays
from tests.support.families import FAMILIES
from tests.support.tiny import write_model
from tunix_common.config.lora import LoraConfig
from tunix_common.models.adapters import Merged, adapter_shapes, merge_on_device
from tunix_common.models.blocks import Linear
from tunix_common.models.compiles import compile_count
from tunix_common.models.config import read_model_config
from tunix_common.models.decoder import bind
from tunix_common.models.tensors import StoredTensors, tensor_shapes
from tunix_common.weights.pieces import BadWeights
from tunix_sampler.engines.assembly import Assembler, device_bytes
from tunix_sampler.engines.external.arrays import EngineState
from tunix_sampler.engines.external.handover import RemoteStaging, serve_staging
from tunix_sampler.engines.staging import room_for_updates
from tunix_sampler.engines.updates import Updater, one_by_one
from tunix_trainer.learning.lora import AdaptedLinear

KEYS = "model.layers.0.self_attn.k_proj.weight"
LORA = LoraConfig(rank=2, alpha=3, targets=["q_proj", "v_proj", "down_proj"])
DEVICES = jax.device_count()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    keys = {"model_type": "qwen2", "num_hidden_layers": 6, "vocab_size": 32}
    return write_model(tmp_path_factory.mktemp("staging") / "model", **keys)


@pytest.fixture
def make_rig(folder, monkeypatch):
    return lambda *arguments, **named: Rig(folder, monkeypatch, *arguments, **named)


class Rig:
    """An engine's arrays with no engine. It notes what is uploaded, and when."""

    def __init__(self, folder, monkeypatch, layout="fused", lora=None, room=None, remote=False):
        """`room` is a share of the model."""
        self._model, self._layout = read_model_config(folder), getattr(engine_arrays, layout)
        self.base = dict(StoredTensors(folder, self._model))
        self.first = engine_arrays.blank_state(self._layout(self.base, self._model, DEVICES))
        self.size = sum(map(device_bytes, self.first.values()))
        room = room * self.size if room is not None else room_for_updates(self.first, math.inf, 0)
        self.state = EngineState(self.first, folder, "float32", lora, room)
        self.shapes = tensor_shapes(self._model)
        self.shapes = adapter_shapes(lora, self.shapes) if lora else self.shapes
        staging = self.state.stager
        if remote:
            staging = RemoteStaging()
            with staging.listening() as path:
                serve_staging(path, self.state.stager)
        self.updater = Updater(self.shapes, staging, self._swap)
        self.serving, self.paused = {}, {}
        """The shape of one device's share of each upload."""
        self._uploads, upload = self.serving, Assembler.upload

        def noting(assembler, name, tensor):
            array = upload(assembler, name, tensor)
            self._uploads[name] = array.sharding.shard_shape(array.shape)
            return array

        monkeypatch.setattr(Assembler, "upload", noting)

    async def _swap(self, version):
        self._uploads = self.paused
        self.state.stager.swap()
        self._uploads = self.serving

    def draw(self, seed):
        """An update, in random order and read-only."""
        random = np.random.default_rng(seed)
        names = random.permutation(list(self.shapes)).tolist()
        tensors = {name: random.standard_normal(self.shapes[name], np.float32) for name in names}
        for tensor in tensors.values():
            tensor.flags.writeable = False
        return tensors

    async def update(self, seed):
        await self.updater.update(seed, one_by_one(tensors := self.draw(seed)))
        return tensors

    def check(self, tensors, atol=0):
        for name, (expected, _) in self._layout(tensors, self._model, DEVICES).items():
            array = self.state.tree[name]
            np.testing.assert_allclose(np.array(array), expected, rtol=0, atol=atol, err_msg=name)
            assert array.sharding == self.first[name].sharding


def live_bytes():
    """On each device."""
    gc.collect()
    first = jax.devices()[0]
    whole = [a for a in jax.live_arrays() if first in a.devices() and not a.is_deleted()]
    return sum(map(device_bytes, whole))


@pytest.mark.parametrize("layout", ["flat", "by_head", "fused"])
async def test_an_update_is_laid_out_on_the_devices_before_the_pause(make_rig, layout):
    rig = make_rig(layout)
    rig.check(rig.base)
    assert all(array.is_deleted() for array in rig.first.values())
    compiles = compile_count()
    tensors = await rig.update(1)
    assert compile_count() == compiles
    rig.check(tensors)
    assert not rig.paused and rig.state.stager.late_share == 0
    for name, shape in rig.shapes.items():
        # Each device gets its slice of the tensor as it came, and split as the engine splits it.
        axis = int("o_proj" in name or "down_proj" in name)
        share = [size // DEVICES if n == axis else size for n, size in enumerate(shape)]
        assert rig.serving[name] == (tuple(share) if len(shape) == 2 else shape)


def test_layers_share_their_programs(make_rig, monkeypatch):
    programs, compile_ = [], jax.stages.Lowered.compile
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda p: programs.append(p) or compile_(p))
    make_rig("fused")
    # Embedding and head, norms, and a layer's four matrices and one bias.
    assert len(programs) == 7


@pytest.mark.parametrize("room", [0, 0.9])
async def test_what_has_no_room_is_uploaded_in_the_pause(make_rig, room):
    rig = make_rig("flat", room=room)
    before = live_bytes()

    async def watched(tensors):
        async for named in one_by_one(tensors):
            yield named
        assert live_bytes() - before <= room * rig.size

    await rig.updater.update(1, watched(tensors := rig.draw(1)))
    rig.check(tensors)
    assert sorted([*rig.serving, *rig.paused]) == sorted(rig.shapes)
    late = sum(tensors[name].size for name in rig.paused) / sum(t.size for t in tensors.values())
    assert rig.state.stager.late_share == pytest.approx(late, abs=0.03)
    assert 0.1 < late < 0.5 if room else late == 1


@pytest.mark.parametrize(
    ("weights", "longest", "room"),
    [(3.8, 1, 4.2), (15.3, 1, 6.7), (15.3, 6, 1.4), (15.3, 7, 0)],
    ids=["Qwen3-8B on a v6e-4", "32B", "32B with long episodes", "32B with longer ones"],
)
def test_the_cache_leaves_room_for_updates_as_far_as_it_can(weights, longest, room):
    sharding = jax.device_put(0).sharding
    array = jax.ShapeDtypeStruct((int(weights * 2**30 / 50),), np.uint8, sharding=sharding)
    found = room_for_updates([array] * 50, (28.7 - weights) * 2**30, longest * 2**30)
    assert found / 2**30 == pytest.approx(room, abs=0.05)


@pytest.mark.parametrize("room", [None, 0])
async def test_an_adapter_is_merged_into_the_unchanged_base(make_rig, room):
    rig = make_rig(lora=LORA, room=room)
    rig.check(rig.base)
    compiles = compile_count()
    await rig.update(1)
    adapter = await rig.update(2)
    assert compile_count() == compiles
    rig.check(Merged(rig.base, adapter, LORA), atol=1e-5)
    assert rig.serving.keys() == adapter.keys()
    assert bool(rig.paused) == bool(rig.state.stager.late_share) == (room == 0)


@pytest.mark.parametrize("layout", ["sliced_experts", "whole_experts"])
async def test_an_adapter_is_merged_into_experts_and_linear_attention(
    tmp_path, monkeypatch, layout
):
    model = write_model(tmp_path / "model", **FAMILIES["qwen3_5_moe"], vocab_size=32)
    rig = Rig(model, monkeypatch, layout, lora := LoraConfig(rank=2, alpha=3))
    rig.check(rig.base)
    compiles = compile_count()
    adapter = await rig.update(1)
    assert compile_count() == compiles and not rig.paused
    rig.check(Merged(rig.base, adapter, lora), atol=1e-5)


def test_a_merge_rounds_as_the_trainer_does():
    random, lora = np.random.default_rng(0), LoraConfig(rank=8, alpha=5)
    weight, a, b = (
        random.normal(0, scale, shape).astype(np.float32)
        for scale, shape in [(1, (64, 96)), (0.1, (64, 8)), (0.1, (8, 96))]
    )
    linear = Linear({"weight": (64, 96)})
    params = {"weight": weight.astype(bfloat16), "lora_A.weight": a, "lora_B.weight": b}
    apply = jax.jit(lambda params, x: bind(AdaptedLinear(linear, lora), params)(x))
    trainers = apply(params, np.eye(64, dtype=bfloat16))
    arrays = [matrix.T.astype(bfloat16) for matrix in (weight, a, b)]
    served = jax.jit(merge_on_device, static_argnums=3)(*arrays, lora.scale)
    assert np.array_equal(served.T, trainers)
    assert 0.5 < np.mean(served != arrays[0]) < 1


@pytest.mark.parametrize("remote", [False, True], ids=["here", "handed over"])
@pytest.mark.parametrize("fault", ["raises", "cancelled", "missing", "twice", "extra", "shape"])
async def test_an_update_that_fails_changes_nothing_and_holds_nothing(make_rig, fault, remote):
    rig = make_rig(remote=remote)
    tensors, before = rig.draw(1), live_bytes()
    keys = tensors.pop(KEYS)
    endings = {"twice": [(KEYS, keys)] * 2, "extra": [("extra", keys)], "shape": [(KEYS, keys.T)]}

    async def faulty():
        for named in [*tensors.items(), *endings.get(fault, [])]:
            yield named
        if fault == "raises":
            raise ConnectionError
        if fault == "cancelled":
            updating.cancel()
            await asyncio.Event().wait()

    updating = asyncio.create_task(rig.updater.update(1, faulty()))
    errors = {"raises": ConnectionError, "cancelled": asyncio.CancelledError}
    with pytest.raises(errors.get(fault, BadWeights)):
        await updating
    async with asyncio.timeout(60):
        while live_bytes() > before:  # A thread may still be busy with its last tensor.
            await asyncio.sleep(0.01)
    assert len(rig.serving) > len(tensors) / 2
    rig.check(rig.base)
    rig.check(await rig.update(2))


def test_a_tensor_that_comes_after_its_update_was_discarded_is_dropped(make_rig):
    rig = make_rig("flat")
    stager, tensors = rig.state.stager, rig.draw(2)
    for name, tensor in tensors.items():
        stager.stage(2, name, tensor)
    stager.stage(1, KEYS, rig.draw(1)[KEYS])
    stager.discard(1)
    stager.swap()
    rig.check(tensors)


async def test_no_tensor_is_kept_once_it_is_staged(make_rig):
    rig, references = make_rig("flat"), []

    async def fresh():
        for name, shape in rig.shapes.items():
            # A CPU device shares memory with an array that is aligned like this.
            memory = np.ones(math.prod(shape) + 16, np.float32)
            references.append(weakref.ref(memory))
            yield name, memory[-memory.ctypes.data % 64 // 4 :][: math.prod(shape)].reshape(shape)
        del memory
        while any(reference() is not None for reference in references):
            await asyncio.sleep(0.01)
            gc.collect()

    async with asyncio.timeout(60):
        await rig.updater.update(1, fresh())
    rig.check({name: np.ones(shape) for name, shape in rig.shapes.items()})


@pytest.mark.skipif(DEVICES > 1, reason="this is that run")
def test_the_same_on_four_devices():
    flags = {"JAX_NUM_CPU_DEVICES": "4"}
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "pause or adapter"]
    result = subprocess.run(command, env=os.environ | flags, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
