"""Gated DeltaNet in chunks over a tree row equals a token-by-token walk from each token's parent."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tunix_common.models import tree_recurrence as chunked
from tunix_common.models.config import LinearAttention

SIZES = LinearAttention(frozenset(), key_heads=2, value_heads=4, key_size=4, value_size=3, taps=4)
# Not a whole number of chunks.
LENGTH = 4 * chunked.CHUNK - 5


def lay_out(branches):
    """Positions and parents. A branch is how far it steps back from the last token, and its length."""
    positions, parents, path = [], [], []
    for back, length in [*branches, *[(LENGTH, 1)] * LENGTH]:
        del path[max(len(path) - back, 0) :]
        for _ in range(length):
            parents.append(path[-1] if path else -1)
            positions.append(len(path))
            path.append(len(positions) - 1)
    return np.array(positions[:LENGTH]), np.array(parents[:LENGTH])


def token_by_token(parents, x, taps, log_decay, strength):
    """Keeps every token's state and last inputs. The place -1 stays zero, for the roots."""

    def token(kept, n):
        states, windows = kept
        window = jnp.concatenate([windows[parents[n], 1:], x[n, None]])
        q, k, v = jnp.split(jax.nn.silu(jnp.sum(window * taps, 0)), [4, 8], -1)
        q, k = (a / jnp.sqrt(jnp.sum(a * a, -1, keepdims=True) + 1e-6) for a in (q, k))
        state = states[parents[n]] * jnp.exp(log_decay[n])[..., None, None]
        error = v.reshape(2, 2, 3) - jnp.einsum("hk,hgkv->hgv", k, state)
        state += jnp.einsum("hk,hg,hgv->hgkv", k, strength[n], error)
        output = jnp.einsum("hk,hgkv->hgv", q, state) / 2
        return (states.at[n].set(state), windows.at[n].set(window)), output

    empty = jnp.zeros((LENGTH + 1, 2, 2, 4, 3)), jnp.zeros((LENGTH + 1, *taps.shape))
    return jax.lax.scan(token, empty, jnp.arange(LENGTH))[1]


def in_chunks(positions, x, taps, log_decay, strength):
    row = positions[None], x[None], taps, log_decay[None], strength[None]
    return chunked.tree_recurrence(*row, sizes=SIZES)[0]


def with_gradients(recurrence, tree, inputs, cotangent):
    output, pull_back = jax.vjp(functools.partial(recurrence, tree), *inputs)
    return output, *pull_back(cotangent)


compiled = jax.jit(with_gradients, static_argnums=0)


def check(recurrence, branches, decay):
    (positions, parents), random = lay_out(branches), np.random.default_rng(0)
    x, taps, cotangent = (
        random.normal(size=shape).astype(np.float32)
        for shape in [(LENGTH, 2, SIZES.channels), (4, 2, SIZES.channels), (LENGTH, 2, 2, 3)]
    )
    rate, strength = random.random((2, LENGTH, 2, 2), np.float32)
    inputs = x, taps, -decay * rate, strength
    found = compiled(recurrence, positions, inputs, cotangent)
    expected = compiled(token_by_token, parents, inputs, cotangent)
    for ours, naive in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, naive, rtol=0, atol=1e-4 * np.abs(naive).max())


@settings(max_examples=40)
@given(
    branches=st.lists(st.tuples(*[st.integers(1, 5) | st.integers(1, 140)] * 2), max_size=20),
    decay=st.sampled_from([0.01, 0.3, 20.0]),
)
@example(branches=[(0, LENGTH)], decay=0.01)
@example(branches=[(0, 64), (1, 1), (0, 63), (64, 64), (65, 10)], decay=0.01)  # At chunks' edges.
@example(branches=[(0, 130), (30, 3), (50, 3), (40, 70), (75, 9)], decay=0.01)  # From far back.
@example(branches=[(0, 70), *[(1, 1)] * 150], decay=0.01)  # More children than one scatter takes.
def test_outputs_and_gradients_in_any_forest(branches, decay):
    check(in_chunks, branches, decay)


@pytest.mark.lengthy
def test_in_a_long_row_the_heads_take_turns(monkeypatch):
    monkeypatch.setattr(chunked, "_MOST_AT_ONCE", 1)
    check(functools.partial(in_chunks), [(0, 130), (30, 3), (50, 3), (40, 70), (75, 9)], 0.01)
