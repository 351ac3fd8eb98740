"""The part of `test_lora_exports.py` that runs in the Python that has torch."""

import sys

import numpy as np
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, Gemma3Config, Gemma3ForConditionalGeneration

from tests.support.reference import IN_FLOAT64, exact_logits


def write_gemma_with_vision(folder):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2}
    config = Gemma3Config(
        text_config=sizes | {"vocab_size": 11, "head_dim": 8, "num_key_value_heads": 1},
        vision_config=sizes | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
    )
    torch.manual_seed(0)
    Gemma3ForConditionalGeneration(config).save_pretrained(folder)


def write_logits(answer, base, merged, adapter):
    models = {
        "base": AutoModelForCausalLM.from_pretrained(base, **IN_FLOAT64),
        "merged": AutoModelForCausalLM.from_pretrained(merged, **IN_FLOAT64),
        "adapter": AutoPeftModelForCausalLM.from_pretrained(adapter, **IN_FLOAT64),
    }
    tokens = torch.randint(11, (64,), generator=torch.Generator().manual_seed(0)).tolist()
    np.savez(answer, **{name: exact_logits(model, tokens) for name, model in models.items()})


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
