"""The example servers, in this process, as commands and over HTTP."""

import asyncio
import socket
import sys

import psutil
import pytest

from tests.support.network import until
from tests.support.workloads import EXAMPLES, serving
from tunix_common.config import EnvironmentConfig
from tunix_common.errors import InputError
from tunix_common.user_code.loading import load_object
from tunix_common.workloads import McpEnvironment
from tunix_environment.loading import load_environment

pytestmark = pytest.mark.slow
FOLDER = EXAMPLES / "workloads"
SCORE = f"{FOLDER}/shop.py:score"
TASK = {"question": "What does a lamp cost?", "answer": 31}


@pytest.fixture(autouse=True)
def _sdk(extra):
    extra("mcp")


async def test_the_examples_answer_and_a_right_answer_alone_is_paid(tmp_path):
    tools = [f"{FOLDER}/search.py:server", f"{FOLDER}/sql.py:server"]
    async with serving(McpEnvironment, tools=tools, reward_fn=SCORE) as served:
        episode = await served.begin(TASK)
        assert len(episode.outcome.tool_schemas_json) == 2
        found = await episode.call("search", query='lamps "warranty')
        assert found.startswith("warranty.md: The warranty on a lamp lasts 18")
        assert (
            await episode.call("sql", query="select price from stock where item = 'lamp'") == "31"
        )
        assert (await episode.call("sql", text="")).startswith("Error:")
        endless = "with recursive n(x) as (select 1 union all select x from n) select max(x) from n"
        for query in ("delete from stock", f"attach '{tmp_path}/new' as new", endless):
            assert (await episode.call("sql", query=query)).startswith("Error:")
        assert not list(tmp_path.iterdir())
        await episode.say("31")
        assert await episode.finish() == 1
        assert await served.reward(TASK, "24") == 0


async def test_a_command_is_started_for_an_episode_and_ends_when_it_is_cancelled():
    before = psutil.Process().children()
    server = {"command": sys.executable, "args": [f"{FOLDER}/sql.py"]}
    async with serving(McpEnvironment, servers=[server], reward_fn=SCORE) as served:
        episode = await served.begin(TASK)
        assert await episode.call("sql", query="select count(*) from stock") == "4"
        assert len(psutil.Process().children()) == len(before) + 1
        episode.stream.close()
    assert psutil.Process().children() == before


async def test_a_server_at_a_url_is_sent_its_token(tmp_path):
    import uvicorn

    app, tokens = load_object(f"{FOLDER}/sql.py:server").streamable_http_app(), set()

    async def noting(scope, receive, send):
        if scope["type"] == "http":
            tokens.add(dict(scope["headers"]).get(b"authorization"))
        await app(scope, receive, send)

    (tmp_path / "token").write_text("secret\n")
    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
    web = uvicorn.Server(uvicorn.Config(noting, log_level="error"))
    running = asyncio.create_task(web.serve([listener]))
    await until(lambda: web.started)
    servers = [{"url": url, "token_file": str(tmp_path / "token")}]
    async with serving(McpEnvironment, servers=servers, reward_fn=SCORE) as served:
        episode = await served.begin(TASK)
        assert await episode.call("sql", query="select 6 * 7") == "42"
        await episode.finish()
    web.should_exit = True
    await running
    assert tokens == {b"Bearer secret"}


@pytest.mark.parametrize(
    ("servers", "message"),
    [
        ([], "has no tools"),
        (["python server.py"], "must be a list, each entry"),
        ([{"command": "/no/such/program"}], "`/no/such/program` did not list its tools"),
        ([{"command": "false"}], "`false` did not list its tools"),
    ],
)
def test_a_server_that_cannot_work_is_reported_at_the_start(servers, message):
    with pytest.raises(InputError, match=message):
        McpEnvironment.start_host({"servers": servers})


def test_it_needs_a_reward_unless_it_has_a_judge(tmp_path):
    args = {"tools": [f"{FOLDER}/search.py:server"]}
    keys = {"name": "mcp", "class": "tunix_common.workloads:McpEnvironment", "args": args}
    keys["tasks"] = str(tmp_path / "tasks.jsonl")
    with pytest.raises(InputError, match="or else a `judge`"):
        load_environment(EnvironmentConfig(**keys))
    hosted = load_environment(EnvironmentConfig(**keys, judge=SCORE))
    hosted.cls.start_host(hosted.args | hosted.code)
