"""Episodes whose model is behind an OpenAI-compatible API, which here is a mock on loopback."""

import asyncio
import functools
import json
from pathlib import Path

import pytest
from aiohttp import web

from tests.support.mock_api import KEY, calling, mock_api, refusing, saying
from tests.support.network import free_address
from tests.support.runs import write_run_file
from tests.support.scripted import config_for, hosting, reference
from tunix_common.config import load_run_file
from tunix_common.config.pipeline import ApiConfig, EvalConfig, Sampling
from tunix_common.environments import ProgramEnvironment, TaskEnvironment, ToolEnvironment
from tunix_common.errors import InputError
from tunix_common.protos.broker_pb2 import Lease
from tunix_common.protos.episode_pb2 import Episode
from tunix_common.rpc.channels import connect
from tunix_common.rpc.pool import Pool
from tunix_common.telemetry.timeline import Timeline
from tunix_rollout.agent_adapter import load_agent
from tunix_rollout.api_replies import ApiModel
from tunix_rollout.clients import api
from tunix_rollout.episode import EpisodeSetup, run_episode
from tunix_rollout.service import _call_format

EXAMPLE = Path(__file__).parents[2] / "examples/calculator"
HELLO = {"messages": [{"role": "user", "content": "Hi"}]}


@pytest.fixture(autouse=True)
def quick_and_with_a_key(monkeypatch):
    monkeypatch.setattr(api, "_FIRST_PAUSE", 0.001)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)


def client_of(url, **keys):
    return api.ApiClient(ApiConfig(**{"url": url, "model": "big"} | keys))


def add(a: int, b: int):
    """Adds."""
    return a + b


def is_five(task, action):
    return float(action.endswith("5"))


async def swallowing(task, base_url, api_key):
    import openai

    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        try:
            return (
                (await client.chat.completions.create(model="m", **HELLO))
                .choices[0]
                .message.content
            )
        except openai.OpenAIError:
            return ""


def with_tools(**agent):
    return {
        "cls": ToolEnvironment,
        "args": {"tools": [reference(add)], "reward_fn": reference(is_five)},
        "agent": {"class": "tunix_common.agents:ToolAgent", "args": agent},
    }


def program(function):
    args = {"function": function, "reward_fn": reference(is_five)}
    return {"cls": ProgramEnvironment, "args": args}


PLAIN = {"cls": TaskEnvironment, "args": {"reward_fn": reference(is_five)}}


@pytest.fixture
def play(tmp_path):
    """Returns the episode, and the requests that the API got."""

    async def play(keys, *answers, task=None, eval=None, **rollout):
        config = config_for(tmp_path, rollout=rollout, **keys)
        config = config.model_copy(update={"eval": EvalConfig(**eval or {})})
        (environment,) = config.environments
        lease = Lease(task_json=json.dumps(task or {"question": "Q"}), evaluation=True)
        async with (
            mock_api(*answers) as mock,
            client_of(mock.url) as client,
            hosting(config) as host,
        ):
            hosts = Pool([host[1]], functools.partial(connect, config))
            following = asyncio.create_task(hosts.run())
            model = ApiModel(client, _call_format(environment))
            setup = EpisodeSetup(config, environment, load_agent(environment), model, hosts, None)
            episode = await run_episode(setup, lease, 0, Timeline())
            following.cancel()
        return episode, mock.requests

    return play


@pytest.mark.parametrize("syntax", [None, "qwen_xml", "llama3"])
async def test_an_agents_tool_calls_travel_in_the_apis_shape(play, syntax):
    both = calling(("add", '{"a": 1, "b": 1}'), ("add", '{"a": 2, "b": 3}'), reasoning_content="Hm")
    keys = with_tools(system_prompt="Be brief.", tool_parser_name=syntax)
    episode, requests = await play(keys, both, saying("5"), max_turn_tokens=77, temperature=0.5)
    assert (episode.status, episode.reward, episode.turns) == (Episode.STATUS_COMPLETED, 1, 2)
    last = requests[-1]
    assert (last["model"], last["max_tokens"], last["temperature"]) == ("big", 77, 0.5)
    assert [tool["function"]["name"] for tool in last["tools"]] == ["add"]
    system, user, assistant, *outputs = last["messages"]
    assert (system["content"], user["content"], assistant["content"]) == ("Be brief.", "Q", None)
    assert json.loads(assistant["tool_calls"][1]["function"]["arguments"]) == {"a": 2, "b": 3}
    assert [output["content"] for output in outputs] == ["2", "5"]
    assert "Hm" in episode.messages_json and not episode.segments


@pytest.mark.parametrize("syntax", [None, "qwen_xml", "llama3"])
async def test_a_malformed_call_is_the_models_mistake(play, syntax):
    keys = with_tools(tool_parser_name=syntax)
    episode, requests = await play(keys, calling(("add", '{"a": ')), saying("5"))
    assert (episode.reward, episode.counts["malformed_calls"]) == (1, 1)
    assert requests[-1]["messages"][-1]["content"].startswith("Error")


async def test_a_program_runs_its_own_tools(play):
    call = calling(("calculator", '{"expression": "2 + 3"}'))
    episode, requests = await play(program(f"{EXAMPLE}/program.py:solve"), call, saying("It is 5"))
    assert (episode.status, episode.reward) == (Episode.STATUS_COMPLETED, 1)
    assert [m["content"] for m in requests[-1]["messages"] if m["role"] == "tool"] == ["549", "5"]


@pytest.mark.parametrize("keys", [PLAIN, program(reference(swallowing))], ids=["agent", "program"])
@pytest.mark.parametrize(
    ("answer", "cause", "attempts"),
    [
        (refusing(503, "overloaded"), "answers 503: overloaded", 7),
        (refusing(429, "no credit", code="insufficient_quota"), "no credit", 1),
        (refusing(400, f"bad {KEY}"), "answers 400: bad [the key]", 1),
        (saying("", finish="content_filter"), "ended by `content_filter`", 1),
        (lambda: web.Response(text="<html>"), "other than a chat completion: <html>", 1),
        (saying("5", tool_calls=[{}]), "a malformed chat completion", 1),
    ],
)
async def test_a_failure_is_an_error_and_has_no_reward(play, keys, answer, cause, attempts):
    episode, requests = await play(keys, answer)
    assert (episode.status, episode.HasField("reward")) == (Episode.STATUS_ERROR, False)
    assert cause in episode.error and len(requests) == attempts


async def test_a_prefill_is_an_error(play):
    prompt = [*HELLO["messages"], {"role": "assistant", "content": "So"}]
    episode, requests = await play(PLAIN, saying("5"), task={"prompt": prompt})
    assert "cannot continue" in episode.error and not requests


@pytest.mark.parametrize(
    "answer",
    [saying("5", prompt_tokens=100), refusing(400, "Too long.", "context_length_exceeded")],
)
async def test_a_full_context_truncates_the_episode(play, answer):
    call = calling(("add", '{"a": 1, "b": 1}'))
    episode, _ = await play(with_tools(), call, answer, max_episode_tokens=100)
    assert (episode.status, episode.reward, episode.turns) == (Episode.STATUS_TRUNCATED, 0, 1)


async def test_a_call_outlasts_passing_failures(monkeypatch):
    async def never():
        await asyncio.Event().wait()

    pauses, sleep = [], asyncio.sleep
    monkeypatch.setattr(api.asyncio, "sleep", lambda s: pauses.append(s) or sleep(0))
    busy = refusing(429, "slow down", headers={"Retry-After": "7"})
    newer = refusing(400, "Use 'max_completion_tokens' instead.")
    answers = busy, refusing(500, "oops"), never, newer, saying("5")
    async with mock_api(*answers) as mock, client_of(mock.url, timeout=1) as client:
        assert (await client.complete(HELLO, 9)).message["content"] == "5"
    assert 7 in pauses and mock.requests[-1]["max_completion_tokens"] == 9


async def test_top_p_and_top_k_are_sent_only_if_set_and_a_refusal_names_the_key(play):
    _, (plain,) = await play(PLAIN, saying("5"))
    _, (narrow,) = await play(PLAIN, saying("5"), eval={"top_p": 0.9, "top_k": 20})
    assert not plain.keys() & {"top_p", "top_k"} and (narrow["top_p"], narrow["top_k"]) == (0.9, 20)
    unknown = refusing(400, "Unrecognized request argument supplied: top_k")
    async with mock_api(unknown) as mock, client_of(mock.url) as client:
        with pytest.raises(InputError, match=r"Leave out eval\.top_k"):
            await client.check(Sampling(1, top_k=20))


@pytest.mark.parametrize("keys", [PLAIN, program(reference(swallowing))])
async def test_the_runs_stop_text_stays_in_what_an_agent_or_a_program_gets(play, keys):
    if keys is not PLAIN:
        pytest.importorskip("openai")
    episode, _ = await play(keys, saying("It is 5, or 6"), stop=["5"])
    assert episode.reward == 1 and json.loads(episode.messages_json)[-1]["content"] == "It is 5"


async def test_open_calls_are_limited():
    async def once_three_are_open():
        while mock.most_open < 3:
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.02)
        return saying("5")()

    async with mock_api(once_three_are_open) as mock, client_of(mock.url, max_calls=3) as client:
        await asyncio.gather(*(client.complete(HELLO, 9) for _ in range(12)))
    assert (mock.most_open, len(mock.requests)) == (3, 12)


async def test_a_wrong_url_key_or_name_is_refused_with_its_cause(tmp_path, monkeypatch):
    async def refusal(url, **keys):
        async with client_of(url, **keys) as client:
            with pytest.raises(InputError) as refused:
                await client.check(Sampling(1))
        return str(refused.value)

    (wrong := tmp_path / "key").write_text("sk-wrong\n")
    moved = refusing(307, "moved", headers={"Location": "/v1/chat/completions"})
    async with mock_api(moved) as mock:
        assert "does not answer: Cannot connect" in await refusal(f"http://{free_address()}/v1")
        assert "usually ends in /v1" in await refusal(mock.url.removesuffix("/v1"))
        assert "eval.api.model. It lists big." in await refusal(mock.url, model="bgi")
        said = await refusal(mock.url, key_file=wrong)
        assert f"Check the key in {wrong}" in said and "sk-wrong" not in said
        assert "answers 307" in await refusal(mock.url) and len(mock.requests) == 1
        monkeypatch.delenv("OPENAI_API_KEY")
        assert "Put a key in OPENAI_API_KEY" in await refusal(mock.url)


@pytest.mark.parametrize(
    ("url", "steps", "message"),
    [
        ("127.0.0.1:8000", 0, "expected a URL"),
        ("http://127.0.0.1:port", 0, "Port could not be cast"),
        ("http://me:secret@127.0.0.1/v1", 0, "no login"),
        ("http://127.0.0.1/v1", 1, "scored, and not trained"),
    ],
)
def test_bad_settings_are_refused(tmp_path, url, steps, message):
    keys = {"eval": {"api": {"url": url, "model": "big"}}, "train": {"steps": steps}}
    with pytest.raises(InputError, match=message):
        load_run_file(write_run_file(tmp_path, "no/model", **keys))
