"""What `tunixctl plan` decides without the TPU compiler. The rest is in tests/tpu."""

import pytest

from tests.support.runs import make_config
from tests.support.sizes import write_config
from tunix_common.errors import InputError
from tunix_common.models.config import read_model_config
from tunix_common.models.mesh import MeshShape
from tunix_common.models.slices import find_slice
from tunix_trainer.planning.checks import check_slices
from tunix_trainer.planning.device_memory import MemoryPlan, advise


@pytest.mark.parametrize(
    ("name", "topology"),
    [("v5e-8", "2x4"), ("v6e-16", "4x4"), ("v5p-8", "2x2x1"), ("tpu7x-128", "4x4x4")],
)
def test_a_slices_name_counts_chips_or_cores(name, topology):
    assert find_slice(name).topology == topology


@pytest.mark.parametrize(("name", "cure"), [("v6e-12", "v6e-8, v6e-16"), ("h100", "v5e, v6e")])
def test_an_unknown_slice_is_refused_with_the_choices(name, cure):
    with pytest.raises(InputError, match=cure):
        find_slice(name)


@pytest.mark.parametrize(
    ("held", "working", "said", "not_said"),
    [
        # 80 / 4 + 10 is the first to fit in 31.25.
        (80, 10, ["train.lora", "for v6e-64,"], "tensor"),
        (4, 40, ["train.mesh.tensor=2", "train.mesh.context=2", "max_episode_tokens"], "for v6e-"),
    ],
)
def test_the_advice_goes_for_what_takes_the_memory(tmp_path, held, working, said, not_said):
    model = write_config(tmp_path / "model", "Qwen3-8B")
    mesh = MeshShape(1, 16, 1)
    plan = MemoryPlan(
        find_slice("v6e-16"), mesh, "bfloat16", 1, 16, 8192, {"weights": held}, working
    )
    advice = " ".join(advise(plan, make_config(tmp_path, model), read_model_config(model)))
    assert not plan.fits
    assert all(words in advice for words in said)
    assert not_said not in advice


@pytest.mark.parametrize(
    ("keys", "topology", "refusal"),
    [
        ({"rollout": {"max_episode_tokens": 65536}}, "2x2", "the model's context"),
        ({"train": {"mesh": {"tensor": 3}}}, "2x2", "train.mesh.tensor"),
        ({"sampler": {"tensor_parallel": 3}}, "2x2", "num_key_value_heads"),
        ({"sampler": {"engine": "vllm", "tensor_parallel": 3}}, "2x2", "attention heads"),
        ({"sampler": {"engine": "vllm", "tensor_parallel": 8}}, "2x2", "at most the 4 devices"),
        ({}, "1x1", "needs 30.5 GiB for weights"),
        ({"sampler": {"engine": "vllm"}, "precision": "float32"}, "1x1", "needs 30.5 GiB"),
    ],
)
def test_a_run_that_could_not_start_on_its_slices_is_refused(tmp_path, keys, topology, refusal):
    model = write_config(tmp_path / "model", "Qwen3-8B", max_position_embeddings=40960)
    deploy = {"sampler": {"tpu": "v5e", "topology": topology}}
    config = make_config(tmp_path, model, deploy=deploy, **keys)
    with pytest.raises(InputError, match=refusal):
        check_slices(config, read_model_config(model), find_slice("v6e-16"))


def test_libtpu_flags_are_refused_before_pathways_is_deployed(tmp_path, tiny_model):
    keys = {"deploy": {"trainer": {"pathways": True}}, "train": {"libtpu_flags": ["--a=1"]}}
    with pytest.raises(InputError, match="under Pathways"):
        make_config(tmp_path, tiny_model, **keys)
