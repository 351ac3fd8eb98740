"""What `tunixctl manifests` finds wrong with a run before it is applied, and what it only notes."""

import os
import re
from pathlib import Path

import pytest

from tests.support.runs import make_config
from tests.support.tiny import write_model
from tunix_common.config import load_run_file
from tunix_common.errors import InputError
from tunix_common.models.config import read_model_config
from tunix_console.deploy.checks import check_project, check_settings
from tunix_console.deploy.layout import plan_layout
from tunix_console.deploy.sizing import check_fit

GKE = Path(__file__).parents[2] / "examples/gke/run.yaml"
MINE = "deploy.images=us-east5-docker.pkg.dev/mine/tunix"


def notes_on_settings(*overrides):
    config, notes = load_run_file(GKE, ["deploy.bucket=gs://mine", *overrides]), []
    check_settings(config, plan_layout(config), notes.append)
    return "\n".join(notes)


def notes_on_project(folder, **changes):
    notes = []
    check_project(make_config(folder, "any/model", **changes), folder, notes.append)
    return "\n".join(notes)


def test_the_examples_placeholder_is_refused():
    with pytest.raises(InputError, match=r"deploy\.images: .* Replace any placeholder"):
        notes_on_settings()
    with pytest.raises(InputError, match=r"deploy\.sampler\.image"):
        notes_on_settings(MINE, "deploy.sampler.image=gcr.io/PROJECT/sampler")
    with pytest.raises(InputError, match=r"deploy\.images"):
        notes_on_settings("deploy.images=us-east5-docker.pkg.dev//tunix")
    assert "my-bucket" in notes_on_settings(MINE, "deploy.bucket=gs://my-bucket")
    assert not notes_on_settings(MINE, "deploy.sampler.image=localhost:5000/a_b/sampler:V1")


def test_settings_that_will_not_do_what_they_say_are_noted():
    assert "train.hosts is 2" in notes_on_settings(MINE, "train.hosts=2")
    assert not notes_on_settings(MINE, "train.hosts=4")
    wandb = "telemetry.wandb={project: mine}"
    assert "WANDB_API_KEY" in notes_on_settings(MINE, wandb)
    assert not notes_on_settings(MINE, wandb, "deploy.env.WANDB_API_KEY={secret: a, key: b}")


@pytest.mark.parametrize(
    ("file", "text", "entry", "message"),
    [
        ("broken.py", "class Mine(", {"class": "broken.py:Mine"}, "environments.echo"),
        ("rows.jsonl", '{"id": 1}\n{"id"\n', {"tasks": "rows.jsonl"}, "line 2"),
        ("other.jsonl", "{}", {"tasks": "absent.jsonl"}, "absent.jsonl"),
    ],
)
def test_broken_code_and_tasks_are_refused(tmp_path, file, text, entry, message):
    (tmp_path / file).write_text(text)
    with pytest.raises(InputError, match=re.escape(message)):
        notes_on_project(tmp_path, environment=entry)


def test_what_only_the_pods_have_is_noted_and_nothing_is_printed(tmp_path, capsys):
    (tmp_path / "needy.py").write_text("print('loading')\nimport only_in_the_image\n")
    entry = {"class": "needy.py:Mine", "tasks": "/secrets/tasks/train.jsonl"}
    notes = notes_on_project(tmp_path, environment=entry)
    assert "only_in_the_image" in notes and "the broker first reads them" in notes
    assert capsys.readouterr().out == ""


def test_a_sampler_that_could_not_load_the_model_on_its_slice_is_refused(tmp_path):
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    model = write_model(tmp_path, model_type="qwen2", max_position_embeddings=8192, **heads)

    def check(*overrides):
        config = load_run_file(GKE, [f"model={model}", "deploy.trainer.topology=1x1", *overrides])
        check_fit(config, read_model_config(model), plan_layout(config).trainer.tpu)

    with pytest.raises(InputError, match="more devices than it has key heads"):
        check()
    check("deploy.sampler.topology=1x1")
    check("sampler.tensor_parallel=2")


def test_a_mesh_is_held_to_the_slice_without_the_model():
    with pytest.raises(InputError, match="16 devices"):
        notes_on_settings(MINE, "train.mesh.fsdp=32")
    with pytest.raises(InputError, match="expert 4 x context 8 does not fit the trainer's 16"):
        notes_on_settings(MINE, "train.mesh={expert: 4, context: 8}")


def shipped(name, **args):
    return {"class": f"tunix_common.workloads:{name}Environment", "args": args}


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (shipped("Code", sandbox={"image": "any"}), "deploy.environment.sandboxes"),
        (shipped("ReasoningGym", dataset="countdown"), "as Python"),
        ({"tasks": "runs/train.jsonl"}, "the images will not hold"),
    ],
)
def test_what_could_not_start_in_a_pod_is_refused(tmp_path, entry, message):
    with pytest.raises(InputError, match=message):
        notes_on_project(tmp_path, environment=entry)


def test_a_loopback_address_is_noted(tmp_path):
    entry = shipped("OpenEnv", url="http://127.0.0.1:8000")
    assert "the pod itself" in notes_on_project(tmp_path, environment=entry)


def test_code_may_read_its_pods_variables_as_it_is_imported(tmp_path):
    code = "import os\nfrom tests.support.environments import Echo\nos.environ['SEARCH_KEY']\n"
    (tmp_path / "keyed.py").write_text(code)
    deploy = {"env": {"SEARCH_KEY": {"secret": "search", "key": "key"}}}
    assert not notes_on_project(tmp_path, environment={"class": "keyed.py:Echo"}, deploy=deploy)
    assert "SEARCH_KEY" not in os.environ
