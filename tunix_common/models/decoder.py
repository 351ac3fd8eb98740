"""The decoder, in Flax NNX. Its modules carry the names of Hugging Face's tensors.

A module is built with shapes in place of arrays, and `bind` fills it from a flat dict of parameters.
The caller supplies attention (`Attend`): over tree rows in the trainer, over a cache in the sampler.
Each module computes in the precision of its input, whatever that of its parameters.
"""

import enum
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from tunix_common.models.config import ModelConfig
from tunix_common.models.rotary import Rotary

Params = dict[str, Array]
Attend = Callable[[Array, Array, Array, Array | None], Array]
"""Takes scaled queries [..., tokens, kv_heads, group, head_size], keys and values
[..., tokens, kv_heads, head_size], and the window in positions, which is None if no layer has one.
Returns an array shaped like the queries."""

M = TypeVar("M", bound=nnx.Module)
_NO_WINDOW = 2**30


class Activation(enum.StrEnum):
    """What the backward pass can be saved from computing again. The rest is cheap to compute."""

    ATTENTION = enum.auto()
    """The weighted values, and each query's log-sum-exp."""
    BLOCK_OUTPUT = enum.auto()
    """The outputs of `o_proj` and `down_proj`."""
    QKV = enum.auto()
    GATE = enum.auto()
    UP = enum.auto()
    LOGITS = enum.auto()


class TokenSplit(NamedTuple):
    """Moves activations, [rows, tokens, width], on a mesh whose tensor axis shares out a row.

    Between blocks its devices each have some of the row's tokens, which divides what is kept for the
    backward pass. Inside attention or the MLP each has all tokens, and some heads or units.
    """

    gather: Callable[[Array], Array] = lambda x: x
    """For a block's input."""
    scatter: Callable[[Array], Array] = lambda x: x
    """For a block's output."""
    between: Callable[[Array], Array] = lambda x: x
    """For what one layer hands to the next."""


_UNSPLIT = TokenSplit()


def soft_cap(x: Array, cap: float | None) -> Array:
    return x if cap is None else cap * jnp.tanh(x / cap)


def kept(x: Array, activation: Activation) -> Array:
    """Names an array, so that it is saved for the backward pass if that activation is to be kept."""
    return checkpoint_name(x, activation.value)


def product(subscripts: str, x: Array, matrix: Array, dtype: DTypeLike) -> Array:
    """An einsum of activations, [..., tokens, features], with a matrix."""
    # Drop a batch axis of size 1. With it, XLA's CPU backend transposes the output's gradient.
    if x.shape[:-2] == (1,):
        return product(subscripts, x[0], matrix, dtype)[None]
    return jnp.einsum(subscripts, x, matrix, preferred_element_type=dtype)


def _param(*shape: int) -> Any:
    return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32))


class Linear(nnx.Module):
    """A projection. Its weight is [inputs, outputs], the transpose of Hugging Face's."""

    def __init__(self, inputs: int, outputs: int, bias: bool) -> None:
        self.weight = _param(inputs, outputs)
        self.bias = _param(outputs) if bias else None

    def __call__(self, x: Array) -> Array:
        y = product("...i,io->...o", x, self.weight[...].astype(x.dtype), x.dtype)
        return y if self.bias is None else y + self.bias[...].astype(x.dtype)


class Embedding(nnx.Module):
    """Holds a [vocabulary, width] matrix, for the input embedding or an untied output head."""

    def __init__(self, config: ModelConfig) -> None:
        self.weight = _param(config.vocabulary, config.width)


class RMSNorm(nnx.Module):
    """RMS normalization, computed in float32. Gemma's adds 1 to the weight (`norm_offset`)."""

    def __init__(self, size: int, config: ModelConfig) -> None:
        self.epsilon, self.offset = config.norm_epsilon, config.norm_offset
        self.weight = _param(size)

    def __call__(self, x: Array) -> Array:
        # Round the weight to the compute precision first, since a sampler only gets it rounded.
        weight = self.weight[...].astype(x.dtype).astype(jnp.float32) + self.offset
        wide = x.astype(jnp.float32)
        scale = jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + self.epsilon)
        return (wide * scale * weight).astype(x.dtype)


class Attention(nnx.Module):
    """Grouped-query attention's projections and rotary embedding, around the caller's `attend`."""

    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        inner, shared = config.heads * config.head_size, config.kv_heads * config.head_size
        self.q_proj = Linear(config.width, inner, config.qkv_bias)
        self.k_proj = Linear(config.width, shared, config.qkv_bias)
        self.v_proj = Linear(config.width, shared, config.qkv_bias)
        self.o_proj = Linear(inner, config.width, config.output_bias)
        self.q_norm = RMSNorm(config.head_size, config) if config.qk_norm else None
        self.k_norm = RMSNorm(config.head_size, config) if config.qk_norm else None

    def __call__(self, x: Array, positions: Array, windowed: Array, attend: Attend) -> Array:
        config, tokens = self.config, x.shape[:-1]
        q, k, v = (
            kept(project(x), Activation.QKV).reshape(*tokens, -1, config.head_size)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        turns, window = _turns(config.rotary, positions), None
        if config.window:
            turns = jnp.where(windowed, _turns(config.window.rotary, positions), turns)
            window = jnp.where(windowed, config.window.size, _NO_WINDOW)
        q, k = _rotate(q, turns * config.query_scale), _rotate(k, turns)
        mixed = attend(q.reshape(*tokens, config.kv_heads, -1, config.head_size), k, v, window)
        return self.o_proj(mixed.reshape(*tokens, -1))


def _turns(rotary: Rotary, positions: Array) -> Array:
    """The cosines and the sines, [2, ..., tokens, 1, head_size / 2], always in float32."""
    angles = positions[..., None, None] * jnp.array(rotary.frequencies, jnp.float32)
    return jnp.stack([jnp.cos(angles), jnp.sin(angles)]) * float(rotary.magnitude)


def _rotate(x: Array, turns: Array) -> Array:
    (cos, sin), (a, b) = turns, jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


class MLP(nnx.Module):
    """The gated feed-forward block: SwiGLU, or GeGLU for Gemma."""

    def __init__(self, config: ModelConfig) -> None:
        self.gelu = config.gelu
        self.gate_proj = Linear(config.width, config.mlp_width, config.mlp_bias)
        self.up_proj = Linear(config.width, config.mlp_width, config.mlp_bias)
        self.down_proj = Linear(config.mlp_width, config.width, config.mlp_bias)

    def __call__(self, x: Array) -> Array:
        activation = jax.nn.gelu if self.gelu else jax.nn.silu
        gate, up = kept(self.gate_proj(x), Activation.GATE), kept(self.up_proj(x), Activation.UP)
        return self.down_proj(activation(gate) * up)


class Layer(nnx.Module):
    """One pre-norm transformer block. Gemma's also normalizes the output of each half."""

    def __init__(self, config: ModelConfig) -> None:
        self.output_norms = config.output_norms
        self.input_layernorm = RMSNorm(config.width, config)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = RMSNorm(config.width, config)
        self.mlp = MLP(config)
        if config.output_norms:
            self.pre_feedforward_layernorm = RMSNorm(config.width, config)
            self.post_feedforward_layernorm = RMSNorm(config.width, config)

    def __call__(
        self,
        x: Array,
        positions: Array,
        windowed: Array,
        attend: Attend,
        split: TokenSplit = _UNSPLIT,
    ) -> Array:
        """`windowed` is data, so that layers with and without a window are one compiled program."""

        def block(module: Callable[..., Array], normed: Array, *arguments: Any) -> Array:
            output = split.scatter(module(split.gather(normed), *arguments))
            return kept(output, Activation.BLOCK_OUTPUT)

        mixed = block(self.self_attn, self.input_layernorm(x), positions, windowed, attend)
        if self.output_norms:
            x = x + self.post_attention_layernorm(mixed)
            fed = block(self.mlp, self.pre_feedforward_layernorm(x))
            return x + self.post_feedforward_layernorm(fed)
        x = x + mixed
        return x + block(self.mlp, self.post_attention_layernorm(x))


class Decoder(nnx.Module):
    """The whole language model, for every supported family.

    Calling it gives hidden states. `logits` is a separate call, so that a caller can apply the
    output head to only the positions that it needs.
    """

    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        self.embed_tokens = Embedding(config)
        # One Layer whose parameters have a leading axis, so that a scan compiles it once.
        self.layers = jax.tree.map(
            lambda one: jax.ShapeDtypeStruct((config.layers, *one.shape), one.dtype), Layer(config)
        )
        self.norm = RMSNorm(config.width, config)
        self.lm_head = None if config.tied_head else Embedding(config)

    def embed(self, tokens: Array, dtype: DTypeLike) -> Array:
        return self.embed_tokens.weight[...][tokens].astype(dtype) * self.config.embedding_scale

    def __call__(
        self,
        tokens: Array,
        positions: Array,
        attend: Attend,
        *,
        dtype: DTypeLike = jnp.float32,
        split: TokenSplit = _UNSPLIT,
        keep: Collection[Activation] = tuple(Activation),
    ) -> Array:
        """Returns the last layer's output, [..., tokens, width].

        The backward pass is left each layer's input and the activations in `keep`. It computes the
        others again.
        """

        def apply(x: Array, own: tuple[Layer, Array]) -> tuple[Array, None]:
            layer, windowed = own
            return split.between(layer(split.between(x), positions, windowed, attend, split)), None

        windowed = np.array([self.config.is_windowed(i) for i in range(self.config.layers)])
        policy = jax.checkpoint_policies.save_only_these_names(*keep)
        body = jax.checkpoint(apply, prevent_cse=False, policy=policy)
        layers: Any = (self.layers, windowed)
        return jax.lax.scan(body, split.between(self.embed(tokens, dtype)), layers)[0]

    @property
    def head(self) -> Array:
        """The output projection's matrix, [vocabulary, width]."""
        return (self.embed_tokens if self.lm_head is None else self.lm_head).weight[...]

    def logits(self, x: Array) -> Array:
        """In float32: bfloat16 would round a logit of 20 to the nearest eighth."""
        logits = self.project(self.norm(x), self.head.astype(x.dtype))
        return soft_cap(logits, self.config.logit_cap)

    def project(self, x: Array, head: Array) -> Array:
        return product("...d,vd->...v", x, head, jnp.float32)


def shapes_of(module: nnx.Module) -> dict[str, Any]:
    """The shape and type of each of the module's parameters, by name."""
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(module)}


def bind(module: M, params: Mapping[str, Array]) -> M:
    """A copy of the module that holds these parameters. Any that are not given stay shapes."""
    return jax.tree.map_with_path(lambda path, shape: params.get(_name(path), shape), module)


def _name(path: tuple[Any, ...]) -> str:
    # The last key is that of the Param's value.
    return jax.tree_util.keystr(path[:-1], simple=True, separator=".")
