"""What a stream must put up with: large messages, silence, and callers that vanish."""

import asyncio
import contextlib
import json

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.chaos.proxy import Proxy
from tests.support.network import (
    Authority,
    Parrot,
    bare_config,
    free_address,
    own_server,
    plain_server,
    play,
    say,
    tls_proxy,
    until,
)
from tunix_common.config import Credentials
from tunix_common.errors import InputError
from tunix_common.protos import broker_pb2, broker_pb2_grpc
from tunix_common.protos.environment_pb2 import PlayRequest
from tunix_common.rpc import channels, limits, server
from tunix_common.rpc.auth import guard
from tunix_common.rpc.channels import connect, connect_remote, reconnecting
from tunix_common.rpc.server import Server
from tunix_common.rpc.streams import Stream

MB = 10**6


@pytest.fixture
def config(tmp_path):
    return bare_config(tmp_path)


class Feeder(broker_pb2_grpc.BrokerServiceServicer):
    """Sends each trainer one micro-batch."""

    def __init__(self, config, size):
        self.tokens = np.random.default_rng(0).bytes(size)
        self.calls = 0
        self.server = Server(config, free_address())
        register = broker_pb2_grpc.add_BrokerServiceServicer_to_server
        self.server.add(self, register, broker_pb2.DESCRIPTOR)

    async def Train(self, requests, context):
        self.calls += 1
        yield broker_pb2.TrainResponse(micro_batch={"tokens": self.tokens})

    async def received(self, config):
        async with self.server.running(), connect(config, self.server.address) as channel:
            stub = broker_pb2_grpc.BrokerServiceStub(channel)
            response = await reconnecting("broker", lambda: Stream(stub.Train()).receive())
        return response.micro_batch.tokens


async def test_observation_of_6_mb_arrives(config):
    async with own_server(config) as host, connect(config, host.address) as channel:
        assert await say(play(channel), "ab" * 3 * MB) == "ab" * 3 * MB


async def test_observation_of_6_mb_arrives_from_a_remote_server():
    class Wordy(Parrot):
        async def Play(self, requests, context):
            async for response in super().Play(requests, context):
                response.outcome.text *= 6 * MB
                yield response

    async with plain_server(Wordy()) as address, connect_remote(address) as channel:
        assert len(await say(play(channel), "a")) == 6 * MB


async def test_micro_batch_of_20_mb_arrives(config):
    feeder = Feeder(config, 20 * MB)
    assert await feeder.received(config) == feeder.tokens


async def test_answer_past_the_limit_is_one_clear_error(config, monkeypatch):
    monkeypatch.setattr(server, "MESSAGE_OPTIONS", [("grpc.max_send_message_length", MB)])
    feeder = Feeder(config, 2 * MB)
    with pytest.raises(InputError, match=r"from the broker is too large: .*1000000"):
        await feeder.received(config)
    assert feeder.calls == 1


async def test_request_past_the_limit_is_one_clear_error(config, monkeypatch):
    monkeypatch.setattr(limits, "MAX_MESSAGE_BYTES", MB)
    async with own_server(config) as host, connect(config, host.address) as channel:
        with pytest.raises(
            InputError, match="PlayRequest message has 2,000,008 bytes, and the limit"
        ):
            await reconnecting("broker", lambda: say(play(channel), "a" * 2 * MB))


async def test_remote_servers_own_limit_is_not_mistaken_for_an_outage():
    async with plain_server(Parrot()) as address, connect_remote(address) as channel:
        stream = play(channel)
        # The later writes fail, which makes grpc.aio drop the status.
        for _ in range(3):
            await stream.send(PlayRequest(step={"text": "a" * 5 * MB}))
        with pytest.raises(grpc.aio.AioRpcError, match="larger than max") as caught:
            await stream.receive()
    assert not channels.is_outage(caught.value)


async def test_stream_that_is_silent_for_many_keepalive_periods_stays_open(config, monkeypatch):
    for module in (channels, server):
        monkeypatch.setattr(module, "KEEPALIVE_SECONDS", 0.1)
    async with (
        own_server(config) as ours,
        plain_server(Parrot()) as strict,
        connect(config, ours.address) as channel,
        connect(config, strict) as control,
    ):
        stream, doomed = play(channel), play(control)
        await say(stream), await say(doomed)
        # A server with gRPC's default policy hangs up on the same pings, so there were enough.
        with pytest.raises(grpc.aio.AioRpcError, match=r"(?i)too.many.pings"):
            await doomed.receive()
        await asyncio.sleep(1)
        assert await say(stream) == "hello"


async def test_both_ends_give_up_on_a_peer_that_answers_no_ping(config, monkeypatch):
    for module in (channels, server):
        monkeypatch.setattr(module, "KEEPALIVE_SECONDS", 0.1)
    monkeypatch.setattr(channels, "_ANSWER_SECONDS", 3)
    async with own_server(config) as host:
        with contextlib.closing(Proxy(host.address)) as proxy:
            # Left to itself, gRPC takes a minute.
            async with connect(config, proxy.address) as channel, asyncio.timeout(50):
                await say(stream := play(channel))
                proxy.freeze()
                with pytest.raises(grpc.aio.AioRpcError, check=channels.is_outage):
                    await stream.receive()
                await until(lambda: host.open_calls == 0)


@pytest.mark.slow
async def test_remote_server_with_the_default_policy_keeps_a_silent_stream(config, tmp_path):
    authority = Authority(tmp_path)
    credentials = Credentials(ca=authority.ca, server_name="env.test")
    async with (
        plain_server(Parrot()) as backend,
        tls_proxy(backend, **authority.issue("env.test")) as proxy,
        connect_remote(proxy, credentials=credentials) as channel,
        connect(config, backend) as control,
    ):
        stream, doomed = play(channel), play(control)
        await say(stream), await say(doomed)
        with pytest.raises(grpc.aio.AioRpcError, match=r"(?i)too.many.pings"):
            await doomed.receive()
        await asyncio.sleep(2 * channels.KEEPALIVE_SECONDS)
        assert await say(stream) == "hello"


@pytest.mark.parametrize("how", ["cancelled", "channel closed"])
async def test_200_abandoned_streams_leave_no_call_open(config, how):
    async with own_server(config) as host, connect(config, host.address) as channel:
        streams = [play(channel) for _ in range(200)]
        await asyncio.gather(*map(say, streams))
        assert host.open_calls == 200
        if how == "cancelled":
            for stream in streams:
                stream.close()
        else:
            await channel.close()
        await until(lambda: host.open_calls == 0)


async def test_call_past_the_limit_is_refused_while_health_still_answers(config, monkeypatch):
    monkeypatch.setattr(guard, "MAX_OPEN_CALLS", 3)
    async with own_server(config) as host, connect(config, host.address) as channel:
        streams = [play(channel) for _ in range(3)]
        await asyncio.gather(*map(say, streams))
        with pytest.raises(grpc.aio.AioRpcError, match="has 3 open calls, which is its limit"):
            await say(play(channel))
        health = await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert health.status == health.SERVING
        streams.pop().close()
        await until(lambda: host.open_calls == 2)
        assert await say(play(channel)) == "hello"


@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"a":', "}")])
def test_json_is_read_up_to_the_nesting_limit(opening, closing):
    def nested(levels):
        return f"{opening * levels}1{closing * levels}"

    for text in (nested(100), json.dumps([[{}]] * 500), json.dumps("[" * 500)):
        assert limits.parse_json(text) == json.loads(text)
    for levels in (101, 900, 100_000):
        with pytest.raises(ValueError, match="more than 100 levels"):
            limits.parse_json(nested(levels))
