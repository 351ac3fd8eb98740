"""The embedded engine shares what it can, and still gives a cold engine's logprobs."""

import asyncio
import contextlib
from collections import Counter

import numpy as np
import pytest
import pytest_asyncio

from tests.support.broker import HandBroker
from tests.support.episodes import make_episode, make_segment
from tests.support.naive import NaiveModel
from tests.support.runs import make_config
from tests.support.tiny import write_model
from tunix_common.models.compiles import compile_count
from tunix_common.models.config import read_model_config
from tunix_common.models.tensors import StoredTensors
from tunix_sampler.engines.base import Request
from tunix_sampler.engines.embedded.engine import EmbeddedEngine
from tunix_sampler.engines.updates import one_by_one
from tunix_trainer.learning.learner import Learner

pytestmark = pytest.mark.asyncio(loop_scope="module")
TEMPERATURE = 0.6


def request(prompt, max_tokens=8, seed=0, temperature=TEMPERATURE, **top):
    return Request(np.array(prompt, np.int32), max_tokens, temperature, frozenset(), seed, **top)


class Rig:
    """Even versions have the model's own weights, and odd ones another model's."""

    def __init__(self, folder):
        # The head has 300 rows and the tokenizer 11, so most sampled ids have no text.
        self.models = [
            write_model(folder / str(n), seed=n, scale=0.15, vocab_size=300) for n in (0, 1)
        ]
        self.config = make_config(
            folder,
            self.models[0],
            rollout={"group_size": 2, "temperature": TEMPERATURE, "max_episode_tokens": 384},
            pipeline={"groups_per_step": 1},
            sampler={"cache_tokens": 700, "max_sequences": 16},
            train={"buckets": [384]},
        )
        self.naive = NaiveModel(self.models[0])
        self.tensors = [self.naive.tensors, NaiveModel(self.models[1]).tensors]
        self.engine = EmbeddedEngine(self.config)
        self.version = 0

    async def swap(self):
        self.version += 1
        await self.engine.update(self.version, one_by_one(self.tensors[self.version % 2]))

    async def generate(self, request, after_first_chunk=None):
        tokens, logprobs, versions = [], [], []
        async for chunk in self.engine.generate(request):
            if not tokens and after_first_chunk:
                await after_first_chunk()
            tokens += chunk.tokens
            logprobs += chunk.logprobs
            versions += chunk.versions
        return tokens, logprobs, versions

    def check(self, request, reply):
        tokens, logprobs, versions = reply
        assert len(tokens) == request.max_tokens
        whole = np.concatenate([request.prompt, tokens])
        tables = {
            v: self.naive.table(self.tensors[v % 2], whole, request.temperature or 1)
            for v in set(versions)
        }
        first = len(request.prompt) - 1
        expected = [
            tables[v][first + n, token]
            for n, (token, v) in enumerate(zip(tokens, versions, strict=True))
        ]
        np.testing.assert_allclose(logprobs, expected, rtol=0, atol=1e-3)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def rig(tmp_path_factory):
    rig = Rig(tmp_path_factory.mktemp("embedded"))
    await rig.engine.start()
    task = asyncio.create_task(rig.engine.run())
    yield rig
    task.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await task


async def test_a_crowd_larger_than_the_cache_gets_cold_logprobs_and_compiles_nothing(rig):
    random = np.random.default_rng(0)
    stems = [random.integers(0, 300, length).tolist() for length in (1, 40, 150, 300)]
    requests = [
        request(
            stems[n % 4] + random.integers(0, 300, random.integers(0, 20)).tolist(),
            int(random.integers(1, 20)),
            seed=n,
            temperature=[TEMPERATURE, 1.0, 0][n % 3],
        )
        for n in range(60)
    ]
    compiles = compile_count()
    *replies, _ = await asyncio.gather(*map(rig.generate, requests), rig.swap())
    assert compile_count() == compiles
    for one, reply in zip(requests, replies, strict=True):
        rig.check(one, reply)


async def test_a_version_that_arrives_in_mid_reply_takes_over_at_the_next_token(rig):
    one, before = request([1, 2, 3], max_tokens=380), rig.version
    reply = await rig.generate(one, after_first_chunk=rig.swap)
    assert reply[2] == sorted(reply[2])
    assert set(reply[2]) == {before, before + 1}
    rig.check(one, reply)


async def test_a_swap_costs_until_the_interrupted_reply_has_its_next_token(rig):
    async with contextlib.aclosing(rig.engine.generate(request([1], max_tokens=380))) as chunks:
        await anext(chunks)
        await rig.swap()
        while rig.version not in (await anext(chunks)).versions:
            pass
        cost = rig.engine.swap_seconds
        await asyncio.sleep(0.001)
        assert rig.engine.swap_seconds == cost > 0


async def test_a_cached_prompt_is_computed_again_at_a_new_version(rig):
    one = request(range(50))
    await rig.generate(one)
    await rig.swap()
    reply = await rig.generate(one)
    assert set(reply[2]) == {rig.version}
    rig.check(one, reply)


async def test_a_reply_depends_on_its_seed_and_not_on_its_batch(rig):
    together = await asyncio.gather(
        *(rig.generate(request([4, 5], seed=seed)) for seed in range(8))
    )
    assert len({tuple(reply[0]) for reply in together}) == 8
    assert (await rig.generate(request([4, 5], seed=3)))[0] == together[3][0]


async def test_tokens_are_drawn_from_the_models_distribution(rig):
    draws = 2000
    replies = await asyncio.gather(*(rig.generate(request([7], 1, seed)) for seed in range(draws)))
    counts = Counter(reply[0][0] for reply in replies)
    expected = draws * np.exp(rig.naive.table(rig.tensors[rig.version % 2], [7], TEMPERATURE)[0])
    found = np.array([counts[token] for token in range(300)])
    assert np.all(np.abs(found - expected) < 4 * np.sqrt(expected) + 2)
    assert (await rig.generate(request([7], 1, temperature=0)))[0] == [expected.argmax()]


async def test_top_k_and_then_top_p_narrow_each_request_of_a_batch_by_itself(rig):
    settings = [{"top_k": 5}, {"top_p": 0.3}, {"top_k": 8, "top_p": 0.6}, {"top_p": 1e-60}]
    draws, compiles = 300, compile_count()
    asked = [request([7], 1, seed, **top) for seed in range(draws) for top in settings]
    replies = await asyncio.gather(*map(rig.generate, asked))
    assert compile_count() == compiles
    chances = np.exp(rig.naive.table(rig.tensors[rig.version % 2], [7], TEMPERATURE)[0])
    for place, top in enumerate(settings):
        kept = list(np.argsort(-chances)[: top.get("top_k")])
        wanted = top.get("top_p", 1) * chances[kept].sum()
        while chances[kept[:-1]].sum() >= wanted and len(kept) > 1:
            kept.pop()
        counts = Counter(reply[0][0] for reply in replies[place :: len(settings)])
        assert set(counts) == set(kept)
        expected = draws * chances[kept] / chances[kept].sum()
        assert np.all(np.abs([counts[token] for token in kept] - expected) < 4 * np.sqrt(expected))


async def test_the_trainer_agrees_on_tokens_sampled_right_after_a_swap(rig):
    if rig.version % 2 == 0:
        await rig.swap()
    one = request([1, 2, 3], max_tokens=380)
    tokens, logprobs, versions = await rig.generate(one, after_first_chunk=rig.swap)
    fresh = [False] * 3 + [version == rig.version for version in versions]
    segment = make_segment([1, 2, 3, *tokens], fresh, [0, 0, 0, *logprobs])
    assert max(tokens) >= 11 and 0 < sum(fresh) < len(tokens)

    model = read_model_config(rig.models[0])
    learner = Learner(rig.config, model)
    learner.start_from(StoredTensors(rig.models[0], model))
    broker = HandBroker(rig.config, learner.buckets)
    for index in range(2):
        broker.submit(make_episode(0, index, index, [segment]))
    (batch,), close = broker.take()
    broker.store.close()
    learner.accumulate(batch)
    # The mean gap is so small that even their sum, and so each one, is within the tolerance.
    assert learner.apply(close.denominator)["logprob_gap"] * sum(fresh) < 1e-3
