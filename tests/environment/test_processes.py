"""An environment's processes neither disturb the host nor, under isolation, outlive the episode."""

import asyncio
import contextlib
import json
import subprocess

import grpc
import psutil
import pytest
import yaml

from tests.environment.spawners import Parent, Shell
from tests.support.network import free_address, play, until
from tests.support.runs import TUNIXCTL
from tests.support.scripted import config_for, hosting, reference
from tunix_common.config import load_run_file
from tunix_common.protos.environment_pb2 import Finish, PlayRequest, Reset, Step
from tunix_common.rpc.channels import connect
from tunix_environment.isolation import parent as isolation

RESET = PlayRequest(reset=Reset(task_json="{}"))


def step(text):
    return PlayRequest(step=Step(text=text))


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextlib.asynccontextmanager
async def family(channel):
    """Yields a stream of Parent, and its processes. The last is in a session of its own."""
    stream = play(channel)
    processes = [psutil.Process(pid) for pid in json.loads((await stream.ask(RESET)).outcome.json)]
    try:
        assert all(map(alive, processes))
        yield stream, processes
    finally:
        for process in filter(alive, processes):
            process.kill()


@contextlib.asynccontextmanager
async def host_process(folder, cls, **keys):
    """`tunixctl serve environment`. Yields the process and a channel to it."""
    environment = {"name": "subject", "class": reference(cls), "tasks": "unread.jsonl"} | keys
    run = {"model": "no/model", "run_dir": "run", "environments": [environment]}
    (folder / "run.yaml").write_text(yaml.safe_dump(run | {"train": {"steps": 1}}))
    address = free_address()
    command = [*TUNIXCTL, "serve", "environment", folder / "run.yaml", "--listen", address]
    with subprocess.Popen(command) as process:  # noqa: ASYNC220
        try:
            async with connect(load_run_file(folder / "run.yaml"), address) as channel:
                await asyncio.wait_for(channel.channel_ready(), 120)
                yield process, channel
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("action", "events"),
    [("finish", "step close"), ("sleep", "step close"), ("hold the GIL", "step")],
)
async def test_the_worker_and_its_children_end_with_the_episode(
    tmp_path, monkeypatch, action, events
):
    monkeypatch.setattr(isolation, "CLOSE_SECONDS", 120 if "close" in events else 0.1)
    notes = tmp_path / "notes"
    config = config_for(tmp_path, Parent, isolation="process", args={"notes": str(notes)})
    async with (
        hosting(config) as (host, address),
        connect(config, address) as channel,
        family(channel) as (stream, processes),
    ):
        await stream.send(step(action))
        if action == "finish":
            await stream.receive()
            await stream.ask(PlayRequest(finish=Finish()))
        await until(lambda: notes.exists() and notes.stat().st_size)
        stream.close()
        await until(lambda: not host.open_episodes and not any(map(alive, processes)))
    assert notes.read_text().split() == events.split()


@pytest.mark.parametrize(
    ("action", "how"), [("crash", "with status 7"), ("die", "of signal 9 .Kill")]
)
async def test_a_worker_that_crashes_fails_only_its_episode(tmp_path, action, how):
    config = config_for(tmp_path, Parent, isolation="process", args={"notes": str(tmp_path / "n")})
    async with (
        hosting(config) as (host, address),
        connect(config, address) as channel,
        family(channel) as (stream, processes),
    ):
        with pytest.raises(grpc.aio.AioRpcError, match=f"process died, {how}"):
            await stream.ask(step(action))
        await until(lambda: not host.open_episodes and not any(map(alive, processes[:-1])))


async def test_a_stuck_worker_does_not_outlive_a_host_that_is_killed(tmp_path):
    notes = tmp_path / "notes"
    keys = {"isolation": "process", "args": {"notes": str(notes)}}
    async with (
        host_process(tmp_path, Parent, **keys) as (host, channel),
        family(channel) as (stream, processes),
    ):
        await stream.send(step("hold the GIL"))
        await until(notes.exists)
        host.kill()
        await until(lambda: not any(map(alive, processes[:-1])))


async def test_200_subprocesses_run_while_streams_are_open_and_their_output_is_clean(tmp_path):
    async with host_process(tmp_path, Shell) as (_, channel):
        streams = [play(channel) for _ in range(8)]
        await asyncio.gather(*(stream.ask(RESET) for stream in streams))
        answers = await asyncio.gather(*(stream.ask(step("echo hello")) for stream in streams))
    assert [answer.outcome.text for answer in answers] == ["hello\n" * 25] * 8
