"""Plays whole episodes in one process: a real host and agent loop, and replies from a script."""

import asyncio
import contextlib
import functools
import json

from tokenizers import Tokenizer

from tests.support.network import free_address, own_server
from tunix_common.config import RunConfig
from tunix_common.protos import sampler_pb2, sampler_pb2_grpc
from tunix_common.protos.broker_pb2 import Hold, Lease
from tunix_common.protos.episode_pb2 import Episode
from tunix_common.protos.sampler_pb2 import GenerateResponse
from tunix_common.rpc.arrays import pack_floats, pack_ints, unpack_ints
from tunix_common.rpc.channels import connect
from tunix_common.rpc.pool import Pool
from tunix_common.rpc.server import Server
from tunix_common.telemetry.timeline import Timeline
from tunix_environment.service import Host
from tunix_rollout.agent_adapter import load_agent
from tunix_rollout.agent_loop import EpisodeSetup, run_episode
from tunix_rollout.clients.sampler import Samplers
from tunix_rollout.tokens.chat import Chat

TOOL_AGENT = {"class": "tunix_common.agents:ToolAgent"}


def reference(thing):
    return f"{thing.__module__}:{thing.__name__}"


def config_for(folder, cls, rollout=None, **environment):
    environment = {
        "name": "subject",
        "class": reference(cls),
        "tasks": "unread.jsonl",
    } | environment
    return RunConfig.model_validate(
        {
            "model": "no/model",
            "run_dir": folder / "run",
            "environments": [environment],
            "rollout": {"retries": 0, "max_episode_tokens": 4096} | (rollout or {}),
            "train": {"steps": 1},
        }
    )


@contextlib.asynccontextmanager
async def hosting(config):
    """Yields the host and its address."""
    host = Host(config.environments[0], asyncio.Event())
    async with host.started(), own_server(config, host) as server:
        yield host, server.address


class _Script(sampler_pb2_grpc.SamplerServiceServicer):
    def __init__(self, replies):
        self._replies = replies
        self.seeds = []

    async def Generate(self, requests, context):
        replies = iter(self._replies)
        async for request in requests:
            self.seeds.append(request.seed)
            tokens = next(replies)[: request.max_tokens]
            yield GenerateResponse(
                tokens=pack_ints(tokens),
                logprobs=pack_floats([-1] * len(tokens)),
                versions=pack_ints([0] * len(tokens)),
                finish=GenerateResponse.FINISH_STOP,
            )


class Played:
    def __init__(self, episode, tokenizer, seeds):
        self.episode, self.seeds = episode, seeds
        self.status = Episode.Status.Name(episode.status).removeprefix("STATUS_").lower()
        self.reward = episode.reward if episode.HasField("reward") else None
        self.messages = json.loads(episode.messages_json)
        self.tokens = [unpack_ints(segment.tokens).tolist() for segment in episode.segments]
        self.texts = [tokenizer.decode(ids, skip_special_tokens=False) for ids in self.tokens]

    def said(self, role):
        return [message["content"] for message in self.messages if message["role"] == role]


async def play_episode(config, model, replies, task=None, index=1):
    chat = Chat(model, config.rollout.template_args)
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    script = _Script([[*tokenizer.encode(text).ids, chat.stop_tokens[0]] for text in replies])
    sampler = Server(config, free_address())
    sampler.add(
        script, sampler_pb2_grpc.add_SamplerServiceServicer_to_server, sampler_pb2.DESCRIPTOR
    )
    async with hosting(config) as (_, address), sampler.running():
        await sampler.set_ready(True)
        pools = [Pool([a], functools.partial(connect, config)) for a in (address, sampler.address)]
        environment = config.environments[0]
        samplers = Samplers(pools[1], 1, chat.stop_tokens)
        stage = EpisodeSetup(config, environment, load_agent(environment), chat, pools[0], samplers)
        lease = Lease(hold=Hold(group=3), task_json=json.dumps(task or {"question": "Q"}), seed=11)
        async with asyncio.TaskGroup() as tasks:
            following = [tasks.create_task(pool.run()) for pool in pools]
            episode = await run_episode(stage, lease, index, Timeline())
            for task in following:
                task.cancel()
    return Played(episode, tokenizer, script.seeds)
