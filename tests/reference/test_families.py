"""Each family gives transformers' logits: in tree rows, in the sampler, and after an export."""

import asyncio
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.families import FAMILIES, TRUNK, sequences_for, tree_logits, write_family
from tests.support.reference import reference_logits, reference_python, run_reference
from tests.support.runs import make_config
from tests.support.steps import draw_step, micro_batches, step_config
from tests.support.tiny import write_tokenizer
from tunix_common.models.config import read_model_config
from tunix_common.models.tensors import StoredTensors
from tunix_sampler.engines.base import Request
from tunix_sampler.engines.embedded.engine import EmbeddedEngine
from tunix_trainer.checkpoints import Checkpoints
from tunix_trainer.export import export
from tunix_trainer.learning.learner import Learner

WITH_VISION = "gemma3 with vision"
# Written by transformers itself. Qwen3.5 then has a vision model beside it, as it is published.
SAVED = {f"{family} as saved": family for family in ("qwen3_moe", "qwen3_5", "qwen3_5_moe")}
NAMES = [*FAMILIES, WITH_VISION, *SAVED]

pytestmark = pytest.mark.parametrize("name", NAMES)


async def sample(config, sequences):
    """Returns a reply to each sequence, all sampled at once from one cache."""
    engine = EmbeddedEngine(config)
    await engine.start()

    async def reply(prompt):
        (chunk,) = [c async for c in engine.generate(Request(prompt, 8, 1.0, frozenset(), 0))]
        return chunk

    running = asyncio.create_task(engine.run())
    replies = await asyncio.gather(*map(reply, sequences))
    running.cancel()
    return replies


def train_and_export(folder, model):
    """Takes one step, and returns the trainer's own logits after it."""
    config = read_model_config(model)
    learner = Learner(step_config(folder, model, {"learning_rate": 1e-2}), config)
    learner.start_from(StoredTensors(model, config))
    groups = draw_step(0, lambda tokens: np.full(len(tokens), -2.4))
    batches, denominator = micro_batches(model, {}, groups, learner.buckets)
    for batch in batches:
        learner.accumulate(batch)
    assert not learner.apply(denominator)["skipped_updates"]
    checkpoints = Checkpoints(str(folder), "saved")
    checkpoints.begin_save(1, learner.state)
    checkpoints.wait()
    export(str(model), str(folder / "saved"), 1, folder / "exported")
    return learner.probe(TRUNK)


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    reference_python()
    cases, questions = {}, {}
    folders = {name: tmp_path_factory.mktemp("family") / SAVED.get(name, "") for name in NAMES}
    run_reference(Path(__file__).with_name("write_gemma3.py"), folders[WITH_VISION] / "model")
    run_reference(Path(__file__).with_name("write_qwen.py"), *(folders[n] / "model" for n in SAVED))
    for name, folder in folders.items():
        case = cases[name] = SimpleNamespace(model=folder / "model", exported=folder / "exported")
        if name in FAMILIES:
            write_family(case.model, name)
        else:
            write_tokenizer(case.model)
        sequences, case.replies = sequences_for(name), None
        questions[name] = case.model, sequences
        if not read_model_config(case.model).linear:
            case.replies = asyncio.run(sample(make_config(folder, case.model), sequences))
            replies = (reply.tokens for reply in case.replies)
            questions[name] = case.model, list(map(np.append, sequences, replies))
        case.trained = train_and_export(folder, case.model)
        questions[f"exported {name}"] = case.exported, sequences
    answers = reference_logits(questions)
    for name, case in cases.items():
        case.expected, case.expected_exported = answers[name], answers[f"exported {name}"]
    return cases


def test_logits_in_a_tree_row(cases, name):
    found = tree_logits(cases[name].model, sequences_for(name))
    for ours, theirs in zip(found, cases[name].expected, strict=True):
        np.testing.assert_allclose(ours, theirs[: len(ours)], rtol=0, atol=2e-4)


def test_the_samplers_logprobs(cases, name):
    if cases[name].replies is None:
        pytest.skip("the embedded sampler refuses linear attention")
    for reply, logits in zip(cases[name].replies, cases[name].expected, strict=True):
        table = logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
        expected = table[np.arange(-9, -1), reply.tokens]
        np.testing.assert_allclose(reply.logprobs, expected, rtol=0, atol=2e-4)


def test_an_export_holds_the_trained_model_for_transformers_and_for_us(cases, name):
    case = cases[name]
    assert np.abs(case.trained - case.expected[0][7:32:8]).max() > 0.05
    np.testing.assert_allclose(case.expected_exported[0][7::8], case.trained, rtol=0, atol=2e-4)
    found = tree_logits(case.exported, sequences_for(name))
    for ours, theirs in zip(found, case.expected_exported, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-4)
