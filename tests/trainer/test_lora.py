"""A LoRA run trains, sends and saves the adapter alone, and both sides compute the same model."""

import asyncio
import json

import jax
import numpy as np
import pytest
from ml_dtypes import bfloat16
from safetensors.numpy import load_file

from tests.support import papers
from tests.support.naive import NaiveModel
from tests.support.steps import (
    LONGEST,
    TEMPERATURE,
    Played,
    draw_step,
    micro_batches,
    naive_logprobs,
    step_config,
)
from tests.support.tensors import unstack
from tests.support.tiny import write_model
from tunix_common.config.lora import LoraConfig
from tunix_common.models.adapters import Merged
from tunix_common.models.blocks import Linear
from tunix_common.models.config import read_model_config
from tunix_common.models.decoder import bind
from tunix_common.models.tensors import StoredTensors, transpose_layers
from tunix_sampler.engines.base import Request
from tunix_sampler.engines.embedded.engine import EmbeddedEngine
from tunix_sampler.engines.updates import one_by_one
from tunix_trainer.checkpoints import Checkpoints
from tunix_trainer.export import export, export_adapter
from tunix_trainer.learning.learner import Learner
from tunix_trainer.learning.lora import AdaptedLinear

LORA = {"rank": 3, "alpha": 6, "targets": ["q_proj", "o_proj", "down_proj"]}
TRAIN = {"lora": LORA, "kl": 0.3, "learning_rate": 0.02}


class Trained:
    """A learner that has taken one step."""

    def __init__(self, root, train=TRAIN, **keys):
        self.folder = write_model(root / "model", hidden_size=32, scale=0.15)
        self.model, self.naive = read_model_config(self.folder), NaiveModel(self.folder)
        self.train, self.config = train, step_config(root, self.folder, train, **keys)
        self.learner = Learner(self.config, self.model)
        self.learner.start_from(StoredTensors(self.folder, self.model))
        groups = draw_step(0, naive_logprobs(self.naive, self.naive.tensors))
        self.first_step = self.learner.apply(self.accumulate(groups))

    def accumulate(self, groups):
        batches, denominator = micro_batches(self.folder, self.train, groups, self.learner.buckets)
        for batch in batches:
            self.learner.accumulate(batch)
        return denominator

    def adapter(self):
        return unstack(jax.tree.map(np.array, self.learner.snapshot()), self.model)

    def merged(self, adapter):
        tensors = dict(self.naive.tensors)
        for name in (name for name in adapter if "lora_A" in name):
            update = adapter[name.replace("lora_A", "lora_B")] @ adapter[name]
            tensors[name.replace("lora_A.", "")] = tensors[name.replace("lora_A.", "")] + 2 * update
        return tensors


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return Trained(tmp_path_factory.mktemp("lora"))


def test_training_starts_at_the_model_itself(trained):
    assert trained.first_step["kl"] < 1e-9 < trained.first_step["grad_norm"]


def test_only_the_chosen_factors_are_sent_and_saved(trained):
    a_and_b = {
        "self_attn.q_proj": [(3, 32), (32, 3)],
        "self_attn.o_proj": [(3, 32), (32, 3)],
        "mlp.down_proj": [(3, 128), (32, 3)],
    }
    expected = {
        f"model.layers.{layer}.{module}.lora_{factor}.weight": shape
        for layer in range(2)
        for module, shapes in a_and_b.items()
        for factor, shape in zip("AB", shapes, strict=True)
    }
    assert {name: tensor.shape for name, tensor in trained.adapter().items()} == expected
    saved = sum(leaf.size for leaf in jax.tree.leaves(trained.learner.state))
    assert saved == 3 * sum(map(np.prod, expected.values())) + 1  # Two moments, and Adam's count.


def test_the_gradient_is_that_of_the_merged_model_with_the_base_as_reference(trained):
    naive, adapter = trained.naive, trained.adapter()
    current, base = (naive_logprobs(naive, t) for t in (trained.merged(adapter), naive.tensors))
    groups = draw_step(1, current)
    denominator = trained.accumulate(groups)
    total = jax.tree.map(np.array, trained.learner._gradient)
    trained.learner.drop_partial_step()

    @jax.jit
    @jax.grad
    def pull_back(adapter, tokens, by_logprob):
        return naive.logprobs(trained.merged(adapter), tokens, TEMPERATURE) @ by_logprob

    _, gradients = papers.loss_and_gradients(
        lambda *arguments: papers.grpo(*arguments, beta=0.3),
        [[played.as_sample(current, base) for played in group] for group in groups],
    )
    parts = [
        pull_back(adapter, *(np.pad(a, (0, LONGEST - len(a))) for a in (tokens, part)))
        for played, gradient in zip([p for group in groups for p in group], gradients, strict=True)
        for (tokens, _), part in zip(played.segments, played.split(gradient), strict=True)
    ]
    for name, found in unstack(transpose_layers(total), trained.model).items():
        expected = sum(np.asarray(part[name]) for part in parts)
        assert np.linalg.norm(found / denominator - expected) < 1e-3 * np.linalg.norm(expected), (
            name
        )


def test_exports_hold_the_merged_model_or_the_adapter_and_never_both(trained, tmp_path):
    checkpoints = Checkpoints(str(tmp_path), "saved")
    checkpoints.begin_save(1, trained.learner.state)
    checkpoints.wait()
    out, adapter = tmp_path / "out", trained.adapter()
    arguments = trained.config.model, str(tmp_path / "saved"), 1, out, trained.config.train.lora

    export_adapter(*arguments)
    np.testing.assert_equal(
        load_file(out / "adapter_model.safetensors"),
        {f"base_model.model.{name}": tensor for name, tensor in adapter.items()},
    )
    assert json.loads((out / "adapter_config.json").read_text())["r"] == 3

    export(*arguments)
    assert not list(out.glob("adapter*"))
    found = load_file(out / "model.safetensors")
    for name, expected in trained.merged(adapter).items():
        np.testing.assert_allclose(found[name], expected, atol=1e-6)


@pytest.mark.slow
async def test_sampler_and_trainer_agree_in_bfloat16(tmp_path):
    train = {"lora": LORA, "learning_rate": 0.02}
    trained = Trained(tmp_path, train, precision="bfloat16", sampler={"max_sequences": 4})
    engine = EmbeddedEngine(trained.config)
    assert engine.shapes == {name: tensor.shape for name, tensor in trained.adapter().items()}
    await engine.start()

    async def gap():
        """The mean difference between the trainer's logprobs and those of new replies."""
        group, prompt = [], np.array([0, 6, 7], np.int32)
        for seed in range(4):
            request = Request(prompt, 40, TEMPERATURE, frozenset(), seed)
            (chunk,) = [chunk async for chunk in engine.generate(request)]
            segment = np.append(prompt, chunk.tokens), np.arange(43) >= 3
            group.append(Played(seed, [segment], np.array(chunk.logprobs)))
        trained.accumulate([group])
        sums = trained.learner.metric_sums()
        trained.learner.drop_partial_step()
        return sums["logprob_gap"] / sums["targets"]

    serving = asyncio.create_task(engine.run())
    try:
        stale = await gap()
        await engine.update(1, one_by_one(trained.adapter()))
        fresh = await gap()
        assert fresh < min(0.02, stale / 5)
    finally:
        serving.cancel()


def test_an_update_that_bfloat16_rounds_away_is_hidden_from_both_sides():
    lora = LoraConfig(rank=1, alpha=1)
    linear = Linear({"weight": (2, 3)})
    # 1 + 2**-8 is halfway between two bfloat16 numbers, and the base must be rounded first.
    weight = np.array([[1, 1 + 2**-8, 1], [-1, -1, -1]], np.float32)
    a, b = np.array([[1], [0]], np.float32), np.array([[2**-9, 2**-9, 2**-6]], np.float32)
    params = {"weight": weight.astype(bfloat16), "lora_A.weight": a, "lora_B.weight": b}
    # The second row cancels the first, so that the output could show what a weight cannot.
    apply = jax.jit(lambda params: bind(AdaptedLinear(linear, lora), params)(np.ones(2, bfloat16)))
    adapter = {"m.lora_A.weight": a.T.astype(bfloat16), "m.lora_B.weight": b.T.astype(bfloat16)}
    served = Merged({"m.weight": weight.T}, adapter, lora)["m.weight"].astype(np.float32)
    assert apply(params).tolist() == served.sum(1).tolist() == [0, 0, 2**-6]
