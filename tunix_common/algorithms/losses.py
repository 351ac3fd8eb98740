"""The loss of each sampled token, with its correction for being off policy.

Each function works element by element. It returns the losses, and figures whose means over the
step's targets go into the metrics. Padding is harmless on the way in and ignored on the way out.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class Targets(NamedTuple):
    """Sampled tokens. The arrays are float32 and have one shape."""

    logprobs: Array
    """The trainer's."""
    sampler_logprobs: Array
    ratio: Array
    """The trainer's probability over the sampler's, for the token or for its episode."""
    advantages: Array
    clip: float
    clip_high: float
    dual_clip: float | None = None


Losses = tuple[Array, dict[str, Array]]


def clip(targets: Targets) -> Losses:
    """PPO's surrogate: no gradient once the ratio is out of bounds, on the side that pays.

    With `dual_clip`, a negative advantage has none either once the ratio has passed that.
    """
    plain = targets.ratio * targets.advantages
    bounded = jnp.clip(targets.ratio, 1 - targets.clip, 1 + targets.clip_high) * targets.advantages
    clipped = bounded < plain
    if targets.dual_clip is not None:
        too_high = (targets.advantages < 0) & (targets.ratio > targets.dual_clip)
        bounded = jnp.where(too_high, targets.dual_clip * targets.advantages, bounded)
        clipped |= too_high
    return -jnp.where(clipped, bounded, plain), {"clipped": clipped}


def truncate(targets: Targets) -> Losses:
    """REINFORCE, weighted by the ratio up to a ceiling. Every token keeps a gradient."""
    ceiling = 1 + targets.clip_high
    weight = jax.lax.stop_gradient(jnp.minimum(targets.ratio, ceiling))
    return -weight * targets.advantages * targets.logprobs, {"clipped": targets.ratio > ceiling}


def dppo(targets: Targets) -> Losses:
    """DPPO's binary total variation: bounds how far a probability moves, and not by what factor."""
    moved = jnp.exp(targets.logprobs) - jnp.exp(targets.sampler_logprobs)
    masked = (targets.advantages > 0) & (moved > targets.clip_high)
    masked |= (targets.advantages < 0) & (moved < -targets.clip)
    return -jnp.where(masked, 0, targets.ratio * targets.advantages), {"clipped": masked}
