"""Measures how evenly a mixture's routers spread the tokens, and how they differ from the sampler's."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from tunix_trainer.learning.batches import Batch

EXPERT_LOAD, ROUTER_REPLAY = "expert_load", "router_replay"
"""The keys of the counts among a micro-batch's metrics, all others of which are single numbers."""


def count_load(routes: Array, batch: Batch, experts: int) -> Array:
    """How many tokens each expert of each layer was chosen for: [layers with experts, experts].

    `routes` is [rows, length, layers with experts, experts per token]. Padding is not counted.
    """
    routes = jnp.where(_is_real(batch)[..., None, None], routes, -1)
    return jnp.sum(routes[..., None] == jnp.arange(experts), (0, 1, 3), dtype=jnp.int32)


def count_replayed(chosen: Array, given: Array, batch: Batch) -> Array:
    """Counts tokens, once in each layer: all, those with a given route, and those where it differs."""
    is_real = jnp.broadcast_to(_is_real(batch)[..., None], chosen.shape[:-1])
    is_given = is_real & (given[..., 0] >= 0)
    agrees = (chosen[..., :, None] == given[..., None, :]).any(-1).all(-1)
    return jnp.stack([x.sum(dtype=jnp.int32) for x in (is_real, is_given, is_given & ~agrees)])


def _is_real(batch: Batch) -> Array:
    has_descendants: Array = batch.subtree_end > jnp.arange(batch.tokens.shape[1]) + 1
    return has_descendants | (batch.positions > 0)


def replay_metrics(counts: np.ndarray) -> dict[str, float]:
    """From the sum of a step's counts."""
    real, given, overruled = counts.tolist()
    metrics = {"routes_replayed": given / max(real, 1)}
    return metrics | {"routes_overruled": overruled / given} if given else metrics


def load_metrics(counts: np.ndarray) -> dict[str, float]:
    """From the sum of a step's counts."""
    if not counts.any():
        return {}
    busiest = counts.max(1) / counts.mean(1)
    return {
        "expert_load": float(busiest.mean()),
        "expert_load_max": float(busiest.max()),
        "idle_experts": float(np.mean(counts == 0)),
    }
