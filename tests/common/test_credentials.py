import asyncio
import datetime
import logging
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor

import grpc
import pydantic
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.network import (
    Authority,
    Parrot,
    bare_config,
    free_address,
    own_server,
    plain_server,
    play,
    say,
    tls_proxy,
)
from tunix_common.config import Credentials
from tunix_common.errors import InputError
from tunix_common.rpc.auth import refusals
from tunix_common.rpc.auth.secrets import own_credentials
from tunix_common.rpc.channels import connect, connect_remote, reconnecting
from tunix_common.rpc.server import Server


@pytest.fixture
def ours(tmp_path):
    return Authority(tmp_path / "ours")


@pytest.fixture
def mutual(tmp_path, ours):
    tls = {"ca": ours.ca, "server_name": "run.test", "mutual": True, **ours.issue("run.test")}
    return bare_config(tmp_path, tls=tls)


async def outcome(address, name=None, **keys):
    """The reply if a call gets through, and otherwise the channel's account of why not."""
    async with connect_remote(address, name, credentials=Credentials(**keys)) as channel:
        try:
            return await say(play(channel))
        except grpc.aio.AioRpcError as error:
            return await channel.explain(error)


def test_services_that_start_at_once_share_one_private_token(tmp_path):
    config = bare_config(tmp_path)
    with ThreadPoolExecutor(8) as threads:
        tokens = set(threads.map(lambda c: own_credentials(c).token_file.read_text(), [config] * 8))
    (token,) = tokens
    assert len(token) > 40
    assert [path.name for path in config.run_dir.iterdir()] == ["token"]
    assert stat.S_IMODE((config.run_dir / "token").stat().st_mode) == 0o600
    assert own_credentials(bare_config(tmp_path / "other")).token_file.read_text() != token


async def test_only_the_runs_own_token_is_accepted(tmp_path):
    other = own_credentials(bare_config(tmp_path / "other")).token_file
    async with own_server(bare_config(tmp_path)) as server:
        assert await outcome(server.address, token_file=tmp_path / "run/token") == "hello"
        assert await outcome(server.address, token_file=other) == "the token is wrong"
        assert await outcome(server.address) == "the server needs a bearer token"


async def test_token_is_rotated_without_a_restart(tmp_path):
    accepted, sent = tmp_path / "accepted", tmp_path / "sent"
    accepted.write_text("old\n")
    sent.write_text("old")
    async with (
        own_server(bare_config(tmp_path, token_file=accepted)) as server,
        connect_remote(server.address, credentials=Credentials(token_file=sent)) as channel,
    ):
        earlier = play(channel)
        await say(earlier)
        accepted.write_text("newer\nold\n")
        assert await say(play(channel)) == "hello"
        accepted.write_text("newer\n")
        with pytest.raises(grpc.aio.AioRpcError, match="the token is wrong"):
            await say(play(channel))
        sent.write_text("newer")
        assert await say(play(channel)) == await say(earlier) == "hello"


async def test_emptied_token_file_lets_nobody_new_in(tmp_path):
    (tmp_path / "copy").write_text("secret")
    path = shutil.copy(tmp_path / "copy", tmp_path / "token")
    async with own_server(bare_config(tmp_path, token_file=path)) as server:
        for damage in (lambda: path.write_text(""), path.unlink):
            damage()
            assert await outcome(server.address) == "the server needs a bearer token"
            assert await outcome(server.address, token_file=tmp_path / "copy") == "hello"


@pytest.mark.parametrize("text", ["", "\n", "my secret", "secret\N{SNOWMAN}", "secret" * 1000])
async def test_bad_token_file_is_named_and_not_quoted(tmp_path, text):
    (tmp_path / "bad").write_text(text)
    with pytest.raises(InputError, match="bad is not a token file") as caught:
        Server(bare_config(tmp_path, token_file=tmp_path / "bad"), free_address())
    assert "secret" not in str(caught.value).replace(str(tmp_path), "")


async def test_unusable_certificate_files_are_named(tmp_path, ours):
    one, two = ours.issue("one.test"), ours.issue("two.test")
    for tls, message in [
        (one | {"key": two["key"]}, "are not a certificate and its key"),
        (one | {"ca": one["key"]}, "holds no certificate"),
        (one | {"key": tmp_path / "absent"}, "absent cannot be read"),
    ]:
        with pytest.raises(InputError, match=message):
            Server(bare_config(tmp_path, tls=tls), free_address())


@pytest.mark.parametrize(
    ("network", "message"),
    [
        ({"insecure": True, "token_file": "t"}, "lets anyone in"),
        ({"tls": {"certificate": "c", "key": "k", "mutual": True}}, "`mutual` needs `ca`"),
    ],
)
def test_keys_that_disagree_are_refused(tmp_path, network, message):
    with pytest.raises(pydantic.ValidationError, match=message):
        bare_config(tmp_path, **network)


async def test_listening_beyond_loopback_must_be_asked_for(tmp_path, ours, mutual):
    # A server binds its port only when it runs, which none of these does.
    everywhere = "0.0.0.0:7400"
    for config in (bare_config(tmp_path), bare_config(tmp_path, tls=ours.issue("run.test"))):
        for address in (everywhere, "[::]:7400"):
            with pytest.raises(InputError, match=r"network\.token_file.*network\.insecure"):
                Server(config, address)
    (tmp_path / "token").write_text("secret")
    Server(bare_config(tmp_path, token_file=tmp_path / "token"), everywhere)
    Server(bare_config(tmp_path, insecure=True), everywhere)
    Server(mutual, everywhere)


async def test_each_wrong_tls_credential_is_explained(tmp_path, ours, mutual):
    theirs = Authority(tmp_path / "theirs")
    stranger = theirs.issue("stranger.test")
    expired = ours.issue("old.test", not_after=datetime.datetime(2020, 1, 1))
    right = {"ca": ours.ca, "server_name": "run.test", **ours.issue("client.test")}
    async with own_server(mutual) as server, own_server(bare_config(tmp_path)) as plain:
        for keys, expected in [
            (right, "hello"),
            ({}, "it speaks only TLS"),
            (right | {"ca": theirs.ca}, f"its certificate cannot be verified with {theirs.ca}"),
            (right | {"ca": None}, "its certificate cannot be verified with the public"),
            (right | {"server_name": "x.test"}, "its certificate does not bear the name x.test"),
            (right | {"certificate": None, "key": None}, "it needs a client certificate"),
            (right | stranger, "it does not accept the client certificate"),
            (right | expired, "it does not accept the client certificate"),
        ]:
            assert (await outcome(server.address, **keys)).startswith(expected)
        assert await outcome(plain.address, **right) == "it does not speak TLS"


async def test_certificate_is_checked_against_the_name_and_not_its_address(tmp_path, ours):
    async with plain_server(Parrot()) as backend, tls_proxy(backend, **ours.issue("a.test")) as at:
        assert await outcome(at, "a.test:443", ca=ours.ca) == "hello"
        assert "does not bear the name b.test" in await outcome(at, "b.test:443", ca=ours.ca)
        assert "does not bear the name 127.0.0.1" in await outcome(at, ca=ours.ca)


async def test_proxy_that_wants_a_certificate_is_told_from_one_whose_backend_is_down(ours):
    files, keys = ours.issue("a.test"), {"ca": ours.ca, "server_name": "a.test"}
    async with tls_proxy(free_address(), **files, client_ca=ours.ca) as address:
        assert await outcome(address, **keys) == "it needs a client certificate"
        assert await outcome(address, **keys, **ours.issue("client.test")) is None
    assert await outcome(free_address(), **keys) is None


async def test_certificates_are_replaced_without_a_restart(tmp_path, mutual, caplog):
    tls = mutual.network.tls
    successor = Authority(tmp_path / "successor")
    new = successor.issue("run.test")
    async with own_server(mutual) as server, connect(mutual, server.address) as channel:
        earlier = play(channel)
        await say(earlier)
        shutil.copy(new["certificate"], tls.certificate)
        with caplog.at_level(logging.WARNING):
            assert await say(play(channel)) == "hello"
        assert "The earlier one stays in use" in caplog.text
        shutil.copy(new["key"], tls.key)
        shutil.copy(successor.ca, tls.ca)
        # The server now knows only the new authority, and the channel has followed it.
        assert await outcome(server.address, "run.test:1", ca=successor.ca, **new) == "hello"
        assert await say(earlier) == "hello"
    async with own_server(mutual) as server, connect(mutual, server.address) as channel:
        assert await say(play(channel)) == "hello"


async def test_client_presents_its_renewed_certificate(ours, mutual):
    expired = ours.issue("client.test", not_after=datetime.datetime(2020, 1, 1))
    credentials = Credentials(ca=ours.ca, server_name="run.test", **expired)
    async with (
        own_server(mutual) as server,
        connect_remote(server.address, credentials=credentials) as channel,
    ):
        with pytest.raises(grpc.aio.AioRpcError):
            await say(play(channel))
        assert ours.issue("client.test") == expired
        assert await say(play(channel)) == "hello"


@pytest.mark.parametrize("wrong", ["token", "certificate"])
async def test_lasting_refusal_ends_the_waiting(tmp_path, ours, mutual, monkeypatch, wrong):
    monkeypatch.setattr(refusals, "PATIENCE_SECONDS", 0.1)
    config = bare_config(tmp_path) if wrong == "token" else mutual
    keys = {} if wrong == "token" else {"ca": ours.ca, "server_name": "run.test"}
    async with (
        own_server(config) as server,
        connect_remote(server.address, credentials=Credentials(**keys)) as channel,
    ):
        with pytest.raises(InputError, match=rf"No access to the broker: .*needs a \w+ {wrong}"):
            await reconnecting("broker", lambda: say(play(channel)))


async def test_brief_refusal_is_waited_out(tmp_path):
    (tmp_path / "sent").write_text("stale")
    async with own_server(bare_config(tmp_path)) as server:
        credentials = Credentials(token_file=tmp_path / "sent")
        async with connect_remote(server.address, credentials=credentials) as channel:

            async def session():
                try:
                    return await say(play(channel))
                finally:
                    await asyncio.to_thread(shutil.copy, tmp_path / "run/token", tmp_path / "sent")

            assert await reconnecting("broker", session) == "hello"


async def test_probes_get_health_and_nothing_else_without_credentials(mutual):
    probes = free_address()
    async with own_server(mutual, probes=probes) as server, connect_remote(probes) as channel:

        async def status(name):
            request = health_pb2.HealthCheckRequest(service=name)
            return (await health_pb2_grpc.HealthStub(channel).Check(request)).status

        assert (
            await status("") == await status("liveness") == health_pb2.HealthCheckResponse.SERVING
        )
        await server.set_ready(False)
        assert await status("") == health_pb2.HealthCheckResponse.NOT_SERVING
        with pytest.raises(grpc.aio.AioRpcError, match="UNIMPLEMENTED"):
            await say(play(channel))
