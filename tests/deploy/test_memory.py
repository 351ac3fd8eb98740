"""The host memory that `tunixctl manifests` requests."""

import os
import shutil
from pathlib import Path

import pytest
import yaml

from tests.support.runs import tunixctl
from tests.support.sizes import write_config
from tests.support.tiny import write_tokenizer
from tunix_common.config import load_run_file
from tunix_common.models.config import read_model_config
from tunix_common.models.slices import find_slice
from tunix_console.deploy.objects import ROLE, pod_spec
from tunix_trainer.planning.host_memory import host_memory_gib
from tunix_trainer.planning.sizes import model_sizes

EXAMPLES = Path(__file__).parents[2] / "examples"
GKE = EXAMPLES / "gke/run.yaml"


def described(folder, name):
    write_tokenizer(folder / "model")
    return write_config(folder / "model", name)


@pytest.fixture
def requests(need, tmp_path):
    """Gives each role's request, and what the command said. The Hub is out of its reach."""
    need(None if shutil.which("kubectl") else "kubectl is not on the PATH")
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub")}

    def requests(*arguments):
        own = "deploy.images=example.com/mine", "deploy.bucket=gs://mine"
        result = tunixctl("manifests", *arguments, *own, env=offline)
        found = {}
        for one in yaml.safe_load_all(result.stdout):
            if one["kind"] in ("Deployment", "StatefulSet", "Job", "JobSet"):
                resources = pod_spec(one)["containers"][0]["resources"]
                found[one["metadata"]["labels"][ROLE]] = resources["requests"]["memory"]
        return found, result.stderr

    return requests


@pytest.mark.parametrize("pathways", [False, True])
def test_every_service_requests_what_plan_models(requests, tmp_path, pathways):
    model = described(tmp_path, "Qwen3-32B")
    overrides = [f"model={model}", f"deploy.trainer.pathways={pathways}"]
    sizes = model_sizes(read_model_config(model))
    modelled = host_memory_gib(load_run_file(GKE, overrides), sizes, find_slice("v6e-16"))
    found, said = requests(GKE, *overrides)
    assert {role: found[role] for role in modelled} == {r: f"{n}Gi" for r, n in modelled.items()}
    assert modelled["sampler"] > 2 * 61  # Two copies.
    assert said == ""


def test_the_mixtures_run_file_is_accepted(requests, tmp_path):
    model = described(tmp_path, "Qwen3-30B-A3B")
    found, said = requests(EXAMPLES / "gke/mixture.yaml", f"model={model}")
    assert int(found["sampler"].removesuffix("Gi")) > 2 * 56  # Two copies.
    assert said == ""


def test_pathways_trainer_holds_a_checkpoint_only_if_its_workers_write_none(tmp_path):
    sizes = model_sizes(read_model_config(write_config(tmp_path, "Qwen3-8B")))

    def trainer_gib(*overrides):
        config = load_run_file(GKE, ["deploy.trainer.pathways=true", *overrides])
        return host_memory_gib(config, sizes, find_slice("v6e-16"))["trainer"]

    # 8.19 billion parameters: three versions take 46 GiB, and a checkpoint 92 more.
    assert trainer_gib() == 16 + 46
    assert trainer_gib("deploy.trainer.env.ENABLE_PATHWAYS_PERSISTENCE=0") == 16 + 46 + 92


def test_the_run_files_value_wins(requests, tmp_path):
    model = described(tmp_path, "Qwen3-8B")
    found, said = requests(GKE, f"model={model}", "deploy.sampler.memory=20Gi")
    assert "deploy.sampler.memory is less than the 58Gi" in said
    assert found["sampler"] == "20Gi" and found["trainer"] not in ("20Gi", "32Gi")


def test_a_model_that_cannot_be_read_leaves_the_defaults_and_a_note(requests):
    found, said = requests(GKE)
    assert (found["trainer"], found["sampler"]) == ("32Gi", "32Gi")
    assert "deploy.trainer.memory" in said and "Qwen/Qwen3-8B" in said


def test_the_model_is_not_fetched_for_a_run_on_cpus(requests):
    _, said = requests(EXAMPLES / "calculator/run.yaml", "model=runs/nope")
    assert (
        said == "Note: `runs/nope` is no folder here. It was not checked, and must be on the Hub.\n"
    )


@pytest.mark.parametrize(
    ("model", "overrides", "cure"),
    [
        ("model", [], "the pods would not find"),
        (None, ["sampler.engine=jax"], "no more than 2, so set `sampler.engine: vllm`"),
    ],
)
def test_a_model_that_a_sampler_could_not_load_is_refused(tmp_path, model, overrides, cure):
    folder = described(tmp_path, "Qwen3.5-35B-A3B")
    own = [f"model={model or folder}", "deploy.images=example.com/mine", *overrides]
    refused = tunixctl("manifests", EXAMPLES / "gke/mixture.yaml", *own, cwd=tmp_path, status=2)
    assert cure in " ".join(refused.stderr.split())
