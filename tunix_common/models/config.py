"""Reads a Hugging Face `config.json`, and refuses by name whatever the decoder would get wrong.

Every family is a configuration of one decoder. A key that is left out means what it means to
transformers.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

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
class LinearAttention:
    """Gated DeltaNet: its sizes, and the layers that have it in place of attention."""

    layers: frozenset[int]
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int
    """The convolution reads this many tokens, the token itself included."""

    @property
    def group(self) -> int:
        """How many value heads share a key head."""
        return self.value_heads // self.key_heads

    @property
    def channels(self) -> int:
        """What is convolved for each key head: its query, its key, and its group's values."""
        return 2 * self.key_size + self.group * self.value_size


@dataclass(frozen=True)
class Experts:
    """A mixture of experts: its sizes, and the layers that have it in place of a dense MLP."""

    layers: frozenset[int]
    count: int
    per_token: int
    width: int
    """The units of each expert."""
    normalized: bool
    """Whether the weights of a token's experts are scaled to add up to 1."""
    shared_width: int = 0
    """The units of an expert that every token passes through, if there is one."""
    fused_in_files: bool = False
    """Whether the family is published with two tensors for a layer, not three for each expert."""


class LayerKind(NamedTuple):
    """Layers of one kind have the same parameters, and are one compiled program."""

    linear: bool
    """Its mixer is linear attention."""
    routed: bool
    """Its feed-forward block is a mixture of experts."""


@dataclass(frozen=True)
class ModelConfig:
    """A model's architecture, in terms that cover every supported family.

    `read_model_config` builds it from `config.json`. The decoder reads only this, and never asks
    which family a model is from. `width` is Hugging Face's `hidden_size`, and `mlp_width` its
    `intermediate_size`, or 0 if every layer has experts.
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
    attention_gate: bool = False
    """Whether `q_proj` also gives each head a sigmoid gate for its output."""
    linear: LinearAttention | None = None
    experts: Experts | None = None

    def kind(self, layer: int) -> LayerKind:
        return LayerKind(
            linear=self.linear is not None and layer in self.linear.layers,
            routed=self.experts is not None and layer in self.experts.layers,
        )

    @property
    def stacks(self) -> dict[LayerKind, tuple[int, ...]]:
        """The layers of each kind."""
        kinds = [self.kind(layer) for layer in range(self.layers)]
        return {
            kind: tuple(layer for layer, own in enumerate(kinds) if own == kind)
            for kind in dict.fromkeys(kinds)
        }

    @property
    def routed_layers(self) -> list[int]:
        """The layers with experts, in the order in which routes list them."""
        return sorted(self.experts.layers) if self.experts else []

    @property
    def attention_layers(self) -> list[int]:
        """The layers that leave keys and values in a sampler's cache."""
        return [layer for layer in range(self.layers) if not self.kind(layer).linear]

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


def _qwen3_moe(keys: Keys) -> ModelConfig:
    keys = _QWEN3_MOE | keys
    _require(keys, hidden_act="silu")
    model = replace(_common(keys), qk_norm=True)
    if keys.get("use_sliding_window"):
        model = _windowed(model, keys | {"layer_types": None}, lambda layer: True, model.rotary)
    step, dense = _size(keys, "decoder_sparse_step", 1), keys.get("mlp_only_layers") or []
    routed = [n for n in range(model.layers) if (n + 1) % step == 0 and n not in dense]
    # transformers saves the count under this other name.
    keys["num_experts"] = keys.get("num_local_experts", keys["num_experts"])
    return _with_experts(model, _experts(keys, routed, bool(keys.get("norm_topk_prob"))))


def _qwen3_5(keys: Keys) -> ModelConfig:
    keys = _QWEN3_5 | keys
    # transformers reads only the first of these keys, while other engines apply them all.
    _require(keys, hidden_act="silu", attn_output_gate=True, mlp_only_layers=[])
    if keys.get("output_gate_type") != "silu":
        _require(keys, output_gate_type="swish")
    # Its rotary embedding has an axis each for time, height and width. For text they are all equal.
    model = _common(keys, partial_rotary=True)
    period = _size(keys, "full_attention_interval", 4)
    linear = LinearAttention(
        layers=_layers_of(model, keys, "linear_attention", lambda n: (n + 1) % period != 0),
        key_heads=_size(keys, "linear_num_key_heads", 16),
        value_heads=_size(keys, "linear_num_value_heads", 32),
        key_size=_size(keys, "linear_key_head_dim", 128),
        value_size=_size(keys, "linear_value_head_dim", 128),
        taps=_size(keys, "linear_conv_kernel_dim", 4),
    )
    if linear.value_heads % linear.key_heads:
        raise ValueError(
            f"linear_num_key_heads ({linear.key_heads}) does not divide "
            f"linear_num_value_heads ({linear.value_heads})"
        )
    model = replace(model, qk_norm=True, norm_offset=1, attention_gate=True)
    return replace(model, linear=linear) if linear.layers else model


def _qwen3_5_moe(keys: Keys) -> ModelConfig:
    keys = _QWEN3_5_MOE | keys
    _require(keys, norm_topk_prob=True, decoder_sparse_step=1)
    model, shared = _qwen3_5(keys), _size(keys, "shared_expert_intermediate_size")
    experts = _experts(keys, range(model.layers), normalized=True)
    return _with_experts(model, replace(experts, shared_width=shared, fused_in_files=True))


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
_QWEN3_MOE: Keys = {
    "num_key_value_heads": 4,
    "intermediate_size": 6144,
    "sliding_window": 4096,
    "num_experts": 128,
    "moe_intermediate_size": 768,
}
_QWEN3_5: Keys = {
    "vocab_size": 248_320,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "intermediate_size": 12_288,
    "partial_rotary_factor": 0.25,
}
_QWEN3_5_MOE: Keys = {
    "num_key_value_heads": 2,
    "num_experts": 256,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_FAMILIES = {
    "llama": _llama,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3_moe": _qwen3_moe,
    "qwen3_5_text": _qwen3_5,
    "qwen3_5_moe_text": _qwen3_5_moe,
    "gemma2": _gemma2,
    "gemma3_text": _gemma3,
}


def _common(keys: Keys, partial_rotary: bool = False) -> ModelConfig:
    if keys.get("quantization_config") is not None:
        raise ValueError("quantization_config is not supported. Use the unquantized checkpoint")
    _require(keys, attention_dropout=0)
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
        rotary=read_rotary(keys, head_size, partial_rotary),
        query_scale=head_size**-0.5,
        qkv_bias=keys.get("attention_bias", False),
        output_bias=keys.get("attention_bias", False),
    )


def _windowed(
    model: ModelConfig, keys: Keys, by_default: Callable[[int], bool], rotary: Rotary
) -> ModelConfig:
    layers = _layers_of(model, keys, "sliding_attention", by_default)
    if not layers or keys["sliding_window"] is None:
        return model
    return replace(model, window=Window(_size(keys, "sliding_window"), layers, rotary))


def _layers_of(
    model: ModelConfig, keys: Keys, kind: str, by_default: Callable[[int], bool]
) -> frozenset[int]:
    """The layers that `layer_types` gives this kind, or else the family's usual ones."""
    if not (kinds := keys.get("layer_types")):
        return frozenset(filter(by_default, range(model.layers)))
    if unknown := set(kinds) - {"full_attention", kind}:
        raise ValueError(f"layer_types `{min(unknown)}` is not supported")
    if len(kinds) != model.layers:
        raise ValueError(f"layer_types lists {len(kinds)} layers, not {model.layers}")
    return frozenset(layer for layer, own in enumerate(kinds) if own == kind)


def _experts(keys: Keys, layers: Iterable[int], normalized: bool) -> Experts:
    count, per_token = _size(keys, "num_experts"), _size(keys, "num_experts_per_tok", 8)
    if per_token > count:
        raise ValueError(f"num_experts_per_tok ({per_token}) is more than num_experts ({count})")
    width = _size(keys, "moe_intermediate_size")
    return Experts(frozenset(layers), count, per_token, width, normalized)


def _with_experts(model: ModelConfig, experts: Experts) -> ModelConfig:
    if len(experts.layers) == model.layers:
        return replace(model, experts=experts, mlp_width=0)
    return replace(model, experts=experts) if experts.layers else model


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
