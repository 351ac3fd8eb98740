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
from tunix_console.local.preflight import check_algorithm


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


def of_length(group, index, reward, length, finish="FINISH_STOP"):
    """One reply, of so many times the token 1 + index."""
    segment = make_segment([0, *[1 + index] * length], [False, *[True] * length])
    episode = make_episode(group, index, reward, [segment])
    episode.replies.add(start=1, end=1 + length, finish=finish, reward=reward)
    return episode


def test_a_length_penalty_grows_from_its_start_to_its_end(start):
    penalty = {"start": 2, "end": 6, "size": 0.5}
    broker = start(group_size=4, advantage="raw", length_penalty=penalty)
    for index, length in enumerate([2, 3, 6, 9]):
        broker.submit(of_length(0, index, 1, length))
    (batch,), _ = broker.take()
    assert dict(by_token(batch)) == {1: 1, 2: 0.875, 3: 0.5, 4: 0.5}
    assert [episode["reward"] for episode in read_episodes(broker.store)] == [1] * 4


def test_a_cut_off_episode_is_in_the_baseline_and_the_figures_but_not_in_the_loss(start):
    broker = start(group_size=4, advantage="centered", aggregation="token", mask_cut_off=True)
    truncated = of_length(0, 3, 0, 7)
    truncated.status = truncated.STATUS_TRUNCATED
    cut = of_length(0, 2, 0, 5, "FINISH_LENGTH")
    for episode in (of_length(0, 0, 3, 1), of_length(0, 1, 5, 2), cut, truncated):
        broker.submit(episode)
    (batch,), close = broker.take()
    assert (by_token(batch), close.denominator) == ([(1, 1), (2, 3), (2, 3)], 3)
    metrics = broker.store.reports.step_metrics(1)
    assert (metrics["reward"], metrics["episodes"], metrics["left_out"]) == (2, 4, 2)


def test_only_the_groups_with_the_widest_spread_are_trained(start):
    broker = start(group_size=2, groups_per_step=4, advantage="raw", keep_widest=0.5)
    for group, rewards in enumerate([(8, 9), (1, 7), (2, 5), (3, 6)]):
        assert broker.take() == ([], None)
        broker.finish(group, rewards)
    (batch,), close = broker.take()
    assert (sorted(unpack_floats(batch.advantages)), close.denominator) == ([1, 2, 5, 7], 4)


@pytest.mark.parametrize(
    ("train", "named"),
    [
        ({}, "`algorithm: grpo` with `advantage: standardized`.* write `algorithm: ppo`"),
        ({"algorithm": "rloo"}, "`algorithm: rloo` with `advantage: leave_one_out`"),
        ({"algorithm": "ppo", "advantage": "centered"}, "write `advantage: raw`"),
        ({"algorithm": "ppo", "filter": "keep_unequal"}, "write `filter: keep_all`"),
        ({"algorithm": "ppo", "keep_widest": 0.5}, "`keep_widest` compares"),
    ],
)
def test_groups_of_one_are_refused_by_what_would_compare_them(tmp_path, tiny_model, train, named):
    def check(**keys):
        check_algorithm(
            make_config(tmp_path, tiny_model, rollout={"group_size": 1}, train=train | keys)
        )

    with pytest.raises(InputError, match=f"rollout.group_size: .*{named}"):
        check()
    check(steps=0)  # An evaluation alone compares nothing.


def test_with_a_critic_the_one_graded_episode_of_a_group_is_trained(start):
    broker = start(algorithm="ppo")
    broker.finish(0, [None, 0, None])
    (batch,), close = broker.take()
    assert (len(unpack_ints(batch.targets)), close.denominator) == (1, 1)
