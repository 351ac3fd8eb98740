"""With `expert` and `context` axes, tree rows give the gradient of a loop over single episodes.

`test_sharding.py` runs these with eight CPU devices.
"""

import asyncio

import jax
import numpy as np
import pytest

from tests.support.families import FAMILIES
from tests.support.runs import make_config
from tests.support.steps import draw_step, micro_batches, step_config
from tests.support.tensors import unstack
from tests.support.tiny import write_model
from tests.trainer.test_family_gradients import FamilyBench, check_adapter, check_step
from tests.trainer.test_gradient import settings_for
from tests.trainer.test_router_replay import check_given_routes
from tunix_common.models.config import read_model_config
from tunix_common.models.placement import trainer_placement
from tunix_common.models.tensors import StoredTensors
from tunix_common.protos.broker_pb2 import Checkpoint
from tunix_trainer.checkpoints import Checkpoints
from tunix_trainer.doctor.attention import check_attention
from tunix_trainer.learning import expert_mesh, head
from tunix_trainer.learning.learner import Learner
from tunix_trainer.learning.programs import TrainPrograms
from tunix_trainer.weights.share import HostShare

BOTH = {"expert": 2, "context": 2}
UP = "linear_expert_layers.mlp.experts.up_proj.weight"


@pytest.fixture(scope="module", autouse=True)
def small_parts():
    """The head has several chunks, and the experts several rounds."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(head, "_CPU_CHUNK", 24)
        patch.setattr(expert_mesh, "ROUND_SHARE", 0.3)
        yield


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return FamilyBench(tmp_path_factory.mktemp("hybrid"), "qwen3_5_moe", mesh=BOTH, remat=True)


def test_a_hybrid_mixture(hybrid):
    assert hybrid.learner.placement.shape.in_use() == {"data": 1, "fsdp": 2, "tensor": 1} | BOTH
    check_step(hybrid)


def test_given_routes(hybrid):
    hybrid.learner.start_from(StoredTensors(hybrid.model, hybrid.config))
    check_given_routes(hybrid)


def test_published_pieces_make_up_the_weights(hybrid, tmp_path):
    share = HostShare(make_config(tmp_path, hybrid.model), hybrid.config)
    expected = unstack(jax.tree.map(np.array, hybrid.learner.snapshot()), hybrid.config)
    found = {name: np.zeros_like(tensor) for name, tensor in expected.items()}
    for piece in asyncio.run(share.publish(1, hybrid.learner.snapshot())):
        box = tuple(slice(a, a + n) for a, n in zip(piece.start, piece.shape, strict=True))
        array = share.server.versions[1].arrays[piece.checksum]
        found[piece.tensor][box] += array.reshape(tuple(piece.shape))
    jax.tree.map(np.testing.assert_array_equal, found, expected)


def test_a_checkpoint_is_restored_without_the_axes(hybrid, tmp_path):
    state, checkpoints = hybrid.learner.state, Checkpoints(str(tmp_path), "eight")
    assert {shard.data.shape for shard in state.params[UP].addressable_shards} == {(2, 4, 8, 24)}
    checkpoints.begin_save(1, state)
    checkpoints.wait()
    config = make_config(tmp_path, hybrid.model, **settings_for())
    placement = trainer_placement(config, hybrid.config, jax.devices()[:2])
    shapes = TrainPrograms(config, hybrid.config, placement).state
    restored = checkpoints.restore(Checkpoint(step=1, trainer="eight"), shapes)
    jax.tree.map(np.testing.assert_array_equal, restored, state)


def test_the_doctor_finds_attention_right(hybrid):
    findings = check_attention(hybrid.config, hybrid.learner.placement, 160)
    assert [finding.verdict for finding in findings] == ["note", "ok", "ok"]


@pytest.mark.parametrize(
    ("family", "mesh", "keys"),
    [
        # Each device has one key head, which its `context` axis must share.
        ("qwen3_moe", BOTH | {"tensor": 2}, {}),
        ("qwen3_moe", {"data": 2, "fsdp": 2, "context": 2}, {}),
        ("qwen3_5", {"context": 2, "tensor": 2}, {"linear_num_key_heads": 4}),
    ],
    ids=["with tensor", "experts gathered", "dense hybrid"],
)
def test_other_families_and_meshes(tmp_path, family, mesh, keys):
    check_step(FamilyBench(tmp_path, family, keys, mesh=mesh))


def test_an_adapter(tmp_path):
    check_adapter(tmp_path, "qwen3_moe", mesh={"expert": 4, "context": 2})


def test_a_critic_has_one_devices_gradient(tmp_path):
    model = write_model(tmp_path / "model", scale=0.1, **FAMILIES["qwen3_moe"])
    shape, groups = read_model_config(model), draw_step(0, lambda ids: np.full(len(ids), -2.4))
    train = {"algorithm": "ppo", "gae_lambda": 0.9}

    def gradient(devices, **mesh):
        learner = Learner(step_config(tmp_path, model, train | {"mesh": mesh}), shape, devices)
        learner.start_from(StoredTensors(model, shape))
        # At 0, the value head would pass no gradient on.
        params, name = learner.state.params, "critic.value_head.weight"
        params[name] = jax.device_put(np.linspace(-1, 1, 64, dtype="f4"), params[name].sharding)
        for batch in micro_batches(model, train, groups, learner.buckets)[0]:
            learner.accumulate(batch)
        return learner._gradient

    meshed = gradient(jax.devices(), **BOTH)
    for name, expected in gradient(jax.devices()[:1]).items():
        scale = np.abs(expected).max()
        assert scale > 0
        np.testing.assert_allclose(meshed[name], expected, 0, 1e-4 * scale, err_msg=name)
