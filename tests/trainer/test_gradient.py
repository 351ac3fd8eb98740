"""The gradient from the broker's bucketed tree rows is that of a naive loop over single episodes."""

import asyncio
import functools
import json
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.broker import HandBroker
from tests.support.episodes import make_episode, make_segment
from tests.support.naive import NaiveModel
from tests.support.runs import make_config
from tests.support.tensors import unstack
from tests.support.tiny import END, write_model
from tunix_common.config.pipeline import RolloutConfig
from tunix_common.models.config import read_model_config
from tunix_common.models.tensors import StoredTensors, transpose_layers
from tunix_common.protos.broker_pb2 import Bucket
from tunix_common.protos.environment_pb2 import ModelCall, Outcome
from tunix_common.protos.episode_pb2 import Episode
from tunix_common.rpc.arrays import pack_floats, pack_ints, unpack_floats, unpack_ints
from tunix_rollout.program_loop import ProgramLoop, ProgramSettings
from tunix_rollout.tokens.chat import Chat
from tunix_rollout.tokens.reply_tree import ReplyTree
from tunix_trainer.learning.learner import Learner

TEMPERATURE, CLIP, LONGEST, GROUP_SIZE = 0.6, 0.2, 160, 4


def settings_for(groups=1, **train):
    return {
        "rollout": {
            "group_size": GROUP_SIZE,
            "temperature": TEMPERATURE,
            "max_episode_tokens": LONGEST,
        },
        "pipeline": {"groups_per_step": groups, "max_staleness": 0},
        "train": {"steps": 1, "buckets": [24, LONGEST], **train},
    }


class Bench:
    def __init__(self, folder):
        self.model = write_model(folder / "model", scale=0.15, hidden_size=32, intermediate_size=48)
        self.config = read_model_config(self.model)
        self.learner = Learner(make_config(folder, self.model, **settings_for()), self.config)
        self.learner.start_from(StoredTensors(self.model, self.config))
        self.naive = NaiveModel(self.model)
        self._segment_gradient = jax.jit(jax.grad(self._segment_loss))

    def _segment_loss(self, tensors, tokens, sampled, recorded, advantage):
        ratio = jnp.exp(self.naive.logprobs(tensors, tokens, TEMPERATURE) - recorded)
        surrogate = jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - CLIP, 1 + CLIP) * advantage)
        return -jnp.sum(surrogate * sampled)

    def record(self, tokens, random):
        """Logprobs as a somewhat stale sampler gives them, so that some ratios are clipped."""
        table = self.naive.table(self.naive.tensors, tokens, TEMPERATURE)
        exact = np.append(0, table[np.arange(len(tokens) - 1), tokens[1:]])
        return np.minimum(exact + random.choice([-0.4, -0.1, 0, 0.1, 0.4], len(tokens)), 0)

    def naive_gradient(self, groups, aggregation):
        total = {name: np.zeros_like(tensor) for name, tensor in self.naive.tensors.items()}
        denominator = 0
        for group in groups:
            rewards = [reward for reward, _ in group if reward is not None]
            for reward, segments in group:
                if reward is None:
                    continue
                advantage = (reward - np.mean(rewards)) / (np.std(rewards) + 1e-6)
                length = sum(sum(sampled) for _, sampled, _ in segments)
                denominator += 1 if aggregation == "episode" else length
                for segment in segments:
                    padded = [np.pad(array, (0, LONGEST - len(array))) for array in segment]
                    gradient = self._segment_gradient(self.naive.tensors, *padded, advantage)
                    for name in total:
                        total[name] += np.asarray(gradient[name]) / (
                            length if aggregation == "episode" else 1
                        )
        return {name: tensor / denominator for name, tensor in total.items()}

    def micro_batches(self, groups, aggregation, eager=False, targets=4):
        """`eager` has the trainer ask after each group. `targets` scales the rows' room for them."""
        buckets = [
            Bucket(rows=b.rows, length=b.length, targets=targets * b.length)
            for b in self.learner.buckets
        ]
        with tempfile.TemporaryDirectory() as folder:
            keys = settings_for(len(groups), aggregation=aggregation)
            broker = HandBroker(make_config(Path(folder), self.model, **keys), buckets)
            batches, close = [], None
            for number, group in enumerate(groups):
                for index, (reward, played) in enumerate(group):
                    if not isinstance(played, Episode):
                        played = make_episode(0, 0, reward, [make_segment(*s) for s in played])
                    played.group, played.index = number, index
                    broker.submit(played)
                if eager or number == len(groups) - 1:
                    taken, close = broker.take()
                    batches += taken
            broker.store.close()
        for batch in batches:
            batch.bucket.targets = 4 * batch.bucket.length
        return batches, close.denominator

    def gradient(self, batches, denominator):
        self.learner.drop_partial_step()
        for batch in batches:
            self.learner.accumulate(batch)
        total = {
            name: np.array(array) / denominator for name, array in self.learner._gradient.items()
        }
        return unstack(transpose_layers(total), self.config)


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("gradient"))


def draw_groups(bench, seed, lengths):
    """Groups that share prefixes at every level. `lengths` has a list of sampled lengths for each."""
    random = np.random.default_rng(seed)
    system = random.integers(0, 11, random.integers(1, 9)).tolist()

    def segment(prompt, length):
        tokens, sampled = list(prompt), [False] * len(prompt)
        for _ in range(length):
            # Two choices make long shared stretches. The end token is also this model's pad token.
            tokens.append(random.choice([7, END], p=[0.8, 0.2]))
            sampled.append(True)
            if random.random() < 0.15:
                tokens += [2, random.integers(6, 10)]
                sampled += [False, False]
        tokens, sampled = np.array(tokens[:LONGEST]), np.array(sampled[:LONGEST])
        return tokens, sampled, bench.record(tokens, random)

    groups = []
    for group in lengths:
        prompt = system + random.integers(0, 11, random.integers(0, 6)).tolist()
        rewards = (
            [0.5] * GROUP_SIZE if random.random() < 0.15 else random.random(GROUP_SIZE).tolist()
        )
        if random.random() < 0.3:
            rewards[random.integers(GROUP_SIZE)] = None
        rewritten = [[segment(system, 3)] if random.random() < 0.2 else [] for _ in group]
        groups.append(
            [
                (r, [segment(prompt, n), *more])
                for r, n, more in zip(rewards, group, rewritten, strict=True)
            ]
        )
    return groups


@settings(max_examples=25)
@given(
    seed=st.integers(0, 1000),
    lengths=st.lists(
        st.lists(
            st.integers(1, 12) | st.integers(1, 100), min_size=GROUP_SIZE, max_size=GROUP_SIZE
        ),
        min_size=1,
        max_size=3,
    ),
    aggregation=st.sampled_from(["episode", "token"]),
    eager=st.booleans(),
    targets=st.sampled_from([1, 4]),
)
@example(seed=0, lengths=[[2, 5, 30, 90]] * 2, aggregation="episode", eager=True, targets=1)
@example(seed=0, lengths=[[2, 5, 30, 90]] * 2, aggregation="episode", eager=False, targets=4)
@example(seed=0, lengths=[[2, 5, 30, 90]] * 2, aggregation="token", eager=True, targets=1)
@example(seed=0, lengths=[[2, 5, 30, 90]] * 2, aggregation="token", eager=False, targets=4)
def test_any_layout_gives_the_naive_gradient(bench, seed, lengths, aggregation, eager, targets):
    groups = draw_groups(bench, seed, lengths)
    found = bench.gradient(*bench.micro_batches(groups, aggregation, eager, targets))
    for name, expected in bench.naive_gradient(groups, aggregation).items():
        np.testing.assert_allclose(found[name], expected, rtol=1e-3, atol=2e-5, err_msg=name)


class RandomProgram:
    """Stands in for a program and for the sampler, and keeps its own record of each reply.

    Each round makes some calls at once. A call continues any earlier reply, or starts anew.
    """

    def __init__(self, bench, random, rounds):
        self._bench, self._random, self._rounds = bench, random, rounds
        self.replies = []
        """Each as a sequence of its own: its tokens, which are sampled, and their logprobs."""

    async def play(self, chat, reward):
        tree, side_tree = (
            ReplyTree(chat, generate, max_tokens=LONGEST, max_reply_tokens=8)
            for generate in (self._generate, functools.partial(self._generate, trained=False))
        )
        settings = ProgramSettings(RolloutConfig(max_turns=99), TEMPERATURE, False, None)
        self._reward = reward
        await ProgramLoop(self, tree, side_tree, settings).run()
        tree.write_replies(episode := Episode(status=Episode.STATUS_COMPLETED, reward=reward))
        return episode

    async def run(self, answer):
        histories = [[]]

        async def call(untrained):
            history = histories[self._random.integers(len(histories))]
            history = [*history, {"role": "user", "content": self._random.choice(["a", "c", "ab"])}]
            call = ModelCall(messages_json=json.dumps(history), untrained=untrained)
            histories.append(
                [*history, {"role": "assistant", "content": (await answer(call)).text}]
            )

        for count in self._rounds:
            await asyncio.gather(*(call(untrained=place == 2) for place in range(count)))
        return Outcome(terminated=True, reward=self._reward)

    async def _generate(self, segment, max_tokens, is_over, trained=True):
        prompt = unpack_ints(segment.tokens()).tolist()
        # `a` then `b` would be one token if the text were encoded again.
        reply = [*self._random.choice([7, 8], self._random.integers(4)), END]
        tokens = np.array(prompt + reply)
        sampled, logprobs = (
            np.arange(len(tokens)) >= len(prompt),
            self._bench.record(tokens, self._random),
        )
        for token, logprob in zip(reply, logprobs[sampled], strict=True):
            await asyncio.sleep(0)
            segment.add_sampled(pack_ints([token]), pack_floats([logprob]), pack_ints([0]))
        if trained:
            self.replies.append((tokens, sampled, logprobs))


@settings(max_examples=15)
@given(
    seed=st.integers(0, 1000),
    programs=st.lists(
        st.lists(st.integers(1, 4), min_size=1, max_size=4),
        min_size=GROUP_SIZE,
        max_size=GROUP_SIZE,
    ),
    aggregation=st.sampled_from(["episode", "token"]),
)
@example(seed=0, programs=[[1], [1, 1, 1], [1, 4, 2], [2, 2, 2, 2]], aggregation="episode")
def test_a_branching_episode_has_the_gradient_of_a_loop_over_its_replies(
    bench, seed, programs, aggregation
):
    random, chat, by_reply, episodes = np.random.default_rng(seed), Chat(bench.model, {}), [], []
    for rounds, reward in zip(programs, random.random(GROUP_SIZE).tolist(), strict=True):
        program = RandomProgram(bench, random, rounds)
        episodes.append((reward, asyncio.run(program.play(chat, reward))))
        by_reply.append((reward, program.replies))
    found = bench.gradient(*bench.micro_batches([episodes], aggregation))
    for name, expected in bench.naive_gradient([by_reply], aggregation).items():
        np.testing.assert_allclose(found[name], expected, rtol=1e-3, atol=2e-5, err_msg=name)


@pytest.mark.parametrize("logprob", [-120, -np.inf, np.nan])
def test_a_masked_logprob_changes_nothing(bench, logprob):
    (batch,), denominator = bench.micro_batches(draw_groups(bench, 1, [[3, 4, 5, 6]]), "token")
    masked = np.arange(len(unpack_floats(batch.weights))) % 3 == 0
    batch.weights = pack_floats(np.where(masked, 0, unpack_floats(batch.weights)))
    clean = bench.gradient([batch], denominator), bench.learner.metric_sums()["loss"]
    batch.logprobs = pack_floats(np.where(masked, logprob, unpack_floats(batch.logprobs)))
    np.testing.assert_equal(
        (bench.gradient([batch], denominator), bench.learner.metric_sums()["loss"]), clean
    )
    assert np.isfinite(clean[1]) and np.any(clean[0]["lm_head.weight"])


def test_a_step_copies_neither_weights_nor_moments(bench):
    weights = sum(array.nbytes for array in bench.learner.state.params.values())
    assert bench.learner._update.memory_analysis().temp_size_in_bytes < weights


def test_a_gradient_that_is_not_finite_is_skipped_and_counted(bench):
    learner = bench.learner
    (batch,), denominator = bench.micro_batches(draw_groups(bench, 1, [[3, 4, 5, 6]]), "token")
    before = jax.tree.map(np.array, learner.state)
    poisoned = type(batch).FromString(batch.SerializeToString())
    poisoned.advantages = pack_floats(unpack_floats(batch.advantages) * np.nan)
    try:
        bench.gradient([poisoned], denominator)
        assert learner.apply(denominator)["skipped_updates"] == 1
        jax.tree.map(np.testing.assert_array_equal, learner.state, before)

        learner.accumulate(batch)
        assert learner.apply(denominator)["skipped_updates"] == 0
        moved = np.asarray(learner.state.params["lm_head.weight"]) - before.params["lm_head.weight"]
        assert 0 < np.abs(moved).max() < 0.01
    finally:
        learner.start_from(StoredTensors(bench.model, bench.config))
