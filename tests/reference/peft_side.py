"""The part of `test_lora_exports.py` that runs in the Python that has torch."""

import sys

import numpy as np
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, Gemma3Config, Gemma3ForConditionalGeneration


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
    # A random Gated DeltaNet magnifies float32's rounding wherever it norms a small output.
    exact = {"dtype": torch.float64, "experts_implementation": "eager"}
    models = {
        "base": AutoModelForCausalLM.from_pretrained(base, **exact),
        "merged": AutoModelForCausalLM.from_pretrained(merged, **exact),
        "adapter": AutoPeftModelForCausalLM.from_pretrained(adapter, **exact),
    }
    tokens = torch.randint(11, (1, 64), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        np.savez(answer, **{name: m(input_ids=tokens).logits.numpy() for name, m in models.items()})


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
