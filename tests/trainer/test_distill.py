"""Distillation's loss and gradient, against its definition, however the episodes are laid out."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from tests.support.steps import LONGEST, draw_step, micro_batches
from tunix_common.algorithms.base import LossInputs
from tunix_common.algorithms.distill import Distill
from tunix_common.config.train import TrainConfig
from tunix_common.errors import InputError
from tunix_common.protos.broker_pb2 import Bucket
from tunix_trainer.learning.batches import empty_batch, to_batch
from tunix_trainer.learning.loss import loss_inputs, summed_loss

TRAIN = {"algorithm": "distill", "teacher": "some/teacher"}
LARGEST = Bucket(rows=3, length=2 * LONGEST, targets=8 * LONGEST)
# Models that compile in no time: a token's logprob, by the position and the token before it.
POLICY, TEACHER = -np.random.default_rng(1).uniform(0.3, 2.5, (2, LONGEST, 11, 11))


def looking_up(table):
    return lambda tokens: np.append(0, table[np.arange(len(tokens) - 1), tokens[:-1], tokens[1:]])


@functools.cache
def compiled(reward_weight):
    algorithm = Distill(TrainConfig(steps=1, reward_weight=reward_weight, **TRAIN))

    def loss(table, batch):
        sources = jnp.take_along_axis(batch.sources, batch.places, 1)
        position, token = (
            jnp.take_along_axis(a, sources, 1) for a in (batch.positions, batch.tokens)
        )
        logprobs = table[position, token, batch.targets]
        return summed_loss(algorithm, loss_inputs(batch, logprobs, 0 * logprobs, None, {}))

    return jax.jit(jax.grad(loss, has_aux=True))


def token_by_token(groups, reward_weight):
    """On-policy distillation as a policy gradient, with PPO's clip. Returns means over the tokens."""
    loss, divergence, count, gradient = 0, 0, 0, np.zeros_like(POLICY)
    for group in groups:
        rewards = [played.reward for played in group]
        for played in group:
            from_reward = (played.reward - np.mean(rewards)) / (np.std(rewards) + 1e-6)
            places = [
                (t - 1, tokens[t - 1], tokens[t])
                for tokens, mask in played.segments
                for t in np.flatnonzero(mask)
            ]
            for place, sampled in zip(places, played.recorded, strict=True):
                advantage = TEACHER[place] - POLICY[place] + reward_weight * from_reward
                ratio = np.exp(POLICY[place] - sampled)
                is_clipped = ratio > 1.2 if advantage > 0 else ratio < 0.8
                loss -= (np.clip(ratio, 0.8, 1.2) if is_clipped else ratio) * advantage
                gradient[place] -= 0 if is_clipped else ratio * advantage
                divergence, count = divergence + POLICY[place] - TEACHER[place], count + 1
    return loss / count, gradient / count, divergence / count


@pytest.mark.parametrize("reward_weight", [0, 0.5])
@settings(max_examples=8)
@given(
    seed=st.integers(0, 1000),
    rows=st.integers(1, 3),
    lengths=st.sampled_from([[LONGEST], [16, LONGEST], [24, LONGEST, 2 * LONGEST]]),
    targets=st.sampled_from([1, 4]),
    eager=st.booleans(),
)
def test_any_layout_gives_the_naive_loss_and_gradient(
    tiny_model, reward_weight, seed, rows, lengths, targets, eager
):
    buckets = [Bucket(rows=rows, length=n, targets=targets * n) for n in lengths]
    groups, train = draw_step(seed, looking_up(POLICY)), TRAIN | {"reward_weight": reward_weight}
    batches, denominator = micro_batches(
        tiny_model, train, groups, buckets, eager=eager, teacher=looking_up(TEACHER)
    )
    found = []
    for message in batches:
        padded = jax.tree.map(
            lambda a, to: np.pad(
                a, np.stack([np.zeros(2, int), np.subtract(to.shape, a.shape)], 1)
            ),
            to_batch(message, Distill.columns)._replace(source_count=None),
            empty_batch(LARGEST, Distill.columns)._replace(source_count=None),
        )
        gradient, sums = compiled(reward_weight)(POLICY, padded)
        found.append(jax.device_get([sums["loss"], gradient, sums["teacher_kl"]]))
    expected = token_by_token(groups, reward_weight)
    for parts, naive in zip(zip(*found, strict=True), expected, strict=True):
        np.testing.assert_allclose(sum(parts) / denominator, naive, rtol=1e-4, atol=1e-6)


def test_in_expectation_the_gradient_is_that_of_the_reverse_kl_divergence():
    """Every token is a target, weighted by the chance that a slightly stale sampler drew it."""
    random = np.random.default_rng(0)
    logits, teacher = random.normal(size=7), jax.nn.log_softmax(random.normal(size=7))
    sampler = jax.nn.log_softmax(logits + random.uniform(-0.05, 0.05, 7))
    algorithm = Distill(TrainConfig(steps=1, **TRAIN))

    def expected_loss(logits):
        columns = {"logprobs": sampler, "teacher_logprobs": teacher, "advantages": jnp.ones(7)}
        inputs = dict.fromkeys(LossInputs._fields) | {"columns": columns, "entropy": 0 * logits}
        inputs["logprobs"] = jax.nn.log_softmax(logits)
        return jnp.exp(sampler) @ algorithm.loss(LossInputs(**inputs))[0]

    policy = np.exp(logits) / np.exp(logits).sum()
    gap = np.log(policy) - np.asarray(teacher)
    found = jax.jit(jax.grad(expected_loss))(logits)
    np.testing.assert_allclose(found, policy * (gap - policy @ gap), atol=1e-6)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"algorithm": "distill"}, "needs a `teacher`"),
        ({"teacher": "some/teacher"}, "`teacher` is for `algorithm: distill`"),
        ({"reward_weight": 1}, "`reward_weight` is for `algorithm: distill`"),
    ],
)
def test_the_keys_go_together(keys, cause):
    with pytest.raises(ValidationError, match=cause):
        TrainConfig(steps=1, **keys)


def test_groups_of_one_are_refused_only_if_rewards_count():
    Distill(TrainConfig(steps=1, **TRAIN)).check_group_size(1)
    mixed = Distill(TrainConfig(steps=1, reward_weight=1, **TRAIN))
    mixed.check_group_size(2)
    with pytest.raises(InputError, match="`reward_weight` compares the episodes of a group"):
        mixed.check_group_size(1)
