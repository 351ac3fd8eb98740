import asyncio
import contextlib

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.network import free_address
from tests.support.publishing import UniformEngine, background, sampling
from tests.support.runs import make_config
from tunix_common.protos.sampler_pb2 import GenerateRequest
from tunix_common.protos.sampler_pb2_grpc import SamplerServiceStub
from tunix_common.rpc.arrays import pack_ints
from tunix_common.rpc.channels import connect, is_outage, reconnecting
from tunix_common.rpc.streams import Stream
from tunix_sampler.engines import watchdog
from tunix_sampler.engines.base import Chunk, EngineDead, Request
from tunix_sampler.engines.updates import one_by_one


async def test_compiling_engine_is_live_but_not_ready_and_a_dead_one_is_not_live(
    tiny_model, tmp_path
):
    config = make_config(tmp_path, tiny_model, eval_tasks=1, train={"steps": 0})
    address, engine, compiled = free_address(), UniformEngine(config), asyncio.Event()
    engine.start = compiled.wait
    async with sampling(config, address, engine) as sampler, connect(config, address) as channel:

        async def is_serving(name):
            request = health_pb2.HealthCheckRequest(service=name)
            answer = await health_pb2_grpc.HealthStub(channel).Check(request)
            return answer.status == answer.SERVING

        await channel.channel_ready()
        assert await is_serving("liveness") and not await is_serving("")
        compiled.set()
        while not await is_serving(""):
            await asyncio.sleep(0.01)
        engine.death.set_exception(EngineDead("its loop has ended"))
        await asyncio.wait([sampler])
        assert sampler.exception() is not None
        with pytest.raises(grpc.aio.AioRpcError, match="UNAVAILABLE"):
            await is_serving("liveness")


async def test_an_engine_that_stops_generating_ends_its_sampler(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(watchdog, "_LEAST_SECONDS", 0)
    sections = {"train": {"steps": 0}, "rollout": {"episode_timeout": 0.5}}
    config = make_config(tmp_path, tiny_model, eval_tasks=1, **sections)
    address, engine = free_address(), UniformEngine(config)
    async with sampling(config, address, engine) as sampler, connect(config, address) as channel:

        async def begin_a_reply():
            stream = Stream(SamplerServiceStub(channel).Generate())
            await stream.ask(GenerateRequest(tokens=pack_ints([1]), max_tokens=9))
            return stream

        stream = await reconnecting("sampler", begin_a_reply)
        with pytest.raises(grpc.aio.AioRpcError, check=is_outage):
            await stream.receive()
        with pytest.RaisesGroup(EngineDead, flatten_subgroups=True):
            await sampler


@pytest.fixture
async def watched(tiny_model, tmp_path, monkeypatch):
    """Every turn of the event loop is a check."""
    monkeypatch.setattr(watchdog, "_LEAST_SECONDS", 0)
    config = make_config(tmp_path, tiny_model, rollout={"episode_timeout": 1e-9})
    inner = UniformEngine(config)
    engine = watchdog.WatchedEngine(inner, config)
    async with background(engine.run()) as watching:
        yield engine, inner, watching


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


def request():
    return Request(np.zeros(1, np.int32), 9, 1, frozenset(), 0)


@pytest.mark.parametrize("work", ["nothing", "tokens", "updates"])
async def test_an_idle_or_slow_engine_is_left_alone(watched, work):
    engine, inner, watching = watched

    async def generate(request):
        while True:
            await turns(50)
            yield Chunk()

    inner.generate, inner.update = generate, lambda version, tensors: turns(50)
    async with contextlib.aclosing(engine.generate(request())) as chunks:
        step = {
            "nothing": lambda: turns(50),
            "tokens": lambda: anext(chunks),
            "updates": lambda: engine.update(1, one_by_one({})),
        }[work]
        for _ in range(40):
            await step()
    assert not watching.done()


async def test_waiting_for_a_tensor_is_no_hang(watched):
    engine, inner, watching = watched

    async def slow():
        yield "first", np.zeros(1)
        await turns(2000)

    await engine.update(1, slow())
    assert inner.versions[-1] == 1 and not watching.done()


async def test_an_update_that_hangs_is_noticed(watched):
    engine, inner, watching = watched
    inner.may_update.clear()
    async with background(engine.update(1, one_by_one({}))):
        await turns(2000)
    assert watching.done() and watching.exception().subgroup(EngineDead)


async def test_updates_do_not_hide_a_reply_that_hangs(watched):
    engine, _, watching = watched
    async with contextlib.aclosing(engine.generate(request())) as chunks:
        await anext(chunks)
        for version in range(40):
            await engine.update(version, one_by_one({}))
            await turns(50)
    assert watching.done() and watching.exception().subgroup(EngineDead)
