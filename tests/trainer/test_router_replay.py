"""The trainer follows the routes that episodes bring, from the broker's log to the gradient."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.episodes import make_episode, make_segment
from tests.support.naive_qwen import logits
from tests.trainer.test_family_gradients import FamilyBench
from tests.trainer.test_gradient import CLIP, LONGEST, TEMPERATURE, draw_groups
from tunix_common.models.routes import RouteFormat

pytestmark = pytest.mark.slow


def routes_of(group, tokens, layers):
    """Any experts. All groups agree on the first two tokens' routes, and on no later ones."""
    first = (tokens + np.arange(len(tokens)) + group * (np.arange(len(tokens)) > 1))[:, None]
    return (first[..., None] + np.arange(layers)[:, None] + [0, 3]) % 8


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe"])
def test_the_gradient_is_that_of_single_episodes_along_their_routes(tmp_path, family):
    check_given_routes(FamilyBench(tmp_path, family))


def check_given_routes(bench):
    keys, stored = (
        json.loads((bench.model / "config.json").read_text()),
        RouteFormat.of(bench.config),
    )
    groups = draw_groups(bench, 0, [[2, 5, 30, 90], [9, 12, 7, 11]])

    @jax.jit
    @jax.grad
    def gradient(tensors, tokens, sampled, recorded, routes, advantage):
        table = jax.nn.log_softmax(logits(keys, tensors, tokens, routes) / TEMPERATURE)
        ratio = jnp.exp(table[jnp.arange(LONGEST - 1), tokens[1:]] - recorded[1:])
        surrogate = jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - CLIP, 1 + CLIP) * advantage)
        return -jnp.sum(surrogate * sampled[1:])

    played, parts, targets = [[] for _ in groups], [], 0
    for number, group in enumerate(groups):
        rewards = [reward for reward, _ in group if reward is not None]
        for reward, segments in group:
            episode = make_episode(0, 0, reward, [make_segment(*segment) for segment in segments])
            played[number].append((reward, episode))
            for segment, message in zip(segments, episode.segments, strict=False):
                padded = [np.pad(array, (0, LONGEST - len(array))) for array in segment]
                routes = routes_of(number, padded[0], stored.layers)
                message.routes = stored.pack(routes[: len(segment[0]) - 1])
                advantage = (reward - np.mean(rewards)) / (np.std(rewards) + 1e-6)
                parts.append(gradient(bench.naive.tensors, *padded, routes, advantage))
                targets += segment[1].sum()

    found = bench.published(bench.gradient(*bench.micro_batches(played, "token")))
    for name in parts[0]:
        expected = sum(np.asarray(part[name]) for part in parts) / targets
        rounding = max(2e-5, 5e-5 * np.abs(expected).max())
        np.testing.assert_allclose(found[name], expected, 1e-3, rounding, err_msg=name)
    metrics = bench.learner.apply(1)
    # The router's own pair of experts is one of 28.
    assert metrics["routes_replayed"] == 1 and 0.85 < metrics["routes_overruled"] < 1

    bench.gradient(*bench.micro_batches(groups, "token"))
    metrics = bench.learner.apply(1)
    assert metrics["routes_replayed"] == 0 and "routes_overruled" not in metrics
