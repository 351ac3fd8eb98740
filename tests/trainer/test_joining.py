"""How a process comes by its devices and its compiled programs. Most cases need a fresh JAX."""

import os
import subprocess
import sys

import pytest

from tests.support.runs import make_config, write_run_file
from tunix_common.config import load_run_file
from tunix_common.errors import InputError
from tunix_trainer.hosts.joining import join_devices


def run_python(code, *arguments, **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    result = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)],
        env=inherited | variables,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_compiled_programs_are_kept_in_the_users_cache(tmp_path):
    code = """
import jax
from tunix_common.models.compiles import keep_compilations
keep_compilations()
jax.jit(lambda x: x + 1)(1)
"""
    run_python(code, JAX_PLATFORMS="cpu", XDG_CACHE_HOME=str(tmp_path))
    assert list((tmp_path / "tunix-platform" / "xla").iterdir())


@pytest.mark.parametrize(
    ("flags", "expected"), [([], "--a=1"), (["--a=2", "--b"], "--a=1 --a=2 --b")]
)
def test_libtpu_gets_the_run_files_flags_after_the_environments(
    tmp_path, tiny_model, monkeypatch, flags, expected
):
    monkeypatch.setenv("LIBTPU_INIT_ARGS", "--a=1")
    join_devices(make_config(tmp_path, tiny_model, train={"libtpu_flags": flags}), 0)
    assert os.environ["LIBTPU_INIT_ARGS"] == expected


@pytest.mark.parametrize("flag", ["a=1", "--a=1 --b=2", ""])
def test_what_is_not_one_flag_is_refused(tmp_path, tiny_model, flag):
    with pytest.raises(InputError, match=r"(?s)libtpu_flags.*expected one flag"):
        load_run_file(write_run_file(tmp_path, tiny_model, train={"libtpu_flags": [flag]}))


# This stands in for the library, whose backend needs Google's servers.
PATHWAYS = """
import pathlib, sys, types
from jax._src.xla_bridge import backends_are_initialized
from tunix_common.config import load_run_file
from tunix_common.errors import InputError
from tunix_trainer.hosts.joining import join_devices

def join(*overrides):
    try:
        join_devices(load_run_file(pathlib.Path(sys.argv[1]), overrides), 0)
    except InputError as error:
        print(error)

join("train.hosts=2")
join("train.libtpu_flags=[--a=1]")
sys.modules["pathwaysutils"] = None
join()
sys.modules["pathwaysutils"] = types.SimpleNamespace(
    initialize=lambda: print("too late" if backends_are_initialized() else "in time")
)
join()
"""


@pytest.mark.slow
def test_the_proxy_platform_starts_pathways_before_any_device_is_touched(tmp_path, tiny_model):
    output = run_python(PATHWAYS, write_run_file(tmp_path, tiny_model), JAX_PLATFORMS="proxy")
    several_hosts, flags, not_installed, started = output.splitlines()
    assert several_hosts.startswith("train.hosts: under Pathways")
    assert flags.startswith("train.libtpu_flags: under Pathways")
    assert "tunix-platform[pathways]" in not_installed
    assert started == "in time"
