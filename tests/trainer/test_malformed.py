import asyncio

import grpc
import pytest

from tests.support.malformed import examples, messages
from tests.support.network import bare_config, free_address
from tunix_common.protos import hosts_pb2, hosts_pb2_grpc
from tunix_common.rpc.channels import connect, connect_remote
from tunix_common.rpc.server import Server
from tunix_common.rpc.streams import Stream
from tunix_trainer.hosts.leader import LeaderHost


async def test_stranger_or_malformed_host_does_not_disturb_host_0(tmp_path):
    config = bare_config(tmp_path)
    server = Server(config, free_address())
    leader = LeaderHost(2, server.draining)
    server.add(leader, hosts_pb2_grpc.add_HostsServiceServicer_to_server, hosts_pb2.DESCRIPTOR)
    watching = asyncio.create_task(leader.watch())

    def follow(channel):
        return Stream(hosts_pb2_grpc.HostsServiceStub(channel).Follow())

    async with (
        server.running(),
        connect(config, server.address) as channel,
        connect_remote(server.address) as stranger,
    ):
        sound = hosts_pb2.FollowRequest(host=1)
        with pytest.raises(grpc.aio.AioRpcError, match="UNAUTHENTICATED"):
            await follow(stranger).ask(sound)
        for request in examples(messages(sound.DESCRIPTOR).filter(lambda r: r.host != 1), 30):
            with pytest.raises(grpc.aio.AioRpcError, match="has no place"):
                await follow(channel).ask(request)
        host = follow(channel)
        with leader.ordering(save=7):
            assert (await host.ask(sound)).save == 7
        assert not watching.done() and not server.draining.is_set()
        watching.cancel()
        host.close()
