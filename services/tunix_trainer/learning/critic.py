"""The critic: a second decoder that starts as the model, with a linear head that gives a value.

It has no output head, so it forms no logits. With an adapter it reads the same frozen weights as a
LoRA policy and the KL term do, and holds next to nothing of its own.
"""

from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from tunix_common.config.lora import LoraConfig
from tunix_common.models.config import ModelConfig
from tunix_common.models.decoder import Activation, Params, bind
from tunix_common.models.parameters import HEAD
from tunix_common.models.placement import Placement
from tunix_trainer.learning.batches import Batch
from tunix_trainer.learning.forward import final_hidden
from tunix_trainer.learning.lora import adapted_decoder, trained_shapes

T = TypeVar("T")
CRITIC = "critic."
"""Sets the critic's parameters apart from the policy's, in the state and in checkpoints."""
_WEIGHT, _BIAS = "value_head.weight", "value_head.bias"


class Critic:
    """Knows the critic's parameters, and computes values from them. It holds no array."""

    def __init__(self, model: ModelConfig, lora: LoraConfig | None, placement: Placement) -> None:
        self.lora = lora
        self._decoder, self._placement = adapted_decoder(model, lora), placement
        self.body: dict[str, Any] = trained_shapes(self._decoder)
        """The shapes of the decoder's parameters that are trained, by the decoder's own names."""
        self.body.pop(HEAD, None)
        # Every value starts at 0, so the first advantages are plain returns.
        self.head = {_WEIGHT: np.zeros(model.width, np.float32), _BIAS: np.zeros((), np.float32)}

    def values(
        self, params: Params, frozen: Params, batch: Batch, keep: Collection[Activation]
    ) -> Array:
        """[rows, targets]: the value of the tokens before each target. `params` have no prefix."""
        model = bind(self._decoder, frozen | params)
        hidden, _ = final_hidden(model, batch, self._placement, keep)
        # In float32 on any device: an advantage is a small difference from this.
        by_token = jnp.sum(hidden.astype(jnp.float32) * params[_WEIGHT], -1) + params[_BIAS]
        return jnp.take_along_axis(by_token, jnp.take_along_axis(batch.sources, batch.places, 1), 1)


def with_prefix(prefix: str, params: Mapping[str, T]) -> dict[str, T]:
    return {prefix + name: value for name, value in params.items()}


def under_prefix(prefix: str, params: Mapping[str, T]) -> dict[str, T]:
    """Those that have the prefix, without it."""
    return {n.removeprefix(prefix): value for n, value in params.items() if n.startswith(prefix)}
