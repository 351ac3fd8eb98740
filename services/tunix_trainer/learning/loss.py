"""The loss of one micro-batch, as a weighted sum. The step divides once, by its denominator.

The algorithm gives each target's loss. This module keeps padding out of it, and adds up the metrics.
"""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from tunix_common.algorithms.base import Algorithm, CriticInputs, LossInputs
from tunix_trainer.learning.batches import Batch


def loss_inputs(
    batch: Batch,
    logprobs: Array,
    entropy: Array,
    reference_logprobs: Array | None,
    parameters: Mapping[str, Array],
    values: Array | None = None,
) -> LossInputs:
    real = batch.columns["weights"] != 0

    # Mask before exp: a padded logprob can overflow, and 0 * inf is NaN.
    def masked(array: Array) -> Array:
        return jnp.where(real, array, 0)

    return LossInputs(
        real=real,
        logprobs=masked(logprobs),
        entropy=masked(entropy),
        reference_logprobs=None if reference_logprobs is None else masked(reference_logprobs),
        episodes=batch.episodes,
        columns={name: masked(column) for name, column in batch.columns.items()},
        parameters=parameters,
        values=None if values is None else masked(values),
    )


def summed_loss(
    algorithm: Algorithm, inputs: LossInputs, environments: Sequence[str] = ()
) -> tuple[Array, dict[str, Array]]:
    """Returns the loss, and the sum of each metric over the targets.

    With several `environments`, some are also summed for each, as in `environments/web/entropy`.
    """
    losses, own_metrics = algorithm.loss(inputs)
    common = {
        "logprob_gap": jnp.abs(inputs.logprobs - inputs.columns["logprobs"]),
        "entropy": inputs.entropy,
        "targets": inputs.real,
    }
    weighted = inputs.columns["weights"] * losses
    sums = _sums(own_metrics | common | {"loss": weighted}, inputs.real)
    if len(environments) > 1:
        for place, name in enumerate(environments):
            chosen = inputs.real & (inputs.columns["environments"] == place)
            sums |= {f"environments/{name}/{key}": x for key, x in _sums(common, chosen).items()}
    return sums["loss"], sums


def summed_critic_loss(
    algorithm: Algorithm, batch: Batch, values: Array, old_values: Array | None
) -> tuple[Array, dict[str, Array]]:
    """Like `summed_loss`, for the critic."""
    weights = batch.columns["weights"]
    inputs = CriticInputs(values, old_values, batch.columns)
    losses, metrics = algorithm.critic_loss(
        jax.tree.map(lambda array: jnp.where(weights != 0, array, 0), inputs)
    )
    sums = _sums(metrics | {"value_loss": weights * losses}, weights != 0)
    return sums["value_loss"], sums


def _sums(metrics: Mapping[str, Array], chosen: Array) -> dict[str, Array]:
    return {
        name: jnp.sum(jnp.where(chosen, values, 0), dtype=jnp.float32)
        for name, values in metrics.items()
    }
