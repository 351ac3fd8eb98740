"""Adam, with a learning-rate schedule and gradient clipping.

The rate depends on the step's number alone, and no setting changes the shape of the state. So a
checkpoint restores under any of them, and a step whose update is skipped does not shift the schedule.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from tunix_common.algorithms.configured import ConfiguredFunction
from tunix_common.config.train import TrainConfig
from tunix_common.models.decoder import Params

_B1, _B2, _EPSILON = 0.9, 0.999, 1e-8


class Optimizer:
    """`learning_rate` runs on the host, and `step` inside the compiled update."""

    def __init__(self, train: TrainConfig) -> None:
        self._train = train
        self._schedule = ConfiguredFunction(train, "schedule")
        self._adam = optax.scale_by_adam(_B1, _B2, _EPSILON)

    def init(self, params: Params) -> Any:
        return self._adam.init(params)

    def learning_rate(self, step: int) -> float:
        """The rate of a step, counted from 1. The first after the warm-up has the peak rate."""
        train = self._train
        if step <= train.warmup_steps:
            return train.learning_rate * step / train.warmup_steps
        progress = min((step - 1 - train.warmup_steps) / (train.decay_steps or 1), 1)
        share = self._schedule.numbers(progress, (), "a number that is not negative", 0)
        return share * train.learning_rate + (1 - share) * train.min_learning_rate

    def step(
        self, params: Params, moments: Any, total: Params, rate: Array, denominator: ArrayLike = 1
    ) -> tuple[Params, Any, Array]:
        """Returns the new weights and moments, and the gradient's norm before it was clipped.

        The gradient is `total` over `denominator`. If its norm is not finite, weights and moments
        are as they were.
        """
        norm, scale = optax.tree.norm(total) / denominator, 1 / denominator
        if limit := self._train.max_grad_norm:
            scale *= limit / jnp.maximum(norm, limit)
        finite = jnp.isfinite(norm)
        _, new_moments = self._adam.update(optax.tree.scale(scale, total), moments)
        moments = optax.tree.where(finite, new_moments, moments)
        # Optax's own direction reads the old moments, which XLA would have to copy for it.
        direction = jax.tree.map(
            lambda mean, square: mean / (jnp.sqrt(square) + _EPSILON),
            optax.tree.bias_correction(moments.mu, _B1, moments.count),
            optax.tree.bias_correction(moments.nu, _B2, moments.count),
        )
        stepped = optax.tree.add_scale(params, -rate, direction)
        return optax.tree.where(finite, stepped, params), moments, norm
