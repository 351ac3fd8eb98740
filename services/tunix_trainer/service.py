"""Starts the trainer from its last checkpoint, or from the model, and joins it to the run."""

import asyncio
import logging
import uuid

from tunix_common.config import RunConfig
from tunix_common.errors import InputError, Interrupted
from tunix_common.models.compiles import keep_compilations
from tunix_common.models.config import ModelConfig, check_context, read_model_config
from tunix_common.models.hub import model_folder
from tunix_common.models.tensors import StoredTensors
from tunix_common.protos import (
    broker_pb2_grpc,
    hosts_pb2,
    hosts_pb2_grpc,
)
from tunix_common.rpc.auth.guard import is_loopback
from tunix_common.rpc.channels import connect
from tunix_common.rpc.server import Server
from tunix_common.runtime.memory import release_freed_memory
from tunix_common.runtime.sharing import SharedDevices
from tunix_trainer.checkpoints import Checkpoints, prepare_checkpoint_dir
from tunix_trainer.flops import report_flops
from tunix_trainer.hosts.follower import FollowerHost
from tunix_trainer.hosts.joining import join_devices
from tunix_trainer.hosts.leader import LeaderHost, LeadingCheckpoints, LeadingLearner
from tunix_trainer.learning.learner import Learner
from tunix_trainer.loop import NoPublisher, Publishing, TrainingLoop
from tunix_trainer.weights.in_place import InPlacePublisher
from tunix_trainer.weights.publisher import Publisher
from tunix_trainer.weights.share import HostShare

_log = logging.getLogger(__name__)


async def serve(
    config: RunConfig, server: Server, host: int = 0, shared: SharedDevices | None = None
) -> None:
    """With `shared`, a sampler runs in this process too."""
    if host >= config.train.hosts:
        raise InputError(f"--host-index: {host} is not below train.hosts ({config.train.hosts}).")
    model = read_model_config(model_folder(config.model))
    check_context(config)
    if host == 0:
        await _lead(config, model, server, shared)
    else:
        await _follow(config, model, server, host)


async def _lead(
    config: RunConfig, model: ModelConfig, server: Server, shared: SharedDevices | None
) -> None:
    """Runs host 0, which is the whole trainer unless `train.hosts` is more than 1."""
    leader = LeaderHost(config.train.hosts, server.draining) if config.train.hosts > 1 else None
    publisher: Publishing
    background = [leader.watch] if leader else []
    if shared:
        publisher = InPlacePublisher(config, model, shared)
    elif not config.needs_sampler:
        publisher = NoPublisher()
    else:
        publisher = Publisher(config, model, leader)
        publisher.add_to(server)
        background.append(publisher.run)
    if leader:
        server.add(leader, hosts_pb2_grpc.add_HostsServiceServicer_to_server, hosts_pb2.DESCRIPTOR)
    loop: TrainingLoop | None = None

    async def train() -> None:
        nonlocal loop
        tensors = await asyncio.to_thread(_prepare, config, model, 0)
        learner, checkpoints = await asyncio.to_thread(_build, config, model, leader, shared)
        if leader:
            await leader.all_present.wait()
        async with connect(config, config.network.broker) as channel:
            broker = broker_pb2_grpc.BrokerServiceStub(channel)
            turns = shared.turns if shared else None
            starting = TrainingLoop(config, learner, checkpoints, publisher, server.draining, turns)
            restored = await starting.restore(broker)
            await asyncio.to_thread(
                learner.load_frozen if restored else learner.start_from, tensors
            )
            del tensors  # It keeps the model's files mapped.
            release_freed_memory()
            _log.info("ready at version %d", learner.version)
            report_flops(model, config.train)
            await server.set_ready(True)
            loop = starting
            await loop.run(broker)
        if leader and loop.run_is_over:
            await leader.stop()

    async with server.running():
        # On SIGTERM, stop at once if the loop has not started. A running loop returns by itself,
        # once the broker has logged its last checkpoint.
        stopped = server.drained(lambda: loop is None)
        await server.run(train(), stopped, *(run() for run in background))
    if loop is None or not loop.run_is_over:
        raise Interrupted("The trainer was told to stop before the end of the run.")


async def _follow(config: RunConfig, model: ModelConfig, server: Server, host: int) -> None:
    _check_reachable(config, server.address)
    share = HostShare(config, model)
    share.server.add_to(server)
    follower: FollowerHost | None = None

    async def follow() -> None:
        nonlocal follower
        tensors = await asyncio.to_thread(_prepare, config, model, host)
        learner = await asyncio.to_thread(Learner, config, model)
        follower = FollowerHost(config, learner, tensors, share)
        del tensors
        await follower.follow(host, server)

    async with server.running():
        await server.run(follow(), server.drained(lambda: follower is None))


def _check_reachable(config: RunConfig, address: str) -> None:
    """Samplers fetch each host's part of the weights from that host."""
    if is_loopback(address) and not is_loopback(config.network.trainer):
        raise InputError(
            f"--listen: samplers on other machines could not fetch this host's weights from "
            f"{address}. Listen on every interface, as in 0.0.0.0:{address.rpartition(':')[2]}."
        )


def _prepare(config: RunConfig, model: ModelConfig, host: int) -> StoredTensors:
    if host == 0:
        prepare_checkpoint_dir(config)
    tensors = StoredTensors(model_folder(config.model, weights=True), model)
    keep_compilations()
    join_devices(config, host)
    _log.info("compiling")
    return tensors


def _build(
    config: RunConfig, model: ModelConfig, leader: LeaderHost | None, shared: SharedDevices | None
) -> tuple[Learner, Checkpoints]:
    folder, name = config.checkpoint_dir, uuid.uuid4().hex[:12]
    if leader:
        return LeadingLearner(config, model, leader), LeadingCheckpoints(folder, name, leader)
    sampler_bytes = shared.sampler_bytes if shared else None
    return Learner(config, model, sampler_bytes=sampler_bytes), Checkpoints(folder, name)
