"""What is too large, too deep or too slow in one episode is that episode's trouble alone."""

import asyncio
import functools
import itertools
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.network import Parrot, bare_config, plain_server, play, say, until
from tests.support.scripted import config_for, hosting, play_episode, reference
from tunix_broker.protocol.validation import find_fault
from tunix_common.agents import ModelAgent
from tunix_common.environments import BaseTaskEnv, EnvStepResult
from tunix_common.protos.environment_pb2 import PlayRequest, PlayResponse
from tunix_common.protos.episode_pb2 import Episode, Segment
from tunix_common.rpc.auth.secrets import own_credentials
from tunix_common.rpc.channels import connect
from tunix_environment.instance import Instance
from tunix_rollout import episode as episodes
from tunix_rollout.service import _hosts
from tunix_rollout.tokens.chat import Chat


def nested(levels):
    return functools.reduce(lambda inner, _: [inner], range(levels), 0)


class Obliging(BaseTaskEnv):
    """Does as its task says."""

    resets = 0
    blocked, released = threading.Event(), threading.Event()

    def _initial_observation(self):
        Obliging.resets += 1
        return "ab" * self.task.get("length", 1)

    def _step_impl(self, action):
        if self.task.get("block"):
            self.blocked.set()
            self.released.wait()
        return EnvStepResult(nested(self.task.get("levels", 0)), 1.0, True)


class Hoarder(ModelAgent):
    @property
    def chat_completions(self):
        return [message | {"extra": nested(150)} for message in super().chat_completions]


async def test_episode_too_large_to_submit_is_one_clear_error(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setattr(episodes, "MAX_EPISODE_BYTES", 5000)
    monkeypatch.setattr(Obliging, "resets", 0)
    config = config_for(tmp_path, Obliging, {"retries": 2})
    played = await play_episode(config, tiny_model, ["a"], {"length": 1000})
    assert (played.status, played.reward, Obliging.resets) == ("error", None, 1)
    assert played.episode.error.endswith("bytes, and the limit is 5,000")
    assert played.episode.ByteSize() < 5000


def test_episode_too_large_only_for_its_routes_keeps_those_that_fit(monkeypatch):
    monkeypatch.setattr(episodes, "MAX_EPISODE_BYTES", 5000)
    large = Episode(status=Episode.STATUS_COMPLETED, segments=[Segment(routes=bytes(2000))] * 4)
    kept = episodes._within_limits(large)
    assert kept.status == Episode.STATUS_COMPLETED
    assert [len(segment.routes) for segment in kept.segments] == [2000, 2000, 0, 0]


@pytest.mark.parametrize(("length", "unit"), [(100, "tokens"), (100_000, "characters")])
async def test_first_prompt_that_cannot_fit_is_not_retried(tmp_path, tiny_model, length, unit):
    config = config_for(tmp_path, Obliging, {"retries": 2, "max_episode_tokens": 64})
    played = await play_episode(config, tiny_model, ["a"], {"length": length})
    assert (played.status, played.reward, played.episode.attempts) == ("error", None, 1)
    assert played.episode.error.endswith(f"{unit}, and rollout.max_episode_tokens is 64")


@pytest.mark.parametrize("levels", [101, 5000])
async def test_deep_values_are_cut_to_what_the_broker_stores(tmp_path, tiny_model, levels):
    config = config_for(tmp_path, Obliging, agent={"class": reference(Hoarder)})
    played = await play_episode(config, tiny_model, ["a"], {"levels": levels})
    assert played.status == "completed"
    assert find_fault(played.episode, range(1), vocabulary=11, max_tokens=4096) is None


@pytest.mark.parametrize("levels", [101, 100_000])
async def test_deep_json_from_a_server_fails_its_episode(tmp_path, tiny_model, monkeypatch, levels):
    async def answer(*_):
        return PlayResponse(outcome={"json": "[" * levels + "]" * levels})

    monkeypatch.setattr(Instance, "answer", answer)
    played = await play_episode(config_for(tmp_path, Obliging), tiny_model, ["a"])
    assert played.status == "error" and "more than 100 levels deep" in played.episode.error


async def test_blocked_step_and_long_prompt_hold_up_nobody(tmp_path, tiny_model, monkeypatch):
    tokenizing, prompt = threading.Event(), Chat.prompt

    def slow_if_long(chat, messages, *rest):
        if len(messages[-1]["content"]) > 5000:
            tokenizing.set()
            Obliging.released.wait()
        return prompt(chat, messages, *rest)

    async def turn(channel, task):
        stream = play(channel)
        await stream.ask(PlayRequest(reset={"task_json": json.dumps(task)}))
        return (await stream.ask(PlayRequest(step={"text": "a"}))).outcome.reward

    monkeypatch.setattr(Chat, "prompt", slow_if_long)
    config = config_for(tmp_path, Obliging)
    async with hosting(config) as (_, address), connect(config, address) as channel:
        blocked = asyncio.create_task(turn(channel, {"block": True}))
        long = asyncio.create_task(play_episode(config, tiny_model, ["a"], {"length": 3000}))
        try:
            await until(lambda: tokenizing.is_set() and Obliging.blocked.is_set())
            health = await health_pb2_grpc.HealthStub(channel).Check(
                health_pb2.HealthCheckRequest()
            )
            assert health.status == health.SERVING
            assert await turn(channel, {}) == 1
            assert (await play_episode(config, tiny_model, ["a"])).status == "completed"
            assert not blocked.done() and not long.done()
        finally:
            Obliging.released.set()
        assert (await blocked, (await long).status) == (1, "completed")


def test_other_threads_run_while_a_long_prompt_is_tokenized(tiny_model):
    chat = Chat(tiny_model, {})
    # By the process's CPU time, which other programs on the machine do not move.
    seen = [time.process_time()]
    with ThreadPoolExecutor(1) as thread:
        work = thread.submit(chat.prompt, [{"role": "user", "content": "ab c" * 150_000}], [])
        while True:
            seen.append(time.process_time())
            if work.done():
                break
            time.sleep(0.001)
    assert len(work.result()) > 400_000
    longest_stall = max(later - earlier for earlier, later in itertools.pairwise(seen))
    assert longest_stall < (seen[-1] - seen[0]) / 2


async def test_remote_environment_without_credentials_is_sent_none(tmp_path):
    config = bare_config(tmp_path)
    assert own_credentials(config).token_file.exists()
    async with plain_server(remote := Parrot()) as address:
        pool = _hosts(config, config.environments[0].model_copy(update={"address": [address]}))
        following = asyncio.create_task(pool.run())
        async with pool.take(0) as replica:
            await say(play(replica.channel))
        following.cancel()
        await asyncio.wait([following])
    assert [set(headers) for headers in remote.headers] == [{"user-agent"}]
