"""What each release offered is still offered. Adding to it needs no change here."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.releases.interface import broken, describe

RECORDS = sorted(Path(__file__).parent.glob("*/interface.json"))


@pytest.mark.parametrize("record", RECORDS, ids=lambda path: path.parent.name)
def test_names_keys_and_commands_are_as_released(record):
    problems = broken(json.loads(record.read_text()), describe())
    assert not problems, "\n".join(problems)


def test_only_additions_pass():
    released = {"key default": "8", "key accepts": ["a", "b"]}
    assert not broken(released, released | {"key accepts": ["a", "b", "c"], "new default": "1"})
    assert broken(released, {"key accepts": ["a"]}) == [
        "key default: is gone",
        "key accepts: has lost b",
    ]
    assert broken(released, released | {"key default": "4"}) == ["key default: was 8, is 4"]


def test_the_keeper_is_where_released_manifests_run_it(tmp_path):
    """It gets as far as reading the run file, which is before it looks for a cluster."""
    (tmp_path / "run.yaml").write_text("modle: any/any\n")
    command = [sys.executable, "-m", "tunix_console.deploy.keeper", tmp_path / "run.yaml"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode != 0
    assert "modle" in result.stderr
