"""Run by REFERENCE_PYTHON: saves random Qwen models, in the form in which transformers writes them.

Each argument is a folder, whose parent is named after the family.
"""

import sys
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

TEXT = {"vocab_size": 11, "hidden_size": 32, "num_hidden_layers": 4, "initializer_range": 0.2}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
LINEAR |= {"linear_key_head_dim": 16, "linear_value_head_dim": 8}
LINEAR["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2}
VISION |= {"out_hidden_size": 32, "num_position_embeddings": 4}
OWN = {
    "qwen3_5": {"intermediate_size": 48},
    "qwen3_5_moe": EXPERTS | {"shared_expert_intermediate_size": 40},
}

for folder in map(Path, sys.argv[1:]):
    torch.manual_seed(0)
    if (family := folder.parent.name) == "qwen3_moe":
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **TEXT, **EXPERTS))
    else:
        text = TEXT | LINEAR | OWN[family]
        config = AutoConfig.for_model(family, text_config=text, vision_config=VISION)
        model = AutoModelForImageTextToText.from_config(config)
    model.save_pretrained(folder, max_shard_size="50KB")
