"""Small configurations of each family, as keys for `write_model`, that use what is special in it."""

import json

import jax
import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support.tiny import write_model
from tunix_common.models.config import read_model_config
from tunix_common.models.decoder import Decoder, Operators, bind, shapes_of
from tunix_common.models.tensors import StoredTensors, stack_param
from tunix_common.prefix_tree import build_tree
from tunix_trainer.attention.backends import plain_attention

_FOUR = {"num_hidden_layers": 4, "sliding_window": 5}
_GEMMA = _FOUR | {"head_dim": 24, "query_pre_attn_scalar": 10, "pad_token_id": None}
_GEMMA3 = _GEMMA | {"model_type": "gemma3_text"}
_LINEAR = {"rope_type": "linear", "factor": 8.0}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_QWEN3_MOE = _EXPERTS | {"model_type": "qwen3_moe", "head_dim": 24}
_MROPE = {"rope_theta": 500.0, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
_QWEN3_5 = {
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 12,
    "rope_parameters": _MROPE | {"rope_type": "default", "partial_rotary_factor": 0.25},
}

FAMILIES = {
    "llama": {
        "attention_bias": True,
        "mlp_bias": True,
        "rope_theta": 500.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 4.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 32,
        },
    },
    # As Qwen 2.5 ships: it names a window, and does not use it.
    "qwen2": {"model_type": "qwen2", "tie_word_embeddings": True, "max_window_layers": 1} | _FOUR,
    "qwen2 with windows": {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "max_window_layers": 2,
    }
    | _FOUR,
    "qwen3": {"model_type": "qwen3", "head_dim": 24, "rope_theta": 1e6},
    "qwen3_moe": _QWEN3_MOE | {"norm_topk_prob": True},
    "qwen3_moe with dense layers": _QWEN3_MOE
    | {
        "num_hidden_layers": 4,
        "mlp_only_layers": [1],
        "use_sliding_window": True,
        "sliding_window": 5,
    },
    # Two periods, of two linear layers and one with attention.
    "qwen3_5": _QWEN3_5
    | {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 6,
        "full_attention_interval": 3,
        "tie_word_embeddings": True,
    },
    "qwen3_5_moe": _QWEN3_5
    | _EXPERTS
    | {
        "model_type": "qwen3_5_moe_text",
        "num_hidden_layers": 4,
        "layer_types": ["linear_attention", "full_attention"] * 2,
        "shared_expert_intermediate_size": 40,
        "rope_parameters": _MROPE
        | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024},
    },
    "gemma2": _GEMMA
    | {"model_type": "gemma2", "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3": _GEMMA3
    | {"sliding_window_pattern": 3, "rope_local_base_freq": 100.0, "rope_scaling": _LINEAR},
    "gemma3 with layer types": _GEMMA3
    | {
        "layer_types": ["full_attention", "sliding_attention"] * 2,
        "final_logit_softcapping": 3.0,
        "rope_parameters": {
            "full_attention": _LINEAR | {"rope_theta": 500.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        },
    },
}

TRUNK, *BRANCHES = np.random.default_rng(0).integers(0, 11, (4, 32), np.int32)
# Each branch starts far along the row, and within a window of its parent.
SEQUENCES = [TRUNK, *map(np.append, [TRUNK[:30], TRUNK[:7], TRUNK[:0]], BRANCHES)]
_LONG = np.random.default_rng(1).integers(0, 11, 150, np.int32)
# For linear attention, whose chunks are 64 tokens. In a row, these start in the middle of chunks, and
# branch off in the same chunk, in the one before, and in earlier ones.
_FORKS = [(147, 9), (100, 20), (98, 2), (63, 30), (5, 3)]
_ACROSS_CHUNKS = [
    _LONG,
    *(np.append(_LONG[:at], [(_LONG[at] + 1) % 11, *_LONG[:n]]) for at, n in _FORKS),
]


def sequences_for(name):
    if not name.startswith("qwen3_5"):
        return SEQUENCES
    return [TRUNK, *(sequence.astype(np.int32) for sequence in _ACROSS_CHUNKS)]


def write_family(folder, name):
    return write_model(folder, scale=0.2, **FAMILIES[name])


def nest_as_published(folder):
    """Rewrites a Qwen3.5 text model as it is published: beside a vision model and a draft model."""
    text = json.loads((folder / "config.json").read_text())
    (alone,) = text.pop("architectures")
    keys = {
        "architectures": [alone.replace("CausalLM", "ConditionalGeneration")],
        "model_type": text["model_type"].removesuffix("_text"),
        "tie_word_embeddings": text.get("tie_word_embeddings", False),
        "text_config": text,
        "vision_config": {},
    }
    (folder / "config.json").write_text(json.dumps(keys))
    tensors = {
        name.replace("model.", "model.language_model."): tensor
        for name, tensor in load_file(folder / "model.safetensors").items()
    }
    others = dict.fromkeys(["model.visual.pos_embed.weight", "mtp.fc.weight"], np.ones(3))
    save_file(tensors | others, folder / "model.safetensors")
    return folder


def tree_logits(folder, sequences=SEQUENCES):
    """Our logits for each sequence, computed in one row as the trainer packs them."""
    return _in_one_row(folder, sequences)[0]


def tree_routes(folder, sequences):
    """Likewise, the experts that the routers choose."""
    return _in_one_row(folder, sequences)[1]


def _in_one_row(folder, sequences):
    config, tree = read_model_config(folder), build_tree(sequences)
    tensors, decoder = StoredTensors(folder, config), Decoder(config)

    @jax.jit
    def forward(params):
        model, positions = bind(decoder, params), tree.positions[None]
        attend = plain_attention(tree.subtree_end[None], positions, config.attention_cap)
        hidden, routes = model.forward(tree.values[None], positions, Operators(attend))
        return model.logits(hidden), routes

    found = forward({name: stack_param(name, tensors, config) for name in shapes_of(decoder)})
    return jax.tree.map(lambda row: [np.asarray(row)[0, path] for path in tree.paths], found)
