"""Measures how evenly the routers of a mixture of experts spread a step's tokens."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from tunix_trainer.learning.batches import Batch

EXPERT_LOAD = "expert_load"
"""The key of the counts among a micro-batch's metrics, all others of which are single numbers."""


def count_load(routes: Array, batch: Batch, experts: int) -> Array:
    """How many tokens each expert of each layer was chosen for: [layers with experts, experts].

    `routes` is [rows, length, layers with experts, experts per token]. Padding is not counted.
    """
    has_descendants = batch.subtree_end > jnp.arange(batch.tokens.shape[1]) + 1
    is_real = (batch.positions > 0) | has_descendants
    routes = jnp.where(is_real[..., None, None], routes, -1)
    return jnp.sum(routes[..., None] == jnp.arange(experts), (0, 1, 3), dtype=jnp.int32)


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
