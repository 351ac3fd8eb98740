"""What an advantage function sees of a group, and how its answer reaches the trainer."""

import json

import pytest

from tests.support.broker import HandBroker
from tests.support.episodes import make_episode, make_segment
from tests.support.runs import make_config
from tunix_broker.store.episodes import read_episodes
from tunix_broker.training.feed import Feed
from tunix_common.errors import InputError
from tunix_common.rpc.arrays import unpack_floats, unpack_ints


@pytest.fixture
def start(tmp_path, tiny_model):
    brokers = []

    def start(function=None, group_size=3, groups_per_step=1, **train):
        if function:
            (tmp_path / "own.py").write_text(function)
            train["advantage"] = "own.py:f"
        config = make_config(
            tmp_path,
            tiny_model,
            rollout={"group_size": group_size},
            pipeline={"groups_per_step": groups_per_step},
            train=train,
        )
        brokers.append(HandBroker(config))
        return brokers[-1]

    yield start
    for broker in brokers:
        broker.store.close()


def branched(index, first, second):
    """Its first reply is the tokens 1 + index twice, and its second, on a branch, 2 + index."""
    tokens = [0, 6, 1 + index, 1 + index]
    segments = [
        make_segment(tokens, [False, False, True, True]),
        make_segment([*tokens, 6, 2 + index], [False] * 5 + [True]),
    ]
    episode = make_episode(0, index, first + second, segments)
    episode.replies.add(segment=0, start=2, end=4, finish="FINISH_STOP", reward=first)
    episode.replies.add(segment=1, start=5, end=6, finish="FINISH_STOP", reward=second, parent=0)
    return episode


def play(broker):
    broker.submit(branched(0, 1, 2))
    broker.submit(make_episode(0, 1, None))
    broker.submit(branched(2, 3, 5))


def by_token(batch):
    return sorted(zip(unpack_ints(batch.targets), unpack_floats(batch.advantages), strict=True))


def test_a_function_sees_whole_episodes_and_its_answer_for_each_reply_is_logged(start, tmp_path):
    broker = start(f"""
import json, pathlib
def f(rewards, episodes):
    pathlib.Path({str(tmp_path / "seen.json")!r}).write_text(json.dumps(episodes))
    return [[-reply["reward"] for reply in episodes[0]["replies"]], rewards[1]]
""")
    play(broker)
    (batch,), _ = broker.take()
    assert by_token(batch) == [(1, -1), (1, -1), (2, -2), (3, 8), (3, 8), (4, 8)]

    first, _, last = read_episodes(broker.store)
    assert [reply.pop("advantage") for reply in first["replies"]] == [-1, -2]
    assert (first["advantage"], last["advantage"]) == (-1.5, 8)
    ungraded = [episode | {"advantage": None, "step": None} for episode in (first, last)]
    assert json.loads((tmp_path / "seen.json").read_text()) == ungraded

    (tmp_path / "own.py").unlink()
    again = Feed(broker.run.config, broker.store, 0, [batch.bucket]).next()
    assert again.micro_batch == batch


def test_an_episode_without_replies_has_one_for_each_run_of_sampled_tokens(start):
    broker = start("def f(rewards, episodes): return [[1, -1]]", group_size=1)
    segment = make_segment([0, 7, 8, 6, 9], [False, True, True, False, True])
    broker.submit(make_episode(0, 0, 1, [segment]))
    (batch,), _ = broker.take()
    assert by_token(batch) == [(7, 1), (8, 1), (9, -1)]


def test_a_released_function_with_an_optional_argument_gets_only_rewards(start):
    broker = start("def f(rewards, scale=2): return rewards * scale")
    play(broker)
    (batch,), _ = broker.take()
    assert {advantage for _, advantage in by_token(batch)} == {6, 16}


@pytest.mark.parametrize(
    "answer", ["[[1], 2]", "[1]", "None", "[[1, float('nan')], 2]", "[None, 1]", "{0: 1, 1: 2}"]
)
def test_a_wrong_answer_says_how_many_replies_there_are(start, answer):
    broker = start(f"def f(rewards, episodes): return {answer}")
    with pytest.raises(InputError, match=r"own.py:f returned .* each reply. .* have \[2, 2\]"):
        play(broker)
