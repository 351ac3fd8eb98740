"""AdamW, with a learning-rate schedule and gradient clipping.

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

_EPSILON = 1e-8
_CRITIC_RATE_FACTOR = 10


class Optimizer:
    """`learning_rate` runs on the host, and `step` inside the compiled update."""

    def __init__(self, train: TrainConfig) -> None:
        self._train = train
        self._schedule = ConfiguredFunction(train, "schedule")
        self._adam = optax.scale_by_adam(*train.adam_betas, _EPSILON)

    def init(self, params: Params) -> Any:
        return self._adam.init(params)

    def learning_rate(self, step: int) -> float:
        """The policy's rate in a step, counted from 1.

        It is 0 while the critic warms up. Its own warm-up follows, and then the peak rate.
        """
        train = self._train
        step -= train.critic_warmup_steps
        if step < 1:
            return 0.0
        if step <= train.warmup_steps:
            return train.learning_rate * step / train.warmup_steps
        progress = min((step - 1 - train.warmup_steps) / (train.decay_steps or 1), 1)
        share = self._schedule.numbers(progress, (), "a number that is not negative", 0)
        return share * train.learning_rate + (1 - share) * train.min_learning_rate

    @property
    def critic_learning_rate(self) -> float:
        rate = self._train.critic_learning_rate
        return _CRITIC_RATE_FACTOR * self._train.learning_rate if rate is None else rate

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
        beta1, beta2 = self._train.adam_betas
        direction = jax.tree.map(
            lambda mean, square: mean / (jnp.sqrt(square) + _EPSILON),
            optax.tree.bias_correction(moments.mu, beta1, moments.count),
            optax.tree.bias_correction(moments.nu, beta2, moments.count),
        )
        if decay := self._train.weight_decay:
            direction = optax.tree.add_scale(direction, decay, params)
        stepped = optax.tree.add_scale(params, -rate, direction)
        return optax.tree.where(finite, stepped, params), moments, norm
