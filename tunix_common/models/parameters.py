"""The table of the decoder's parameters. It imports no JAX.

A row gives a parameter's logical axes and how it becomes a tensor. The decoder is built from the
rows, and sharding, loading, publishing, LoRA and the counts of weights all read them.

A *parameter* is what the trainer holds: layers of one kind are stacked along a first axis, as in
`layers.mlp.up_proj.weight`, and a matrix is [inputs, outputs]. A *tensor* is what travels to the
samplers: one layer's part, under Hugging Face's name and as [outputs, inputs]. `tensors.py` has the
few tensors that files hold in another form.
"""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType

from tunix_common.config.lora import LoraConfig
from tunix_common.models.config import LayerKind, ModelConfig

Shape = tuple[int, ...]
HEAD, EMBEDDING = "lm_head.weight", "embed_tokens.weight"


@dataclass(frozen=True)
class TableRow:
    """What holds for a parameter in every model that has it."""

    axes: tuple[str, ...]
    """Its logical axes, for one layer. `axis_sizes` measures them, and `placement.py` shards them."""
    transposed: bool = False
    """Whether its tensor has the last two axes swapped. This is so for every projection."""
    target: str | None = None
    """The entry of `train.lora.targets` that adapts it."""


def _vector(axis: str) -> TableRow:
    return TableRow((axis,))


def _matrix(*axes: str, target: str | None = None) -> TableRow:
    return TableRow(axes, transposed=True, target=target)


def _gated_mlp(module: str, units: str, *leading: str) -> dict[str, TableRow]:
    return {
        f"{module}.gate_proj.weight": _matrix(*leading, "width", units, target="gate_proj"),
        f"{module}.up_proj.weight": _matrix(*leading, "width", units, target="up_proj"),
        f"{module}.down_proj.weight": _matrix(*leading, units, "width", target="down_proj"),
    }


def _biases(rows: Mapping[str, TableRow], *targets: str) -> dict[str, TableRow]:
    return {
        name.removesuffix("weight") + "bias": _vector(row.axes[-1])
        for name, row in rows.items()
        if row.target in targets
    }


_ENDS = {EMBEDDING: TableRow(("vocabulary", "width")), "norm.weight": _vector("width")}
_UNTIED_HEAD = {HEAD: TableRow(("vocabulary", "width"))}
_NORMS = {
    "input_layernorm.weight": _vector("width"),
    "post_attention_layernorm.weight": _vector("width"),
}
_OUTPUT_NORMS = {
    "pre_feedforward_layernorm.weight": _vector("width"),
    "post_feedforward_layernorm.weight": _vector("width"),
}
_ATTENTION = {
    "self_attn.q_proj.weight": _matrix("width", "queries_and_gates", target="q_proj"),
    "self_attn.k_proj.weight": _matrix("width", "keys", target="k_proj"),
    "self_attn.v_proj.weight": _matrix("width", "keys", target="v_proj"),
    "self_attn.o_proj.weight": _matrix("queries", "width", target="o_proj"),
}
_QKV_BIASES = _biases(_ATTENTION, "q_proj", "k_proj", "v_proj")
_OUTPUT_BIAS = _biases(_ATTENTION, "o_proj")
_QK_NORMS = {"self_attn.q_norm.weight": _vector("head"), "self_attn.k_norm.weight": _vector("head")}
# Files fuse the first three. Apart, each can be split between devices by head.
_DELTA_NET = {
    "linear_attn.in_proj_q.weight": _matrix("width", "linear_keys", target="q_proj"),
    "linear_attn.in_proj_k.weight": _matrix("width", "linear_keys", target="k_proj"),
    "linear_attn.in_proj_v.weight": _matrix("width", "linear_values", target="v_proj"),
    "linear_attn.in_proj_z.weight": _matrix("width", "linear_values", target="q_proj"),
    "linear_attn.in_proj_a.weight": _matrix("width", "linear_heads"),
    "linear_attn.in_proj_b.weight": _matrix("width", "linear_heads"),
    "linear_attn.out_proj.weight": _matrix("linear_values", "width", target="o_proj"),
    "linear_attn.conv1d.weight": TableRow(("channels", "one", "taps")),
    "linear_attn.A_log": _vector("linear_heads"),
    "linear_attn.dt_bias": _vector("linear_heads"),
    "linear_attn.norm.weight": _vector("linear_head"),
}
_MLP = _gated_mlp("mlp", "mlp")
_MLP_BIASES = _biases(_MLP, "gate_proj", "up_proj", "down_proj")
# A tensor for each expert would make 18,000 of them in Qwen3-30B-A3B, so a layer's stay stacked.
_EXPERTS = {
    "mlp.gate.weight": _matrix("width", "router"),
    **_gated_mlp("mlp.experts", "expert_mlp", "experts"),
}
_SHARED_EXPERT = {
    "mlp.shared_expert_gate.weight": _matrix("width", "one"),
    **_gated_mlp("mlp.shared_expert", "shared_mlp"),
}


def factor_names(matrix: str) -> tuple[str, str]:
    """The names of a LoRA adapter's A and B, for a parameter or a tensor."""
    module = matrix.removesuffix(".weight")
    return f"{module}.lora_A.weight", f"{module}.lora_B.weight"


def _factors(name: str, row: TableRow) -> dict[str, TableRow]:
    (a, b), leading = factor_names(name), row.axes[:-2]
    return {a: _matrix(*leading, "adapted", "rank"), b: _matrix(*leading, "rank", "adapted")}


_TABLE = {
    **(_ENDS | _UNTIED_HEAD | _NORMS | _OUTPUT_NORMS),
    **(_ATTENTION | _QKV_BIASES | _OUTPUT_BIAS | _QK_NORMS | _DELTA_NET),
    **(_MLP | _MLP_BIASES | _EXPERTS | _SHARED_EXPERT),
}
_TABLE |= {
    factor: factor_row
    for name, row in _TABLE.items()
    if row.target
    for factor, factor_row in _factors(name, row).items()
}


def row_of(name: str) -> TableRow | None:
    """The row of a parameter or a tensor, or None if it is not one of a decoder's.

    A name is a row's key after whatever says whose it is: a stack, a layer, or a second model.
    """
    while name and name not in _TABLE:
        name = name.partition(".")[2]
    return _TABLE.get(name)


def is_transposed(name: str) -> bool:
    row = row_of(name)
    return row is not None and row.transposed


def axis_sizes(config: ModelConfig) -> dict[str, int]:
    queries = config.heads * config.head_size
    sizes = {
        "one": 1,
        "vocabulary": config.vocabulary,
        "width": config.width,
        "mlp": config.mlp_width,
        "head": config.head_size,
        "queries": queries,
        "queries_and_gates": 2 * queries if config.attention_gate else queries,
        "keys": config.kv_heads * config.head_size,
    }
    if linear := config.linear:
        sizes |= {
            "linear_keys": linear.key_heads * linear.key_size,
            "linear_values": linear.value_heads * linear.value_size,
            "linear_heads": linear.value_heads,
            "linear_head": linear.value_size,
            "channels": linear.key_heads * linear.channels,
            "taps": linear.taps,
        }
    if experts := config.experts:
        sizes |= {
            "experts": experts.count,
            "router": experts.count,
            "expert_mlp": experts.width,
            "shared_mlp": experts.shared_width,
        }
    return sizes


def end_shapes(config: ModelConfig) -> dict[str, Shape]:
    """The parameters outside the layers."""
    return _shapes(config, [(_ENDS, True), (_UNTIED_HEAD, not config.tied_head)])


def layer_shapes(config: ModelConfig, kind: LayerKind) -> dict[str, Shape]:
    """The parameters of one layer of this kind, by their names within it."""
    attends, dense = not kind.linear, not kind.routed
    has_shared_expert = config.experts is not None and config.experts.shared_width > 0
    parts = [
        (_NORMS, True),
        (_OUTPUT_NORMS, config.output_norms),
        (_ATTENTION, attends),
        (_QKV_BIASES, attends and config.qkv_bias),
        (_OUTPUT_BIAS, attends and config.output_bias),
        (_QK_NORMS, attends and config.qk_norm),
        (_DELTA_NET, kind.linear),
        (_MLP, dense),
        (_MLP_BIASES, dense and config.mlp_bias),
        (_EXPERTS, kind.routed),
        (_SHARED_EXPERT, kind.routed and has_shared_expert),
    ]
    return _shapes(config, parts)


def _shapes(config: ModelConfig, parts: list[tuple[dict[str, TableRow], bool]]) -> dict[str, Shape]:
    sizes = axis_sizes(config)
    return {
        name: tuple(sizes[axis] for axis in row.axes)
        for rows, is_present in parts
        if is_present
        for name, row in rows.items()
    }


def stack_name(kind: LayerKind) -> str:
    """What the parameters of this kind of layer are stacked under."""
    return ("linear_" if kind.linear else "") + ("expert_layers" if kind.routed else "layers")


@dataclass(frozen=True)
class Parameter:
    """One of a particular model's parameters."""

    key: str
    """Its row's key, which is its name within a layer."""
    layer_shape: Shape
    layers: tuple[int, ...] = ()
    """The layers that it stacks. There are none if it is outside the layers."""

    @property
    def row(self) -> TableRow:
        return _TABLE[self.key]

    @property
    def shape(self) -> Shape:
        return (len(self.layers), *self.layer_shape) if self.layers else self.layer_shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def tensors(self) -> list[str]:
        """The names of its tensors: one for each layer, or just one."""
        if self.layers:
            return [f"model.layers.{layer}.{self.key}" for layer in self.layers]
        return [self.key if self.key == HEAD else f"model.{self.key}"]

    @property
    def tensor_shape(self) -> Shape:
        return swapped(self.layer_shape) if self.row.transposed else self.layer_shape


def swapped(shape: Shape) -> Shape:
    return (*shape[:-2], shape[-1], shape[-2])


@functools.cache
def parameters(config: ModelConfig) -> Mapping[str, Parameter]:
    """All of a model's parameters, by name."""
    found = {key: Parameter(key, shape) for key, shape in end_shapes(config).items()}
    for kind, layers in config.stacks.items():
        for key, shape in layer_shapes(config, kind).items():
            found[f"{stack_name(kind)}.{key}"] = Parameter(key, shape, layers)
    return MappingProxyType(dict(sorted(found.items())))


def adapter_parameters(config: ModelConfig, lora: LoraConfig) -> dict[str, Parameter]:
    """A LoRA adapter's parameters: A [inputs, rank] and B [rank, outputs] for each matrix."""
    found = {}
    for name, matrix in parameters(config).items():
        if matrix.row.target in lora.targets:
            *leading, inputs, outputs = matrix.layer_shape
            shapes = (*leading, inputs, lora.rank), (*leading, lora.rank, outputs)
            for factor, key, shape in zip(
                factor_names(name), factor_names(matrix.key), shapes, strict=True
            ):
                found[factor] = replace(matrix, key=key, layer_shape=shape)
    return found


def parameter_named(name: str, config: ModelConfig) -> Parameter | None:
    """Finds an adapter's factors too. Their rank is not known here, so they are given a rank of 1."""
    return parameters(config).get(name) or _every_factor(config).get(name)


@functools.cache
def _every_factor(config: ModelConfig) -> Mapping[str, Parameter]:
    return adapter_parameters(config, LoraConfig(rank=1))


def active_weights(config: ModelConfig) -> int:
    """How many weights each token is multiplied by. Of the experts, only its own count."""
    total = config.vocabulary * config.width  # The head. An embedding is only looked up.
    for parameter in parameters(config).values():
        if config.experts and "experts" in parameter.row.axes:
            total += parameter.size // config.experts.count * config.experts.per_token
        elif parameter.row.transposed:
            total += parameter.size
    return total


def expert_weights(config: ModelConfig) -> int:
    """How many weights the experts of all layers have, without the shared ones."""
    return sum(p.size for p in parameters(config).values() if "experts" in p.row.axes)
