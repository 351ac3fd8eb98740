"""PPO's two losses and their gradients are the papers', however the broker lays the episodes out."""

import functools
from collections import Counter
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

from tests.support import papers
from tests.support.naive import NaiveModel
from tests.support.steps import (
    LONGEST,
    TEMPERATURE,
    Played,
    micro_batches,
    naive_logprobs,
    step_config,
)
from tests.support.table_policy import POLICY, logprobs_from, padded_batch, places_in_table
from tests.support.tensors import unstack
from tests.support.tiny import write_model
from tunix_common.algorithms.ppo import Ppo
from tunix_common.config.train import TrainConfig
from tunix_common.models.config import read_model_config
from tunix_common.models.placement import trainer_placement
from tunix_common.models.tensors import StoredTensors, transpose_layers
from tunix_common.protos.broker_pb2 import Bucket, Checkpoint
from tunix_common.protos.episode_pb2 import Reply
from tunix_trainer.checkpoints import Checkpoints
from tunix_trainer.export import export
from tunix_trainer.learning.critic import under_prefix
from tunix_trainer.learning.learner import Learner
from tunix_trainer.learning.loss import loss_inputs, summed_critic_loss, summed_loss
from tunix_trainer.learning.programs import TrainPrograms
from tunix_trainer.planning.sizes import model_sizes, run_sizes

CASES = {
    "default": {},
    "discounted": {"gamma": 0.9, "value_clip": 0.5},
    "bootstrapped": {"gamma": 0.95, "gae_lambda": 0.8, "value_clip": 0.5},
}
# A critic that compiles in no time: a value by the position and the last token.
VALUES, OLD_VALUES = np.random.default_rng(1).normal(0.3, 0.6, (2, LONGEST, 11))


def values_from(table):
    return lambda tokens: np.append(0, table[places_in_table(tokens)[:2]])


def draw_episode(random, logprobs):
    """Up to three segments, of which the later may branch off, with their replies interleaved."""
    segments, queues = [], []
    for place in range(random.integers(1, 4)):
        inherited = segments[0][0][: random.integers(1, 12)] if place else [0, 6, 7]
        tokens, mask, queue = list(inherited), [False] * len(inherited), []
        for _ in range(random.integers(1, 4)):
            prompt, reply = random.integers(0, 3), random.integers(1, 6)
            tokens += random.choice([5, 7, 8], prompt + reply).tolist()
            mask += [False] * prompt + [True] * reply
            reward = random.choice([0, -0.5, 1])
            start, end = len(tokens) - reply, len(tokens)
            queue.append(Reply(segment=place, start=start, end=end, finish=1, reward=reward))
        segments.append((np.array(tokens), np.array(mask)))
        queues.append(queue)
    order = random.permutation([place for place, queue in enumerate(queues) for _ in queue])
    replies = [queues[place].pop(0) for place in order]
    exact = Played(0, segments, None).sampled(logprobs)
    # Some ratios are past each of the three bounds.
    recorded = np.minimum(exact + random.choice([-1.5, -0.4, 0, 0.1, 0.4], len(exact)), 0)
    reward = sum(reply.reward for reply in replies)
    return Played(reward, segments, recorded.astype(np.float32).astype(np.float64), replies)


def draw_groups(seed, logprobs, size=1):
    random = np.random.default_rng(seed)
    return [[draw_episode(random, logprobs) for _ in range(size)] for _ in range(8 // size)]


def actions_of(played):
    """The segment and position of each sampled token in the order of time, and its reward."""
    return [
        (reply.segment, position, reply.reward if position == reply.end - 1 else 0)
        for reply in played.replies
        for position in range(reply.start, reply.end)
    ]


def naive_episode(played, keys, logprobs, values, old_values):
    """Its two summed losses, and for each segment their gradients by logprob and by value."""
    actions = actions_of(played)

    def in_time(by_segment):
        return np.array([by_segment[segment][position] for segment, position, _ in actions])

    current, value, old_value = (
        in_time([function(tokens) for tokens, _ in played.segments])
        for function in (logprobs, values, old_values)
    )
    recorded = in_time(list(played.split(played.recorded)))
    segment_of, _, rewards = map(np.array, zip(*actions, strict=True))
    lam = keys.get("gae_lambda", 1)
    stretches = np.cumsum(np.diff(segment_of, prepend=0) != 0).tolist() if lam < 1 else None
    advantages = papers.gae(rewards, value, keys.get("gamma", 1), lam, stretches)

    def policy_losses(at):
        return papers.dual_clip_ppo(at, recorded, advantages)

    def critic_losses(at):
        bound = keys.get("value_clip", np.inf)
        return papers.clipped_value_loss(at, old_value, value + advantages, bound)

    gradients = [np.zeros((2, len(tokens))) for tokens, _ in played.segments]
    slopes = np.stack([papers.slopes(policy_losses, current), papers.slopes(critic_losses, value)])
    for (segment, position, _), slope in zip(actions, slopes.T, strict=True):
        gradients[segment][:, position] = slope
    return np.array([policy_losses(current).sum(), critic_losses(value).sum()]), gradients


def naive_step(groups, *arguments):
    """The two losses as means over all tokens, and each segment's tokens with both gradients."""
    episodes = [played for group in groups for played in group]
    count = sum(len(played.recorded) for played in episodes)
    losses, segments = 0, []
    for played in episodes:
        own, gradients = naive_episode(played, *arguments)
        losses += own / count
        segments += [(t, *g / count) for (t, _), g in zip(played.segments, gradients, strict=True)]
    return losses, segments


@functools.cache
def compiled(case):
    algorithm = Ppo(TrainConfig(steps=1, algorithm="ppo", **CASES[case]))

    def loss(tables, batch):
        sources = jnp.take_along_axis(batch.sources, batch.places, 1)
        before = [jnp.take_along_axis(a, sources, 1) for a in (batch.positions, batch.tokens)]
        logprobs, values = tables[0][*before, batch.targets], tables[1][*before]
        old = jnp.array(OLD_VALUES)[*before] if "value_clip" in CASES[case] else None
        inputs = loss_inputs(batch, logprobs, 0 * logprobs, None, {}, jax.lax.stop_gradient(values))
        policy, sums = summed_loss(algorithm, inputs)
        critic, critic_sums = summed_critic_loss(algorithm, batch, values, old)
        return policy + critic, sums | critic_sums

    return algorithm, jax.jit(jax.grad(loss, has_aux=True))


@pytest.mark.parametrize("case", CASES)
@settings(max_examples=6)
@given(
    seed=st.integers(0, 1000),
    group_size=st.sampled_from([1, 4]),
    rows=st.integers(1, 3),
    lengths=st.sampled_from([[LONGEST], [16, LONGEST], [24, LONGEST, 2 * LONGEST]]),
    eager=st.booleans(),
)
def test_any_layout_gives_the_papers_losses_and_gradients(
    tiny_model, case, seed, group_size, rows, lengths, eager
):
    groups = draw_groups(seed, logprobs_from(POLICY), group_size)
    buckets = [Bucket(rows=rows, length=n, targets=n) for n in lengths]
    train = {"algorithm": "ppo", **CASES[case]}
    batches, denominator = micro_batches(tiny_model, train, groups, buckets, eager=eager)
    algorithm, gradient = compiled(case)
    by_policy, by_critic, sums = 0, 0, Counter()
    for message in batches:
        found, own = gradient((POLICY, VALUES), padded_batch(message, algorithm.columns))
        by_policy += np.asarray(found[0]) / denominator
        by_critic += np.asarray(found[1]) / denominator
        sums.update({name: float(value) / denominator for name, value in own.items()})

    functions = logprobs_from(POLICY), values_from(VALUES), values_from(OLD_VALUES)
    losses, segments = naive_step(groups, CASES[case], *functions)
    policy, critic = np.zeros_like(POLICY), np.zeros_like(VALUES)
    for tokens, by_logprob, by_value in segments:
        np.add.at(policy, places_in_table(tokens), by_logprob[1:])
        np.add.at(critic, places_in_table(tokens)[:2], by_value[1:])
    np.testing.assert_allclose([sums["loss"], sums["value_loss"]], losses, rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(by_policy, policy, rtol=1e-4, atol=1e-6)
    np.testing.assert_allclose(by_critic, critic, rtol=1e-4, atol=1e-6)
    assert 0 < sums["clipped"] < 1
    assert (0 < sums["value_clipped"] < 1) == ("value_clip" in CASES[case])


@pytest.mark.parametrize(
    ("answer", "expected"), [("rewards - 1", [2, 0, 1]), ("[[5, 7, 9]]", [5, 7, 9])]
)
def test_an_advantage_function_says_what_the_replies_earned(tiny_model, tmp_path, answer, expected):
    (tmp_path / "own.py").write_text(f"def f(rewards, episodes): return {answer}")
    replies = [Reply(start=n, end=n + 1, finish=1, reward=r) for n, r in [(1, 2), (2, 0), (3, 2)]]
    played = Played(4, [(np.arange(4), np.arange(4) > 0)], -np.ones(3), replies)
    train = {"algorithm": "ppo", "advantage": f"{tmp_path}/own.py:f"}
    bucket = Bucket(rows=1, length=LONGEST, targets=LONGEST)
    (batch,), _ = micro_batches(tiny_model, train, [[played]], [bucket])
    assert np.frombuffer(batch.columns["rewards"], np.float32).tolist() == expected


TRAIN = {
    "algorithm": "ppo",
    "gamma": 0.95,
    "gae_lambda": 0.8,
    "value_clip": 0.05,
    "entropy_bonus": 0.1,
    "critic_warmup_steps": 2,
    "learning_rate": 1e-4,
    "critic_learning_rate": 2**-7,
}


def warmed_up(folder, **train):
    """A learner after the two steps of its critic's warm-up, with the parameters after each."""
    rig = SimpleNamespace(folder=write_model(folder / "model", hidden_size=32, scale=0.15))
    rig.model, rig.naive = read_model_config(rig.folder), NaiveModel(rig.folder)
    rig.learner = learner = Learner(step_config(folder, rig.folder, TRAIN | train), rig.model)
    learner.start_from(StoredTensors(rig.folder, rig.model))
    rig.logprobs = naive_logprobs(rig.naive, rig.naive.tensors)
    rig.groups = draw_groups(0, rig.logprobs)
    batches, denominator = micro_batches(rig.folder, TRAIN, rig.groups, learner.buckets)

    def step():
        for batch in batches:
            learner.accumulate(batch)
        gradient = jax.tree.map(lambda a: np.array(a) / denominator, learner._gradient)
        return gradient, learner.apply(denominator)

    rig.params = [jax.tree.map(np.array, learner.state.params)]
    for _ in range(3):
        rig.gradient, rig.metrics = step()
        rig.params.append(jax.tree.map(np.array, learner.state.params))
    return rig


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    return warmed_up(tmp_path_factory.mktemp("ppo"))


def critic_of(params, rig):
    """As `NaiveModel.values` takes it. An adapter is merged."""
    critic = under_prefix("critic.", params)
    head = critic.pop("value_head.weight"), critic.pop("value_head.bias")
    return unstack(transpose_layers(critic), rig.model), *head


def merged(tensors, rig):
    """The model's tensors, with these in their place, or with this adapter of scale 2 added."""
    found = dict(rig.naive.tensors)
    for name, tensor in tensors.items():
        if ".lora_A." in name:
            update = 2 * tensors[name.replace("lora_A", "lora_B")] @ tensor
            matrix = name.replace(".lora_A", "")
            found[matrix] = found[matrix] + update
        elif ".lora_B." not in name:
            found[name] = tensor
    return found


def check_third_step(rig):
    def values(critic, tokens):
        return rig.naive.values(merged(critic[0], rig), *critic[1:], tokens)

    def padded(array):
        return np.pad(array, (0, LONGEST - len(array)))

    def values_at(step):
        critic = critic_of(rig.params[step], rig)
        return lambda tokens: np.float64(values(critic, padded(tokens)))[: len(tokens)]

    @jax.jit
    @functools.partial(jax.value_and_grad, has_aux=True)
    def pull_back(models, tokens, by_logprob, by_value, by_entropy):
        policy = merged(models[0], rig)
        bonus = rig.naive.entropies(policy, tokens, TEMPERATURE) @ by_entropy
        total = rig.naive.logprobs(policy, tokens, TEMPERATURE) @ by_logprob
        return total + values(models[1], tokens) @ by_value + bonus, bonus

    def as_models(params):
        policy = {name: a for name, a in params.items() if not name.startswith("critic.")}
        return unstack(transpose_layers(policy), rig.model), critic_of(params, rig)

    losses, segments = naive_step(rig.groups, TRAIN, rig.logprobs, values_at(2), values_at(1))
    masks = [mask for (played,) in rig.groups for _, mask in played.segments]
    by_entropy = -TRAIN["entropy_bonus"] / sum(mask.sum() for mask in masks)
    parts = [
        pull_back(as_models(rig.params[2]), *map(padded, (*segment, by_entropy * mask)))
        for segment, mask in zip(segments, masks, strict=True)
    ]
    (_, bonus), expected = jax.tree.map(lambda *all: sum(map(np.asarray, all)), *parts)

    def check(path, found, wanted):
        assert np.linalg.norm(found - wanted) <= 1e-3 * np.linalg.norm(wanted), path

    jax.tree.map_with_path(check, as_models(rig.gradient), expected)
    assert all(np.any(gradient) for gradient in jax.tree.leaves(expected[1]))
    assert rig.metrics["loss"] == pytest.approx(losses[0] + bonus, rel=1e-3)
    assert rig.metrics["value_loss"] == pytest.approx(losses[1], rel=1e-3)
    assert 0 < rig.metrics["value_clipped"] < 1


def test_the_learner_computes_the_same_on_a_real_model(rig):
    check_third_step(rig)


@pytest.mark.parametrize(
    "key",
    [
        pytest.param("lora", marks=pytest.mark.lengthy),
        pytest.param("critic_lora", marks=pytest.mark.slow),
    ],
)
def test_and_with_adapters(tmp_path, key):
    rig = warmed_up(tmp_path, **{key: {"rank": 4, "alpha": 8}})
    assert all(
        "lora_" in name or "value_head" in name for name in under_prefix("critic.", rig.gradient)
    )
    assert any("lora_" in name for name in rig.learner.snapshot()) == (key == "lora")
    check_third_step(rig)


def test_the_policy_waits_for_the_warm_up_and_each_has_its_own_rate(rig):
    start, first, second, third = rig.params
    # Adam's first step is the learning rate.
    assert abs(first["critic.value_head.bias"]) == pytest.approx(2**-7, rel=1e-4)
    for name in rig.learner.snapshot():
        np.testing.assert_array_equal(second[name], start[name])
        assert np.abs(third[name] - start[name]).max() == pytest.approx(1e-4, rel=0.2)


def test_the_critic_is_checkpointed_and_neither_published_nor_exported(rig, tmp_path):
    learner, tensors = rig.learner, rig.naive.tensors
    assert unstack(learner.snapshot(), rig.model).keys() == tensors.keys()
    assert learner.policy().keys() == learner.snapshot().keys()

    checkpoints = Checkpoints(str(tmp_path), "t")
    checkpoints.begin_save(3, learner.state)
    checkpoints.wait()
    restored = checkpoints.restore(Checkpoint(step=3, trainer="t"), learner.shapes)
    jax.tree.map(np.testing.assert_array_equal, restored, learner.state)
    export(str(rig.folder), str(tmp_path / "t"), 3, tmp_path / "out")
    exported = load_file(tmp_path / "out/model.safetensors")
    assert exported.keys() == tensors.keys()
    np.testing.assert_array_equal(exported["model.norm.weight"], rig.params[3]["norm.weight"])


@pytest.mark.parametrize("train", [{}, {"value_clip": 0.5}, {"critic_lora": {"rank": 4}}])
@pytest.mark.parametrize("tied", [False, True])
def test_the_plans_count_the_critic_that_the_trainer_holds(tmp_path, train, tied):
    folder = write_model(tmp_path / "model", tie_word_embeddings=tied)
    config = step_config(tmp_path, folder, {"algorithm": "ppo", **train})
    model = read_model_config(folder)
    programs = TrainPrograms(config, model, trainer_placement(config, model, jax.devices()[:1]))

    def weights(shapes):
        return sum(s.size for name, s in shapes.items() if s.ndim > 1 and "norm" not in name)

    sizes = run_sizes(model, config.train)
    assert sizes.trained == weights(programs.state.params)
    assert sizes.old_critic == weights(programs.state.optimizer.get("old", {}))
    assert sizes.published_bytes == 2 * weights(programs.policy)
    # Two layers of seven matrices, by which the critic's forward pass multiplies each token.
    forward = 2 * 2 * 64 * (64 + 32 + 32 + 64 + 3 * 128)
    passes = 2 if "critic_lora" in train else 4 if "value_clip" in train else 3
    assert sizes.training_flops == model_sizes(model).training_flops + passes * forward
