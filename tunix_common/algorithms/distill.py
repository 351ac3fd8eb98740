"""On-policy distillation: the policy samples, and a teacher grades every token that it sampled.

A token's advantage is the teacher's logprob minus the policy's. The policy gradient is then that of the
reverse KL divergence from the teacher, at each place that the policy itself reaches. With a
`reward_weight`, that much of GRPO's advantage is added.

The teacher's logprobs are stored with the episode before it trains, so no step ever asks the teacher.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

import numpy as np

from tunix_common.algorithms.base import Advantage, Column, LossInputs, SegmentTargets
from tunix_common.algorithms.grpo import Grpo
from tunix_common.errors import InputError
from tunix_common.rpc.arrays import unpack_floats

if TYPE_CHECKING:
    from jax import Array


def _teacher_logprobs(targets: SegmentTargets) -> np.ndarray:
    return unpack_floats(targets.episode.segments[targets.segment].teacher_logprobs)


class Distill(Grpo):
    """GRPO's loss, with an advantage for each token from `train.teacher`."""

    presets: ClassVar = {"distill": {"aggregation": "token"}}
    columns = (*Grpo.columns, Column("teacher_logprobs", _teacher_logprobs))

    @property
    def compares_episodes(self) -> bool:
        return self.train.reward_weight > 0 and super().compares_episodes

    def check_group_size(self, size: int) -> None:
        is_built_in = ":" not in self.train.advantage
        if size == 1 and self.train.steps != 0 and self.compares_episodes and is_built_in:
            raise InputError(
                "rollout.group_size: `reward_weight` compares the episodes of a group, and a group "
                "of 1 has nothing to compare. Raise group_size, or under `train`, leave that key out."
            )
        super().check_group_size(size)

    def has_gradient(self, advantage: Advantage) -> bool:
        return True

    def loss(self, inputs: LossInputs) -> tuple[Array, dict[str, Array]]:
        import jax

        # Against the trainer's logprob and not the sampler's, which is stale by a few steps.
        gap = inputs.columns["teacher_logprobs"] - jax.lax.stop_gradient(inputs.logprobs)
        advantages = gap + self.train.reward_weight * inputs.columns["advantages"]
        columns = {**inputs.columns, "advantages": advantages}
        losses, metrics = super().loss(inputs._replace(columns=columns))
        return losses, metrics | {"teacher_kl": -gap}
