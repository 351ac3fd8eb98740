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
from tunix_sampler.engines.updates import one_by_one
from tunix_trainer.checkpoints import Checkpoints
from tunix_trainer.export import export
from tunix_trainer.learning.learner import Learner

WITH_VISION = "gemma3 with vision"
# Written by transformers itself. Qwen3.5 then has a vision model beside it, as it is published.
SAVED = {f"{family} as saved": family for family in ("qwen3_moe", "qwen3_5", "qwen3_5_moe")}
NAMES = [*FAMILIES, WITH_VISION, *SAVED]

pytestmark = pytest.mark.parametrize("name", NAMES)


async def play(config, prompts, exported):
    """Plays three turns after each prompt, all at once. The last has the exported weights.

    Returns each episode's tokens, and for each turn where it starts and its logprobs.
    """
    engine, episodes = EmbeddedEngine(config), [(list(prompt), []) for prompt in prompts]
    await engine.start()

    async def turn(tokens, replies):
        request = Request(np.array(tokens, np.int32), 4, 1.0, frozenset(), len(tokens))
        (chunk,) = [chunk async for chunk in engine.generate(request)]
        replies.append((len(tokens), chunk.logprobs))
        tokens += [*chunk.tokens, 2, 7, 3]

    running = asyncio.create_task(engine.run())
    for number in range(3):
        if number == 2:
            tensors = StoredTensors(exported, read_model_config(exported))
            await engine.update(1, one_by_one(dict(tensors)))
        await asyncio.gather(*(turn(*episode) for episode in episodes))
    running.cancel()
    return episodes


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
        case.trained = train_and_export(folder, case.model)
        config = make_config(folder, case.model, rollout={"max_episode_tokens": 192})
        case.episodes = asyncio.run(play(config, sequences_for(name), case.exported))
        played = [tokens for tokens, _ in case.episodes]
        questions |= {name: (case.model, played), f"exported {name}": (case.exported, played)}
    answers = reference_logits(questions)
    for name, case in cases.items():
        case.expected, case.expected_exported = answers[name], answers[f"exported {name}"]
    return cases


def test_logits_in_a_tree_row(cases, name):
    found = tree_logits(cases[name].model, sequences_for(name))
    for ours, theirs in zip(found, cases[name].expected, strict=True):
        np.testing.assert_allclose(ours, theirs[: len(ours)], rtol=0, atol=2e-4)


def test_the_samplers_logprobs_over_several_turns_and_a_weight_update(cases, name):
    case = cases[name]
    for (tokens, replies), old, new in zip(
        case.episodes, case.expected, case.expected_exported, strict=True
    ):
        for (start, logprobs), logits in zip(replies, [old, old, new], strict=True):
            table = logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
            expected = [table[n - 1, tokens[n]] for n in range(start, start + 4)]
            np.testing.assert_allclose(logprobs, expected, rtol=0, atol=2e-4)


def test_an_export_holds_the_trained_model_for_transformers_and_for_us(cases, name):
    case = cases[name]
    assert np.abs(case.trained - case.expected[0][7:32:8]).max() > 0.05
    np.testing.assert_allclose(case.expected_exported[0][7:32:8], case.trained, rtol=0, atol=2e-4)
    found = tree_logits(case.exported, sequences_for(name))
    for ours, theirs in zip(found, case.expected_exported, strict=True):
        np.testing.assert_allclose(ours, theirs[: len(ours)], rtol=0, atol=2e-4)
