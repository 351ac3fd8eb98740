"""The teacher's logprobs, from a worker's call to the answer, and which teachers are refused."""

import asyncio
import contextlib
import json
import os
import subprocess
import sys

import grpc
import jax
import numpy as np
import pytest

from tests.reference.write_logits import LOGITS
from tests.support.episodes import make_episode, make_segment
from tests.support.families import FAMILIES, sequences_for, write_family
from tests.support.naive import NaiveModel
from tests.support.network import free_address
from tests.support.runs import make_config
from tests.support.sizes import write_config
from tests.support.tiny import write_model
from tunix_common.errors import InputError
from tunix_common.models.config import read_model_config
from tunix_common.models.placement import teacher_placement
from tunix_common.models.teacher import check_teacher
from tunix_common.models.tensors import StoredTensors
from tunix_common.protos import teacher_pb2, teacher_pb2_grpc
from tunix_common.protos.broker_pb2 import Lease, ScoringOrder
from tunix_common.protos.teacher_pb2 import ScoredSequence, ScoreRequest
from tunix_common.rpc.arrays import pack_ints, unpack_floats
from tunix_common.rpc.channels import connect
from tunix_common.rpc.server import Server
from tunix_rollout.scoring import scorer
from tunix_trainer.teacher.model import Query, TeacherModel, TeacherPrograms
from tunix_trainer.teacher.service import Teacher

TEMPERATURE, LONGEST = 0.7, 48


def configure(folder, model, teacher, longest=LONGEST, buckets=(16, LONGEST), **sections):
    train = {"algorithm": "distill", "teacher": str(teacher), "buckets": list(buckets)}
    rollout = {"temperature": TEMPERATURE, "max_episode_tokens": longest}
    return make_config(folder, model, train=train, rollout=rollout, **sections)


def load(config, folder):
    model = read_model_config(folder)
    programs = TeacherPrograms(config, model, teacher_placement(config, model, jax.devices()))
    return TeacherModel(programs, StoredTensors(folder, model))


def draw(seed, count):
    """Sequences with a common start, some of which branch off others or repeat them."""
    random = np.random.default_rng(seed)
    sequences = [random.integers(0, 11, 9)]
    for _ in range(count):
        start = sequences[random.integers(len(sequences))][: random.integers(5, LONGEST)]
        sequences.append(np.append(start, random.integers(0, 11, random.integers(20)))[:LONGEST])
    masks = [(random.random(len(s)) < 0.6) & (np.arange(len(s)) > 0) for s in sequences]
    return list(zip(sequences, masks, strict=True))


def lease_of(segments):
    episodes = [make_episode(0, n, 0, [make_segment(*one)]) for n, one in enumerate(segments)]
    return Lease(scoring=ScoringOrder(episodes=episodes, teacher=True))


@pytest.fixture(scope="module")
def loaded(tmp_path_factory, tiny_model):
    root = tmp_path_factory.mktemp("teacher")
    folder = write_model(root / "teacher", seed=3, scale=0.15, hidden_size=32)
    return folder, load(configure(root, tiny_model, folder), folder)


@contextlib.asynccontextmanager
async def serving(config, score_some):
    teacher, server = Teacher(config, 11), Server(config, config.network.teachers[0])
    server.add(
        teacher, teacher_pb2_grpc.add_TeacherServiceServicer_to_server, teacher_pb2.DESCRIPTOR
    )
    async with server.running():
        teacher.accepting, running = True, asyncio.create_task(teacher.run(score_some))
        await server.set_ready(True)
        try:
            yield teacher
        finally:
            running.cancel()


@pytest.fixture
def config(loaded, tiny_model, tmp_path):
    return configure(tmp_path, tiny_model, loaded[0], network={"teachers": free_address()})


@pytest.fixture
async def ask(config, monkeypatch):
    monkeypatch.setattr(scorer, "_FIRST_PAUSE", 0)
    own = scorer.Scorer(config, {})
    following = asyncio.create_task(own.teachers.run())
    yield own.score
    following.cancel()


async def test_groups_share_batches_and_each_gets_a_naive_models_logprobs(loaded, config, ask):
    naive, groups = NaiveModel(loaded[0]), [draw(seed, 7) for seed in range(4)]
    groups.append([(np.arange(4), np.arange(4) > 1), (np.arange(5), np.zeros(5, bool))])
    asking = asyncio.gather(*(ask(lease_of(group)) for group in groups))  # Before a teacher is up.
    async with serving(config, loaded[1].score_some):
        answers = [*await asking, await ask(lease_of(groups[-1]))]
    for group, scores in zip([*groups, groups[-1]], answers, strict=True):
        for (tokens, mask), found in zip(group, scores.teacher_logprobs, strict=True):
            table, places = naive.table(naive.tensors, tokens, TEMPERATURE), np.flatnonzero(mask)
            np.testing.assert_allclose(
                unpack_floats(found), table[places - 1, tokens[places]], atol=2e-5
            )


def test_a_common_start_is_computed_once(loaded):
    start = np.arange(40, dtype=np.int32) % 11
    queries = [Query(np.append(start, np.int32(n)), np.array([40])) for n in range(9)]
    assert len(loaded[1].score_some(queries)) == LONGEST - 40


def failing(queries):
    raise RuntimeError("out of memory")


@pytest.mark.parametrize(
    ("score_some", "tokens", "cause"),
    [
        (failing, [1, 2, 3], "ABORTED: RuntimeError: out of memory"),
        (lambda queries: [np.array([-1, np.nan])], [1, 2, 3], "a logprob that is not finite"),
        (lambda queries: [np.array([-1])], [1, 2, 3], "one logprob for each sampled token"),
        (None, [1, 2, 11], "outside its vocabulary of 11"),
        (None, [1] * 49, "its max_episode_tokens is 48"),
    ],
)
async def test_a_teacher_that_fails_gives_an_error(config, ask, score_some, tokens, cause):
    async with serving(config, score_some):
        scores = await ask(lease_of([(tokens, np.arange(len(tokens)) > 0)] * 2))
    assert scores.error.startswith("the teacher failed: ") and cause in scores.error
    assert not scores.teacher_logprobs


async def test_a_call_needs_the_token_the_temperature_and_sound_positions(config):
    async def refusal(channel, positions=(1,), temperature=TEMPERATURE):
        sequence = ScoredSequence(tokens=pack_ints([1, 2, 3]), positions=pack_ints(positions))
        with pytest.raises(grpc.aio.AioRpcError) as raised:
            await teacher_pb2_grpc.TeacherServiceStub(channel).Score(
                ScoreRequest(sequences=[sequence], temperature=temperature)
            )
        return raised.value.code().name

    (address,) = config.network.teachers
    async with serving(config, failing):
        async with grpc.aio.insecure_channel(address) as stranger:
            assert await refusal(stranger) == "UNAUTHENTICATED"
        async with connect(config, address) as channel:
            assert await refusal(channel, temperature=1) == "FAILED_PRECONDITION"
            for positions in ([0], [3], [2, 1], [1, 1], [-1]):
                assert await refusal(channel, positions) == "INVALID_ARGUMENT"


def swap_two_tokens(tokenizer):
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["c"] = vocabulary["c"], vocabulary["a"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (swap_two_tokens, "the id 7 is 'a' to the model, and 'c' to the teacher"),
        (lambda tokenizer: tokenizer["model"]["merges"].clear(), "split text .* differently"),
    ],
)
def test_another_tokenizer_is_refused_by_name(tiny_model, tmp_path, change, cause):
    path = write_model(tmp_path / "other") / "tokenizer.json"
    config, tokenizer = configure(tmp_path, tiny_model, path.parent), json.loads(path.read_text())
    check_teacher(config)
    change(tokenizer)
    path.write_text(json.dumps(tokenizer))
    with pytest.raises(
        InputError, match=f"train.teacher: `{path.parent}` has another tok.*{cause}"
    ):
        check_teacher(config)


def test_a_teacher_that_is_absent_or_too_short_sighted_is_refused(tiny_model, tmp_path):
    with pytest.raises(InputError, match=r"train\.teacher: the folder .*gone does not exist"):
        check_teacher(configure(tmp_path, tiny_model, "./gone"))
    short = write_model(tmp_path / "short", max_position_embeddings=32)
    with pytest.raises(InputError, match="has a context of 32 tokens"):
        check_teacher(configure(tmp_path, tiny_model, short))


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_can_teach(tmp_path, family):
    folder, sequences = write_family(tmp_path / "teacher", family), sequences_for(family)
    teacher = load(configure(tmp_path, folder, folder, 256, [512]), folder)
    found = teacher.score_some([Query(s, np.arange(1, len(s))) for s in sequences])
    with np.load(LOGITS) as stored:  # As transformers computed them.
        by_sequence = np.split(stored[family], np.cumsum(list(map(len, sequences)))[:-1])
    for tokens, logprobs, logits in zip(sequences, found, by_sequence, strict=True):
        table = np.asarray(jax.nn.log_softmax(logits / TEMPERATURE))
        np.testing.assert_allclose(
            logprobs, table[np.arange(len(tokens) - 1), tokens[1:]], atol=5e-4
        )


@pytest.mark.slow
def test_the_same_holds_on_eight_devices():
    """Two compute each row, and the weights are split four ways."""
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "naive_models"]
    subprocess.run(command, env=os.environ | {"JAX_NUM_CPU_DEVICES": "8"}, check=True)


@pytest.mark.slow
def test_a_long_row_never_has_all_its_logits(tiny_model, tmp_path):
    folder, longest = write_config(tmp_path / "teacher", "Qwen3-8B"), 32_768
    config = configure(tmp_path, tiny_model, folder, longest, [longest])
    model = read_model_config(folder)
    programs = TeacherPrograms(config, model, teacher_placement(config, model, jax.devices()))
    memory = programs.logprobs(programs.buckets[0]).compile().memory_analysis()
    print(f"{memory.temp_size_in_bytes / 2**30:.1f} GiB beside the weights, in float32")
    assert memory.temp_size_in_bytes < longest * model.vocabulary * 4 / 2
