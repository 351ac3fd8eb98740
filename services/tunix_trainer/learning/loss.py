"""The loss of one micro-batch, as a sum. The step divides once, by its denominator."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from tunix_common.algorithms.chosen import Chosen
from tunix_common.algorithms.losses import Losses, Targets
from tunix_common.config.train import TrainConfig
from tunix_common.errors import InputError
from tunix_trainer.learning.batches import Batch

# exp of this, times an advantage, is still far from overflowing when the gradient is squared.
_MAX_LOG_RATIO = 20


def policy_loss(
    logprobs: Array, entropy: Array, batch: Batch, train: TrainConfig, reference: Array | None
) -> tuple[Array, dict[str, Array]]:
    """Returns the loss, and the sums of its metrics over the targets.

    The ratio is taken against the sampler's recorded logprobs. `reference` has those of the starting
    model, if there is a KL term.
    """
    real = batch.weights != 0
    # Mask before exp: a padded logprob can overflow, and 0 * inf is NaN.
    logprobs, recorded, advantages = (
        jnp.where(real, array, 0) for array in (logprobs, batch.logprobs, batch.advantages)
    )
    gap = logprobs - recorded
    log_ratio = _episode_means(gap, real, batch.episodes) if train.ratio == "episode" else gap
    ratio = jnp.exp(jnp.minimum(log_ratio, _MAX_LOG_RATIO))
    losses, metrics = _token_losses(
        train, Targets(logprobs, recorded, ratio, advantages, train.clip, train.clip_high)
    )
    metrics = metrics | {"logprob_gap": jnp.abs(gap), "entropy": entropy, "targets": real}
    if reference is not None:
        metrics["kl"] = _kl(jnp.where(real, reference, 0) - logprobs)
        losses += train.kl * metrics["kl"]
    metrics["loss"] = batch.weights * losses
    sums = {name: jnp.sum(jnp.where(real, x, 0), dtype=jnp.float32) for name, x in metrics.items()}
    return sums["loss"], sums


def sums_by_environment(
    logprobs: Array, entropy: Array, batch: Batch, names: Sequence[str]
) -> dict[str, Array]:
    """Like the loss's metrics, under names such as `environments/web/entropy`."""
    metrics = {
        "logprob_gap": jnp.abs(logprobs - batch.logprobs),
        "entropy": entropy,
        "targets": jnp.ones(()),
    }
    return {
        f"environments/{name}/{metric}": jnp.sum(
            jnp.where((batch.weights != 0) & (batch.environments == place), values, 0),
            dtype=jnp.float32,
        )
        for place, name in enumerate(names)
        for metric, values in metrics.items()
    }


def _episode_means(gap: Array, real: Array, episodes: Array) -> Array:
    """GSPO's log ratio: its value is the episode's mean, and its gradient the token's own.

    An episode's tokens have one weight and one advantage, so the sum has the mean's gradient.
    """
    fixed = jax.lax.stop_gradient(gap)
    zeros = jnp.zeros(gap.size)
    totals, counts = zeros.at[episodes].add(fixed), zeros.at[episodes].add(real.astype(gap.dtype))
    return jnp.where(real, (totals / jnp.maximum(counts, 1))[episodes], 0) + (gap - fixed)


def _kl(log_ratio: Array) -> Array:
    """GRPO's estimate, which is never negative, from the log of reference over policy."""
    bounded = jnp.minimum(log_ratio, _MAX_LOG_RATIO)
    return jnp.expm1(bounded) - bounded


def _token_losses(train: TrainConfig, targets: Targets) -> Losses:
    chosen = Chosen(train, "loss")
    match chosen(targets):
        case (losses, dict(metrics)) if all(
            getattr(array, "shape", None) == targets.ratio.shape
            for array in (losses, *metrics.values())
        ):
            return losses, metrics
    raise InputError(
        f"{chosen.label} must return the losses and a dict of metrics, which may be empty. "
        "Each array must have the shape of `targets.logprobs`."
    )
