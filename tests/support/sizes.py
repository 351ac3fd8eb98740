"""The sizes of some published models, as the `config.json` that `tunixctl plan` needs."""

import json


def _qwen3(width, mlp_width, layers, heads, tied=False):
    return {
        "model_type": "qwen3",
        "vocab_size": 151_936,
        "hidden_size": width,
        "intermediate_size": mlp_width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rope_theta": 1e6,
        "tie_word_embeddings": tied,
    }


SIZES = {
    "Qwen3-1.7B": _qwen3(2048, 6144, 28, 16, tied=True),
    "Qwen3-8B": _qwen3(4096, 12_288, 36, 32),
    "Qwen3-32B": _qwen3(5120, 25_600, 64, 64),
    "Qwen3-30B-A3B": _qwen3(2048, 6144, 48, 32)
    | {
        "model_type": "qwen3_moe",
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
    "Qwen3.5-35B-A3B": {
        "model_type": "qwen3_5_moe_text",
        "vocab_size": 248_320,
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "full_attention_interval": 4,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25},
    },
    "Gemma-2-2B": {
        "model_type": "gemma2",
        "vocab_size": 256_000,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
    },
}


def write_config(folder, name, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(SIZES[name] | changes))
    return folder
