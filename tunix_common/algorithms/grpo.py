"""GRPO and its relatives: Dr. GRPO, DAPO, RLOO, GSPO and CISPO.

All of them compare the rewards in a group, give every token of an episode that episode's advantage,
and correct for stale weights by the ratio of the trainer's probability to the sampler's. They differ
only in the defaults of a few keys under `train`, most of which name a small function. The built-in
ones are in `advantages`, `aggregations`, `filters` and `losses`, and a user may name their own.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from tunix_common.algorithms.base import (
    Advantage,
    Algorithm,
    Column,
    EpisodeJson,
    LossInputs,
    SegmentTargets,
)
from tunix_common.algorithms.configured import ConfiguredFunction
from tunix_common.errors import InputError

if TYPE_CHECKING:
    from jax import Array

    from tunix_common.config.train import TrainConfig

# exp of this, times an advantage, is still far from overflowing when the gradient is squared.
_MAX_LOG_RATIO = 20


class Grpo(Algorithm):
    """Policy gradient with a group's rewards as the baseline, and no critic."""

    presets: ClassVar = {
        "grpo": {},
        "dr_grpo": {"advantage": "centered", "aggregation": "episode_sum"},
        "dapo": {"aggregation": "token", "filter": "keep_unequal"},
        "rloo": {"advantage": "leave_one_out", "aggregation": "episode_sum", "loss": "truncate"},
        "gspo": {"ratio": "episode"},
        "cispo": {"aggregation": "token", "loss": "truncate"},
    }
    columns = (*Algorithm.columns, Column("advantages", SegmentTargets.advantages))

    def __init__(self, train: TrainConfig) -> None:
        super().__init__(train)
        self._advantage = ConfiguredFunction(train, "advantage")
        self._filter = ConfiguredFunction(train, "filter")
        self._aggregation = ConfiguredFunction(train, "aggregation")
        self._loss = ConfiguredFunction(train, "loss")

    @classmethod
    def with_defaults(cls, name: str, keys: Mapping[str, Any]) -> dict[str, Any]:
        """The scale of `clip` and `clip_high` depends on what they bound."""
        keys = super().with_defaults(name, keys)
        if keys.get("loss") == "truncate":
            low, high = 1.0, 1.0
        elif keys.get("loss") == "dppo":
            low, high = 0.2, 0.2
        elif keys.get("ratio") == "episode":
            low, high = 3e-4, 4e-4
        else:
            low, high = 0.2, 0.28 if name == "dapo" else 0.2
        return {"clip": low, "clip_high": keys.get("clip", high)} | keys

    # In the broker

    def check(self) -> None:
        for function in (self._advantage, self._filter, self._aggregation):
            function.load_without_jax()

    def check_group_size(self, size: int) -> None:
        train = self.train
        if size > 1 or train.steps == 0:
            return
        # A user's own function may well do without a second episode.
        if self.compares_episodes and ":" not in train.advantage:
            setting = f"`algorithm: {train.algorithm}` with `advantage: {train.advantage}`"
            cure = "write `advantage: raw`" if self.has_critic else "write `algorithm: ppo`"
        elif train.filter == "keep_unequal":
            setting, cure = "`filter: keep_unequal`", "write `filter: keep_all`"
        elif train.keep_widest < 1:
            setting, cure = "`keep_widest`", "leave that key out"
        else:
            return
        raise InputError(
            f"rollout.group_size: {setting} compares the episodes of a group, and a group of 1 has "
            f"nothing to compare. Raise group_size, or under `train`, {cure}."
        )

    @property
    def compares_episodes(self) -> bool:
        return self.train.advantage != "raw"

    @property
    def reads_episodes(self) -> bool:
        by_length = self.train.length_penalty is not None or self.train.mask_cut_off
        return by_length or self._advantage.takes_episodes or self._filter.takes_episodes

    def advantages(
        self, rewards: Sequence[float], episodes: Sequence[EpisodeJson] = ()
    ) -> Sequence[Advantage | None] | None:
        # Each function gets an array of its own, since a user's may change it.
        array = np.array(rewards, np.float64)
        if not self._filter.numbers(array.copy(), (), "True or False", episodes=episodes):
            return None
        if penalty := self.train.length_penalty:
            lengths = [sum(r["end"] - r["start"] for r in e["replies"]) for e in episodes]
            array -= np.interp(lengths, [penalty.start, penalty.end], [0, penalty.size])
        advantages = self._advantage.advantages(array, episodes)
        if not self.train.mask_cut_off:
            return advantages
        return [None if _is_cut_off(e) else a for e, a in zip(episodes, advantages, strict=True)]

    def weigh(self, tokens: int) -> tuple[float, float]:
        expected = "two finite numbers, neither negative"
        weight, share = self._aggregation.numbers(tokens, (2,), expected, least=0)
        return weight, share

    def has_gradient(self, advantage: Advantage) -> bool:
        return bool(np.any(advantage)) or self.train.kl > 0 or self.train.entropy_bonus > 0

    @property
    def needs_whole_episodes(self) -> bool:
        return self.train.ratio == "episode"

    # In the trainer

    @property
    def needs_reference(self) -> bool:
        return self.train.kl > 0

    def loss(self, inputs: LossInputs) -> tuple[Array, dict[str, Array]]:
        import jax.numpy as jnp

        train, sampler_logprobs = self.train, inputs.columns["logprobs"]
        log_ratio = inputs.logprobs - sampler_logprobs
        if train.ratio == "episode":
            log_ratio = _episode_means(log_ratio, inputs)
        ratio = jnp.exp(jnp.minimum(log_ratio, _MAX_LOG_RATIO))
        losses, metrics = self._token_losses(inputs, ratio)
        if train.entropy_bonus:
            losses -= train.entropy_bonus * inputs.entropy
        if inputs.reference_logprobs is None:
            return losses, metrics
        # GRPO's estimate of the KL divergence, which is never negative.
        to_reference = jnp.minimum(inputs.reference_logprobs - inputs.logprobs, _MAX_LOG_RATIO)
        kl = jnp.expm1(to_reference) - to_reference
        return losses + train.kl * kl, metrics | {"kl": kl}

    def _token_losses(self, inputs: LossInputs, ratio: Array) -> tuple[Array, dict[str, Array]]:
        from tunix_common.algorithms.losses import Targets

        targets = Targets(
            logprobs=inputs.logprobs,
            sampler_logprobs=inputs.columns["logprobs"],
            ratio=ratio,
            advantages=inputs.columns["advantages"],
            clip=self.train.clip,
            clip_high=self.train.clip_high,
            dual_clip=self.train.dual_clip,
        )
        match self._loss(targets):
            case (losses, dict(metrics)) if all(
                getattr(array, "shape", None) == ratio.shape
                for array in (losses, *metrics.values())
            ):
                return losses, metrics
        raise InputError(
            f"{self._loss.label} must return the losses and a dict of metrics, which may be empty. "
            "Each array must have the shape of `targets.logprobs`."
        )


def _is_cut_off(episode: EpisodeJson) -> bool:
    finishes = [reply["finish"] for reply in episode["replies"]]
    return episode["status"] == "truncated" or "length" in finishes


def _episode_means(log_ratio: Array, inputs: LossInputs) -> Array:
    """GSPO's log ratio: its value is the episode's mean, and its gradient the token's own.

    If an episode's tokens have one advantage, the sum has the mean's gradient. If not, this is the
    paper's GSPO-token.
    """
    import jax
    import jax.numpy as jnp

    fixed, zeros = jax.lax.stop_gradient(log_ratio), jnp.zeros(log_ratio.size)
    totals = zeros.at[inputs.episodes].add(fixed)
    counts = zeros.at[inputs.episodes].add(inputs.real.astype(log_ratio.dtype))
    means = (totals / jnp.maximum(counts, 1))[inputs.episodes]
    return jnp.where(inputs.real, means, 0) + (log_ratio - fixed)
