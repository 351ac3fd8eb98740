"""Samples tokens by inverting the cumulative distribution function.

The random numbers come from each request's own stream, so a reply does not depend on its batch.
"""

import jax
import jax.numpy as jnp
from jax import Array

from tunix_sampler.engines.embedded.batch import Draws

_BLOCK = 256


def sample(logits: Array, draws: Draws) -> tuple[Array, Array]:
    """Returns a token for each draw, and its logprob from before top-k and top-p.

    `logits` is [logit rows, vocabulary].
    """
    temperatures, rows, uniforms = draws.temperatures, draws.logit_rows, draws.uniforms
    logprobs = _logprobs(logits, temperatures)
    # A step that samples only for training skips the search.
    floors = jax.lax.cond(
        jnp.any((draws.top_ps < 1) | (draws.top_ks > 0)),
        lambda: _lowest_kept(logits, draws),
        lambda: jnp.zeros(len(logits), jnp.uint32),
    )
    masses = jnp.where(_ordered(logits) >= floors[:, None], jnp.exp(logprobs), 0)
    padded = jnp.pad(masses, [(0, 0), (0, -logits.shape[1] % _BLOCK)])
    blocks = padded.reshape(len(logits), -1, _BLOCK)
    # A block first and then a token in it: short sums are quicker, and lose no small probability.
    block = _invert(blocks.sum(-1)[rows], uniforms[:, 0])
    drawn = block * _BLOCK + _invert(blocks[rows, block], uniforms[:, 1])
    likeliest_block = blocks.max(-1).argmax(-1)[rows]
    likeliest = likeliest_block * _BLOCK + blocks[rows, likeliest_block].argmax(-1)
    tokens = jnp.where(temperatures[rows] > 0, drawn, likeliest)
    return tokens, logprobs[rows, tokens]


def _logprobs(logits: Array, temperatures: Array) -> Array:
    return jax.nn.log_softmax(logits / jnp.where(temperatures > 0, temperatures, 1)[:, None])


def _lowest_kept(logits: Array, draws: Draws) -> Array:
    """Each row's lowest logit that top-k and then top-p keep, as `_ordered`. Ties are all kept."""
    keys = _ordered(logits)
    by_count = jnp.where(draws.top_ks > 0, _highest_floor(keys, 1, draws.top_ks), 0)
    masses = jnp.where(keys >= by_count[:, None], jnp.exp(_logprobs(logits, draws.temperatures)), 0)
    # However small top-p is, the likeliest token stays.
    wanted = jnp.maximum(draws.top_ps * masses.sum(-1), masses.max(-1))
    by_mass = jnp.where(draws.top_ps < 1, _highest_floor(keys, masses, wanted), 0)
    return jnp.maximum(by_count, by_mass)


def _highest_floor(keys: Array, weights: Array | int, wanted: Array) -> Array:
    """The highest key at or above which a row's weights add up to `wanted`, or 0 if none do.

    It is found bit by bit, in 32 sums. Sorting the vocabulary would take far longer on a TPU.
    """

    def try_bit(place: Array, floors: Array) -> Array:
        raised = floors | (jnp.uint32(1 << 31) >> place.astype(jnp.uint32))
        held = jnp.where(keys >= raised[:, None], weights, 0).sum(-1)
        return jnp.where(held >= wanted, raised, floors)

    floors: Array = jax.lax.fori_loop(0, 32, try_bit, jnp.zeros(len(keys), jnp.uint32))
    return floors


def _ordered(values: Array) -> Array:
    """Unsigned integers that sort as these floats do."""
    bits = values.astype(jnp.float32).view(jnp.uint32)
    return jnp.where(bits >> 31 == 1, ~bits, bits | jnp.uint32(1 << 31))


def _invert(masses: Array, uniforms: Array) -> Array:
    totals = jnp.cumsum(masses, -1)
    return jnp.argmax((totals >= uniforms[:, None] * totals[:, -1:]) & (masses > 0), -1)
