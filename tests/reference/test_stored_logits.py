"""Each family gives the logits that transformers once gave, which needs no torch."""

import asyncio
from pathlib import Path

import numpy as np
import pytest

from tests.reference.write_logits import LOGITS, digest
from tests.support.families import FAMILIES, sequences_for, tree_logits, tree_routes, write_family
from tests.support.runs import make_config
from tests.support.tiny import write_model
from tests.trainer.test_export import untrained
from tunix_common.models.config import _FAMILIES, read_model_config
from tunix_common.models.tensors import StoredTensors
from tunix_sampler.engines.base import Request
from tunix_sampler.engines.embedded import runner
from tunix_sampler.engines.embedded.batch import Batcher
from tunix_sampler.engines.embedded.engine import EmbeddedEngine
from tunix_sampler.engines.updates import one_by_one
from tunix_trainer.export import export

EXPERTS_OR_LINEAR = ["qwen3_moe", "qwen3_5", "qwen3_5_moe"]


def stored_logits(name, model):
    """An array for each of the family's sequences."""
    sequences = sequences_for(name)
    with np.load(LOGITS) as stored:
        assert stored.get(f"{name} digest") == digest(model, sequences), (
            "The stored logits are not for this model. See tests/reference/write_logits.py."
        )
        return np.split(stored[name], np.cumsum([len(tokens) for tokens in sequences[:-1]]))


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.lengthy] if "dense layers" in n else []) for n in FAMILIES],
)
def test_logits_in_a_tree_row(tmp_path, name):
    model = write_family(tmp_path, name)
    found, expected = tree_logits(model, sequences_for(name)), stored_logits(name, model)
    np.testing.assert_allclose(np.concatenate(found), np.concatenate(expected), rtol=0, atol=2e-4)


@pytest.mark.parametrize("name", EXPERTS_OR_LINEAR)
def test_logits_after_an_export(tmp_path, name):
    model, checkpoints = untrained(tmp_path, name)
    export(model, checkpoints, 1, tmp_path / "exported")
    found = tree_logits(tmp_path / "exported", sequences_for(name))
    expected = stored_logits(name, Path(model))
    np.testing.assert_allclose(np.concatenate(found), np.concatenate(expected), rtol=0, atol=2e-4)


@pytest.mark.parametrize("name", EXPERTS_OR_LINEAR)
async def test_the_sampler_over_several_turns_and_a_weight_update(tmp_path, monkeypatch, name):
    """Each turn's prompt is more of a stored sequence, and its reply is one token."""
    model, sequences = write_family(tmp_path / "model", name), sequences_for(name)
    before = write_model(tmp_path / "before", seed=1, scale=0.2, **FAMILIES[name])

    # One size of step, where a CPU has six to compile.
    def of_one_size(attention, **_):
        batcher = Batcher(attention, 128, 128, one_shape=False)
        del batcher.sizes[1:]
        return batcher

    monkeypatch.setattr(runner, "Batcher", of_one_size)
    sizes = {"sampler": {"max_sequences": 8}, "rollout": {"max_episode_tokens": 160}}
    engine = EmbeddedEngine(make_config(tmp_path, before, **sizes))

    async def play(tokens):
        replies, routed = {}, 0
        for length in [*(n for n in (2, 3, 4, 6, 30, 31, 99, 100) if n < len(tokens)), len(tokens)]:
            request = Request(tokens[:length], 1, 1.0, frozenset(), length, routes_from=routed)
            (replies[length],), routed = [chunk async for chunk in engine.generate(request)], length
        return replies

    await engine.start()
    running = asyncio.create_task(engine.run())
    await asyncio.gather(*map(play, sequences))
    await engine.update(1, one_by_one(dict(StoredTensors(model, read_model_config(model)))))
    episodes = await asyncio.gather(*map(play, sequences))
    running.cancel()

    for replies, logits in zip(episodes, stored_logits(name, model), strict=True):
        table = logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
        expected = [table[length - 1, reply.tokens] for length, reply in replies.items()]
        found = [reply.logprobs for reply in replies.values()]
        np.testing.assert_allclose(found, expected, rtol=0, atol=2e-4)
    if "moe" in name:
        for replies, expected in zip(episodes, tree_routes(model, sequences), strict=True):
            found = np.concatenate([reply.routes for reply in replies.values()])
            np.testing.assert_array_equal(np.sort(found), np.sort(expected))


def test_every_supported_family_has_a_case():
    assert {keys.get("model_type", "llama") for keys in FAMILIES.values()} == set(_FAMILIES)
