"""Malformed messages from peers that hold the token: the broker stays up, and stores none of them."""

import asyncio
import contextlib
import json
import math

import grpc
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.episodes import make_episode, make_segment
from tests.support.malformed import DEEP_JSON, damaged, examples, messages
from tests.support.network import free_address, until
from tests.support.runs import make_config
from tunix_broker.protocol.conversations import Refused, TrainerConversation, WorkerConversation
from tunix_broker.run import Run
from tunix_broker.service import serve
from tunix_broker.store.episodes import read_episodes
from tunix_broker.store.run_store import RunStore
from tunix_broker.tasks.inputs import read_inputs
from tunix_common.protos.broker_pb2 import CollectRequest, TrainRequest, WatchRequest
from tunix_common.protos.broker_pb2_grpc import BrokerServiceStub
from tunix_common.rpc.channels import connect
from tunix_common.rpc.server import Server
from tunix_common.transcript import transcript

VOCABULARY = 11
SPAN = {"name": "step", "start": 1.7e9, "end": 1.7e9 + 1}
REPLY = {"start": 2, "end": 3, "finish": "FINISH_STOP", "reward": 1}


def submit(index, **changes):
    episode = make_episode(0, index, reward=float(index))
    episode.spans.add(**SPAN)
    if "segments" not in changes:
        episode.replies.add(**REPLY | {"reward": index})
    for name, value in changes.items():
        episode.ClearField(name)
        episode.MergeFrom(type(episode)(**{name: value}))
    return CollectRequest(submit={"lease": 1, "episode": episode})


# One whole step, as a sound worker and trainer would play it.
SCRIPT = [
    TrainRequest(hello={"trainer": "t", "buckets": [{"rows": 1, "length": 128, "targets": 256}]}),
    CollectRequest(status={"worker": "w", "capacity": 2, "sampler_load": 0.5}),
    submit(0),
    submit(1),
    TrainRequest(consumed={}),
    TrainRequest(applied={"step": 1, "metrics": {"loss": 1}, "spans": [SPAN]}),
    TrainRequest(saved={"step": 1, "trainer": "t"}),
]


@st.composite
def scripts(draw):
    script = list(SCRIPT)
    place = draw(st.integers(0, len(script) - 1))
    if draw(st.integers(0, 4)):
        script[place] = draw(damaged(script[place]))
    else:
        script.insert(place, draw(messages(script[place].DESCRIPTOR)))
    return script


@pytest.fixture(scope="module")
def config(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("malformed")
    return make_config(
        folder, tiny_model, rollout={"group_size": 2}, pipeline={"groups_per_step": 1}
    )


@pytest.fixture(scope="module")
def perform(config, tmp_path_factory):
    inputs = read_inputs(config)

    def perform(script):
        """Returns what a new broker then holds: its episodes and its steps' metrics."""
        folder = tmp_path_factory.mktemp("run")
        with contextlib.closing(RunStore(folder, write=True)) as store:
            run = Run(config.model_copy(update={"run_dir": folder}), store, inputs)
            peers = {
                CollectRequest: WorkerConversation(run, lambda _: None),
                TrainRequest: TrainerConversation(run, lambda _: None),
            }
            for message in script:
                with contextlib.suppress(Refused):
                    peers[type(message)].hear(message)
                run.pass_time(0.1)
                run.advance()
            steps = store.db.rows("SELECT metrics FROM steps WHERE metrics IS NOT NULL")
            lines = [json.loads(text, parse_constant=pytest.fail) for (text,) in steps]
            return list(read_episodes(store)), lines

    return perform


def test_sound_script_trains_a_step(perform):
    episodes, (line,) = perform(SCRIPT)
    assert (len(episodes), line["step"], line["reward"]) == (2, 1, 0.5)


@settings(max_examples=150, suppress_health_check=[HealthCheck.too_slow])
@given(scripts())
def test_one_malformed_message_leaves_the_log_sound(perform, script):
    episodes, lines = perform(script)
    for episode in episodes:
        json.dumps(episode, allow_nan=False)
        assert episode["index"] in (0, 1)
        assert all(isinstance(entry, dict) for entry in transcript(episode))
        for segment in episode["segments"]:
            assert len(segment["tokens"]) == len(segment["logprobs"]) == len(segment["versions"])
            assert set(segment["tokens"]) <= set(range(VOCABULARY))
            assert set(segment["versions"]) <= {None, 0}
    assert [(line["step"], line["episodes"]) for line in lines] in ([], [(1, 2)])


def with_arrays(**arrays):
    segment = make_segment([0, 6, 7], [False, True, True])
    for name, cut in arrays.items():
        setattr(segment, name, getattr(segment, name)[:cut])
    return {"segments": [segment]}


FAULTS = {
    "reply in no segment": {"replies": [REPLY | {"segment": 1}]},
    "reply past its segment": {"replies": [REPLY | {"end": 4}]},
    "reply over the prompt": {"replies": [REPLY | {"start": 1}]},
    "reply twice": {"replies": [REPLY, REPLY | {"reward": 0}]},
    "reply its own parent": {"replies": [REPLY | {"parent": 0}]},
    "reply with no finish": {"replies": [REPLY | {"finish": 0}]},
    "reply with another reward": {"replies": [REPLY | {"reward": 2}]},
    "reply with a NaN reward": {"replies": [REPLY | {"reward": math.nan}]},
    "fewer logprobs": with_arrays(logprobs=8),
    "fewer versions": with_arrays(versions=4),
    "part of a token": with_arrays(tokens=11, logprobs=11, versions=11),
    "id past the vocabulary": {"segments": [make_segment([0, VOCABULARY], [False, True])]},
    "negative id": {"segments": [make_segment([0, -1], [False, True])]},
    "too many tokens": {"segments": [make_segment([0] * 129, [False] * 128 + [True])]},
    "version to come": {"segments": [make_segment([0, 6], [False, True], version=1)]},
    "NaN logprob": {"segments": [make_segment([0, 6], [False, True], math.nan)]},
    "NaN reward": {"reward": math.nan},
    "infinite part": {"reward_parts": {"a": math.inf}},
    "NaN time": {"spans": [{"start": math.nan}]},
    **{f"deep messages {n}": {"messages_json": f"[{text}]"} for n, text in enumerate(DEEP_JSON)},
}


@pytest.mark.parametrize("fault", FAULTS)
def test_malformed_episode_is_not_stored(perform, fault):
    episodes, _ = perform([*SCRIPT[:3], submit(1, **FAULTS[fault])])
    assert [episode["index"] for episode in episodes] == [0]


def test_trainer_cannot_overwrite_the_brokers_figures(perform):
    applied = TrainRequest(applied={"step": 1, "metrics": {"step": 7, "reward": 7, "episodes": 7}})
    _, (line,) = perform([*SCRIPT[:5], applied])
    assert (line["step"], line["reward"], line["episodes"]) == (1, 0.5, 2)


async def test_running_broker_outlives_malformed_streams(config):
    server = Server(config, free_address())
    broker = asyncio.create_task(serve(config, server))
    async with connect(config, server.address) as channel:
        await channel.channel_ready()
        stub = BrokerServiceStub(channel)

        async def send(method, requests):
            with contextlib.suppress(grpc.aio.AioRpcError):
                async for _ in method(iter(requests)):
                    pass

        for script in examples(scripts(), 40):
            await asyncio.gather(
                send(stub.Train, [m for m in script if isinstance(m, TrainRequest)]),
                send(stub.Collect, [m for m in script if isinstance(m, CollectRequest)]),
            )
        for method in ("Collect", "Train"):
            path = f"/tunix.platform.v1.BrokerService/{method}"
            await send(channel.stream_stream(path), [b"\xff\xff"])
        await until(lambda: server.open_calls == 0)
        progress = await stub.Watch(WatchRequest()).read()
    assert progress.state == progress.STATE_RUNNING
    server.draining.set()
    await broker
