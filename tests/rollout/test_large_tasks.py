"""The episodes of a group share their task's text, and cannot see each other's changes to it."""

import asyncio
import functools
import json
import weakref

from tests.support.publishing import background
from tests.support.runs import make_config
from tests.support.scripted import hosting
from tunix_common.protos.environment_pb2 import Reset
from tunix_common.rpc.channels import connect
from tunix_common.rpc.pool import Pool
from tunix_common.rpc.streams import Stream
from tunix_common.telemetry.timeline import Timeline
from tunix_common.user_code.tasks import SharedTask
from tunix_rollout.clients.environment import EnvironmentClient


def test_episodes_share_the_text_and_not_the_containers():
    task = {"files": [{"text": "x" * 1000}]}
    first, second = (SharedTask.of(json.dumps(task)) for _ in range(2))
    one, other = first.copy(), second.copy()
    assert one["files"][0]["text"] is other["files"][0]["text"]
    one["files"][0].clear()
    assert other == second.copy() == task

    shared = weakref.ref(first)
    del first, second
    assert shared() is None


async def test_large_tasks_are_sent_one_at_a_time_and_held_once(tmp_path, tiny_model, monkeypatch):
    config, task = make_config(tmp_path, tiny_model), json.dumps({"id": 0, "text": "x" * 2**20})
    sending, at_once, send = set(), [], Stream.send

    async def counted(stream, request):
        sending.add(stream)
        at_once.append(len(sending))
        await send(stream, request)
        sending.remove(stream)

    monkeypatch.setattr(Stream, "send", counted)
    async with hosting(config) as (host, address):
        pool = Pool([address], functools.partial(connect, config))
        clients = [EnvironmentClient(pool, Timeline(), 100) for _ in range(8)]
        async with background(pool.run()):
            await asyncio.gather(*(client.reset(Reset(), lambda: task) for client in clients))
            assert at_once == [1] * 8
            assert len({id(place._env.task["text"]) for place in host._places}) == 1
            await asyncio.gather(*(client.close() for client in clients))
