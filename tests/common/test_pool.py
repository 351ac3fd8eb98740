import asyncio
import contextlib
import functools
import socket
from collections import Counter

import grpc
import pytest

from tests.support.network import (
    Authority,
    Parrot,
    bare_config,
    own_server,
    plain_server,
    play,
    say,
    until,
)
from tunix_common.errors import InputError
from tunix_common.rpc import pool as pool_module
from tunix_common.rpc.auth import refusals
from tunix_common.rpc.channels import connect, connect_remote
from tunix_common.rpc.pool import Pool

NAME = "replicas.test:7400"


class Fleet:
    """Servers behind one name, which is looked up here and never in DNS."""

    def __init__(self, config, stack):
        self.config = config
        self.listed = []
        self.lookups = 0
        self.lookup_fails = False
        self._stack = stack

    async def getaddrinfo(self, host, port, **_):
        self.lookups += 1
        if self.lookup_fails or f"{host}:{port}" != NAME:
            raise socket.gaierror("no such name")
        pairs = (address.split(":") for address in self.listed)
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (ip, int(at))) for ip, at in pairs]

    async def add(self, config=None):
        server = await self._stack.enter_async_context(own_server(config or self.config))
        self.listed.append(server.address)
        return server

    async def pool(self, ready, *, names=(NAME,), opener=None, **options):
        pool = Pool(names, opener or functools.partial(connect, self.config), **options)
        self.task = asyncio.create_task(pool.run())
        self._stack.push_async_callback(asyncio.wait, [self.task])
        self._stack.callback(self.task.cancel)
        await until(lambda: pool.ready == ready)
        return pool

    async def hold(self, pool, groups):
        """Takes a place for each group until the test ends, and counts them by address."""
        return Counter(
            [(await self._stack.enter_async_context(pool.take(g))).address for g in groups]
        )

    async def refreshed(self):
        lookups = self.lookups
        await until(lambda: self.lookups > lookups + 1)


@pytest.fixture
async def fleet(tmp_path, monkeypatch):
    monkeypatch.setattr(pool_module, "REFRESH_SECONDS", 0.05)
    monkeypatch.setattr(pool_module, "_RETRY_SECONDS", 0.02)
    monkeypatch.setattr(refusals, "PATIENCE_SECONDS", 0.1)
    async with contextlib.AsyncExitStack() as stack:
        fleet = Fleet(bare_config(tmp_path), stack)
        monkeypatch.setattr(asyncio.get_running_loop(), "getaddrinfo", fleet.getaddrinfo)
        yield fleet


async def episode(pool, group=0):
    """Plays one turn as a rollout worker would, and returns the address that answered."""
    while True:
        async with pool.take(group) as replica:
            try:
                with contextlib.closing(play(replica.channel)) as stream:
                    await say(stream)
                return replica.address
            except grpc.aio.AioRpcError as error:
                if not pool.can_move_on(replica, error):
                    raise


async def shares(pool, episodes):
    return Counter(await asyncio.gather(*(episode(pool, group) for group in range(episodes))))


async def test_three_replicas_behind_one_name_then_four_then_one_fewer(fleet):
    for _ in range(3):
        await fleet.add()
    pool = await fleet.pool(ready=3)
    assert await shares(pool, 12) == dict.fromkeys(fleet.listed, 4)
    await fleet.add()
    await until(lambda: pool.ready == 4)
    assert await shares(pool, 12) == dict.fromkeys(fleet.listed, 3)

    async with pool.take(0) as leaving:
        stream = play(leaving.channel)
        await say(stream)
        fleet.listed.remove(leaving.address)
        await until(lambda: pool.ready == 3)
        assert await shares(pool, 12) == dict.fromkeys(fleet.listed, 4)
        assert await say(stream, "still here") == "still here"
    await until(lambda: leaving.address not in pool._replicas)


async def test_episodes_one_at_a_time_take_turns(fleet):
    await fleet.add(), await fleet.add()
    pool = await fleet.pool(ready=2)
    assert Counter([await episode(pool) for _ in range(6)]) == dict.fromkeys(fleet.listed, 3)


async def test_new_replica_gets_work_until_the_loads_are_level(fleet):
    await fleet.add()
    pool = await fleet.pool(ready=1)
    await fleet.hold(pool, range(5))
    new = await fleet.add()
    await until(lambda: pool.ready == 2)
    assert await fleet.hold(pool, range(5)) == {new.address: 5}


async def test_group_stays_on_one_sampler(fleet):
    await fleet.add(), await fleet.add()
    pool = await fleet.pool(ready=2, keep_groups=True)
    first, second = await fleet.hold(pool, [1] * 8), await fleet.hold(pool, [2] * 8)
    assert len(first) == len(second) == 1
    assert first + second == dict.fromkeys(fleet.listed, 8)


async def test_callers_wait_in_order_for_a_replica_and_may_give_up(fleet):
    pool = await fleet.pool(ready=0)
    served = []

    async def wait(number):
        async with pool.take(number):
            served.append(number)

    waiters = [asyncio.create_task(wait(number)) for number in range(4)]
    await fleet.refreshed()
    waiters.pop(1).cancel()
    assert not served
    await fleet.add()
    await asyncio.gather(*waiters)
    assert served == [0, 2, 3]
    async with pool.take(9) as replica:
        assert (replica.load, replica.groups) == (1, {9: 1})


async def test_replica_that_is_not_ready_gets_no_work(fleet):
    compiling, ready = await fleet.add(), await fleet.add()
    await compiling.set_ready(False)
    pool = await fleet.pool(ready=1)
    assert await shares(pool, 4) == {ready.address: 4}
    await compiling.set_ready(True)
    await until(lambda: pool.ready == 2)


async def test_busy_replica_is_passed_over_and_later_tried_again(fleet):
    await fleet.add(), await fleet.add()
    pool = await fleet.pool(ready=2)
    async with pool.take(0) as busy:
        pool.report_busy(busy)
    assert busy.address not in await fleet.hold(pool, range(4))
    await until(lambda: busy.limit > 0)
    assert await episode(pool) == busy.address


async def test_work_moves_on_from_a_replica_that_has_died(fleet):
    survivor = await fleet.add()
    async with own_server(fleet.config) as doomed:
        fleet.listed.append(doomed.address)
        pool = await fleet.pool(ready=2)
    assert await shares(pool, 6) == {survivor.address: 6}


async def test_failed_lookup_keeps_the_replicas_and_an_unknown_name_is_logged(fleet, caplog):
    server = await fleet.add()
    pool = await fleet.pool(ready=1, names=["typo.test:1", NAME])
    fleet.lookup_fails = True
    await fleet.refreshed(), await fleet.refreshed()
    assert await episode(pool) == server.address
    assert caplog.text.count("typo.test:1 cannot be resolved") == 1


async def test_server_without_a_health_service_gets_work(fleet):
    async with plain_server(Parrot()) as address:
        fleet.listed.append(address)
        assert await episode(await fleet.pool(ready=1, opener=connect_remote)) == address


async def test_tls_verifies_the_name_that_was_resolved(fleet, tmp_path):
    authority = Authority(tmp_path)
    fleet.config = bare_config(
        tmp_path, tls={"ca": authority.ca, **authority.issue("replicas.test")}
    )
    server = await fleet.add()
    assert await episode(await fleet.pool(ready=1)) == server.address


async def test_refused_token_stops_the_pool_only_when_no_replica_accepts_it(fleet, tmp_path):
    stranger = await fleet.add(bare_config(tmp_path / "another run"))
    friend = await fleet.add()
    pool = await fleet.pool(ready=2, cure="Mend it.")
    while not pool._replicas[stranger.address].refusals.lasting:
        assert await shares(pool, 2) == {friend.address: 2}
        await asyncio.sleep(0.05)
    fleet.listed.remove(friend.address)
    await until(lambda: friend.address not in pool._replicas or fleet.task.done())
    waiting = asyncio.create_task(episode(pool))
    with pytest.raises(ExceptionGroup) as caught:
        await fleet.task
    waiting.cancel()
    assert caught.group_contains(InputError, match=f"{NAME}: the token is wrong. Mend it.")


async def test_refused_handshake_stops_the_pool(fleet, tmp_path):
    await fleet.add(bare_config(tmp_path, tls=Authority(tmp_path).issue("replicas.test")))
    await fleet.pool(ready=0)
    with pytest.raises(ExceptionGroup) as caught:
        await fleet.task
    assert caught.group_contains(InputError, match="it speaks only TLS")
