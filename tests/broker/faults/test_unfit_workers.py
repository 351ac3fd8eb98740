"""A rollout worker whose run file would spoil its episodes is refused, and is told why."""

import asyncio
from types import SimpleNamespace

import pytest

from tests.support.network import free_address
from tests.support.peers import Broker
from tunix_broker import service
from tunix_broker.protocol.conversations import Refused, WorkerConversation
from tunix_common.errors import InputError
from tunix_common.protos import broker_pb2, broker_pb2_grpc
from tunix_common.protos.broker_pb2 import CollectRequest, WorkerStatus
from tunix_common.rpc.channels import connect
from tunix_common.rpc.server import Server
from tunix_rollout.scoring.scorer import Scorer
from tunix_rollout.worker import RolloutWorker

UP = SimpleNamespace(ready=True)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"rollout": {"temperature": 0.7}}, "rollout.temperature is 0.7, and the broker's is 1.0"),
        ({"eval": {"temperature": 0}}, "eval.temperature is 0.0, and the broker's is null"),
        ({"eval": {"top_p": 0.9}}, "eval.top_p is 0.9, and the broker's is 1.0"),
        ({"environment": {"name": "other"}}, "has no environment `echo`"),
    ],
)
async def test_the_worker_ends_with_the_cause(configure, changes, cause):
    state, config = Broker(configure()), configure(**changes)
    broker, server = service.Broker(state.run, state.store), Server(state.config, free_address())
    server.add(broker, broker_pb2_grpc.add_BrokerServiceServicer_to_server, broker_pb2.DESCRIPTOR)
    setups = {environment.name: SimpleNamespace(hosts=UP) for environment in config.environments}
    samplers = SimpleNamespace(pool=UP, load=0)
    worker = RolloutWorker("w", config, setups, samplers, Scorer(config, {}), asyncio.Event())
    async with server.running(), connect(config, server.address) as channel:
        pump = asyncio.create_task(broker.pump())
        with pytest.RaisesGroup(pytest.RaisesExc(InputError, match=cause)):
            await worker.run(broker_pb2_grpc.BrokerServiceStub(channel))
        pump.cancel()
    assert not state.run.dispatcher.leases.workers


def test_a_status_that_was_already_on_its_way_does_not_let_it_in(configure):
    conversation = WorkerConversation(Broker(configure()).run, lambda response: None)
    for settings in ({"rollout.temperature": "2.0"}, {}):
        status = WorkerStatus(worker="w", capacity=8, sampling=settings)
        with pytest.raises(Refused, match="temperature"):
            conversation.hear(CollectRequest(status=status))
