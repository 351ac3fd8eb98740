"""A run that a release began, and was killed in, is read, resumed, replayed and exported.

`record.py` says what each archive holds. These tests use only commands and documented files.
"""

import contextlib
import json
import re
import shutil
import sqlite3
import tarfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import yaml
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TrackEvent
from safetensors.numpy import load_file

from tests.releases.record import offline_in
from tests.support.runs import read_lines, tunixctl

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/run.tar.xz"))
# Another CPU rounds differently. A step moves a weight by up to the learning rate, which is 1e-2.
TOLERANCE = 5e-4

pytestmark = pytest.mark.parametrize(
    "release", RELEASES, ids=lambda path: path.name, scope="module"
)


class Project:
    """A release's project with its run, unpacked into a folder of its own."""

    def __init__(self, release, folder):
        self.folder, self.run, self.expected = folder, folder / "run", folder / "expected"
        shutil.copytree(release / "project", folder, dirs_exist_ok=True)
        with tarfile.open(release / "run.tar.xz") as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)  # From Python 3.11.4.
            archive.extractall(folder)
        self.keys = yaml.safe_load((folder / "run.yaml").read_text())
        self.old_status = json.loads((self.expected / "status.json").read_text())
        self.old_episodes = read_lines(self.expected / "episodes.jsonl")

    def tunixctl(self, *arguments, **options):
        return tunixctl(*arguments, **options, **offline_in(self.folder))

    def status(self):
        return json.loads(self.tunixctl("status", "run", "--json").stdout)

    def episodes(self):
        return list(map(json.loads, self.tunixctl("episodes", "run", "--json").stdout.splitlines()))

    def replay(self, *arguments):
        """By step, the largest difference between the replayed weights and the checkpoint."""
        result = self.tunixctl("replay", "run", *arguments, status=None)
        pattern = r"After step (\d+), the weights (?:equal, bit for bit|differ by up to (\S+))"
        gaps = {int(step): float(gap or 0) for step, gap in re.findall(pattern, result.stdout)}
        assert result.returncode == any(gaps.values()), result.stdout + result.stderr
        assert "Traceback" not in result.stderr, result.stderr
        return gaps

    def gap(self, model, expected):
        """The largest difference between a model folder's weights and those that the release wrote."""
        ours = load_file(self.folder / model / "model.safetensors")
        theirs = load_file(self.expected / f"{expected}.safetensors")
        assert ours.keys() == theirs.keys()
        return np.max([np.abs(ours[name] - theirs[name]).max() for name in theirs])

    def files(self):
        return {
            str(path.relative_to(self.run)): path.is_file() and path.read_bytes()
            for path in self.run.rglob("*")
        }


@pytest.fixture
def old(release, tmp_path):
    return Project(release, tmp_path)


@pytest.fixture(scope="module")
def resumed(release, tmp_path_factory):
    project = Project(release, tmp_path_factory.mktemp("resumed"))
    project.old_lines = {
        name: read_lines(project.run / name) for name in ("metrics.jsonl", "evals.jsonl")
    }
    project.tunixctl("train", "run.yaml")
    project.new_episodes = project.episodes()
    return project


def without_new_keys(new, old):
    """`new` without the keys that `old` lacks, at any depth."""
    if isinstance(new, dict) and isinstance(old, dict):
        return {key: without_new_keys(new[key], old[key]) for key in new if key in old}
    if isinstance(new, list) and isinstance(old, list) and len(new) == len(old):
        return list(map(without_new_keys, new, old))
    return new


def test_the_run_was_killed_in_the_middle_of_everything(old):
    """Otherwise the tests below would prove less than they seem to."""
    published = old.old_status["published"]
    checkpoints = [int(path.name) for path in old.run.glob("checkpoints/*/*")]
    assert 0 < max(checkpoints) < published < old.keys["train"]["steps"]
    assert (old.run / "run.db-wal").stat().st_size
    training = [e for e in old.old_episodes if e["split"] == "train"]
    untrained = Counter(e["group"] for e in training if e["step"] is None)
    assert min(untrained.values()) < old.keys["rollout"]["group_size"] == max(untrained.values())
    tasks = {e["group"]: (e["environment"], json.dumps(e["task"])) for e in training}
    assert len(set(tasks.values())) < len(tasks)
    assert {(e["turns"], len(e["segments"])) for e in training} >= {(3, 1), (3, 3)}
    scored = {line["step"] for line in read_lines(old.run / "evals.jsonl")}
    assert scored
    assert scored < {e["evaluation"] for e in old.old_episodes if e["split"] == "eval"}


def test_status_says_what_the_release_said(old):
    status = old.status()
    assert status.keys() >= old.old_status.keys()
    # The others depend on how long ago the services were last heard from, or are prose.
    lasting = "run model published steps groups_per_step recent last_step last_evaluation mix"
    expected = {key: old.old_status[key] for key in lasting.split()}
    assert without_new_keys(status, expected) == expected
    progress = f"step {status['published']} of {status['steps']}"
    assert progress in old.tunixctl("status", "run").stdout


def test_episodes_have_all_that_the_release_printed(old):
    assert without_new_keys(old.episodes(), old.old_episodes) == old.old_episodes
    assert old.old_episodes[-1]["environment"] in old.tunixctl("episodes", "run").stdout


def test_the_trace_has_every_slice_that_the_release_wrote(old):
    def beginnings(path):
        packets = Trace.FromString(path.read_bytes()).packet
        return Counter(
            p.timestamp for p in packets if p.track_event.type == TrackEvent.TYPE_SLICE_BEGIN
        )

    old.tunixctl("trace", "run", "run.pftrace")
    expected = beginnings(old.expected / "run.pftrace")
    assert expected.total() > len(old.old_episodes)
    assert beginnings(old.folder / "run.pftrace") >= expected


def test_the_export_is_the_releases(old):
    old.tunixctl("export", "run", "exported")
    assert old.gap("exported", "exported") == 0


def test_a_replay_passes_the_checkpoint_and_ends_where_the_releases_did(old):
    gaps = old.replay("--from", 0, "--output", "replayed")
    assert max(gaps.values()) < TOLERANCE
    assert old.gap("replayed", "replayed") < TOLERANCE
    assert old.gap("replayed", "exported") > 10 * TOLERANCE


@pytest.mark.parametrize("ending", ["killed", "closed"])
@pytest.mark.parametrize("command", ["status run", "episodes run", "export run exported"])
def test_reading_changes_no_file(old, command, ending):
    if ending == "closed":
        # As a broker that stops in good order leaves them: with no side files.
        for path in list(old.run.glob("*.db")):
            with contextlib.closing(sqlite3.connect(path)) as database:
                database.execute("PRAGMA wal_checkpoint")
        assert not list(old.run.glob("*.db-*"))
    before = old.files()
    old.tunixctl(*command.split())
    after = old.files()
    assert [name for name in before | after if before.get(name) != after.get(name)] == []


def test_a_resumed_run_trains_every_group_once(resumed):
    steps, per_step = resumed.keys["train"]["steps"], resumed.keys["pipeline"]["groups_per_step"]
    size = resumed.keys["rollout"]["group_size"]
    training = [e for e in resumed.new_episodes if e["split"] == "train"]
    groups = {e["group"]: e["step"] for e in training}
    assert Counter(groups.values()) == dict.fromkeys(range(1, steps + 1), per_step)
    assert sorted((e["group"], e["index"], e["step"]) for e in training) == [
        (group, index, groups[group]) for group in sorted(groups) for index in range(size)
    ]
    metrics = read_lines(resumed.run / "metrics.jsonl")
    assert [line["step"] for line in metrics] == list(range(1, steps + 1))
    for line in metrics:
        rewards = [e["reward"] for e in training if e["step"] == line["step"]]
        assert line["reward"] == pytest.approx(np.mean(rewards))
    assert resumed.status()["state"] == "finished"


def test_a_resumed_run_keeps_what_the_release_stored(resumed):
    now = {(e["group"], e["index"]): e for e in resumed.new_episodes}
    for episode in resumed.old_episodes:
        # These two are filled in when the group ends, and when it is trained.
        kept = {k: v for k, v in episode.items() if v is not None or k not in ("advantage", "step")}
        assert without_new_keys(now[episode["group"], episode["index"]], kept) == kept
    for name, lines in resumed.old_lines.items():
        assert without_new_keys(read_lines(resumed.run / name)[: len(lines)], lines) == lines


def test_a_resumed_run_ends_the_evaluation_that_was_under_way(resumed):
    evaluated = Counter(e["evaluation"] for e in resumed.new_episodes if e["split"] == "eval")
    scored = [line["step"] for line in read_lines(resumed.run / "evals.jsonl")]
    tasks = read_lines(resumed.folder / "eval.jsonl")
    assert evaluated == dict.fromkeys(scored, len(tasks))
    assert resumed.keys["train"]["steps"] in scored


def test_a_resumed_run_replays_through_old_and_new_steps(resumed):
    gaps = resumed.replay("--from", 0)
    assert min(gaps) < resumed.old_status["published"] < max(gaps) == resumed.keys["train"]["steps"]
    assert max(gaps.values()) < TOLERANCE
