"""A mesh computes what one device does. `test_sharding.py` runs these with eight CPU devices."""

import asyncio
import json
import tracemalloc
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.support.families import FAMILIES
from tests.support.steps import draw_step, micro_batches, step_config
from tests.support.tensors import unstack
from tests.support.tiny import write_model
from tunix_common.errors import Mismatch
from tunix_common.models.compiles import compile_count
from tunix_common.models.config import read_model_config
from tunix_common.models.decoder import Activation, Decoder, bind, shapes_of
from tunix_common.models.placement import shardings_of, trainer_placement
from tunix_common.models.tensors import StoredTensors
from tunix_common.protos.broker_pb2 import Bucket, Checkpoint
from tunix_common.runtime.sharing import SharedDevices
from tunix_sampler.engines.base import Request
from tunix_sampler.engines.embedded.engine import EmbeddedEngine
from tunix_sampler.engines.updates import one_by_one, update_shapes
from tunix_sampler.weights.join_check import check_engine
from tunix_trainer.attention.backends import attention_for, kernel_attention, plain_attention
from tunix_trainer.checkpoints import Checkpoints
from tunix_trainer.learning import forward, head
from tunix_trainer.learning.batches import empty_batch
from tunix_trainer.learning.learner import Learner
from tunix_trainer.learning.programs import TrainPrograms
from tunix_trainer.weights.in_place import InPlacePublisher

GROUPS = draw_step(0, lambda tokens: np.full(len(tokens), -2.4))
UP = "layers.mlp.up_proj.weight"


def split_into_two_files(model):
    tensors = load_file(model / "model.safetensors")
    (model / "model.safetensors").unlink()
    files = {name: f"part-{number % 2}.safetensors" for number, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, model / file)
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return tensors


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    rig = SimpleNamespace(folder=tmp_path_factory.mktemp("mesh"))
    rig.model = write_model(rig.folder / "model", scale=0.1, vocab_size=12, **FAMILIES["gemma2"])
    rig.stored, rig.shape = split_into_two_files(rig.model), read_model_config(rig.model)

    def take_a_step(devices, **train):
        config = step_config(rig.folder, rig.model, {"learning_rate": 1e-2, **train})
        learner = Learner(config, rig.shape, devices)
        learner.start_from(StoredTensors(rig.model, rig.shape))
        result = SimpleNamespace(learner=learner, config=config, loaded=tensors_of(learner, rig))
        compiles, algorithm = compile_count(), {"algorithm": config.train.algorithm}
        result.batches, denominator = micro_batches(rig.model, algorithm, GROUPS, learner.buckets)
        for batch in result.batches:
            learner.accumulate(batch)
        result.gradient = jax.tree.map(np.array, learner._gradient)
        result.metrics = learner.apply(denominator)
        result.compiles = compile_count() - compiles
        return result

    rig.take_a_step = take_a_step
    rig.single = take_a_step(jax.devices()[:1])
    rig.meshed = take_a_step(jax.devices(), mesh={"data": 2, "fsdp": 2, "tensor": 2}, remat=True)
    return rig


def tensors_of(learner, rig):
    return unstack(jax.tree.map(np.array, learner.snapshot()), rig.shape)


def test_a_mesh_gives_one_devices_gradient_in_fewer_micro_batches(rig):
    assert {batch.bucket.rows for batch in rig.meshed.batches} == {4}
    assert len(rig.meshed.batches) < len(rig.single.batches)
    for name, expected in rig.single.gradient.items():
        scale = np.abs(expected).max()
        assert scale > 0
        np.testing.assert_allclose(rig.meshed.gradient[name], expected, rtol=0, atol=1e-4 * scale)
    assert rig.meshed.metrics == pytest.approx(rig.single.metrics, rel=1e-4, abs=1e-6)
    assert rig.meshed.compiles == 0


def test_each_device_holds_a_quarter_of_every_matrix_and_of_its_moments(rig):
    matrices = [x for x in jax.tree.leaves(rig.meshed.learner.state) if x.size > 64 * 4]
    assert len(matrices) == 3 * 8
    assert all(4 * shard.data.size == x.size for x in matrices for shard in x.addressable_shards)
    jax.tree.map(np.testing.assert_array_equal, rig.meshed.loaded, rig.stored)


@pytest.mark.slow
def test_a_critic_is_sharded_like_the_policy_and_has_one_devices_gradient(rig):
    def second_gradient(devices, **mesh):
        """In the first step the value head is 0, and passes no gradient on."""
        train = {"algorithm": "ppo", "gae_lambda": 0.9, "critic_warmup_steps": 1, "mesh": mesh}
        first = rig.take_a_step(devices, critic_learning_rate=1e-2, **train)
        for batch in first.batches:
            first.learner.accumulate(batch)
        return first.learner._gradient

    single, meshed = second_gradient(jax.devices()[:1]), second_gradient(jax.devices(), tensor=2)
    assert meshed[f"critic.{UP}"].sharding == meshed[UP].sharding
    assert 8 * meshed[UP].addressable_shards[0].data.size == meshed[UP].size
    for name, expected in single.items():
        scale = np.abs(expected).max()
        assert scale > 0
        np.testing.assert_allclose(meshed[name], expected, rtol=0, atol=1e-3 * scale)


def test_a_shard_is_read_without_the_rest_of_its_parameter(rig):
    tensors = StoredTensors(rig.model, rig.shape)
    tracemalloc.start()
    shard = tensors.shard(UP, (slice(None), slice(16, 32), slice(64, 128)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(
        shard[3], rig.stored["model.layers.3.mlp.up_proj.weight"][64:, 16:32].T
    )
    assert peak < 4 * shard.nbytes  # The whole is eight times the shard.


def test_saved_on_four_devices_and_restored_on_two(rig):
    def shapes_on(count, **mesh):
        config = step_config(rig.folder, rig.model, {"mesh": mesh})
        placement = trainer_placement(config, rig.shape, jax.devices()[:count])
        return TrainPrograms(config, rig.shape, placement).state

    state = jax.tree.map(np.array, rig.meshed.learner.state)
    checkpoints = Checkpoints(str(rig.folder), "four")
    checkpoints.begin_save(1, jax.device_put(state, shardings_of(shapes_on(4))))
    checkpoints.wait()
    restored = checkpoints.restore(Checkpoint(step=1, trainer="four"), shapes_on(2, tensor=2))
    assert [shard.data.shape for shard in restored.params[UP].addressable_shards] == [
        (4, 64, 64)
    ] * 2
    jax.tree.map(np.testing.assert_array_equal, restored, state)


def test_the_kernel_on_a_mesh(rig):
    random = np.random.default_rng(0)
    q, (k, v) = random.normal(size=(4, 16, 2, 2, 8)), random.normal(size=(2, 4, 16, 2, 8))
    # Row r holds two sequences, of which the first has r + 2 tokens.
    index, cut = np.arange(16), np.arange(2, 6)[:, None]
    tree = np.where(index < cut, cut, 16), np.where(index < cut, index, index - cut)
    ours = jax.jit(kernel_attention(*tree, 2.0, rig.meshed.learner.placement))(q, k, v, 5)
    np.testing.assert_allclose(ours, jax.jit(plain_attention(*tree, 2.0))(q, k, v, 5), atol=1e-5)


def test_the_gradient_of_tiles_on_a_mesh(rig):
    random = np.random.default_rng(0)
    q, (k, v) = random.normal(size=(4, 160, 2, 2, 8)), random.normal(size=(2, 4, 160, 2, 8))
    index, cut = np.arange(160), np.arange(2, 160, 40)[:, None]
    ends, positions = np.where(index < cut, cut, 160), np.where(index < cut, index, index - cut)
    batch = SimpleNamespace(tokens=ends, subtree_end=ends, positions=positions)

    def gradient(attend):
        return jax.jit(jax.grad(lambda inputs: (attend(*inputs, 50) ** 2).sum()))((q, k, v))

    ours = gradient(attention_for(batch, 2.0, rig.meshed.learner.placement))
    for found, expected in zip(ours, gradient(plain_attention(ends, positions, 2.0)), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("keep", [(), (Activation.ATTENTION, Activation.BLOCK_OUTPUT)], ids=str)
def test_the_tpus_kernel_and_chunks_on_a_mesh_give_the_plain_gradient(tmp_path, monkeypatch, keep):
    """The tensor axis does not divide this vocabulary, and the last of three chunks is skipped."""
    folder = write_model(tmp_path / "model", scale=0.1, vocab_size=11, **FAMILIES["qwen3"])
    shape, random = read_model_config(folder), np.random.default_rng(0)
    config = step_config(tmp_path, folder, {"mesh": {"data": 2, "fsdp": 2, "tensor": 2}})
    placement, decoder = trainer_placement(config, shape, jax.devices()), Decoder(shape)
    shapes = placement.place(shapes_of(decoder))
    params = {n: random.normal(0, 0.2, s.shape).astype("f") for n, s in shapes.items()}
    batch = empty_batch(Bucket(rows=4, length=24, targets=12), ())
    batch.tokens[:], batch.targets[:] = (random.integers(11, size=(4, n)) for n in (24, 12))
    batch.positions[:], batch.subtree_end[:], batch.source_count[...] = range(24), 24, 12
    batch.sources[:, :12], batch.places[:] = range(1, 24, 2), range(12)
    weights = random.normal(size=(4, 12))

    monkeypatch.setattr(head, "_CPU_CHUNK", 8)
    monkeypatch.setattr(
        forward,
        "attention_for",
        lambda b, *rest: kernel_attention(b.subtree_end, b.positions, *rest),
    )

    def meshed(params):
        logprobs, *_ = forward.target_logprobs(bind(decoder, params), batch, 1, placement, keep)
        return (logprobs * weights).sum()

    def plain(params):
        model = bind(decoder, params)
        attend = plain_attention(batch.subtree_end, batch.positions, None)
        table = jax.nn.log_softmax(model.logits(model(batch.tokens, batch.positions, attend)))
        return (table[np.arange(4)[:, None], batch.sources[:, :12], batch.targets] * weights).sum()

    found = jax.jit(jax.value_and_grad(meshed))(jax.device_put(params, shardings_of(shapes)))
    expected = jax.jit(jax.value_and_grad(plain))(params)
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4 * np.abs(theirs).max())


async def test_a_sharded_sampler_gives_one_devices_logprobs_after_an_update(rig):
    engine = EmbeddedEngine(rig.single.config)
    await engine.start()
    running, compiles = asyncio.create_task(engine.run()), compile_count()
    await engine.update(1, one_by_one(tensors_of(rig.single.learner, rig)))
    prompt = np.arange(31, dtype=np.int32) % 11
    (reply,) = [c async for c in engine.generate(Request(prompt, 2, 1.0, frozenset(), 0))]
    running.cancel()
    assert compile_count() == compiles
    shards = engine._weights.layers[0]["mlp.up_proj.weight"].addressable_shards
    assert [shard.data.shape for shard in shards] == [(64, 64)] * 2
    logits = rig.single.learner.probe(np.append(prompt, reply.tokens[0]))[-1]
    expected = logits[reply.tokens[1]] - np.logaddexp.reduce(logits)
    assert reply.logprobs[1] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("lora", [None, {"rank": 4}], ids=["full", "lora"])
async def test_on_shared_devices_no_weight_passes_through_the_host(rig, monkeypatch, lora):
    config, learner = rig.meshed.config, rig.meshed.learner
    if lora:
        trained = rig.take_a_step(jax.devices()[:4], lora=lora, learning_rate=0.1)
        config, learner = trained.config, trained.learner
    shared = SharedDevices(0)
    engine, publisher = (
        EmbeddedEngine(config, shared.turns),
        InPlacePublisher(config, rig.shape, shared),
    )
    await engine.start()
    await publisher.take(learner, None)
    with monkeypatch.context() as patch:
        # On a CPU, JAX's own transfer guard does not see a copy to the host.
        patch.setattr(type(jax.numpy.zeros(())), "_value", None)
        patch.setattr(StoredTensors, "__getitem__", None)
        await engine.take(1, publisher.tensors())
        compiles = compile_count()
        await engine.take(1, publisher.tensors())
    assert compile_count() == compiles
    running = asyncio.create_task(engine.run())
    assert await check_engine(engine, publisher.probe(), 1e-4, 48) < 1e-4
    # The check would notice if the step had not reached the sampler.
    await engine.update(2, one_by_one(untrained(config, rig)))
    with pytest.raises(Mismatch):
        await check_engine(engine, publisher.probe(), 1e-2, 48)
    running.cancel()


def untrained(config, rig):
    zeros = {name: np.zeros(shape, np.float32) for name, shape in update_shapes(config).items()}
    return zeros if config.train.lora else rig.stored
