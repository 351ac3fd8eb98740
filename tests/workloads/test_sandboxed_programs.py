"""A user's program in a real container, whose one way out is the endpoint."""

import functools
import os
import re
import socket

import pytest

from tests.support.exec_server import running_in_docker, standing_in
from tests.support.scripted import config_for, play_episode
from tests.support.tiny import write_tokenizer
from tests.support.workloads import containers_of
from tunix_common.environments import ProgramEnvironment
from tunix_common.errors import InputError
from tunix_common.workloads.sandbox import pool
from tunix_common.workloads.sandbox.on_docker import Docker

pytestmark = pytest.mark.slow
ANSWERS = []
CLIENT = """\
import concurrent.futures, json, os, socket, subprocess, sys, time, urllib.request

def ask(text):
    body = json.dumps({"messages": [{"role": "user", "content": text}]}).encode()
    headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
    return json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]
"""


def remember(task, action):
    ANSWERS.append(action)
    return 1


@pytest.fixture
def play(image, tmp_path):
    write_tokenizer(tmp_path / "model", all_bytes=True)
    ANSWERS.clear()

    async def play(code, task=None, rollout=None, **args):
        (tmp_path / "agent.py").write_text(CLIENT + code)
        args = {
            "sandbox": {"image": image, "warm": 0},
            "folder": str(tmp_path),
            "reward_fn": f"{__name__}:remember",
        } | (args if "function" in args else {"command": ["python3", "agent.py"]} | args)
        config = config_for(tmp_path, ProgramEnvironment, rollout, args=args)
        played = await play_episode(config, tmp_path / "model", lambda prompt: prompt[11], task)
        assert not containers_of(os.getpid())
        return played

    return play


MANY_CALLS = """
task = json.load(sys.stdin)
print("noise", file=sys.stderr)
with concurrent.futures.ThreadPoolExecutor(8) as threads:
    print("".join(threads.map(ask, [letter * 50_000 for letter in task["question"]])))
"""
ROOMY = {"max_episode_tokens": 60_000}


async def test_parallel_calls_reach_the_model_and_the_answer_is_graded(play):
    played = await play(MANY_CALLS, {"question": "stuvwxyz"}, ROOMY)
    assert (played.status, played.episode.turns, ANSWERS) == ("completed", 8, ["stuvwxyz"])


async def test_the_same_over_the_exec_protocol_of_kubernetes(play, tmp_path, monkeypatch):
    """The stand-in for the API server runs each command in a Docker sandbox."""
    docker = Docker()
    execute = functools.partial(running_in_docker, docker)
    async with standing_in(execute, tmp_path, monkeypatch) as runtime:
        for method in ("start", "remove", "has", "remove_leftovers"):
            setattr(runtime, method, getattr(docker, method))
        monkeypatch.setattr(pool, "Docker", lambda: runtime)
        played = await play(MANY_CALLS, {"question": "stuvwxyz"}, ROOMY)
    assert (played.status, played.episode.turns, ANSWERS) == ("completed", 8, ["stuvwxyz"])


async def test_it_has_only_the_endpoint_and_the_files_that_are_named(play, tmp_path):
    (tmp_path / "lib").mkdir()
    for name in ("lib/helper.py", "answers.jsonl"):
        (tmp_path / name).touch()
    code = """
async def solve(task, base_url, api_key):
    print("not the answer")
    open("out", "w").write(ask("Q"))
    return {
        "devices": [name for _, name in socket.if_nameindex()],
        "reached": socket.socket().connect_ex(("127.0.0.1", task["port"])) == 0,
        "files": [n for n in ("lib/helper.py", "answers.jsonl", "given") if os.path.exists(n)],
    }
"""
    with socket.create_server(("127.0.0.1", 0)) as server:
        task = {"port": server.getsockname()[1], "files": {"given": ""}, "check": "grep Q out"}
        played = await play(code, task, function="agent.py:solve", copy=["**/*.py"])
    assert ANSWERS == [{"devices": ["lo"], "reached": False, "files": ["lib/helper.py", "given"]}]
    assert played.reward == 2


@pytest.mark.parametrize(
    ("ending", "status", "error"),
    [
        ("subprocess.Popen(['sleep', '600'], start_new_session=True)", "completed", ""),
        ("[os.write(n, b'x' * 2**20) for n in (1, 2) * 30]", "completed", ""),
        ("1 / 0", "error", "status 1: ZeroDivisionError"),
        ("os.kill(os.getppid(), 9)", "error", "could not run the program"),
        ("open(f'/proc/{os.getppid()}/fd/1', 'wb', 0).write(b'x' * 99)", "error", "tampered"),
        ("time.sleep(600)", "timeout", "episode_timeout"),
    ],
)
async def test_whatever_it_does_no_container_is_left(play, ending, status, error):
    played = await play(f"ask('Q')\n{ending}", rollout={"episode_timeout": 8})
    assert played.status == status and re.search(error, played.episode.error), played.episode.error
    assert all(len(answer) <= 2**20 for answer in ANSWERS) and len(ANSWERS) == (not error)


async def test_one_that_is_stopped_at_a_limit_is_graded_with_no_process_running(play):
    code = """
while True:
    try:
        open("out", "w").write(ask("Q"))
    except OSError:
        pass
"""
    task = {"check": "test -f out && ! grep -l 'agent[.]py' /proc/*/cmdline"}
    played = await play(code, task, {"max_turns": 1})
    assert (played.status, played.reward) == ("max_turns", 2)


async def test_mistakes_are_named(play):
    assert "'absent'" in (await play("", command=["absent"])).episode.error
    for args, cause in [
        ({"copy": ["x"]}, "no `x` inside"),
        ({"copy": [".."]}, "outside"),
        ({"cpy": []}, "not `cpy`"),
    ]:
        with pytest.raises(InputError, match=cause):
            await play("", **args)
