"""The decoder gives transformers' logits, and so does a model that it exports."""

import jax
import numpy as np
import pytest

from tests.support.reference import reference_logits, reference_python
from tests.support.runs import tunixctl, write_run_file
from tests.support.tiny import write_model
from tunix_common.models.config import read_model_config
from tunix_common.models.decoder import Decoder, bind, shapes_of
from tunix_common.models.hub import model_folder
from tunix_common.models.tensors import StoredTensors, stack_param
from tunix_trainer.attention.backends import plain_attention

TOKENS = np.random.default_rng(0).integers(0, 11, 96)
STRETCHED = {"factor": 4.0, "original_max_position_embeddings": 32}
VARIANTS = {
    "grouped heads": {},
    "one head for each query": {"num_key_value_heads": 4},
    "one shared head": {"num_key_value_heads": 1},
    "own head size": {"head_dim": 24},
    "tied head": {"tie_word_embeddings": True},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "theta and epsilon": {"rope_theta": 500.0, "rms_norm_eps": 1e-2},
    "rope parameters": {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
    "linear": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "llama3": {
        "rope_theta": 500.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            **STRETCHED,
        },
    },
    "yarn": {"max_position_embeddings": 128, "rope_scaling": {"rope_type": "yarn", **STRETCHED}},
}


def our_logits(folder, tokens):
    config = read_model_config(folder)
    tensors, decoder = StoredTensors(folder, config), Decoder(config)
    params = {
        name: stack_param(name, tensors, config).astype(np.float32) for name in shapes_of(decoder)
    }

    @jax.jit
    def forward(params):
        model = bind(decoder, params)
        positions = np.arange(len(tokens))[None]
        attend = plain_attention(np.full_like(positions, len(tokens)), positions, None)
        return model.logits(model(tokens[None], positions, attend))[0]

    return np.asarray(forward(params))


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    reference_python()
    root = tmp_path_factory.mktemp("llama")
    folders = {
        name: write_model(root / str(number), scale=0.2, **keys)
        for number, (name, keys) in enumerate(VARIANTS.items())
    }
    tunixctl("train", write_run_file(root, folders["tied head"]))
    tunixctl("export", root / "run", root / "exported")
    folders["exported"] = root / "exported"
    expected = reference_logits({name: (folder, [TOKENS]) for name, folder in folders.items()})
    return {name: (folder, expected[name][0]) for name, folder in folders.items()}


@pytest.mark.parametrize("name", [*VARIANTS, "exported"])
def test_logits_match_transformers(cases, name):
    folder, expected = cases[name]
    np.testing.assert_allclose(our_logits(folder, TOKENS), expected, rtol=0, atol=1e-3)


def test_the_export_holds_trained_weights(cases):
    assert np.abs(cases["exported"][1] - cases["tied head"][1]).max() > 0.01


@pytest.mark.slow
def test_smollm2_matches_transformers():
    reference_python()
    folder = model_folder("HuggingFaceTB/SmolLM2-135M-Instruct", weights=True)
    tokens = np.random.default_rng(0).integers(0, 49152, 128)
    (expected,) = reference_logits({"smollm2": (folder, [tokens])})["smollm2"]
    difference = np.abs(our_logits(folder, tokens) - expected).max()
    print(f"largest difference: {difference:.1e}")
    assert difference < 1e-3
