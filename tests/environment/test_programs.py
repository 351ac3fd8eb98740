"""What a program does with its replies, and what becomes of its episode and its processes."""

import asyncio
import itertools
import sys
import textwrap
import threading

import openai
import psutil
import pytest

from tests.support.network import until
from tests.support.scripted import config_for
from tunix_broker.monitoring.intervals import flatten, seconds_by_cause
from tunix_common.environments import ProgramEnvironment
from tunix_common.environments.program import MAX_OUTPUT_BYTES, call_program
from tunix_common.episode_json import conversation_of
from tunix_common.errors import InputError
from tunix_common.transcript import transcript
from tunix_environment.loading import load_environment

LENGTH = {"reward_fn": f"{__name__}:length"}


def length(task, action):
    return len(action)


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def asker(address, **options):
    client = openai.AsyncOpenAI(**address, **options)

    async def ask(*messages, **keys):
        answer = await client.chat.completions.create(model="m", messages=messages, **keys)
        return [choice.message.content for choice in answer.choices]

    return ask


def counter():
    """A model whose replies are 0, 1, 2 and so on."""
    numbers = itertools.count()
    return lambda prompt: str(next(numbers))


async def test_a_reply_that_comes_back_reshaped_still_matches(run_program):
    async def program(address):
        ask, history = asker(address), [user("Q")]
        for reshape in [
            lambda text: assistant([{"type": "text", "text": text}]),
            lambda text: assistant(text) | {"tool_calls": None, "refusal": None, "name": "me"},
            lambda text: assistant(text.strip()) | {"tool_calls": []},
            lambda text: assistant(None),
            assistant,
        ]:
            history += [reshape(*await ask(*history)), user("On")]
            history[0] = user([{"type": "text", "text": "Q"}])

    played = await run_program(program, ["a", "b", " c\n", "", "d"], max_turns=5)
    assert played.parents == [None, 0, 1, 2, 3] and len(played.texts) == 1
    assert "forks" not in played.episode.counts


async def test_sub_agents_choices_and_summaries_are_branches_each_trained_once(run_program):
    async def program(address):
        ask = asker(address)
        main = [user("Q"), assistant(*await ask(user("Q")))]
        await asyncio.gather(ask(*main, user("Left")), ask(*main, user("Right")))
        _, second = await ask(*main, user("Two"), n=2)
        await ask(*main, user("Two"), assistant(second), user("On"))
        await ask(user("A summary"))

    played = await run_program(program, counter())
    assert played.parents[:5] == [None, 0, 0, 0, 0] and played.parents[6] is None
    assert played.parents[5] in (3, 4)
    assert sorted("".join(played.sampled).replace("<|end|>", "")) == list("0123456")
    assert (played.episode.counts["forks"], played.episode.turns, played.reward) == (4, 7, 1)

    shown = transcript(conversation_of(played.episode))
    said = [entry["content"] for entry in shown if entry["role"] == "assistant"]
    assert sorted(said) == list("0123456")
    assert sum(entry["content"].startswith("segment") for entry in shown) == 5


async def test_its_time_is_told_apart_from_the_models(run_program):
    async def model(prompt):
        await asyncio.sleep(0.3)
        return "A"

    async def program(address):
        ask = asker(address)
        await asyncio.gather(ask(user("Left")), ask(user("Right")))
        await asyncio.sleep(0.3)

    stretches = flatten((await run_program(program, model)).episode.spans)
    own = [stretch for stretch in stretches if stretch.detail == "program"]
    assert seconds_by_cause(stretches)["generation"] >= 0.3
    assert seconds_by_cause(own)["environment"] >= 0.3


async def test_a_reply_that_the_program_leaves_out_is_trained(run_program):
    async def program(address):
        ask = asker(address)
        main = [user("Q"), assistant(*await ask(user("Q"))), user("On")]
        await ask(*main)
        await ask(*main, user("That was malformed"))

    played = await run_program(program, counter())
    assert played.sampled == ["0<|end|>1<|end|>", "2<|end|>"] and played.parents == [None, 0, 0]


async def test_a_retry_gets_the_same_reply_and_a_repeat_gets_another(run_program):
    numbers, got = itertools.count(), []

    async def slow_at_first(prompt):
        number = next(numbers)
        await asyncio.sleep(0.8 if number == 0 else 0)
        return str(number)

    async def program(address):
        got.extend(await asker(address, timeout=0.5, max_retries=8)(user("Q")))
        ask = asker(address)
        got.extend(await ask(user("Q")))
        for name in "xxy":
            got.extend(await ask(user("Q"), extra_headers={"Idempotency-Key": name}))

    played = await run_program(program, slow_at_first)
    assert got == list("01223") and played.sampled == [f"{n}<|end|>" for n in range(4)]


async def test_a_side_call_is_answered_and_not_trained(run_program):
    async def program(address):
        ask = asker(address)
        assert await ask(user("A title?"), extra_headers={"X-Tunix-Train": "false"}) == ["0"]
        await ask(user("Q"))

    played = await run_program(program, counter())
    assert played.sampled == ["1<|end|>"] and played.episode.counts == {"untrained_calls": 1}


async def test_a_call_that_is_open_when_the_program_ends_leaves_no_trace(run_program):
    async def model(prompt):
        return await asyncio.Future() if "Never" in prompt else "A"

    async def program(address):
        ask = asker(address, max_retries=0, timeout=0.3)
        await asker(address)(user("Q"))
        with pytest.raises(openai.APITimeoutError):
            await ask(user("Q"), assistant("A"), user("Never"))

    played = await run_program(program, model)
    assert played.texts == ["<s><|user|>Q<|end|><|assistant|>A<|end|>"]


async def test_a_program_that_never_stops_asking_is_ended_and_graded(run_program):
    async def program(address):
        ask = asker(address)
        while True:
            try:
                await ask(user("Q"))
            except openai.BadRequestError as error:
                assert "rollout.max_turns" in error.message

    played = await run_program(program, counter(), "max_turns", max_turns=2)
    assert (played.episode.turns, played.reward) == (2, 1)


async def test_a_program_that_fails_or_never_calls_is_an_error_without_a_reward(run_program):
    async def failing(address):
        await asker(address)(user("Q"))
        raise KeyError("lost")

    played = await run_program(failing, counter(), "error")
    assert played.reward is None and "KeyError: 'lost'" in played.episode.error
    played = await run_program(lambda address: "A", counter(), "error")
    assert played.reward is None and "without calling the model" in played.episode.error
    played = await run_program(lambda address: sys.exit(3), counter(), "error")
    assert "SystemExit(3). It had not called the model" in played.episode.error


async def test_a_plain_client_in_an_async_program_does_not_block_the_endpoint(run_program):
    async def program(address):
        openai.OpenAI(**address).chat.completions.create(model="m", messages=[user("Q")])

    assert (await run_program(program, counter())).episode.turns == 1


ASK = """\
import json, os, subprocess, sys, time, urllib.request
task = json.load(sys.stdin)
body = json.dumps({"messages": [{"role": "user", "content": task["question"]}]}).encode()
url, key = os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages", os.environ["ANTHROPIC_API_KEY"]
said = json.load(urllib.request.urlopen(urllib.request.Request(url, body, {"x-api-key": key})))
"""
CHILDREN = """
sleep = ["sleep", "600"]
children = [subprocess.Popen(sleep), subprocess.Popen(sleep, start_new_session=True)]
orphan = subprocess.check_output("setsid sleep 600 >/dev/null & echo $!", shell=True)
open("pids", "w").write(f"{os.getpid()} {children[0].pid} {children[1].pid} {int(orphan)}")
"""


@pytest.fixture
def run_command(run, tmp_path):
    def run_command(rest, **keys):
        (tmp_path / "agent.py").write_text(ASK + textwrap.dedent(rest))
        args = LENGTH | {"command": [sys.executable, "agent.py"], "folder": str(tmp_path)}
        return run(ProgramEnvironment, "Four", args=args | {"env": {"MORE": 12}}, **keys)

    return run_command


@pytest.mark.parametrize("isolation", ["thread", "process"])
async def test_a_command_gets_the_task_and_prints_its_answer(run_command, isolation):
    rest = 'print(said["content"][0]["text"] + os.environ["MORE"])'
    played = await run_command(rest, isolation=isolation)
    assert (played.status, played.reward, played.said("user")) == ("completed", 6, ["Q"])


async def test_a_failure_is_named_by_its_exception_and_the_log_has_the_rest(run_command, caplog):
    rest = """
        import atexit
        atexit.register(os.write, 2, b"closing\\n" * 5)
        {}["cause"]
    """
    assert (await run_command(rest)).episode.error.endswith("status 1: KeyError: 'cause'")
    assert 'agent.py", line' in caplog.text


async def test_an_answer_that_is_not_the_last_reply_is_shown(run_command):
    for rest, notes in [("", []), ("print('hm')\n", ["the program answered: hm\nFour"])]:
        played = await run_command(rest + "print('Four')")
        shown = transcript(conversation_of(played.episode))
        assert [entry["content"] for entry in shown if entry["role"] == "note"] == notes


def test_a_command_has_no_agent_and_few_run_at_once(tmp_path):
    args, agent = LENGTH | {"command": ["true"]}, {"class": "tunix_common.agents:ToolAgent"}
    (config,) = config_for(tmp_path, ProgramEnvironment, args=args, agent=agent).environments
    assert config.capacity == 32
    with pytest.raises(InputError, match="Leave out `agent`"):
        load_environment(config)


async def test_a_commands_output_cannot_fill_memory(run_command):
    played = await run_command(
        "for _ in range(40): os.write(1, b'x' * 2**20), os.write(2, b'y' * 2**20)"
    )
    assert played.reward == MAX_OUTPUT_BYTES


@pytest.mark.parametrize(
    ("ending", "status", "error"),
    [
        ("", "completed", ""),
        ("1 / 0", "error", "ZeroDivisionError"),
        ("os.kill(os.getpid(), 9)", "error", "status -9"),
        ("time.sleep(600)", "timeout", "episode_timeout"),
    ],
)
async def test_no_process_outlives_its_episode(run_command, tmp_path, ending, status, error):
    played = await run_command(
        CHILDREN + ending, rollout={"episode_timeout": 3 if "sl" in ending else 60}
    )
    assert played.status == status and error in played.episode.error
    assert (played.reward is None) == bool(error)

    def is_alive(pid):
        try:
            return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    await until(lambda: not any(map(is_alive, (tmp_path / "pids").read_text().split())))


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ({}, "either `command"),
        ({"command": ["true"], "function": "json:loads"}, "called as loads|either `command"),
        ({"command": "python agent.py"}, "list of words"),
        ({"command": ["python agent.py"]}, "no program `python agent.py`"),
        ({"command": ["python", "absent.py"]}, "absent.py does not exist"),
        ({"function": "solve"}, "file.py:name"),
        ({"function": f"{__name__}:length"}, r"called as length\(task, base_url"),
        ({"command": ["true"], "evn": {}}, "and not `evn`"),
        ({"command": ["true"], "env": ["A"]}, "`env` must be"),
        ({"function": "json:loads", "env": {"A": 1}}, "`env` is for a `command`"),
        ({"command": ["true"], "reward_fn": "json:loads"}, "loads is called with"),
        ({"command": ["true"], "reward_fn": None}, "needs `reward_fn"),
    ],
)
def test_arguments_that_could_never_work_are_refused_at_start_up(tmp_path, args, cause):
    config = config_for(tmp_path, ProgramEnvironment, args=LENGTH | args)
    with pytest.raises(InputError, match=cause):
        load_environment(config.environments[0])


async def test_programs_that_are_slow_to_start_do_not_hold_up_those_under_way():
    events, gate = [], threading.Event()

    async def program():
        gate.wait()
        events.append("start")
        for _ in range(3):
            await asyncio.sleep(0)
        events.append("end")

    running = asyncio.gather(*(call_program(program) for _ in range(20)))
    await asyncio.sleep(0)
    gate.set()
    await running
    assert events.index("end") < 5
