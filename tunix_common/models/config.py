"""Reads a Hugging Face `config.json`, and refuses by name whatever the decoder would get wrong.

Every family is a configuration of one decoder. A key that is left out means what it means to
transformers.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tunix_common.config import RunConfig
from tunix_common.errors import InputError
from tunix_common.models.hub import model_folder, read_config
from tunix_common.models.rotary import Rotary, read_rotary

Keys = dict[str, Any]


@dataclass(frozen=True)
class Window:
    """Sliding-window attention: its size, and the layers that use it."""

    size: int
    """A token sees this many positions, its own included."""
    layers: frozenset[int]
    rotary: Rotary
    """The rotary embedding of those layers, which may differ from that of the others."""


@dataclass(frozen=True)
class ModelConfig:
    """A model's architecture, in terms that cover every supported family.

    `read_model_config` builds it from `config.json`. The decoder reads only this, and never asks
    which family a model is from. `width` is Hugging Face's `hidden_size`, and `mlp_width` its
    `intermediate_size`.
    """

    vocabulary: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    norm_epsilon: float
    tied_head: bool
    rotary: Rotary
    query_scale: float
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool = False
    qk_norm: bool = False
    window: Window | None = None
    gelu: bool = False
    """The MLP's activation, in place of SiLU."""
    embedding_scale: float = 1
    norm_offset: float = 0
    """Is added to every norm's weight."""
    output_norms: bool = False
    """Whether attention and the MLP have a norm after them too."""
    attention_cap: float | None = None
    logit_cap: float | None = None

    def is_windowed(self, layer: int) -> bool:
        return self.window is not None and layer in self.window.layers


def read_model_config(folder: Path) -> ModelConfig:
    keys, path = read_config(folder), folder / "config.json"
    try:
        if keys["model_type"] not in _FAMILIES:
            raise ValueError(
                f"model_type `{keys['model_type']}` is not supported, only {', '.join(_FAMILIES)}"
            )
        return _FAMILIES[keys["model_type"]](keys)
    except KeyError as error:
        raise InputError(f"{path} lacks the key {error}.") from error
    except ValueError as error:
        raise InputError(f"{path}: {error}.") from error
    except TypeError as error:
        raise InputError(f"{path} has a value of the wrong type: {error}.") from error


def _llama(keys: Keys) -> ModelConfig:
    _require(keys, hidden_act="silu")
    return replace(_common(keys), mlp_bias=keys.get("mlp_bias", False))


def _qwen2(keys: Keys) -> ModelConfig:
    return replace(_qwen(keys), qkv_bias=True, output_bias=False)


def _qwen3(keys: Keys) -> ModelConfig:
    return replace(_qwen({"head_dim": 128} | keys), qk_norm=True)


def _qwen(keys: Keys) -> ModelConfig:
    keys = {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28} | keys
    _require(keys, hidden_act="silu")
    model = _common(keys)
    if not keys.get("use_sliding_window"):
        return model
    return _windowed(model, keys, lambda layer: layer >= keys["max_window_layers"], model.rotary)


def _gemma2(keys: Keys) -> ModelConfig:
    keys = _GEMMA | {"attn_logit_softcapping": 50, "final_logit_softcapping": 30} | keys
    model = replace(_gemma(keys), attention_cap=keys["attn_logit_softcapping"])
    return _windowed(model, keys, lambda layer: layer % 2 == 0, model.rotary)


def _gemma3(keys: Keys) -> ModelConfig:
    keys = _GEMMA | {"rope_theta": 1e6, "rope_local_base_freq": 1e4} | keys
    # transformers accepts this key and does not apply it, so no behaviour would be the right one.
    _require(keys, attn_logit_softcapping=None)
    rope = keys.get("rope_parameters") or {}
    model = replace(_gemma(keys | {"rope_parameters": rope.get("full_attention")}), qk_norm=True)
    local = {"rope_theta": keys["rope_local_base_freq"], "rope_scaling": None}
    local["rope_parameters"] = rope.get("sliding_attention")
    rotary, period = (
        read_rotary(keys | local, model.head_size),
        keys.get("sliding_window_pattern", 6),
    )
    return _windowed(model, keys, lambda layer: (layer + 1) % period != 0, rotary)


def _gemma(keys: Keys) -> ModelConfig:
    _require(keys, hidden_activation="gelu_pytorch_tanh", use_bidirectional_attention=False)
    return replace(
        _common(keys),
        query_scale=keys["query_pre_attn_scalar"] ** -0.5,
        gelu=True,
        embedding_scale=keys["hidden_size"] ** 0.5,
        norm_offset=1,
        output_norms=True,
        logit_cap=keys.get("final_logit_softcapping"),
    )


_GEMMA: Keys = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_FAMILIES = {
    "llama": _llama,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "gemma2": _gemma2,
    "gemma3_text": _gemma3,
}


def _common(keys: Keys) -> ModelConfig:
    _require(keys, quantization_config=None, attention_dropout=0)
    heads = _size(keys, "num_attention_heads")
    kv_heads = _size(keys, "num_key_value_heads", heads)
    if heads % kv_heads:
        raise ValueError(
            f"num_key_value_heads ({kv_heads}) does not divide num_attention_heads ({heads})"
        )
    head_size = _size(keys, "head_dim", _size(keys, "hidden_size") // heads)
    return ModelConfig(
        vocabulary=_size(keys, "vocab_size"),
        width=_size(keys, "hidden_size"),
        mlp_width=_size(keys, "intermediate_size"),
        layers=_size(keys, "num_hidden_layers"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        norm_epsilon=keys.get("rms_norm_eps", 1e-6),
        tied_head=keys.get("tie_word_embeddings", False),
        rotary=read_rotary(keys, head_size),
        query_scale=head_size**-0.5,
        qkv_bias=keys.get("attention_bias", False),
        output_bias=keys.get("attention_bias", False),
    )


def _windowed(
    model: ModelConfig, keys: Keys, by_default: Callable[[int], bool], rotary: Rotary
) -> ModelConfig:
    """Gives a window to the layers that `layer_types` names, or else to the family's usual ones."""
    layers = frozenset(filter(by_default, range(model.layers)))
    if kinds := keys.get("layer_types"):
        if unknown := set(kinds) - {"full_attention", "sliding_attention"}:
            raise ValueError(f"layer_types `{min(unknown)}` is not supported")
        if len(kinds) != model.layers:
            raise ValueError(f"layer_types lists {len(kinds)} layers, not {model.layers}")
        layers = frozenset(i for i, kind in enumerate(kinds) if kind == "sliding_attention")
    if not layers or keys["sliding_window"] is None:
        return model
    return replace(model, window=Window(_size(keys, "sliding_window"), layers, rotary))


def _size(keys: Keys, key: str, default: int | None = None) -> int:
    size = keys[key] if default is None else keys.get(key) or default
    if not isinstance(size, int) or size < 1:
        raise ValueError(f"{key} must be a positive whole number, not `{size}`")
    return size


def _require(keys: Keys, **supported: object) -> None:
    """Raises ValueError if a key is set to anything but its one supported value."""
    for key, value in supported.items():
        if keys.get(key) not in (None, value):
            raise ValueError(f"{key} `{keys[key]}` is not supported")


def check_context(config: RunConfig) -> None:
    """Refuses episodes that are longer than the model's context, past which it writes nonsense."""
    longest = config.rollout.max_episode_tokens
    context = context_length(read_config(model_folder(config.model)))
    if context is not None and longest > context:
        raise InputError(
            f"rollout.max_episode_tokens: {longest} is more than the model's context of {context} "
            "tokens. Lower it, or stretch the context with `rope_scaling` in the model's config.json."
        )


def context_length(keys: dict[str, Any]) -> int | None:
    """The positions that a `config.json` allows for, or None if it does not say."""
    stated = keys.get("max_position_embeddings")
    if not isinstance(stated, int):
        return None
    rope = keys.get("rope_scaling") or keys.get("rope_parameters") or {}
    # Llama 3 and Gemma 3 state the stretched length. Others may state the one before stretching.
    kind = rope.get("rope_type", rope.get("type"))
    if kind not in ("linear", "yarn") or keys.get("model_type") == "gemma3_text":
        return stated
    original = rope.get("original_max_position_embeddings") or stated
    return max(stated, int(original * rope.get("factor", 1)))
