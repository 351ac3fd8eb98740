"""bfloat16 is for computing and for serving. The weights that are trained stay float32."""

from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.support.naive import NaiveModel
from tests.support.steps import draw_step, micro_batches, naive_logprobs, step_config
from tests.support.tiny import write_model
from tunix_common.models.config import read_model_config
from tunix_common.models.tensors import StoredTensors
from tunix_trainer.learning.learner import Learner

NORM = "norm.weight"


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    folder = tmp_path_factory.mktemp("precision")
    model = write_model(folder / "model")
    file = model / "model.safetensors"
    save_file({name: t.astype(jnp.bfloat16) for name, t in load_file(file).items()}, file)
    shape = read_model_config(model)
    config = step_config(folder, model, {"learning_rate": 1e-6}, precision="bfloat16")
    learner = Learner(config, shape)
    learner.start_from(StoredTensors(model, shape))
    naive = NaiveModel(model)
    wide = {name: tensor.astype(np.float32) for name, tensor in naive.tensors.items()}
    tokens = np.arange(32) % 11
    rig = SimpleNamespace(learner=learner, start=wide[f"model.{NORM}"])
    rig.logits, rig.expected = learner.probe(tokens), naive.table(wide, tokens)[7::8]
    groups = draw_step(0, naive_logprobs(naive, wide))
    (batch, *_), denominator = micro_batches(model, {}, groups, learner.buckets)
    for _ in range(100):
        learner.accumulate(batch)
        learner.apply(denominator)
    return rig


def test_logits_are_float32_and_near_those_of_a_float32_model(rig):
    assert rig.logits.dtype == np.float32
    table = rig.logits - np.logaddexp.reduce(rig.logits, axis=-1, keepdims=True)
    assert 1e-5 < np.abs(table - rig.expected).max() < 3e-2


def test_steps_too_small_for_bfloat16_add_up_in_the_master_weights(rig):
    # On a steady gradient, Adam moves a weight by the learning rate at each step.
    moved = np.abs(np.asarray(rig.learner.state.params[NORM]) - rig.start)
    assert np.median(moved) == pytest.approx(100 * 1e-6, rel=0.1)
    served = rig.learner.snapshot()[NORM]
    assert served.dtype == jnp.bfloat16
    np.testing.assert_array_equal(np.asarray(served, np.float32), rig.start)
