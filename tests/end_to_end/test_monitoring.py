"""One run on real processes, with planted delays and clocks that disagree, seen in every way."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import time
import urllib.request
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TrackEvent
from prometheus_client.parser import text_string_to_metric_families
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from typer.testing import CliRunner

from tests.support import delays
from tests.support.network import free_address
from tests.support.runs import TUNIXCTL, read_lines, write_run_file
from tunix_common.errors import InputError
from tunix_console.cli import app

pytestmark = pytest.mark.lengthy

STEPS = 7
SERVICES = ["broker", "environment", "rollout", "sampler", "trainer"]


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def fetch(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
        return response.read().decode()


def eventually(read, child):
    """The first true answer, for as long as the child runs."""
    while child.poll() is None:
        with contextlib.suppress(InputError, OSError):
            if answer := read():
                return answer
        time.sleep(0.2)
    raise AssertionError(f"{child.args} has ended")


@contextlib.contextmanager
def held_run(folder, model):
    """Yields while an episode's tool waits at the gate, and then lets the run finish."""
    environment = {
        "name": "library",
        "class": f"{delays.__file__}:Delayed",
        "agent": {"class": f"{delays.__file__}:Searcher"},
        "args": {"gate": str(folder / "gate")},
    }
    run_file = write_run_file(
        folder,
        model,
        environment=environment,
        rollout={"group_size": 2},
        pipeline={"groups_per_step": delays.GROUPS, "max_staleness": 0},
        train={"steps": STEPS},
    )
    (folder / "sitecustomize.py").write_text("from tests.support.delays import plant\nplant()\n")
    path = [str(folder), str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")]
    variables = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, path)),
        "PLANTED_SECONDS": str(delays.SECONDS),
    }

    def status_at_gate():
        status = json.loads(command("status", folder / "run", "--json"))
        waits = [(e["detail"], e["cause_seconds"] > 0.5) for e in status["waiting_for"]]
        return (
            status["published"] == delays.STEP_OF["gate"] - 1
            and waits == [("tool search", True)]
            and status
        )

    with subprocess.Popen([*TUNIXCTL, "train", run_file], env=variables) as child:
        try:
            yield eventually(status_at_gate, child)
            (folder / "gate").touch()
            assert child.wait() == 0
        finally:
            child.terminate()


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("monitored")
    run = SimpleNamespace(folder=folder, dir=folder / "run")
    with held_run(folder, tiny_model) as run.live:
        replicas = {replica["service"]: replica for replica in run.live["replicas"]}
        remote = [replicas["broker"]["address"], "--token-file", run.dir / "token"]
        run.remote_status = command("status", *remote)
        run.remote_episodes = command("episodes", *remote, "--json", "--step", 2)
        command("trace", *remote, folder / "remote.pftrace", "--first", 2, "--last", 2)
        with (
            subprocess.Popen(
                [*TUNIXCTL, "dashboard", *remote, "--port", "0"],
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            ) as dashboard,
            ThreadPoolExecutor() as threads,
        ):
            try:
                (url,) = re.findall(r"http://\S+", dashboard.stdout.readline())
                views = [f"{url}api/{view}" for view in ("timeline", "curves", "browse")]
                run.remote_views = list(map(json.loads, threads.map(fetch, views)))
            finally:
                dashboard.terminate()
                run.dashboard_errors = dashboard.communicate()[1]
        with pytest.raises(InputError) as run.refusal:
            command("status", remote[0])
        run.scraped = {
            s: fetch(f"http://{r['metrics_address']}/metrics") for s, r in replicas.items()
        }
        command("profile", run.dir, "--seconds", 0.05, "--output", folder / "profiles")
    run.metrics = read_lines(run.dir / "metrics.jsonl")
    return run


@pytest.mark.parametrize(
    ("place", "cause"),
    [
        ("tool", "environment"),
        ("reward", "reward"),
        ("sampler", "generation"),
        ("weights", "weights"),
    ],
)
def test_planted_delay_gets_the_trainers_idle_time(run, place, cause):
    idle = run.metrics[delays.STEP_OF[place] - 1]["idle"]
    print(f"{place}: {cause} has {idle[cause] / sum(idle.values()):.1%}")
    assert idle[cause] >= 0.8 * sum(idle.values()) > 0.7 * delays.SECONDS


def test_the_tool_and_the_episode_are_named(run):
    step = delays.STEP_OF["tool"]
    wait = run.metrics[step - 1]["waited_for"][0]
    assert (wait["environment"], wait["detail"]) == ("library", "tool search")
    assert (wait["group"], wait["index"]) == (step * delays.GROUPS - 1, 1)


def test_busy_and_idle_add_up_to_the_wall_clock(run):
    lines = run.metrics[1:]
    accounted = sum(x["trainer_busy"] * x["seconds"] + sum(x["idle"].values()) for x in lines)
    wall = run.metrics[-1]["time"] - run.metrics[0]["time"]
    print(f"accounted for {accounted:.3f} s of {wall:.3f} s")
    assert accounted == pytest.approx(wall, rel=0.02)


def test_the_samplers_time_is_attributed_too(run):
    parts = [sampler for line in run.metrics for sampler in line["samplers"].values()]
    for cause in ("environment", "reward", "weights"):
        assert sum(part["idle"][cause] for part in parts) >= 0.8 * delays.SECONDS
    assert sum(part["busy"] * part["seconds"] for part in parts) >= 0.9 * delays.SECONDS


def test_clock_offsets_are_found(run):
    offsets = {replica["service"]: -replica["clock_offset"] for replica in run.live["replicas"]}
    assert offsets == pytest.approx({"broker": 0, "environment": 0} | delays.CLOCKS, abs=0.1)


def test_live_status_names_the_episode_that_the_step_waits_for(run):
    (episode,) = run.live["waiting_for"]
    assert (episode["group"], episode["index"]) == (delays.STEP_OF["gate"] * delays.GROUPS - 1, 1)
    assert (episode["environment"], episode["cause"]) == ("library", "environment")
    assert (run.live["state"], run.live["joined"]) == ("running", 1)


def test_a_brokers_address_serves_as_well_as_a_folder(run):
    assert "Step 6 has 1 of 2 groups" in run.remote_status
    assert run.remote_episodes == command("episodes", run.dir, "--json", "--step", 2)
    assert len(run.remote_episodes.splitlines()) == 4
    timeline, curves, _ = run.remote_views
    assert (timeline["episode_count"], len(curves["steps"]), run.dashboard_errors) == (16, 5, "")
    assert "--token-file" in str(run.refusal.value)
    names = {name for _, name, _, _ in slices(run.folder / "remote.pftrace")}
    assert "group 3, episode 1" in names
    assert "group 5, episode 1" not in names


def test_status_of_a_finished_run(run):
    (line,) = command("status", run.dir, "--json", "--watch").splitlines()
    status = json.loads(line, parse_constant=pytest.fail)
    assert (status["state"], status["published"]) == ("finished", STEPS)
    assert status["mix"] == {"library": {"groups": 14, "share": 1, "weight": 1}}
    assert "so that more episodes run at once" in status["advice"]
    assert "finished, step 7 of 7" in command("status", run.dir)


def slices(path):
    """Each slice's parent track, name, start and end, paired as Perfetto pairs them."""
    tracks, stacks, found, latest = {}, defaultdict(list), [], defaultdict(int)
    for packet in Trace.FromString(path.read_bytes()).packet:
        if packet.HasField("track_descriptor"):
            tracks[packet.track_descriptor.uuid] = packet.track_descriptor
            continue
        event, track = packet.track_event, tracks[packet.track_event.track_uuid]
        assert packet.timestamp >= latest[track.uuid]
        latest[track.uuid] = packet.timestamp
        if event.type == TrackEvent.TYPE_SLICE_BEGIN:
            stacks[track.uuid].append((event.name, packet.timestamp / 1e9))
        else:
            parent = tracks[track.parent_uuid].name.split()[0]
            found.append((parent, *stacks[track.uuid].pop(), packet.timestamp / 1e9))
    assert not any(stacks.values())
    return found


def test_trace_has_every_services_spans_on_one_clock(run):
    command("trace", run.dir, run.folder / "run.pftrace")
    found = slices(run.folder / "run.pftrace")
    expected = {
        "trainer": {"micro_batch", "optimizer_step", "compile", "checkpoint", "idle: reward"},
        "sampler": {"generate", "compile", "weights_load", "idle: weights"},
        "environment": {
            "queued",
            "generation",
            "environment: step",
            "tool: search",
            "reward: judge",
        },
    }
    for parent, names in expected.items():
        assert names <= {name for owner, name, _, _ in found if owner == parent}
    ends = sorted(end for _, name, _, end in found if name == "optimizer_step")
    assert ends == pytest.approx([line["time"] for line in run.metrics], abs=1)
    assert max(end for *_, end in found) < time.time()


def test_tensorboard_reads_the_events(run):
    events = EventAccumulator(str(run.dir / "tensorboard")).Reload()
    read = [(event.step, event.value) for event in events.Scalars("idle/reward")]
    assert read == [(x["step"], pytest.approx(x["idle"]["reward"])) for x in run.metrics]
    assert events.Scalars("environments/library/reward")[0].value == 0.5


def test_every_service_offers_prometheus_metrics(run):
    samples = {
        (service, sample.name, *sample.labels.values()): sample.value
        for service, text in run.scraped.items()
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    assert sorted(run.scraped) == SERVICES
    assert samples["rollout", "tunix_open_episodes"] == 1
    assert samples["environment", "tunix_open_episodes"] == 1
    assert samples["sampler", "tunix_open_requests"] == 0
    assert samples["sampler", "tunix_version"] == samples["broker", "tunix_version"] == 5
    assert samples["trainer", "tunix_span_seconds_total", "optimizer_step"] > 0
    assert samples["broker", "tunix_trainer_idle_seconds_total", "reward"] > 0.9 * delays.SECONDS


def test_profile_writes_a_capture_where_xprof_looks(run):
    from jax.profiler import ProfileData

    (path,) = (run.folder / "profiles").glob("plugins/profile/*/*.xplane.pb")
    planes = ProfileData.from_file(str(path)).planes
    assert "capture" in {e.name for plane in planes for line in plane.lines for e in line.events}


def test_every_key_of_the_metrics_is_documented(run):
    page = (Path(__file__).parents[2] / "docs/monitoring.md").read_text()
    line = run.metrics[-1]
    keys = {*line, *line["idle"], *line["trained"], *line["environments"]["library"]}
    assert {key for key in keys if f"`{key}`" not in page} == set()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("prometheus"), reason="Prometheus is not installed")
def test_a_real_prometheus_scrapes_a_run(tmp_path, tiny_model):
    targets = {"files": [str(tmp_path / "run/prometheus.json")]}
    job = {"job_name": "tunix", "scrape_interval": "1s", "file_sd_configs": [targets]}
    (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    address = free_address()
    options = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]

    def query(text):
        results = json.loads(fetch(f"http://{address}/api/v1/query?query={text}"))["data"]["result"]
        return {result["metric"]["service"]: float(result["value"][1]) for result in results}

    with (
        held_run(tmp_path, tiny_model),
        subprocess.Popen(
            ["prometheus", *options, f"--web.listen-address={address}"], cwd=tmp_path
        ) as prometheus,
    ):
        try:
            eventually(lambda: query("up") == dict.fromkeys(SERVICES, 1), prometheus)
            assert query("tunix_open_episodes") == {"environment": 1, "rollout": 1}
            assert query("tunix_episodes_total") == {"broker": 20}
        finally:
            prometheus.terminate()
