"""What a family's `config.json` means when keys are left out, and what is refused in one."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.support.families import write_family
from tests.support.sizes import write_config
from tunix_common.errors import InputError
from tunix_common.models.config import read_model_config
from tunix_common.models.parameters import active_weights, parameters
from tunix_common.models.tensors import StoredTensors, stack_param


def test_gemma_3_is_read_from_beside_its_vision_model(tmp_path):
    text = {"hidden_size": 2560, "intermediate_size": 10_240, "num_hidden_layers": 34}
    keys = {"model_type": "gemma3", "text_config": text | {"sliding_window": 1024}}
    (tmp_path / "config.json").write_text(json.dumps(keys))
    model = read_model_config(tmp_path)
    assert (model.vocabulary, model.heads, model.kv_heads, model.head_size) == (262_208, 8, 4, 256)
    assert [n for n in range(34) if not model.is_windowed(n)] == [5, 11, 17, 23, 29]


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "qwen3_next"}, "`qwen3_next` is not supported, only llama, qwen2, qwen3"),
        ({"hidden_activation": "relu"}, "hidden_activation `relu`"),
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"layer_types": ["linear_attention"] * 26}, "layer_types `linear_attention`"),
        ({"layer_types": ["full_attention"]}, "layer_types lists 1 layers, not 26"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ({"num_key_value_heads": 3}, "does not divide num_attention_heads"),
        ({"num_hidden_layers": 0}, "num_hidden_layers must be a positive whole number"),
        ({"query_pre_attn_scalar": "256"}, "wrong type"),
    ],
)
def test_what_the_decoder_would_get_wrong_is_refused(tmp_path, changes, named):
    with pytest.raises(InputError, match=named):
        read_model_config(write_config(tmp_path, "Gemma-2-2B", **changes))


@pytest.mark.parametrize(
    ("model", "changes", "named"),
    [
        ("Qwen3-30B-A3B", {"num_experts_per_tok": 129}, "is more than num_experts"),
        ("Qwen3-30B-A3B", {"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ("Qwen3-30B-A3B", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("Qwen3.5-35B-A3B", {"attn_output_gate": False}, "attn_output_gate `False`"),
        ("Qwen3.5-35B-A3B", {"output_gate_type": "sigmoid"}, "output_gate_type `sigmoid`"),
        ("Qwen3.5-35B-A3B", {"norm_topk_prob": False}, "norm_topk_prob `False`"),
        ("Qwen3.5-35B-A3B", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("Qwen3.5-35B-A3B", {"layer_types": ["sliding_attention"] * 40}, "`sliding_attention`"),
        ("Qwen3.5-35B-A3B", {"linear_num_key_heads": 5}, "divide linear_num_value_heads"),
    ],
)
def test_a_variant_of_qwen_that_we_cannot_honour_is_refused(tmp_path, model, changes, named):
    with pytest.raises(InputError, match=named):
        read_model_config(write_config(tmp_path, model, **changes))


def test_the_table_counts_the_weights_that_qwen_states(tmp_path):
    model = read_model_config(write_config(tmp_path, "Qwen3-30B-A3B"))
    assert round(sum(p.size for p in parameters(model).values()) / 1e9, 1) == 30.5
    # Qwen counts the embedding as active.
    assert round((active_weights(model) + model.vocabulary * model.width) / 1e9, 2) == 3.35


def test_parameters_keep_the_names_and_shapes_that_released_checkpoints_have(tmp_path):
    model = read_model_config(write_config(tmp_path, "Qwen3-8B"))
    assert {name: parameter.shape for name, parameter in parameters(model).items()} == {
        "embed_tokens.weight": (151_936, 4096),
        "layers.input_layernorm.weight": (36, 4096),
        "layers.mlp.down_proj.weight": (36, 12_288, 4096),
        "layers.mlp.gate_proj.weight": (36, 4096, 12_288),
        "layers.mlp.up_proj.weight": (36, 4096, 12_288),
        "layers.post_attention_layernorm.weight": (36, 4096),
        "layers.self_attn.k_norm.weight": (36, 128),
        "layers.self_attn.k_proj.weight": (36, 4096, 1024),
        "layers.self_attn.o_proj.weight": (36, 4096, 4096),
        "layers.self_attn.q_norm.weight": (36, 128),
        "layers.self_attn.q_proj.weight": (36, 4096, 4096),
        "layers.self_attn.v_proj.weight": (36, 4096, 1024),
        "lm_head.weight": (151_936, 4096),
        "norm.weight": (4096,),
    }


def test_qwen3_5_is_read_from_beside_its_vision_and_draft_models(tmp_path):
    alone, nested = (write_family(tmp_path / name, "qwen3_5_moe") for name in ("alone", "nested"))
    text = json.loads((alone / "config.json").read_text())
    keys = {"model_type": "qwen3_5_moe", "text_config": text, "vision_config": {}}
    (nested / "config.json").write_text(json.dumps(keys))
    tensors = {
        name.replace("model.", "model.language_model."): tensor
        for name, tensor in load_file(alone / "model.safetensors").items()
    }
    others = dict.fromkeys(["model.visual.pos_embed.weight", "mtp.fc.weight"], np.ones(3))
    save_file(tensors | others, nested / "model.safetensors")
    model = read_model_config(nested)
    assert model == read_model_config(alone)
    np.testing.assert_equal(dict(StoredTensors(nested, model)), dict(StoredTensors(alone, model)))


@pytest.mark.parametrize("family", ["qwen3_moe with dense layers", "qwen3_5_moe"])
def test_a_shard_is_read_out_of_fused_tensors_and_single_experts(tmp_path, family):
    model = read_model_config(write_family(tmp_path, family))
    stored = StoredTensors(tmp_path, model)
    for name, parameter in parameters(model).items():
        box = tuple(slice(size // 2, None) for size in parameter.shape)
        np.testing.assert_equal(stored.shard(name, box), stack_param(name, stored, model)[box])


def test_a_missing_expert_is_named(tmp_path):
    file, missing = tmp_path / "model.safetensors", "model.layers.1.mlp.experts.7.up_proj.weight"
    model = read_model_config(write_family(tmp_path, "qwen3_moe"))
    save_file({name: t for name, t in load_file(file).items() if name != missing}, file)
    with pytest.raises(InputError, match=f"{missing} is missing"):
        StoredTensors(tmp_path, model)
