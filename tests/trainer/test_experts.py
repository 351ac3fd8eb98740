"""The experts' grouped products drop no token, however uneven the load is."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tunix_common.models import experts
from tunix_common.models.experts import ExpertWeights, mix_experts
from tunix_common.protos.broker_pb2 import Bucket
from tunix_trainer.learning.batches import empty_batch
from tunix_trainer.learning.expert_load import count_load, load_metrics
from tunix_trainer.learning.expert_mesh import mix_own_experts

TOKENS, EXPERTS = 75, 6
RANDOM = np.random.default_rng(0)
ROUTES = {
    "spread": RANDOM.random((TOKENS, EXPERTS)).argsort()[:, :2],
    "all to the first and the last": np.tile([5, 0], (TOKENS, 1)),
    "all to one half": np.tile([4, 3], (TOKENS, 1)),
    "one token apart": np.array([[1, 4]] + [[2, 3]] * (TOKENS - 1)),
}
X, GATES, *MATRICES = (
    RANDOM.normal(size=shape).astype(np.float32)
    for shape in [(TOKENS, 5), (TOKENS, 2), (EXPERTS, 5, 7), (EXPERTS, 5, 7), (EXPERTS, 7, 5)]
)


def each_token_alone(x, routes, gates, weights):
    gate, up = (jnp.einsum("td,tedu->teu", x, m[routes]) for m in (weights.gate, weights.up))
    return jnp.einsum("te,teu,teud->td", gates, jax.nn.silu(gate) * up, weights.down[routes])


def on_two_devices(x, routes, gates, weights):
    """An even load takes each of them two rounds, and the most uneven takes four."""

    def own_part(first, own):
        return mix_own_experts(x, routes - first, gates, own, round_size=40)

    halves = jax.tree.map(lambda stack: stack.reshape(2, -1, *stack.shape[1:]), weights)
    return jax.lax.map(lambda half: own_part(*half), (jnp.array([0, 3]), halves)).sum(0)


@functools.partial(jax.jit, static_argnums=0)
def with_gradients(mix, routes):
    output, pull_back = jax.vjp(
        lambda x, *rest: mix(x, routes, *rest), X, GATES, ExpertWeights(*MATRICES)
    )
    return jax.tree.leaves((output, pull_back(X[::-1])))


def check(mix, routes):
    pairs = zip(with_gradients(mix, routes), with_gradients(each_token_alone, routes), strict=True)
    for found, expected in pairs:
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("load", ROUTES)
def test_outputs_and_gradients(load):
    check(mix_experts, ROUTES[load])


@pytest.mark.parametrize("load", ROUTES)
def test_devices_that_share_out_the_experts_add_up_to_the_same(load):
    check(on_two_devices, ROUTES[load])


def test_the_operations_that_a_tpu_takes_give_the_same(monkeypatch):
    monkeypatch.setattr(experts.jax.lax, "platform_dependent", lambda *x, tpu, default: tpu(*x))
    check(functools.partial(mix_experts), ROUTES["spread"])


def test_the_load_counts_no_padding():
    # A trunk of two tokens with two leaves, and then two tokens of padding.
    batch = empty_batch(Bucket(rows=1, length=6, targets=1), [])
    batch.positions[0], batch.subtree_end[0] = [0, 1, 2, 2, 0, 0], [4, 4, 3, 4, 5, 6]
    by_layer = [[[0, 1]] * 4 + [[2, 3]] * 2, [[0, 1], [2, 3]] * 3]
    counts = np.asarray(
        jax.jit(count_load, static_argnums=2)(np.stack(by_layer, 1)[None], batch, 4)
    )
    assert counts.tolist() == [[4, 4, 0, 0], [2, 2, 2, 2]]
    assert load_metrics(counts) == {"expert_load": 1.5, "expert_load_max": 2, "idle_experts": 0.25}
