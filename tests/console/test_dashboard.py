"""The dashboard's server, the page in Chromium, and the terminal's view of the same run."""

import contextlib
import http.client
import io
import json
import shutil
import threading
import time

import pytest
from rich.console import Console

from tests.support.runs import make_config
from tests.support.stories import write_long_run
from tunix_broker.store.span_store import SpanWriter
from tunix_common.config import Credentials
from tunix_common.errors import InputError
from tunix_console.dashboard.server import Dashboard
from tunix_console.views.overview import overview
from tunix_console.views.sources import Source

MARKUP = "<img src=x onerror=\"document.title='ran'\"><script>1</script><b>[red]bold</b>\x1b[2J"


@contextlib.contextmanager
def dashboard_of(folder, model, steps):
    config = make_config(folder, model)
    story = write_long_run(config, steps, MARKUP)
    story.store.close()
    with contextlib.closing(SpanWriter(config.run_dir, config.telemetry.max_spans)) as store:
        store.write(story.monitor.unsaved)
    with Dashboard(Source(str(config.run_dir), Credentials()), port=0) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_model):
    with dashboard_of(tmp_path_factory.mktemp("shown"), tiny_model, steps=10) as server:
        yield server


def get(server, path, **headers):
    with contextlib.closing(http.client.HTTPConnection(*server.server_address)) as connection:
        connection.request("GET", path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


def test_it_listens_on_loopback_and_answers_only_to_that_name(server):
    assert server.server_address[0] == "127.0.0.1"
    assert get(server, "/", Host="localhost:8000")[0] == 200
    assert get(server, "/api/status", Host="other.example")[0] == 403
    with pytest.raises(InputError, match="--port"):
        Dashboard(server.source, server.server_port)


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/server.py", 404),
        ("/../cli.py", 404),
        ("/api/episode?id=99999", 404),
        ("/api/episode", 400),
        ("/api/browse?order=id", 400),
        ("/api/browse?colour=red", 400),
        (f"/api/timeline?last={10**30}", 400),
    ],
)
def test_bad_requests_are_refused(server, path, status):
    assert get(server, path)[0] == status


def test_episodes_can_be_filtered_sorted_and_paged(server):
    first, second = (
        json.loads(get(server, f"/api/browse?step=3&order=slowest&page={page}")[1])
        for page in (0, 1)
    )
    episodes = first["episodes"] + second["episodes"]
    assert (first["more"], second["more"], {e["step"] for e in episodes}) == (True, False, {3})
    assert [e["seconds"] for e in episodes] == [2 + n / 8 for n in reversed(range(32))]


def test_the_terminal_shows_a_tools_name_as_text(server):
    console = Console(file=io.StringIO(), width=300)
    console.print(overview(server.source.status()))
    assert "<b>[red]bold</b>\\x1b[2J" in console.file.getvalue()


@pytest.fixture
def page():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    playwright = pytest.importorskip("playwright.sync_api")
    offline = [
        "--disable-background-networking",
        "--disable-component-update",
        "--no-proxy-server",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=offline, timeout=300_000)
        page = browser.new_page(viewport={"width": 1280, "height": 900})
        page.set_default_timeout(300_000)
        faults = []
        page.on("pageerror", faults.append)
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("request", lambda r: r.url.startswith("http://127.0.0.1:") or faults.append(r.url))
        yield page
        browser.close()
    assert faults == []


@pytest.mark.slow
def test_the_page_shows_markup_as_text(server, page):
    page.goto(server.url)
    page.wait_for_selector("body[data-step='10']")
    page.click("#episodes tbody tr")
    assert page.text_content(".message[data-role=assistant] pre") == MARKUP
    assert page.text_content(".message[data-role=tool] pre") == MARKUP
    assert MARKUP in page.text_content("#waits")
    assert page.locator("body img, body script, #episode b, #advice b").count() == 0
    assert page.title() == "run: step 10"

    page.click("#earlier")
    page.wait_for_selector("#timeline-note:has-text('steps 3 to 6, 128 episodes')")
    page.click("#timeline", position={"x": 120, "y": 19})
    assert MARKUP in page.text_content("#tip")
    page.wait_for_selector("#episode h2:has-text('group 9, episode 0')")


@pytest.mark.slow
def test_the_page_stays_small_on_100_000_episodes(tmp_path, tiny_model, page):
    with dashboard_of(tmp_path, tiny_model, steps=3125) as server:
        sizes = []
        page.on("response", lambda response: sizes.append(int(response.headers["content-length"])))
        began, cpu = time.monotonic(), time.process_time()
        page.goto(server.url)
        page.wait_for_selector("body[data-step='3125']")
        seconds, cpu = time.monotonic() - began, time.process_time() - cpu
        print(f"drawn in {seconds:.2f} s, with {cpu:.2f} CPU seconds and {sum(sizes)} bytes served")
        assert sum(sizes) < 1e6
        assert page.locator("*").count() < 1500
        assert page.locator("#curves canvas").count() >= 8
        page.fill("[name=step]", "17")
        page.select_option("[name=order]", "slowest")
        page.wait_for_selector("#episodes tbody tr:first-child:has-text('68 / 7')")
