"""PPO with a critic, and generalized advantage estimation (GAE) over the model's own tokens.

An episode is taken as one sequence of actions: the sampled tokens of its replies, in the order in
which the replies ended. That order holds across branches and segments, since a reply can affect all
that come after it, whether or not their prompts continue its tokens. A reply's reward is earned at its
last token.

The broker knows the rewards, and the trainer the values. So the broker gives each target a reward and
a discount, and the trainer runs GAE's recursion along each row. Only a segment's targets are sure to
share a row. Where the next action is in another segment, the broker therefore adds the discounted
rewards that followed, and sets the discount to 0: from there on, lambda is 1.
This is what makes the gradient the same in any layout.

Each episode is trained once, so `value_clip` has no earlier epoch to compare with. It compares with
the critic as it was before its last update, which costs a copy of the critic and a forward pass.
Whatever a user's `advantage` function returns for an episode or a reply is taken as its reward.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

from tunix_common.algorithms.base import (
    Advantage,
    Column,
    CriticInputs,
    LossInputs,
    SegmentTargets,
)
from tunix_common.algorithms.grpo import Grpo
from tunix_common.episodes import replies_of

if TYPE_CHECKING:
    from collections.abc import Mapping

    from jax import Array

    from tunix_common.config.train import TrainConfig


class _ReplyEnd(NamedTuple):
    """The last token of a reply, as GAE's recursion sees it."""

    position: int
    reward: float
    discount: float


class Ppo(Grpo):
    """GRPO's loss, with an advantage for each token that comes from a critic and not from a group."""

    presets: ClassVar = {"ppo": {"advantage": "raw", "aggregation": "token", "dual_clip": 3.0}}
    has_critic = True

    def __init__(self, train: TrainConfig) -> None:
        super().__init__(train)
        self.columns = (
            *(column for column in Grpo.columns if column.name != "advantages"),
            Column("rewards", self._rewards),
            Column("discounts", self._discounts),
        )

    # In the broker

    def has_gradient(self, advantage: Advantage) -> bool:
        """An episode that earned nothing still differs from its value."""
        return True

    def _rewards(self, targets: SegmentTargets) -> np.ndarray:
        by_token = np.zeros(targets.positions[-1] + 1)
        for end in self._reply_ends(targets):
            by_token[end.position] = end.reward
        return by_token[targets.positions]

    def _discounts(self, targets: SegmentTargets) -> np.ndarray:
        by_token = np.full(targets.positions[-1] + 1, self.train.gamma, np.float64)
        for end in self._reply_ends(targets):
            by_token[end.position] = end.discount
        return by_token[targets.positions]

    def _reply_ends(self, targets: SegmentTargets) -> Iterator[_ReplyEnd]:
        """Those of this segment, last first."""
        gamma, replies = self.train.gamma, replies_of(targets.episode)
        if isinstance(targets.advantage, list):
            rewards = targets.advantage
        else:
            # The episode's total may differ from the environment's, as by a length penalty.
            rewards = [reply.reward for reply in replies[:-1]]
            rewards.append(targets.advantage - sum(rewards))
        following, later = None, 0.0  # The next reply, and the return from its first token on.
        for reply, reward in zip(reversed(replies), reversed(rewards), strict=True):
            if reply.segment == targets.segment:
                in_segment = targets.positions.searchsorted(reply.end)
                is_next_target = (
                    following is not None
                    and following.segment == reply.segment
                    and following.start in targets.positions[in_segment : in_segment + 1]
                )
                if is_next_target:
                    yield _ReplyEnd(reply.end - 1, reward, gamma)
                else:
                    yield _ReplyEnd(reply.end - 1, reward + gamma * later, 0)
            following = reply
            later = (reward + gamma * later) * gamma ** (reply.end - reply.start - 1)

    # In the trainer

    def loss(self, inputs: LossInputs) -> tuple[Array, dict[str, Array]]:
        assert inputs.values is not None
        advantages = self._gae(inputs.values, inputs.columns)
        return super().loss(inputs._replace(columns={**inputs.columns, "advantages": advantages}))

    def critic_loss(self, inputs: CriticInputs) -> tuple[Array, dict[str, Array]]:
        import jax
        import jax.numpy as jnp

        fixed = jax.lax.stop_gradient(inputs.values)
        returns = fixed + self._gae(fixed, inputs.columns)
        losses = (inputs.values - returns) ** 2 / 2
        metrics = {"value": fixed, "return": returns}
        if inputs.old_values is not None:
            bound, moved = self.train.value_clip or 0, fixed - inputs.old_values
            bounded = (inputs.old_values + jnp.clip(moved, -bound, bound) - returns) ** 2 / 2
            # Within the bound the two differ only by rounding, which must not stop the gradient.
            clipped = (jnp.abs(moved) > bound) & (bounded > losses)
            losses = jnp.where(clipped, bounded, losses)
            metrics["value_clipped"] = clipped
        return losses, metrics

    def _gae(self, values: Array, columns: Mapping[str, Array]) -> Array:
        """A[t] = error[t] + discount[t] * lambda * A[t + 1], in each row.

        A segment's last target has a discount of 0, so nothing passes from one to another.
        """
        import jax
        import jax.numpy as jnp

        def before(later: tuple[Array, Array], own: tuple[Array, Array]) -> tuple[Array, Array]:
            (later_factor, later_sum), (factor, own_sum) = later, own
            return factor * later_factor, own_sum + factor * later_sum

        discounts = columns["discounts"]
        errors = columns["rewards"] + discounts * jnp.roll(values, -1, axis=1) - values
        steps = (discounts * self.train.gae_lambda, errors)
        return jax.lax.associative_scan(before, steps, reverse=True, axis=1)[1]
