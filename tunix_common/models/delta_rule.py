"""The recurrence of Gated DeltaNet: a short causal convolution, and then the gated delta rule.

Each value head has a state S, [key_size, value_size], which starts at zero. A token decays it,
moves what it holds for the token's key toward the token's value, and reads it with its query:

    S = exp(log_decay) * S
    S = S + outer(k, strength * (v - k @ S))
    output = q @ S
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from tunix_common.models.config import LinearAttention

Recur = Callable[[Array, Array, Array, Array], Array]
"""Takes each key head's query, key and values before the convolution, [..., tokens, key_heads,
channels]; the convolution's filter, [taps, key_heads, channels], whose last tap is for the token
itself; and in float32 `log_decay` and `strength`, both [..., tokens, key_heads, group].
Returns [..., tokens, key_heads, group, value_size], in the precision of the first."""


def queries_keys_values(convolved: Array, sizes: LinearAttention) -> tuple[Array, Array, Array]:
    """From the convolution's output, in float32.

    Queries and keys are [..., key_heads, key_size], and values [..., key_heads, group, value_size].
    """
    active = jax.nn.silu(convolved.astype(jnp.float32))
    q, k, v = jnp.split(active, [sizes.key_size, 2 * sizes.key_size], axis=-1)
    q, k = (x * jax.lax.rsqrt(jnp.sum(x * x, -1, keepdims=True) + 1e-6) for x in (q, k))
    return q * sizes.key_size**-0.5, k, v.reshape(*v.shape[:-1], sizes.group, sizes.value_size)


def delta_step(
    state: Array, q: Array, k: Array, v: Array, log_decay: Array, strength: Array
) -> tuple[Array, Array]:
    """One token's new state, [..., key_heads, group, key_size, value_size], and its output."""
    q, k = q[..., None, :, None], k[..., None, :, None]
    state = state * jnp.exp(log_decay)[..., None, None]
    correction = strength[..., None] * (v - jnp.sum(k * state, -2))
    state = state + k * correction[..., None, :]
    return state, jnp.sum(q * state, -2)
