"""The kinds of mixer, which is the half of a layer that moves information between tokens.

Each has its projections, and leaves to the caller the part that reads earlier tokens: the trainer
finds those in a tree row, and the sampler in its cache.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from tunix_common.models.blocks import (
    Activation,
    Linear,
    RMSNorm,
    Shapes,
    Weight,
    kept,
    rounded,
    unbound,
    within,
)
from tunix_common.models.config import LinearAttention, ModelConfig
from tunix_common.models.delta_rule import Recur
from tunix_common.models.rotary import Rotary

Attend = Callable[[Array, Array, Array, Array | None], Array]
"""Takes scaled queries [..., tokens, kv_heads, group, head_size], keys and values
[..., tokens, kv_heads, head_size], and the window in positions, which is None if no layer has one.
Returns an array shaped like the queries."""

_NO_WINDOW = 2**30


class Attention(nnx.Module):
    """Grouped-query attention's projections and rotary embedding, around the caller's `attend`."""

    def __init__(self, config: ModelConfig, shapes: Shapes) -> None:
        self.config = config
        self.q_proj = Linear(within(shapes, "q_proj"))
        self.k_proj = Linear(within(shapes, "k_proj"))
        self.v_proj = Linear(within(shapes, "v_proj"))
        self.o_proj = Linear(within(shapes, "o_proj"))
        if config.qk_norm:
            self.q_norm = RMSNorm(within(shapes, "q_norm"), config.norm_epsilon, config.norm_offset)
            self.k_norm = RMSNorm(within(shapes, "k_norm"), config.norm_epsilon, config.norm_offset)

    def __call__(self, x: Array, positions: Array, windowed: Array, attend: Attend) -> Array:
        config, tokens = self.config, x.shape[:-1]
        q = kept(self.q_proj(x), Activation.QKV).reshape(*tokens, config.heads, -1)
        k, v = (
            kept(project(x), Activation.QKV).reshape(*tokens, -1, config.head_size)
            for project in (self.k_proj, self.v_proj)
        )
        if config.attention_gate:
            q, gate = jnp.split(q, 2, axis=-1)
        if config.qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        turns, window = _turns(config.rotary, positions), None
        if config.window:
            turns = jnp.where(windowed, _turns(config.window.rotary, positions), turns)
            window = jnp.where(windowed, config.window.size, _NO_WINDOW)
        q, k = _rotate(q, turns, config.query_scale), _rotate(k, turns, 1)
        mixed = attend(q.reshape(*tokens, config.kv_heads, -1, config.head_size), k, v, window)
        if config.attention_gate:
            mixed = mixed.reshape(gate.shape) * jax.nn.sigmoid(gate)
        return self.o_proj(mixed.reshape(*tokens, -1))


def _turns(rotary: Rotary, positions: Array) -> Array:
    """The cosines and the sines, [2, ..., tokens, 1, pairs], always in float32."""
    angles = positions[..., None, None] * jnp.array(rotary.frequencies, jnp.float32)
    return jnp.stack([jnp.cos(angles), jnp.sin(angles)]) * float(rotary.magnitude)


def _rotate(x: Array, turns: Array, scale: float) -> Array:
    """Scales all of a head's dimensions, and turns as many of the first as there are angles for."""
    (cos, sin), pairs = turns * scale, turns.shape[-1]
    a, b, still = jnp.split(x, [pairs, 2 * pairs], axis=-1)
    parts = [a * cos - b * sin, b * cos + a * sin, still.astype(cos.dtype) * scale]
    return jnp.concatenate(parts, axis=-1).astype(x.dtype)


class GatedDeltaNet(nnx.Module):
    """Linear attention's projections and gates, around the caller's `recur`."""

    def __init__(self, sizes: LinearAttention, epsilon: float, shapes: Shapes) -> None:
        self.sizes = sizes
        self.in_proj_q = Linear(within(shapes, "in_proj_q"))
        self.in_proj_k = Linear(within(shapes, "in_proj_k"))
        self.in_proj_v = Linear(within(shapes, "in_proj_v"))
        self.in_proj_z = Linear(within(shapes, "in_proj_z"))
        self.in_proj_a = Linear(within(shapes, "in_proj_a"))
        self.in_proj_b = Linear(within(shapes, "in_proj_b"))
        self.out_proj = Linear(within(shapes, "out_proj"))
        self.conv1d = Weight(within(shapes, "conv1d"))
        self.A_log, self.dt_bias = unbound(shapes["A_log"]), unbound(shapes["dt_bias"])
        # Unlike the model's other norms, this one's weight has no offset.
        self.norm = RMSNorm(within(shapes, "norm"), epsilon, offset=0)

    def __call__(self, x: Array, recur: Recur) -> Array:
        by_head, keys = self._by_key_head, self.sizes.key_heads * self.sizes.key_size
        q, k, v, gate = (
            kept(project(x), Activation.QKV)
            for project in (self.in_proj_q, self.in_proj_k, self.in_proj_v, self.in_proj_z)
        )
        taps = jnp.split(self.conv1d.read(x.dtype)[:, 0].T, [keys, 2 * keys], axis=-1)
        # Rounded to the compute precision first, since a sampler only gets them rounded.
        log_rate, bias = (
            rounded(vector[...], x.dtype).astype(jnp.float32)
            for vector in (self.A_log, self.dt_bias)
        )
        log_decay = -jnp.exp(log_rate) * jax.nn.softplus(self.in_proj_a(x) + bias)
        strength = jax.nn.sigmoid(self.in_proj_b(x).astype(jnp.float32))
        mixed = recur(by_head(q, k, v), by_head(*taps), by_head(log_decay), by_head(strength))
        mixed = self.norm(kept(mixed, Activation.ATTENTION)).reshape(gate.shape)
        return self.out_proj(mixed * jax.nn.silu(gate))

    def _by_key_head(self, *parts: Array) -> Array:
        """Puts each key head's share of the parts side by side: [..., key_heads, their sum]."""
        heads = self.sizes.key_heads
        return jnp.concatenate([x.reshape(*x.shape[:-1], heads, -1) for x in parts], axis=-1)
