import os
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.tiny import write_model

# The services that the tests start inherit these. Most of them compile the same tiny programs.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".jax_cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tiny"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Some tests log half of a surrogate pair, which xdist cannot send between its processes."""
    report = yield
    report.sections = [(n, text.encode(errors="replace").decode()) for n, text in report.sections]
    return report
