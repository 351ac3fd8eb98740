"""`draw: by_success` through real processes, with a resume in the middle."""

import collections

import pytest

from tests.support.runs import ENVIRONMENTS, stored_episodes, tunixctl, write_run_file

pytestmark = pytest.mark.slow


def equal_groups(run_dir):
    rewards = collections.defaultdict(set)
    for episode in stored_episodes(run_dir):
        rewards[episode["group"]].add(episode["reward"])
    assert len(rewards) == 640
    return sum(len(found) == 1 for found in rewards.values())


def test_it_halves_the_equal_groups_and_replays_exactly(tiny_model, tmp_path):
    equal = {}
    for draw in ("evenly", "by_success"):
        environment = {"class": f"{ENVIRONMENTS}:HalfHopeless", "draw": draw}
        # So low a rate leaves the other tasks as hard as they were.
        train = {"steps": 80, "learning_rate": 1e-6}
        run_file = write_run_file(tmp_path / draw, tiny_model, environment=environment, train=train)
        if draw == "by_success":
            tunixctl("train", run_file, "train.steps=20")
        tunixctl("train", run_file, "train.steps=80")
        equal[draw] = equal_groups(tmp_path / draw / "run")
    print(f"Of 640 groups, those with equal rewards: {equal}")
    assert equal["by_success"] <= equal["evenly"] / 2
    assert "equal, bit for bit" in tunixctl("replay", run_file.parent / "run", "--from", 0).stdout
