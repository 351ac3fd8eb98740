import tomllib
from pathlib import Path

from tests.support.runs import tunixctl


def test_the_version_is_the_projects():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert tunixctl("--version").stdout == f"tunixctl {project['version']}\n"
