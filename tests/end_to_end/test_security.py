"""One run over mutual TLS, with a hosted environment and a remote one behind a TLS proxy.

The remote environment holds the run open while each method of each process is called with wrong
credentials, and then with malformed messages. Methods are found by reflection, so none is left out.
"""

import asyncio
import contextlib
import json
import re
import secrets
import subprocess
import time
from collections import defaultdict
from types import SimpleNamespace

import grpc
import psutil
import pytest
import yaml
from google.protobuf import descriptor_pool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
from hypothesis import strategies as st

from tests.support.malformed import damaged, examples, messages, platform_services
from tests.support.network import Authority, plain_server, tls_proxy
from tests.support.runs import TUNIXCTL, read_lines, stored_episodes, tunixctl, write_run_file
from tunix_common.config import Credentials, load_run_file
from tunix_common.protos import environment_pb2_grpc
from tunix_common.protos.environment_pb2 import Outcome, PlayRequest, PlayResponse, Result
from tunix_common.protos.sampler_pb2 import GenerateRequest
from tunix_common.protos.teacher_pb2 import ScoreRequest
from tunix_common.protos.telemetry_pb2 import ReadRequest, ReportRequest
from tunix_common.rpc.arrays import pack_ints
from tunix_common.rpc.channels import connect, connect_remote

Code = grpc.StatusCode
SERVICES = 6  # The usual five, and a teacher.
HEALTH_CHECK = "/grpc.health.v1.Health/Check"
# A caller with the token may take the trainer's place. tests/broker/test_malformed.py has these.
TAKE_PART = {"/tunix.platform.v1.BrokerService/Collect", "/tunix.platform.v1.BrokerService/Train"}
# Sound openings, so that the bad messages also reach the checks that come later.
SOUND = {
    "Generate": GenerateRequest(tokens=pack_ints([0, 6]), max_tokens=2, temperature=1),
    "Play": PlayRequest(reset={"task_json": "{}"}),
    "Score": ScoreRequest(
        sequences=[{"tokens": pack_ints([0, 6]), "positions": pack_ints([1])}], temperature=1
    ),
    "Read": ReadRequest(view="browse", arguments_json='{"step": 1}'),
    "Report": ReportRequest(
        service="sampler", replica="fake", time=time.time(), spans=[{"name": "generate"}]
    ),
}


class Remote(environment_pb2_grpc.EnvironmentServiceServicer):
    def __init__(self):
        self.headers = set()
        self.gate = asyncio.Event()

    async def Play(self, requests, context):
        self.headers.update(map(tuple, context.invocation_metadata()))
        async for request in requests:
            if request.HasField("reset"):
                reward = request.reset.pair_index
                yield PlayResponse(outcome=Outcome(text="?"))
            elif request.HasField("step"):
                await self.gate.wait()
                yield PlayResponse(outcome=Outcome(terminated=True))
            else:
                yield PlayResponse(result=Result(reward=reward))
                return


async def call(channel, path, payloads):
    """Sends bytes to a method of any kind. Returns the status and its details."""
    try:
        async for _ in channel.stream_stream(path)(iter(payloads)):
            pass
    except grpc.aio.AioRpcError as error:
        return error.code(), error.details()
    return Code.OK, ""


async def knock(channel, path):
    """The status of one empty request. As a unary call it has no write that could hide the status."""
    try:
        await channel.unary_unary(path)(b"", timeout=120)
    except grpc.aio.AioRpcError as error:
        return error.code()
    return Code.OK


async def methods_at(channel):
    request = reflection_pb2.ServerReflectionRequest(list_services="")
    stub = reflection_pb2_grpc.ServerReflectionStub(channel)
    (response,) = [response async for response in stub.ServerReflectionInfo(iter([request]))]
    services = [
        descriptor_pool.Default().FindServiceByName(service.name)
        for service in response.list_services_response.service
    ]
    return {f"/{s.full_name}/{method.name}": method for s in services for method in s.methods}


async def is_ready(channel):
    with contextlib.suppress(grpc.aio.AioRpcError):
        answer = await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        return answer.status == answer.SERVING


def conversations(method):
    one = messages(method.input_type)
    talk = st.lists(one, min_size=1, max_size=3 if method.client_streaming else 1)
    if sound := SOUND.get(method.name):
        if method.client_streaming:
            talk |= talk.map(lambda rest: [sound, *rest])
        talk = damaged(sound).map(lambda first: [first]) | talk
    talks = [[message.SerializeToString() for message in talk] for talk in examples(talk, 60)]
    return [*talks, [b"\xff\xff"]]


async def until_quiet(channel, calls):
    """Makes the calls at once, and returns the ends of all but those that rightly wait for ever."""
    tasks = {asyncio.create_task(call(channel, path, talk)): path for path, talk in calls}
    pending, earlier = set(tasks), None
    while pending != earlier:
        # Round trips, unlike seconds, show that the service has had its turn.
        for _ in range(10):
            assert await is_ready(channel)
            await asyncio.sleep(0.02)
        earlier, pending = pending, {task for task in pending if not task.done()}
    for task in pending:
        task.cancel()
    return [(path, task.result()) for task, path in tasks.items() if task not in pending]


async def try_service(run, address, strangers):
    async with connect(run.config, address) as channel:
        methods = await methods_at(channel)
        for name, credentials in strangers.items():
            async with connect_remote(address, credentials=credentials) as stranger:
                for path in methods:
                    run.refusals[name].append((path, await knock(stranger, path)))
        calls = []
        for path in methods.keys() - TAKE_PART:
            if path not in run.talks:
                run.talks[path] = conversations(methods[path])
            elif path.startswith("/grpc."):
                continue
            calls += [(path, talk) for talk in run.talks[path]]
        for path, end in await until_quiet(channel, calls):
            run.answers[path].append(end)


async def wait_for_services(run, launcher):
    while True:
        assert launcher.poll() is None, run.output.read_text()
        logs = [path.read_text() for path in (run.dir / "logs").glob("*.log")]
        addresses = re.findall(r"listening on ([\d.:]+)", "".join(logs))
        if len(addresses) == SERVICES:
            async with contextlib.AsyncExitStack() as stack:
                channels = [
                    await stack.enter_async_context(connect(run.config, a)) for a in addresses
                ]
                if all(await asyncio.gather(*map(is_ready, channels))):
                    return addresses
        await asyncio.sleep(0.2)


def write_secured_run(folder, model, ours, theirs, proxy):
    tls = {"ca": ours.ca, "server_name": "run.test", "mutual": True, **ours.issue("run.test")}
    file = write_run_file(
        folder,
        model,
        rollout={"group_size": 2},
        pipeline={"groups_per_step": 2},
        train={"steps": 2, "algorithm": "distill", "teacher": str(model), "reward_weight": 1},
        network={"token_file": "own.token", "tls": tls},
    )
    keys = yaml.safe_load(file.read_text())
    credentials = {"ca": theirs.ca, "server_name": "env.test", "token_file": "remote.token"}
    keys["environments"].append(
        {
            "name": "remote",
            "address": proxy,
            "tasks": "tasks.jsonl",
            "credentials": credentials | theirs.issue("customer.test"),
        }
    )
    file.write_text(yaml.safe_dump(keys))
    return file


async def run_and_try(folder, model):
    run = SimpleNamespace(dir=folder / "run", output=folder / "output", remote=Remote(), talks={})
    run.refusals, run.answers = defaultdict(list), defaultdict(list)
    run.tokens = {name: secrets.token_hex() for name in ("own", "remote")}
    for name, token in run.tokens.items():
        (folder / f"{name}.token").write_text(token)
    ours, theirs = Authority(folder / "ours"), Authority(folder / "theirs")
    async with (
        plain_server(run.remote) as backend,
        tls_proxy(backend, **theirs.issue("env.test"), client_ca=theirs.ca) as proxy,
    ):
        file = write_secured_run(folder, model, ours, theirs, proxy)
        run.config = load_run_file(file)
        right = run.config.credentials.model_dump()
        changes = {
            "no token": {"token_file": None},
            "wrong token": {"token_file": folder / "remote.token"},
            "no certificate": {"certificate": None, "key": None},
            "wrong certificate": theirs.issue("run.test"),
            "no TLS": dict.fromkeys(right) | {"token_file": right["token_file"]},
        }
        strangers = {name: Credentials(**right | change) for name, change in changes.items()}
        with run.output.open("w") as output:
            launcher = psutil.Popen(
                [*TUNIXCTL, "train", file], stdout=output, stderr=subprocess.STDOUT
            )
        try:
            addresses = await wait_for_services(run, launcher)
            processes = [launcher, *launcher.children(recursive=True)]
            run.seen_by_others = repr([(one.cmdline(), one.environ()) for one in processes])
            for address in addresses:
                await try_service(run, address, strangers)
            run.remote.gate.set()
            assert await asyncio.to_thread(launcher.wait) == 0, run.output.read_text()
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                launcher.kill()
    return run


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    platform_services()
    return asyncio.run(run_and_try(tmp_path_factory.mktemp("security"), tiny_model))


def test_run_trains_on_both_environments(run):
    assert [line["step"] for line in read_lines(run.dir / "metrics.jsonl")] == [1, 2]
    episodes = stored_episodes(run.dir)
    assert {episode["environment"] for episode in episodes} == {"echo", "remote"}
    assert {(episode["status"], episode["attempts"]) for episode in episodes} == {("completed", 1)}


def test_remote_environment_sees_its_own_token_alone(run):
    assert ("authorization", f"Bearer {run.tokens['remote']}") in run.remote.headers
    assert run.tokens["own"] not in repr(run.remote.headers)


def test_secrets_stay_out_of_arguments_environments_logs_and_the_run_folder(run):
    key = run.config.network.tls.key.read_text().splitlines()[1]
    files = [run.output, *(path for path in run.dir.rglob("*") if path.is_file())]
    assert run.dir / "run.db" in files
    for secret in (*run.tokens.values(), key):
        assert secret not in run.seen_by_others
        assert [path for path in files if secret.encode() in path.read_bytes()] == []


def test_every_service_in_the_protos_was_tried(run):
    tried = {path.split("/")[1] for path, _ in run.refusals["no token"]}
    # Only a trainer of several hosts serves this one. tests/trainer/test_malformed.py tries it.
    expected = platform_services().keys() - {"tunix.platform.v1.HostsService"}
    assert tried >= {*expected, "grpc.reflection.v1alpha.ServerReflection"}


@pytest.mark.parametrize("stranger", ["no token", "wrong token"])
def test_every_method_but_the_health_check_needs_the_token(run, stranger):
    let_in = {(path, code) for path, code in run.refusals[stranger] if code != Code.UNAUTHENTICATED}
    assert let_in == {(HEALTH_CHECK, Code.OK)}


@pytest.mark.parametrize("stranger", ["no certificate", "wrong certificate", "no TLS"])
def test_every_method_needs_the_client_certificate(run, stranger):
    codes = {code for _, code in run.refusals[stranger]}
    assert codes and codes <= {Code.UNAVAILABLE, Code.UNAUTHENTICATED}


def test_malformed_messages_are_refused_and_not_stumbled_over(run):
    unhandled = {
        (path, details[:200])
        for path, ends in run.answers.items()
        for code, details in ends
        if code == Code.UNKNOWN
        and details.startswith("Unexpected")
        and "DecodeError" not in details
    }
    assert not {fault for fault in unhandled if fault[0].startswith("/tunix.")}
    codes = {path.split("/")[2]: {code for code, _ in ends} for path, ends in run.answers.items()}
    assert codes["Generate"] & codes["Score"] >= {Code.OK, Code.INVALID_ARGUMENT}
    assert codes["Play"] >= {Code.OK, Code.FAILED_PRECONDITION}
    assert Code.INVALID_ARGUMENT in codes["Read"] & codes["Capture"]
    assert Code.NOT_FOUND in codes["Fetch"]


def test_malformed_messages_stop_no_service_and_are_not_stored(run):
    logs = [path.read_text() for path in (run.dir / "logs").glob("*.log")]
    assert [log.count("listening on") for log in logs] == [1] * SERVICES
    for path in run.dir.glob("*.json*"):
        for text in (
            path.read_text().splitlines() if path.suffix == ".jsonl" else [path.read_text()]
        ):
            json.loads(text, parse_constant=pytest.fail)
    json.loads(tunixctl("status", run.dir, "--json").stdout, parse_constant=pytest.fail)
    assert not list(run.dir.parent.parent.rglob("escaped*"))
