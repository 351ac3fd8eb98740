"""Supervised fine-tuning: the cross-entropy of the assistant's tokens in demonstrations.

A rollout worker renders each demonstration as an episode, in which those tokens are the sampled ones.
From there on it is stored, packed and replayed as any other. Its reward is 0, and is not read.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

from tunix_common.algorithms.base import Algorithm, EpisodeJson, LossInputs
from tunix_common.algorithms.configured import ConfiguredFunction
from tunix_common.errors import InputError

if TYPE_CHECKING:
    from jax import Array

    from tunix_common.config.train import TrainConfig

_ONLY_FOR_REWARDS = {
    *("advantage", "filter", "ratio", "loss", "clip", "clip_high", "dual_clip", "kl"),
    *("entropy_bonus", "length_penalty", "mask_cut_off", "keep_widest"),
}


class Sft(Algorithm):
    """Raises the likelihood of each demonstration. By default, all of a step's tokens weigh alike."""

    presets: ClassVar = {"sft": {"aggregation": "token"}}

    def __init__(self, train: TrainConfig) -> None:
        super().__init__(train)
        self._aggregation = ConfiguredFunction(train, "aggregation")

    def check(self) -> None:
        fields = type(self.train).model_fields
        for key, value in self.train:
            if key in _ONLY_FOR_REWARDS and value != fields[key].default:
                raise InputError(
                    f"train.{key}: `algorithm: sft` has no rewards and no sampled tokens, and its loss "
                    "is the cross-entropy alone. Leave this key out."
                )
        self._aggregation.load_without_jax()

    def advantages(
        self, rewards: Sequence[float], episodes: Sequence[EpisodeJson] = ()
    ) -> list[float]:
        return [1.0] * len(rewards)

    def weigh(self, tokens: int) -> tuple[float, float]:
        expected = "two finite numbers, neither negative"
        weight, share = self._aggregation.numbers(tokens, (2,), expected, least=0)
        return weight, share

    def loss(self, inputs: LossInputs) -> tuple[Array, dict[str, Array]]:
        return -inputs.logprobs, {}
