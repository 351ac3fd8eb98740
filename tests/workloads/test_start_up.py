"""What is missing is reported before the first episode, with the cure."""

import os
import sys

import pytest

from tests.support.runs import tunixctl, write_run_file
from tests.support.workloads import EXAMPLES
from tunix_common import workloads
from tunix_common.config import load_run_file
from tunix_common.errors import InputError
from tunix_common.user_code.loading import load_object
from tunix_common.workloads.checks import trial_instance


@pytest.mark.parametrize(
    ("cls", "args", "module", "extra"),
    [
        (workloads.GymEnvironment, {"env_id": "FrozenLake-v1"}, "gymnasium", "gym"),
        (workloads.McpEnvironment, {}, "mcp.server", "mcp"),
        (workloads.MathEnvironment, {}, "math_verify", "math"),
        (workloads.CodeEnvironment, {}, "docker", "sandbox"),
        (workloads.SweBenchEnvironment, {}, "swebench.harness", "swebench"),
        (workloads.BrowserEnvironment, {}, "browsergym.core", "browser"),
    ],
)
def test_a_missing_extra_is_named(cls, args, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=rf"pip install 'tunix-platform\[{extra}\]'"):
        cls.start_host(args)


def test_no_docker_engine(monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent")
    with pytest.raises(InputError, match=r"No Docker engine answers.*Start Docker"):
        workloads.CodeEnvironment.start_host({"sandbox": {"warm": 9}})


@pytest.mark.slow
def test_train_stops_and_shows_the_cure(tiny_model, tmp_path):
    code = {"class": "tunix_common.workloads:CodeEnvironment"}
    run_file = write_run_file(tmp_path, tiny_model, environment=code)
    variables = os.environ | {"DOCKER_HOST": f"unix://{tmp_path}/absent"}
    shown = tunixctl("train", run_file, status=1, env=variables).stderr
    assert "error: The environment-echo has stopped: No Docker engine answers" in shown
    assert "Start Docker" in shown and " INFO " not in shown


@pytest.mark.parametrize(
    "sandbox", [{"memory": "lots"}, {"memory": 512}, {"network": True}, "python"]
)
def test_sandbox_settings_that_cannot_work(sandbox):
    with pytest.raises(InputError, match=r"`sandbox.*Its keys are image, memory"):
        workloads.SandboxEnvironment.start_host({"sandbox": sandbox})


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("workloads/*.yaml")), ids=lambda p: p.name)
def test_an_example_gives_its_classes_arguments_that_they_take(path):
    for environment in load_run_file(path).environments:
        if (cls := load_object(environment.cls)) is not workloads.McpEnvironment:
            trial_instance(cls, environment.args).close()
