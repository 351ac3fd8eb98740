"""PEFT makes of an exported adapter the model that the merged export is."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
from packaging.version import Version

from tests.support.reference import reference_python, run_reference
from tests.support.runs import read_lines, tunixctl, write_run_file
from tests.support.tiny import write_tokenizer
from tunix_common.config.lora import LoraConfig
from tunix_common.models.config import read_model_config
from tunix_trainer.checkpoints import Checkpoints
from tunix_trainer.export import export, export_adapter
from tunix_trainer.learning.learner import State
from tunix_trainer.learning.lora import adapted_decoder, trained_shapes

pytestmark = pytest.mark.slow
PEFT_SIDE = Path(__file__).with_name("peft_side.py")


def check_exports(base, folder):
    answer = folder / "logits.npz"
    run_reference(PEFT_SIDE, "write_logits", answer, base, folder / "merged", folder / "adapter")
    with np.load(answer) as logits:
        np.testing.assert_allclose(logits["adapter"], logits["merged"], rtol=0, atol=1e-4)
        assert np.abs(logits["merged"] - logits["base"]).max() > 0.01


def test_a_resumed_run_exports_both(tiny_model, tmp_path):
    reference_python()
    train = {"lora": {"rank": 4, "alpha": 12}, "kl": 0.01, "steps": 2}
    run_file = write_run_file(tmp_path, tiny_model, train=train, pipeline={"max_staleness": 0})
    tunixctl("train", run_file)
    tunixctl("train", run_file, "train.steps=4")
    metrics = read_lines(tmp_path / "run/metrics.jsonl")
    assert max(line["logprob_gap"] for line in metrics) < 1e-4
    assert [line["kl"] > 1e-6 for line in metrics] == [False, True, True, True]

    tunixctl("export", tmp_path / "run", tmp_path / "merged")
    tunixctl("export", tmp_path / "run", tmp_path / "adapter", "--adapter")
    check_exports(tiny_model, tmp_path)


def test_an_adapter_fits_a_gemma_that_also_sees(tmp_path):
    base, lora = tmp_path / "base", LoraConfig(rank=2, alpha=1)
    run_reference(PEFT_SIDE, "write_gemma_with_vision", base)
    write_tokenizer(base)
    check_a_random_adapter(base, lora, tmp_path)


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("qwen3_5", LoraConfig().targets),
        ("qwen3_5", ["k_proj", "v_proj"]),
        ("qwen3_moe", ["q_proj", "o_proj"]),
        ("qwen3_moe", LoraConfig().targets),
        ("qwen3_5_moe", LoraConfig().targets),
        ("qwen3_5_moe", ["up_proj"]),
    ],
)
def test_an_adapter_fits_fused_projections_and_experts(tmp_path, family, targets):
    ask = "from importlib.metadata import version; print(version('peft'))"
    version = Version(subprocess.check_output([reference_python(), "-c", ask], text=True))
    if "moe" in family and "up_proj" in targets and version < Version("0.19"):
        pytest.skip("PEFT has taken the experts' factors in this layout since 0.19")
    base = tmp_path / family / "base"
    run_reference(PEFT_SIDE.with_name("write_qwen.py"), base)
    write_tokenizer(base)
    check_a_random_adapter(base, LoraConfig(rank=2, alpha=1, targets=targets), tmp_path, 0.05)


def check_a_random_adapter(base, lora, tmp_path, scale=0.2):
    saved = str(tmp_path / "saved")
    random = np.random.default_rng(0)
    params = {
        name: random.normal(0, scale, shape.shape).astype(np.float32)
        for name, shape in trained_shapes(adapted_decoder(read_model_config(base), lora)).items()
    }
    checkpoints = Checkpoints(str(tmp_path), "saved")
    checkpoints.begin_save(1, State(params, params))
    checkpoints.wait()

    export(str(base), saved, 1, tmp_path / "merged", lora)
    export_adapter(str(base), saved, 1, tmp_path / "adapter", lora)
    check_exports(base, tmp_path)
