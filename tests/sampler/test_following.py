"""Samplers follow the trainer, pass versions to one another, and join only if they agree with it."""

import asyncio
import contextlib

import grpc
import jax
import ml_dtypes
import numpy as np
import pytest
import xxhash
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.network import until
from tests.support.publishing import UniformEngine, network, publishing, sampling
from tests.support.runs import make_config
from tests.support.tensors import unstack
from tunix_common.errors import Mismatch
from tunix_common.models.config import read_model_config
from tunix_common.models.decoder import Decoder, shapes_of
from tunix_common.models.tensors import StoredTensors, stack_param, transpose_layers
from tunix_common.protos.sampler_pb2 import GenerateRequest
from tunix_common.protos.sampler_pb2_grpc import SamplerServiceStub
from tunix_common.protos.weights_pb2 import FetchPiecesResponse, FetchRequest, SubscribeRequest
from tunix_common.protos.weights_pb2_grpc import VersionsServiceStub, WeightsServiceStub
from tunix_common.rpc.arrays import pack_ints
from tunix_common.rpc.channels import connect, is_outage
from tunix_common.rpc.server import LIVENESS
from tunix_common.rpc.streams import Stream
from tunix_common.weights.transfer import PieceServer
from tunix_sampler.engines.base import EngineDead
from tunix_sampler.weights.peers import Peers
from tunix_trainer.weights import share, sources
from tunix_trainer.weights.publisher import Offer


class Fleet:
    def __init__(self, config, publisher, stack, folder):
        self.config, self.publisher, self._stack = config, publisher, stack
        self._model = read_model_config(folder)
        stored = StoredTensors(folder, self._model)
        names = shapes_of(Decoder(self._model))
        self._master = transpose_layers({n: stack_param(n, stored, self._model) for n in names})
        self.engines, self.tasks = [], []
        self.logits = UniformEngine(config).logits

    @property
    def sent_bytes(self):
        return self.publisher.share.server.sent_bytes

    @property
    def size(self):
        return sum(2 * array.size for array in self._master.values())

    def publish(self, version, dtype=ml_dtypes.bfloat16):
        """Returns the version's bytes."""
        snapshot = {n: (array + version * 1e-6).astype(dtype) for n, array in self._master.items()}
        self.publisher.offer(
            Offer(version, jax.device_put(snapshot), self.logits, np.dtype(dtype).name)
        )
        return bits(unstack(snapshot, self._model))

    async def add(self, config=None):
        config = config or self.config
        engine = UniformEngine(config)
        address = self.config.network.samplers[len(self.engines)]
        self.engines.append(engine)
        self.tasks.append(await self._stack.enter_async_context(sampling(config, address, engine)))
        return engine

    async def all_reach(self, version, engines=None):
        await until(lambda: all(e.versions[-1] == version for e in engines or self.engines))

    async def health(self, index, service=""):
        async with connect(self.config, self.config.network.samplers[index]) as channel:
            request = health_pb2.HealthCheckRequest(service=service)
            with contextlib.suppress(grpc.aio.AioRpcError):
                answer = await health_pb2_grpc.HealthStub(channel).Check(request)
                return answer.status == answer.SERVING
        return False

    async def all_ready(self):
        for index in range(len(self.engines)):
            while not await self.health(index):
                await asyncio.sleep(0.01)


def bits(tensors):
    return {name: array.tobytes() for name, array in tensors.items()}


@pytest.fixture
async def start(tiny_model, tmp_path, monkeypatch):
    # On a loaded machine any download may be slow, and the trainer would then send another copy.
    monkeypatch.setattr(sources, "_SLACK_SECONDS", 600)
    async with contextlib.AsyncExitStack() as stack:

        async def start(running, listed=None, **sampler):
            addresses = network(listed or running)
            config = make_config(tmp_path, tiny_model, network=addresses, sampler=sampler)
            publisher = await stack.enter_async_context(publishing(config))
            fleet = Fleet(config, publisher, stack, tiny_model)
            for _ in range(running):
                await fleet.add()
            return fleet

        yield start


async def test_eight_samplers_cost_the_trainer_one_copy_of_each_version(start):
    fleet = await start(8)
    fleet.publish(0)
    await fleet.all_ready()
    sent = []
    for version in (1, 2, 3):
        expected = fleet.publish(version)
        await fleet.all_reach(version)
        assert all(bits(engine.tensors) == expected for engine in fleet.engines)
        sent.append(fleet.sent_bytes - sum(sent))
    size = fleet.size
    assert 0.9 * size < sent[0] < 1.1 * size
    assert max(sent[1:]) < size / 10


async def test_a_slow_sampler_skips_versions_and_holds_nobody_up(start):
    fleet = await start(3)
    slow, *others = fleet.engines
    fleet.publish(0)
    await fleet.all_ready()
    slow.may_update.clear()
    for version in range(1, 6):
        expected = fleet.publish(version)
        await fleet.all_reach(version, others)
    slow.may_update.set()
    await fleet.all_reach(5)
    assert len(slow.versions) <= 3
    assert bits(slow.tensors) == expected


async def test_a_newcomer_is_not_ready_until_it_has_the_published_version_from_a_peer(start):
    fleet = await start(1, listed=2)
    expected = fleet.publish(5)
    await fleet.all_ready()
    sent = fleet.sent_bytes
    newcomer = await fleet.add()
    newcomer.may_update.clear()
    while not await fleet.health(1, LIVENESS):
        await asyncio.sleep(0.01)
    assert not await fleet.health(1)
    newcomer.may_update.set()
    await fleet.all_ready()
    assert (newcomer.versions, bits(newcomer.tensors)) == ([0, 5], expected)
    assert fleet.sent_bytes == sent


async def test_a_peer_that_is_not_listed_is_not_called(start, caplog):
    fleet = await start(1, listed=2)
    fleet.publish(1)
    await fleet.all_ready()
    alone = fleet.config.network.model_copy(update={"samplers": fleet.config.network.samplers[1:]})
    await fleet.add(fleet.config.model_copy(update={"network": alone}))
    await fleet.all_reach(1)
    assert "is not among network.samplers" in caplog.text
    assert fleet.sent_bytes > 1.8 * fleet.size


@pytest.mark.parametrize("fault", ["damaged", "silent"])
async def test_a_failing_peer_is_replaced_by_the_trainer(start, monkeypatch, fault):
    honest = PieceServer.FetchPieces

    async def FetchPieces(server, request, context):
        async for response in honest(server, request, context):
            if (
                server is not fleet.publisher.share.server
                and FetchPiecesResponse.FromString(response).chunk
            ):
                response = response[:-8] + bytes(8)
                await asyncio.sleep(600 if fault == "silent" else 0)
            yield response

    monkeypatch.setattr(PieceServer, "FetchPieces", FetchPieces)
    monkeypatch.setattr("tunix_sampler.weights.follower._PEER_SILENCE_SECONDS", 0.2)
    fleet = await start(2)
    expected = fleet.publish(1)
    await fleet.all_reach(1)
    assert all(bits(engine.tensors) == expected for engine in fleet.engines)


async def test_a_lone_float32_sampler_keeps_no_second_copy(start, monkeypatch):
    servers = []
    add_to = PieceServer.add_to
    monkeypatch.setattr(
        PieceServer, "add_to", lambda *both: (servers.append(both[0]), add_to(*both))
    )
    fleet = await start(1)
    for version in (1, 2):
        fleet.publish(version, np.float32)
        await fleet.all_reach(version)
    assert [list(server.versions) for server in servers] == [[2], []]
    assert not any(servers[0].versions[2].histories.values())


async def test_no_piece_is_larger_than_the_limit(start, monkeypatch):
    monkeypatch.setattr(share, "MAX_PIECE_BYTES", 1000)
    fleet = await start(2)
    for version in (1, 2):
        expected = fleet.publish(version)
        await fleet.all_reach(version)
        assert all(bits(engine.tensors) == expected for engine in fleet.engines)
    held = fleet.publisher.share.server.versions[2]
    assert 500 < max(array.nbytes for array in held.arrays.values()) <= 1000


@pytest.mark.parametrize(("choice", "is_sent"), [("auto", False), ("always", True)])
async def test_no_difference_is_made_when_most_weights_change(start, choice, is_sent):
    fleet = await start(0, listed=1, differences=choice)
    fleet.publish(0)
    fleet.publish(10_000)
    await until(lambda: 10_000 in fleet.publisher.share.server.versions)
    assert any(fleet.publisher.share.server.versions[10_000].histories.values()) == is_sent


async def test_the_trainer_knows_the_version_that_all_samplers_have_reached(start):
    fleet = await start(2)
    assert fleet.publisher.oldest_served is None
    fleet.publish(1)
    await fleet.all_ready()
    fleet.engines[0].may_update.clear()
    fleet.publish(2)
    await fleet.all_reach(2, fleet.engines[1:])
    assert fleet.publisher.oldest_served == 1
    fleet.engines[0].may_update.set()
    await until(lambda: fleet.publisher.oldest_served == 2)


async def test_a_busy_sampler_skips_versions_until_a_request_needs_one(start):
    fleet = await start(2)
    busy, idle = fleet.engines
    busy.swap_seconds = idle.swap_seconds = 100
    fleet.publish(0)
    await fleet.all_ready()
    async with connect(fleet.config, fleet.config.network.samplers[0]) as channel:
        stub = SamplerServiceStub(channel)
        endless = Stream(stub.Generate())
        await endless.ask(GenerateRequest(tokens=pack_ints([1]), max_tokens=9))
        for version in (1, 2, 3):
            fleet.publish(version)
            await fleet.all_reach(version, [idle])
        assert busy.versions == [0]
        needy = GenerateRequest(tokens=pack_ints([1]), max_tokens=1, min_version=2)
        assert (await Stream(stub.Generate()).ask(needy)).versions == pack_ints([3])
        # With swaps that cost next to nothing, it keeps up although it is busy.
        busy.swap_seconds = 1e-6
        fleet.publish(4)
        await fleet.all_reach(4)


async def whole_model(channel, checksum):
    """As a program that was written for `Fetch` reads it. Returns each tensor's bytes."""
    first, *rest = [
        r async for r in WeightsServiceStub(channel).Fetch(FetchRequest(checksum=checksum))
    ]
    data, tensors = b"".join(response.chunk for response in rest), {}
    for entry in first.manifest.tensors:
        size = 2 * np.prod(entry.shape)
        tensors[entry.name], data = data[:size], data[size:]
        assert xxhash.xxh3_64_intdigest(tensors[entry.name]) == entry.checksum
    sums = np.array([entry.checksum for entry in first.manifest.tensors], "<u8")
    assert xxhash.xxh3_64_intdigest(sums.tobytes()) == checksum
    return tensors


async def test_a_caller_that_takes_no_pieces_gets_the_whole_model(start, monkeypatch):
    monkeypatch.setattr(share, "MAX_PIECE_BYTES", 1000)
    fleet = await start(1)
    expected = fleet.publish(1)
    await fleet.all_reach(1)
    network = fleet.config.network
    async with (
        connect(fleet.config, network.trainer) as trainer,
        connect(fleet.config, network.samplers[0]) as sampler,
    ):
        subscription = Stream(VersionsServiceStub(trainer).Subscribe())
        offer = await subscription.ask(SubscribeRequest(ask=True, joining=True))
        assert (offer.version, offer.peer, offer.probe.precision) == (1, "", "bfloat16")
        assert await whole_model(sampler, offer.checksum) == expected
        # The trainer keeps the version that it has named, however many come after it.
        for version in (2, 3):
            fleet.publish(version)
            await fleet.all_reach(version)
        assert await whole_model(trainer, offer.checksum) == expected
        with pytest.raises(grpc.aio.AioRpcError, match="NOT_FOUND"):
            await whole_model(trainer, offer.checksum + 1)


@pytest.mark.parametrize("logprob", [-1.0, np.nan])
async def test_an_engine_that_disagrees_with_the_trainer_never_serves(start, logprob):
    fleet = await start(2)
    fleet.engines[1].logprob = logprob
    fleet.publish(3)
    with pytest.RaisesGroup(Mismatch, flatten_subgroups=True):
        await fleet.tasks[1]
    fleet.publish(4)
    await fleet.all_reach(4, fleet.engines[:1])


async def test_the_join_check_fits_the_shortest_episodes(start):
    fleet = await start(0, listed=1)
    rollout = fleet.config.rollout.model_copy(update={"max_episode_tokens": 16})
    engine = await fleet.add(fleet.config.model_copy(update={"rollout": rollout}))
    lengths, generate = [], engine.generate
    engine.generate = lambda asked: lengths.append(len(asked.prompt) + 1) or generate(asked)
    fleet.publish(0)
    await fleet.all_ready()
    assert 0 < max(lengths) <= 16


async def test_a_failure_in_looking_up_peers_ends_the_sampler(start, monkeypatch):
    async def run(peers):
        raise LookupError

    monkeypatch.setattr(Peers, "run", run)
    fleet = await start(1)
    with pytest.RaisesGroup(LookupError, flatten_subgroups=True):
        await asyncio.wait_for(fleet.tasks[0], 10)


async def test_a_dead_engine_fails_its_calls_and_its_liveness(start):
    fleet = await start(1)
    fleet.publish(0)
    await fleet.all_ready()
    async with connect(fleet.config, fleet.config.network.samplers[0]) as channel:
        stream = Stream(SamplerServiceStub(channel).Generate())
        await stream.ask(GenerateRequest(tokens=pack_ints([1]), max_tokens=9))
        fleet.engines[0].death.set_exception(EngineDead("it broke"))
        with pytest.raises(grpc.aio.AioRpcError, check=is_outage):
            await stream.receive()
    with pytest.RaisesGroup(EngineDead, flatten_subgroups=True):
        await fleet.tasks[0]
    assert not await fleet.health(0, LIVENESS)


@pytest.mark.parametrize(
    ("listening", "listed", "own"),
    [
        ("127.0.0.1:2", ["127.0.0.1:1", "127.0.0.1:2"], "127.0.0.1:2"),
        ("0.0.0.0:2", ["127.0.0.1:1", "127.0.0.1:2"], "127.0.0.1:2"),
        ("127.0.0.1:3", ["127.0.0.1:1", "127.0.0.1:2"], ""),
        ("127.0.0.1:1", ["127.0.0.1:1"], ""),
    ],
)
async def test_a_sampler_finds_itself_among_several(tiny_model, tmp_path, listening, listed, own):
    peers = Peers(make_config(tmp_path, tiny_model, network={"samplers": listed}), listening)
    await peers.refresh()
    assert peers.own == own
