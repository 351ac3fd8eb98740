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

CHUNK = 64
"""So many tokens are computed together, by matrix products."""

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


@jax.custom_jvp
def inverse_of_unit_lower(matrices: Array) -> Array:
    """Reads only below the diagonal, and takes the diagonal to be ones.

    It inverts the blocks on the diagonal, and doubles their size in each turn: the inverse of
    [[A, 0], [C, B]] has -inverse(B) @ C @ inverse(A) in C's place. A triangular solve would take a
    step for each row on a TPU, and on a CPU its threads can deadlock.
    """
    place = jnp.arange(CHUNK)

    def corners(size: Array | int) -> Array:
        row, column = place[:, None] // size, place // size
        return jnp.where((row % 2 == 1) & (column == row - 1), matrices, 0)

    def double(inverse: Array, size: Array) -> tuple[Array, None]:
        with jax.default_matmul_precision("highest"):
            return inverse - inverse @ corners(size) @ inverse, None

    sizes = 2 ** jnp.arange(1, CHUNK.bit_length() - 1)
    return jax.lax.scan(double, jnp.eye(CHUNK, dtype=matrices.dtype) - corners(1), sizes)[0]


@inverse_of_unit_lower.defjvp
def _inverse_tangent(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # Two products, where JAX's own rule would solve again.
    inverse = inverse_of_unit_lower(*primals)
    return inverse, -inverse @ jnp.tril(tangents[0], -1) @ inverse
