"""The dashboard's server, the page in Chromium, and the terminal's view of the same run."""

import contextlib
import http.client
import io
import json
import shutil
import tarfile
import threading
import time
from pathlib import Path

import pytest
from rich.console import Console

from tests.support.lessons import Lessons
from tests.support.runs import make_config
from tests.support.stories import write_long_run
from tunix_broker.store.span_store import SpanWriter
from tunix_common.config import Credentials
from tunix_common.errors import InputError
from tunix_console.dashboard.server import Dashboard
from tunix_console.views.overview import overview
from tunix_console.views.sources import sources_at

MARKUP = "<img src=x onerror=\"document.title='ran'\"><script>1</script><b>[red]bold</b>\x1b[2J"


@contextlib.contextmanager
def serving(*run_dirs):
    with Dashboard(sources_at(list(map(str, run_dirs)), Credentials()), port=0) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def dashboard_of(folder, model, steps):
    config = make_config(folder, model)
    story = write_long_run(config, steps, MARKUP)
    story.store.close()
    with contextlib.closing(SpanWriter(config.run_dir, config.telemetry.max_spans)) as store:
        store.write(story.monitor.unsaved)
    return serving(config.run_dir)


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
        Dashboard(server.sources, server.server_port)


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/server.py", 404),
        ("/../cli.py", 404),
        ("/api/episode?id=99999", 404),
        ("/api/episode", 400),
        ("/api/group?id=99999", 404),
        ("/api/status?run=1", 400),
        ("/api/status?run=-1", 400),
        ("/api/settings", 404),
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
    console.print(overview(server.sources[0].status()))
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
    page.hover("#timeline", position={"x": 120, "y": 19})
    assert MARKUP in page.text_content("#tip")
    page.click("#timeline", position={"x": 120, "y": 19})
    page.wait_for_selector("#episode h2:has-text('group 9, episode 0')")


def write_lessons(folder, model, rate):
    """Twelve steps, of which the first takes 100 times as long. Every name and text is markup."""
    config = make_config(
        folder, model, train={"learning_rate": rate}, environment={"args": {MARKUP: rate}}
    )
    with contextlib.closing(Lessons(config)) as run:
        run.evaluate(0, {"held": [0]})
        for step in range(1, 13):
            run.play(MARKUP, [0, 0.5], step=step, reply=MARKUP, part=MARKUP)
            run.play("easy", [0, 1], step=step, tool_errors={MARKUP: step})
            figures = {"entropy": 1 / step, "grad_norm": 1, "clipped": 0.01, MARKUP: step}
            run.publish(step, seconds=200 if step == 1 else 2, **figures)
        run.evaluate(12, {"held": [0.75]})
    return config.run_dir


def chart(page, title):
    return page.locator(".chart").filter(has=page.get_by_role("heading", name=title, exact=True))


def tip_at_the_end_of(page, title):
    canvas = chart(page, title).locator("canvas")
    canvas.hover(position={"x": canvas.bounding_box()["width"] - 2, "y": 40})
    return page.text_content("#tip")


@pytest.mark.slow
def test_the_page_shows_how_a_run_learns(tmp_path, tiny_model, page):
    with serving(write_lessons(tmp_path, tiny_model, 0.1)) as server:
        page.goto(server.url)
        page.wait_for_selector("body[data-step='12']")
        tile = page.locator("#tiles .card").first.locator("> *").all_text_contents()
        assert tile == ["Held-out reward after step 12", "0.75", "0 before training"]
        assert page.text_content(".chart h3") == "Held-out reward"
        for title, tip in [
            ("Reward parts", f"{MARKUP}: 0.125 at step 12\nright: 0.25 at step 12"),
            ("Entropy", "Entropy: 0.0833 at step 12"),
            ("Gradient norm", "Gradient norm: 1 at step 12"),
            ("Clipped tokens", "Clipped tokens: 1% at step 12"),
            ("Cut-off replies", "Cut-off replies: 50% at step 12"),
            ("Tool errors", "Tool errors: 24 at step 12"),
            (MARKUP, f"{MARKUP}: 12 at step 12"),
        ]:
            assert tip_at_the_end_of(page, title) == tip
        assert 2 <= float(chart(page, "Step time").locator("canvas").get_attribute("data-high")) < 3
        assert "above the axis" in chart(page, "Step time").text_content()

        assert page.locator("#tasks tbody tr").count() == 2
        assert json.loads(page.text_content("#tasks code")) == {"question": MARKUP}
        page.click("#tasks tbody tr")
        page.wait_for_selector("#group article")
        badges = page.locator("#group .advantage").all_text_contents()
        assert badges == ["advantage +0.25", "advantage -0.25"]
        assert page.locator("#group [data-role=assistant] pre").all_text_contents() == [MARKUP] * 2
        assert page.locator("body img, body script, pre *, code *, h3 *").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 1280


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "leading", "note"),
    [("ppo", "Training reward", "The critic gives"), ("sft", "Training loss", "Supervised")],
)
def test_the_page_shows_only_what_an_algorithm_uses(
    tmp_path, tiny_model, page, algorithm, leading, note
):
    with contextlib.closing(Lessons(make_config(tmp_path, tiny_model))) as run:
        keys = run.store.config()
        keys["train"]["algorithm"] = algorithm
        run.store.add_config(keys, "model", first_step=1)
        run.play("q", [0, 1], step=1)
        run.publish(1, loss=2.5)
    with serving(run.store.run_dir) as server:
        page.goto(server.url)
        page.wait_for_selector("body[data-step='1']")
        assert page.locator(".chart.large h3").all_text_contents() == [leading]
        assert leading in page.text_content("#tiles")
        page.click("#episodes tbody tr")
        page.wait_for_selector("#group article")
        assert note in page.text_content("#group-note")
        assert page.locator("#group .advantage").count() == 0


@pytest.mark.slow
def test_the_page_compares_runs_and_opens_each(tmp_path, tiny_model, page):
    runs = [write_lessons(tmp_path / n, tiny_model, rate) for n, rate in [("a", 0.1), ("<i>", 0.2)]]
    with tarfile.open(Path(__file__).parents[1] / "releases/0.1.0/run.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(tmp_path / "old")
    with serving(*runs, tmp_path / "old/run") as server:
        page.goto(server.url)
        page.wait_for_selector("body[data-runs='3']")
        assert page.locator("#runs a").all_text_contents() == ["a/run", "<i>/run", "old/run"]
        rates = page.locator("#runs tr:has-text('train.learning_rate') td").all_text_contents()
        assert rates[1:] == ["0.1", "0.2", "0.01"]
        assert page.locator("body img, body script, body i").count() == 0
        page.uncheck("#runs th:last-child input")
        page.select_option("#axis", "min")
        tip = tip_at_the_end_of(page, "Held-out reward")
        assert tip == "a/run: 0.75 at step 12\n<i>/run: 0.75 at step 12"

        page.click("#runs a:has-text('old/run')")
        page.wait_for_selector("body[data-step='3']")
        page.fill("[name=step]", "2")
        page.select_option("[name=split]", "train")
        page.wait_for_function("() => document.querySelectorAll('#episodes tbody tr').length === 8")
        page.click("#episodes tbody tr")
        page.wait_for_selector("#group article")
        assert page.locator("#group .advantage").count() == 4
        assert page.is_hidden("#problem")
        page.click("#all-runs")
        page.wait_for_selector("body[data-runs='3']")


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
