"""The class methods with which an environment prepares its host."""

import asyncio
import functools
import json
import time
from typing import ClassVar

import pytest

from tests.support.network import free_address
from tests.support.scripted import config_for, hosting
from tunix_common.config.faults import FaultsConfig
from tunix_common.environments import BaseTaskEnv, EnvStepResult
from tunix_common.errors import InputError
from tunix_common.protos.environment_pb2 import Reset
from tunix_common.rpc import pool as pool_module
from tunix_common.rpc.channels import connect
from tunix_common.rpc.server import Server
from tunix_common.telemetry.timeline import Timeline
from tunix_environment.service import serve
from tunix_rollout.clients.environment import EnvironmentClient


class Prepared(BaseTaskEnv):
    events: ClassVar = []

    @classmethod
    def start_host(cls, args):
        if args["fault"] == "start":
            raise InputError("There is no database.")
        cls.events[:] = ["start"]

    @classmethod
    async def can_start(cls, task, args):
        if args["fault"] == "ask":
            raise OSError("no mirror")
        cls.events.append(f"ask {task['question']}")
        return len(cls.events) > 2

    @classmethod
    def stop_host(cls, args):
        cls.events.append("stop")

    def _initial_observation(self):
        self.events.append("reset")
        return "?"

    def _step_impl(self, action):
        return EnvStepResult(None, 1, True)


async def test_an_episode_waits_until_it_can_start_and_uses_no_retry(run):
    played = await run(Prepared, "a", args={"fault": None}, rollout={"retries": 0})
    assert (played.status, played.reward) == ("completed", 1)
    assert Prepared.events == ["start", "ask Q", "ask Q", "reset", "stop"]


async def test_a_host_that_cannot_be_set_up_does_not_start(run):
    with pytest.raises(InputError, match="no database"):
        await run(Prepared, "a", args={"fault": "start"})


async def test_a_failure_to_prepare_a_task_fails_its_episode(run):
    played = await run(Prepared, "a", args={"fault": "ask"})
    assert played.status == "error" and "no mirror" in played.episode.error


class SlowToClose(Prepared):
    def close(self):
        time.sleep(0.2)
        self.events.append("close")


async def test_a_host_that_stops_first_closes_the_episodes_that_it_cuts_short(tmp_path):
    config = config_for(tmp_path, SlowToClose, args={"fault": None})
    config = config.model_copy(update={"faults": FaultsConfig(drain_timeout=0.01)})
    config.run_dir.mkdir()
    server = Server(config, free_address())
    pool = pool_module.Pool([server.address], functools.partial(connect, config))
    async with asyncio.TaskGroup() as tasks:
        serving = tasks.create_task(serve(config, server, "subject"))
        following, link = tasks.create_task(pool.run()), EnvironmentClient(pool, Timeline(), 60)
        await link.reset(Reset(task_json=json.dumps({"question": "Q"})))
        server.draining.set()
        await serving
        assert Prepared.events[-3:] == ["reset", "close", "stop"]
        await link.close()
        following.cancel()


class Downloading(BaseTaskEnv):
    at_hand: ClassVar = {"small"}

    @classmethod
    async def can_start(cls, task, args):
        return task["image"] in cls.at_hand

    def _initial_observation(self):
        return "?"

    def _step_impl(self, action):
        return EnvStepResult(None, 1, True)


async def test_tasks_that_must_wait_hold_up_no_others_and_the_host_then_fills(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(pool_module, "_RETRY_SECONDS", 0.005)
    config = config_for(tmp_path, Downloading)
    async with hosting(config) as (host, address), asyncio.TaskGroup() as tasks:
        pool = pool_module.Pool([address], functools.partial(connect, config))
        following, links = tasks.create_task(pool.run()), []

        def begin(image):
            links.append(link := EnvironmentClient(pool, Timeline(), 60))
            return tasks.create_task(link.reset(Reset(task_json=json.dumps({"image": image}))))

        waiting = [begin("large") for _ in range(16)]
        await asyncio.gather(*(begin("small") for _ in range(8)))
        await asyncio.gather(*(begin("small") for _ in range(8)))
        assert not any(episode.done() for episode in waiting)
        monkeypatch.setattr(Downloading, "at_hand", {"small", "large"})
        await asyncio.gather(*waiting)
        assert host.open_episodes == 32
        await asyncio.gather(*(link.close() for link in links))
        following.cancel()
