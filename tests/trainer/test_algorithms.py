"""Each algorithm's loss and gradient are its paper's, however the broker lays the episodes out."""

import functools
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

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
from tests.support.table_policy import (
    LARGEST,
    POLICY,
    REFERENCE,
    logprobs_from,
    padded_batch,
    places_in_table,
)
from tests.support.tensors import unstack
from tests.support.tiny import write_model
from tunix_common.algorithms.grpo import Grpo
from tunix_common.config.train import TrainConfig
from tunix_common.errors import InputError
from tunix_common.models.config import read_model_config
from tunix_common.models.tensors import StoredTensors, transpose_layers
from tunix_common.protos.broker_pb2 import Bucket
from tunix_trainer.learning.batches import empty_batch
from tunix_trainer.learning.learner import Learner
from tunix_trainer.learning.loss import loss_inputs, summed_loss

CASES = {
    **{
        name: ({"algorithm": name}, getattr(papers, name))
        for name in ("grpo", "dr_grpo", "dapo", "rloo", "gspo", "cispo")
    },
    "dppo": ({"loss": "dppo"}, papers.dppo),
    "kl": ({"kl": 0.3}, functools.partial(papers.grpo, beta=0.3)),
}


@functools.cache
def compiled(train_json):
    train = TrainConfig.model_validate_json(train_json)

    def loss(table, batch):
        sources = jnp.take_along_axis(batch.sources, batch.places, 1)
        before = [jnp.take_along_axis(a, sources, 1) for a in (batch.positions, batch.tokens)]
        logprobs, reference = (t[*before, batch.targets] for t in (table, jnp.array(REFERENCE)))
        inputs = loss_inputs(batch, logprobs, 0 * logprobs, reference if train.kl else None, {})
        return summed_loss(Grpo(train), inputs)

    return jax.jit(jax.grad(loss, has_aux=True))


def table_gradient(train, batches, denominator):
    """Returns the gradient, and the sums of the metrics."""
    total, sums = 0, Counter()
    for message in batches:
        padded = padded_batch(message, Grpo.columns)
        gradient, own = compiled(TrainConfig(steps=1, **train).model_dump_json())(POLICY, padded)
        total += np.asarray(gradient) / denominator
        sums.update({name: float(value) for name, value in own.items()})
    return total, sums


def expected(case, groups, current, reference):
    """The paper's loss, and for each segment its tokens and the gradient by their logprobs."""
    samples = [[played.as_sample(current, reference) for played in group] for group in groups]
    loss, gradients = papers.loss_and_gradients(CASES[case][1], samples)
    episodes = [played for group in groups for played in group]
    return loss, [
        (tokens, part)
        for played, gradient in zip(episodes, gradients, strict=True)
        for (tokens, _), part in zip(played.segments, played.split(gradient), strict=True)
    ]


def check_layout(model, case, groups, buckets, eager=False):
    train, kept = CASES[case][0], groups[1:] if case == "dapo" else groups
    batches, denominator = micro_batches(
        model, train, groups, buckets, places=len(kept), eager=eager
    )
    gradient, sums = table_gradient(train, batches, denominator)

    loss, segments = expected(case, kept, logprobs_from(POLICY), logprobs_from(REFERENCE))
    naive = np.zeros_like(POLICY)
    for tokens, part in segments:
        np.add.at(naive, places_in_table(tokens), part[1:])
    np.testing.assert_allclose(sums["loss"] / denominator, loss, rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(gradient, naive, rtol=1e-4, atol=1e-6)
    return sums


@pytest.mark.parametrize("case", CASES)
@settings(max_examples=8)
@given(
    seed=st.integers(0, 1000),
    rows=st.integers(1, 3),
    lengths=st.sampled_from([[LONGEST], [16, LONGEST], [24, LONGEST, 2 * LONGEST]]),
    targets=st.sampled_from([1, 4]),
    eager=st.booleans(),
)
def test_any_layout_gives_the_papers_loss_and_gradient(
    tiny_model, case, seed, rows, lengths, targets, eager
):
    buckets = [Bucket(rows=rows, length=n, targets=targets * n) for n in lengths]
    sums = check_layout(tiny_model, case, draw_step(seed, logprobs_from(POLICY)), buckets, eager)
    assert 0 < sums["clipped"] < sums["targets"]


def long_episodes(drifts):
    """A group whose episodes each have two segments that share nothing and fill a row apiece."""
    mask = np.arange(LONGEST) > 0
    group = []
    for index in range(4):
        played = Played(index, [(np.full(LONGEST, index + n), mask) for n in (1, 6)], None)
        recorded = played.sampled(logprobs_from(POLICY)) + np.repeat(drifts, LONGEST - 1)
        group.append(played._replace(recorded=recorded))
    return [group]


def test_gspo_takes_one_ratio_over_segments_in_different_rows(tiny_model):
    bucket = Bucket(rows=3, length=LONGEST, targets=LONGEST)
    assert check_layout(tiny_model, "gspo", long_episodes([0.2, -0.2]), [bucket])["clipped"] == 0


def test_gspo_trains_an_episode_that_fits_no_micro_batch_by_its_segments(tiny_model, caplog):
    bucket = Bucket(rows=1, length=LONGEST, targets=LONGEST)
    check_layout(tiny_model, "gspo", long_episodes([0.1, 0.1]), [bucket])
    assert "episode 3 of group 0 does not fit one micro-batch" in caplog.text


@pytest.mark.parametrize("case", CASES)
def test_only_a_kl_term_pays_for_episodes_without_an_advantage(tiny_model, case):
    groups = draw_step(0, logprobs_from(POLICY), groups=2)
    train = CASES[case][0] | {"filter": "keep_all"}
    assert bool(micro_batches(tiny_model, train, groups[:1], [LARGEST])[0]) == (case == "kl")


def test_a_users_functions_replace_the_built_in_ones(tiny_model, tmp_path):
    (tmp_path / "own.py").write_text(
        "def advantage(rewards): return rewards\n"
        "def aggregation(tokens): return 3, 2\n"
        "def filter(rewards): return rewards[0] != 0.5\n"
        "def loss(targets): return targets.advantages * targets.logprobs, {'one': targets.ratio**0}\n"
    )
    train = {k: f"{tmp_path}/own.py:{k}" for k in ("advantage", "aggregation", "filter", "loss")}
    groups = draw_step(0, logprobs_from(POLICY), groups=2)
    batches, denominator = micro_batches(tiny_model, train, groups, [LARGEST], places=1)
    _, sums = table_gradient(train, batches, denominator)
    by_hand = sum(3 * p.reward * p.sampled(logprobs_from(POLICY)).sum() for p in groups[1])
    assert (denominator, sums["loss"]) == (8, pytest.approx(by_hand, rel=1e-5))
    assert sums["one"] == sum(len(played.recorded) for played in groups[1])


@pytest.mark.parametrize("result", ["t.ratio", "t.ratio.sum(), {}", "t.ratio, {'a': 1}"])
def test_a_loss_that_returns_the_wrong_thing_is_named(tmp_path, result):
    (tmp_path / "own.py").write_text(f"def f(t): return {result}")
    train = TrainConfig(steps=1, loss=f"{tmp_path}/own.py:f")
    with pytest.raises(InputError, match=r"train\.loss: .*own\.py:f must return the losses"):
        compiled(train.model_dump_json())(POLICY, empty_batch(LARGEST, Grpo.columns))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The model that is trained, and another for it to have started from."""
    root, keys = tmp_path_factory.mktemp("algorithms"), {"hidden_size": 32, "scale": 0.15}
    folder, start = (write_model(root / str(seed), seed=seed, **keys) for seed in (0, 1))
    naive = NaiveModel(folder)

    @jax.jit
    @jax.grad
    def pull_back(tensors, tokens, by_logprob):
        return naive.logprobs(tensors, tokens, TEMPERATURE) @ by_logprob

    return folder, start, naive, pull_back


@pytest.mark.parametrize(
    "case",
    ["gspo", "kl", *(pytest.param(c, marks=pytest.mark.slow) for c in ("dr_grpo", "dapo", "rloo"))],
)
def test_the_learner_computes_the_same_on_a_real_model(models, tmp_path, case):
    folder, start, naive, pull_back = models
    model, train = read_model_config(folder), CASES[case][0]
    learner = Learner(step_config(tmp_path, folder, train), model)
    learner.start_from(StoredTensors(folder, model))
    learner.load_frozen(StoredTensors(start, model))

    current, reference = (
        naive_logprobs(naive, tensors) for tensors in (naive.tensors, NaiveModel(start).tensors)
    )
    groups = draw_step(1, current)[case == "dapo" :]
    batches, denominator = micro_batches(folder, train, groups, learner.buckets)
    for batch in batches:
        learner.accumulate(batch)
    found = unstack(transpose_layers(jax.tree.map(np.array, learner._gradient)), model)

    loss, segments = expected(case, groups, current, reference)
    parts = [
        pull_back(naive.tensors, *(np.pad(a, (0, LONGEST - len(a))) for a in segment))
        for segment in segments
    ]
    for name, gradient in found.items():
        total = sum(np.asarray(part[name]) for part in parts)
        assert np.linalg.norm(gradient / denominator - total) < 1e-3 * np.linalg.norm(total), name
    assert learner.apply(denominator)["loss"] == pytest.approx(loss, rel=1e-3, abs=1e-4)
