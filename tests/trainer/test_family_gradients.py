"""With experts and with linear attention, tree rows give the gradient of a loop over episodes."""

import functools
import json

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.support.families import FAMILIES
from tests.support.naive_qwen import NaiveQwen, logits
from tests.support.runs import make_config
from tests.support.tensors import unstack
from tests.support.tiny import write_model
from tests.trainer.test_gradient import LONGEST, Bench, draw_groups, settings_for
from tunix_common.models.config import read_model_config
from tunix_common.models.decoder import Decoder, Operators, bind, shapes_of
from tunix_common.models.parameters import factor_names
from tunix_common.models.tensors import StoredTensors, as_published, stack_param
from tunix_trainer.attention.backends import plain_attention
from tunix_trainer.learning.learner import Learner

_PLAIN_ROTARY = {"rope_parameters": FAMILIES["qwen3_5"]["rope_parameters"]}
KEYS = {
    "qwen3_moe": FAMILIES["qwen3_moe"]
    | {"norm_topk_prob": False, "num_hidden_layers": 3, "mlp_only_layers": [1]},
    "qwen3_5": FAMILIES["qwen3_5"],
    "qwen3_5_moe": FAMILIES["qwen3_5_moe"] | _PLAIN_ROTARY,
}


class FamilyBench(Bench):
    def __init__(self, folder, family, keys=None, **train):
        keys = KEYS[family] | (keys or {})
        self.model = write_model(folder / "model", scale=0.15, hidden_size=32, **keys)
        self.config = read_model_config(self.model)
        config = make_config(folder, self.model, **settings_for(buckets=[LONGEST], **train))
        self.learner = Learner(config, self.config)
        self.learner.start_from(StoredTensors(self.model, self.config))
        self.naive = NaiveQwen(self.model)
        self._gradient = jax.jit(jax.grad(self._segment_loss))

    def _segment_gradient(self, tensors, *segment):
        """In float64, so that the tolerance has to allow for the trainer's rounding alone."""
        with jax.enable_x64():
            wide = {name: np.asarray(tensor, np.float64) for name, tensor in tensors.items()}
            return jax.device_get(self._gradient(wide, *segment))

    def published(self, tensors):
        return dict(as_published(tensors, self.config))


@pytest.mark.parametrize(
    "family",
    [
        pytest.param("qwen3_moe", marks=pytest.mark.slow),
        pytest.param("qwen3_5", marks=pytest.mark.slow),
        pytest.param("qwen3_5_moe", marks=pytest.mark.lengthy),
    ],
)
def test_a_step_in_tree_rows_has_the_naive_gradient(tmp_path, family):
    check_step(FamilyBench(tmp_path, family))


def check_step(bench):
    for seed, lengths in enumerate([[[2, 5, 30, 90]] * 2, [[9, 12, 7, 11]] * 3, [[70, 3, 60, 1]]]):
        groups = draw_groups(bench, seed, lengths)
        found = bench.published(bench.gradient(*bench.micro_batches(groups, "token")))
        for name, expected in bench.naive_gradient(groups, "token").items():
            # Float32 errs in proportion to a tensor's largest elements, which here reach 3.
            rounding = 2e-5 * max(np.abs(expected).max(), 1)
            np.testing.assert_allclose(found[name], expected, 1e-3, rounding, err_msg=name)
    metrics = bench.learner.apply(1)
    if bench.config.experts:
        # With 2 of 8 experts for each token, none can have over 4 times its share.
        assert 1 < metrics["expert_load"] <= metrics["expert_load_max"] <= 4
    else:
        assert "expert_load" not in metrics


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe"])
def test_an_adapters_gradient_follows_from_the_merged_models(tmp_path, family):
    check_adapter(tmp_path, family)


def check_adapter(folder, family, **train):
    bench = FamilyBench(folder, family, lora={"rank": 2, "alpha": 6}, **train)
    random = np.random.default_rng(0)
    params = bench.learner.state.params
    for name, old in params.items():
        params[name] = jax.device_put(random.normal(0, 0.1, old.shape).astype("f4"), old.sharding)
    adapter = unstack(jax.tree.map(np.array, bench.learner.snapshot()), bench.config)
    merged = dict(StoredTensors(bench.model, bench.config))
    factors = {name: factor_names(name) for name in merged if factor_names(name)[0] in adapter}
    assert any(".experts." in name for name in factors)
    merged |= {name: merged[name] + 3 * adapter[b] @ adapter[a] for name, (a, b) in factors.items()}
    bench.naive.tensors = bench.published(merged)

    groups = draw_groups(bench, 0, [[2, 5, 30, 90]] * 2)
    found = bench.gradient(*bench.micro_batches(groups, "token"))
    # Written out and read again, the naive gradient is split as our tensors are.
    naive = bench.naive_gradient(groups, "token")
    save_file(
        {name: np.ascontiguousarray(t) for name, t in naive.items()},
        bench.model / "model.safetensors",
    )
    by_matrix = StoredTensors(bench.model, bench.config)
    for name, (a, b) in factors.items():
        for factor, expected in [
            (a, adapter[b].mT @ by_matrix[name]),
            (b, by_matrix[name] @ adapter[a].mT),
        ]:
            np.testing.assert_allclose(found[factor], 3 * expected, 1e-3, 2e-5, err_msg=factor)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe"])
def test_given_routes_are_used_and_the_router_still_learns(tmp_path, family):
    folder = write_model(tmp_path, scale=0.15, hidden_size=32, **KEYS[family])
    config, random = read_model_config(folder), np.random.default_rng(0)
    decoder, stored = Decoder(config), StoredTensors(folder, config)
    params = {name: stack_param(name, stored, config) for name in shapes_of(decoder)}
    tokens, positions = random.integers(0, 11, (1, 20)), np.arange(20)[None]
    routes = random.random((1, 20, len(config.routed_layers), 8)).argsort()[..., :2]
    operators = Operators(plain_attention(np.full((1, 20), 20), positions, None))

    @jax.jit
    @functools.partial(jax.value_and_grad, has_aux=True)
    def ours(params, routes):
        model = bind(decoder, params)
        hidden, chosen = model.forward(tokens, positions, operators, routes=routes)
        return model.logits(hidden)[..., 0].sum(), chosen

    @jax.jit
    @jax.value_and_grad
    def naive(tensors):
        keys = json.loads((folder / "config.json").read_text())
        return logits(keys, tensors, tokens[0], routes[0])[:, 0].sum()

    (replayed, _), found = ours(params, routes)
    expected, gradient = naive(NaiveQwen(folder).tensors)
    assert float(replayed) == pytest.approx(float(expected), abs=1e-4)
    router = gradient["model.layers.0.mlp.gate.weight"]
    first = "linear_expert_layers" if config.linear else "expert_layers"
    assert np.abs(router).max() > 0.01
    np.testing.assert_allclose(found[f"{first}.mlp.gate.weight"][0].T, router, rtol=1e-3, atol=1e-4)

    (free, chosen), _ = ours(params, np.full_like(routes, -1))
    (again, same), _ = ours(params, np.asarray(chosen))
    assert free == again != replayed and np.array_equal(chosen, same)
