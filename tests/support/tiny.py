"""Writes a tiny model with random weights, as a Hugging Face folder."""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CONTROLS = ["<s>", "<|system|>", "<|user|>", "<|assistant|>", "<|tool|>", "<|end|>"]
END = CONTROLS.index("<|end|>")
TEMPLATE = (
    "{{ bos_token }}"
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def write_tokenizer(folder, *, all_bytes=False, template=TEMPLATE):
    """The vocabulary is the controls, `?`, `a`, `b`, `c` and `ab`; any other text becomes `?`.

    With `all_bytes` it can spell any text, but a random model rarely says anything right.
    """
    letters = sorted(pre_tokenizers.ByteLevel.alphabet()) if all_bytes else list("?abc")
    vocabulary = {token: index for index, token in enumerate([*CONTROLS, *letters, "ab"])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("a", "b")], unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROLS)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "<|end|>",
        "pad_token": "<|end|>",
        "chat_template": template,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return len(vocabulary)


def _mean(name, model):
    """Norms start near 1. Linear attention forgets slowly, so that a wrong state shows far on."""
    if name.endswith("A_log"):
        return np.linspace(-5, 0, model.linear.value_heads)
    if "conv1d" in name:
        return np.eye(model.linear.taps)[-1]
    is_offset = model.attention_gate and "linear_attn" not in name
    return "norm" in name and not is_offset


def write_model(folder, *, seed=0, scale=0.05, all_bytes=False, template=TEMPLATE, **keys):
    """`keys` go into config.json."""
    from tunix_common.models.config import read_model_config
    from tunix_common.models.tensors import as_published, tensor_shapes

    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": write_tokenizer(folder, all_bytes=all_bytes, template=template),
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 4096,
        "bos_token_id": 0,
        "eos_token_id": END,
    }
    (folder / "config.json").write_text(json.dumps(config | keys))
    model, random = read_model_config(folder), np.random.default_rng(seed)
    tensors = {
        name: (random.normal(0, scale, shape) + _mean(name, model)).astype(np.float32)
        for name, shape in tensor_shapes(model).items()
    }
    save_file(
        {name: np.ascontiguousarray(t, np.float32) for name, t in as_published(tensors, model)},
        folder / "model.safetensors",
        metadata={"format": "pt"},
    )
    return folder
