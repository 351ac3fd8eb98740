"""Connects a rollout worker to the broker, the samplers, the environments and those who score."""

import functools
import gc
import socket
from collections.abc import Mapping
from typing import TYPE_CHECKING

from tunix_common.agents import ToolAgent
from tunix_common.agents.parsers import DEFAULT_FORMAT
from tunix_common.agents.tool import settle_format
from tunix_common.config import EnvironmentConfig, RunConfig
from tunix_common.models.hub import model_folder
from tunix_common.protos import broker_pb2_grpc
from tunix_common.rpc.channels import connect, connect_remote
from tunix_common.rpc.pool import Pool
from tunix_common.rpc.server import Server
from tunix_rollout.agent_adapter import load_agent
from tunix_rollout.api_replies import ApiModel
from tunix_rollout.clients.sampler import Samplers
from tunix_rollout.episode import EpisodeSetup
from tunix_rollout.scoring.scorer import open_scorer
from tunix_rollout.worker import RolloutWorker

if TYPE_CHECKING:
    from tunix_rollout.tokens.chat import Chat

_YOUNG_OBJECTS = 50_000


async def serve(config: RunConfig, server: Server, name: str | None) -> None:
    """Each kind of model imports libraries that the other can do without."""
    if config.eval.api:
        from tunix_rollout.clients.api import ApiClient

        no_samplers = Samplers(Pool([], functools.partial(connect, config)), 1, [])
        async with ApiClient(config.eval.api, config.rollout.replicas) as client:
            models = {e.name: ApiModel(client, _call_format(e)) for e in config.environments}
            return await _work(config, server, name, models, no_samplers)
    from tunix_rollout.tokens.chat import Chat

    chat = Chat(model_folder(config.model), config.rollout.template_args)
    addresses = config.network.samplers if config.needs_sampler else []
    pool = Pool(addresses, functools.partial(connect, config), keep_groups=True)
    samplers = Samplers(pool, config.sampler.max_sequences, chat.stop_tokens)
    await _work(config, server, name, {e.name: chat for e in config.environments}, samplers)


async def _work(
    config: RunConfig,
    server: Server,
    name: str | None,
    models: Mapping[str, "Chat | ApiModel"],
    samplers: Samplers,
) -> None:
    setups = {
        e.name: EpisodeSetup(config, e, load_agent(e), models[e.name], _hosts(config, e), samplers)
        for e in config.environments
    }
    name = name or f"{socket.gethostname()}/{server.address}"

    # Thousands of episodes are millions of live objects, which a full collection walks in vain.
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)

    async def drain(worker: RolloutWorker) -> None:
        await server.drained(worker.is_idle)
        await worker.leave()

    async with (
        open_scorer(config) as scorer,
        server.running(),
        connect(config, config.network.broker) as channel,
    ):
        worker = RolloutWorker(name, config, setups, samplers, scorer, server.draining)
        await server.set_ready(True)
        await server.run(
            worker.run(broker_pb2_grpc.BrokerServiceStub(channel)),
            samplers.pool.run(),
            scorer.teachers.run(),
            *(setup.hosts.run() for setup in setups.values()),
            drain(worker),
        )


def _call_format(environment: EnvironmentConfig) -> str:
    """The syntax in which the agent reads tool calls, when no chat template has a say."""
    agent = load_agent(environment)()
    return settle_format(agent, DEFAULT_FORMAT) if isinstance(agent, ToolAgent) else DEFAULT_FORMAT


def _hosts(config: RunConfig, environment: EnvironmentConfig) -> Pool:
    if environment.address:
        remote = functools.partial(connect_remote, credentials=environment.credentials)
        cure = f"Check the `credentials` of the environment `{environment.name}`."
        return Pool(environment.address, remote, cure=cure)
    addresses = config.addresses_of(environment) if environment.is_played else []
    return Pool(addresses, functools.partial(connect, config))
