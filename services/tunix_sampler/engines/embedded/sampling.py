"""Samples tokens by inverting the cumulative distribution function.

The random numbers come from each request's own stream, so a reply does not depend on its batch.
"""

import jax
import jax.numpy as jnp
from jax import Array

_BLOCK = 256


def sample(
    logits: Array,  # [rows, vocabulary]
    temperatures: Array,  # [rows], 0 for the likeliest token
    rows: Array,  # [draws], the row of each draw
    uniforms: Array,  # [draws, 2], in (0, 1]
) -> tuple[Array, Array]:
    """Returns a token and its logprob for each draw."""
    logprobs = jax.nn.log_softmax(logits / jnp.where(temperatures > 0, temperatures, 1)[:, None])
    padded = jnp.pad(jnp.exp(logprobs), [(0, 0), (0, -logits.shape[1] % _BLOCK)])
    blocks = padded.reshape(len(logits), -1, _BLOCK)
    # A block first and then a token in it: short sums are quicker, and lose no small probability.
    block = _invert(blocks.sum(-1)[rows], uniforms[:, 0])
    drawn = block * _BLOCK + _invert(blocks[rows, block], uniforms[:, 1])
    likeliest_block = blocks.max(-1).argmax(-1)[rows]
    likeliest = likeliest_block * _BLOCK + blocks[rows, likeliest_block].argmax(-1)
    tokens = jnp.where(temperatures[rows] > 0, drawn, likeliest)
    return tokens, logprobs[rows, tokens]


def _invert(masses: Array, uniforms: Array) -> Array:
    totals = jnp.cumsum(masses, -1)
    return jnp.argmax((totals >= uniforms[:, None] * totals[:, -1:]) & (masses > 0), -1)
