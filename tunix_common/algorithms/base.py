"""What the broker and the trainer ask of a training algorithm.

Each builds the same object from the run file. The broker calls the methods that grade episodes and
fill the columns, and the trainer those that compute the loss. The broker must not load JAX, so an
algorithm imports it inside the trainer's methods.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tunix_common.episodes import replies_of
from tunix_common.protos.episode_pb2 import Episode
from tunix_common.rpc.arrays import FLOAT, INT, unpack_floats

if TYPE_CHECKING:
    from jax import Array

    from tunix_common.config.train import TrainConfig

Advantage = float | list[float]
"""One for all of an episode's tokens, or one for each of its replies."""
EpisodeJson = dict[str, Any]
"""An episode as `tunixctl episodes --json` prints it."""


class SegmentTargets(NamedTuple):
    """The sampled tokens of one segment of a graded episode. Each becomes a target of the loss."""

    episode: Episode
    segment: int
    positions: np.ndarray
    """Where the targets are in `episode.segments[segment]`."""
    advantage: Advantage
    weight: float
    """Each target's share of the loss, before the step's denominator."""
    environment: int
    """The place of the episode's environment in the run file."""

    def advantages(self) -> ArrayLike:
        """Each target's advantage, which is that of its reply, or one for all."""
        if not isinstance(self.advantage, list):
            return self.advantage
        by_token = np.zeros(self.positions[-1] + 1)
        for reply, advantage in zip(replies_of(self.episode), self.advantage, strict=True):
            if reply.segment == self.segment:
                by_token[reply.start : reply.end] = advantage
        return by_token[self.positions]


@dataclass(frozen=True, eq=False)
class Column:
    """An array with one entry for each target, which travels in every micro-batch.

    To add one, list it in an algorithm's `columns`, and read it in that algorithm's `loss`.
    """

    name: str
    read: Callable[[SegmentTargets], ArrayLike]
    """Gives a value for each of a segment's targets, or one for all. It runs in the broker."""
    dtype: np.dtype = FLOAT


def _sampler_logprobs(targets: SegmentTargets) -> np.ndarray:
    return unpack_floats(targets.episode.segments[targets.segment].logprobs)[targets.positions]


class LossInputs(NamedTuple):
    """One micro-batch after the forward pass. Arrays are [rows, targets], and 0 where not `real`."""

    real: Array
    """False for padding."""
    logprobs: Array
    entropy: Array
    """It has a gradient only with `train.entropy_bonus`."""
    reference_logprobs: Array | None
    """The starting model's, if the algorithm `needs_reference`."""
    episodes: Array
    """Numbers the micro-batch's episodes, if the algorithm `needs_whole_episodes`."""
    columns: Mapping[str, Array]
    parameters: Mapping[str, Array]
    """The current values of the algorithm's `own_parameters`."""
    values: Array | None = None
    """The critic's, with no gradient, if the algorithm `has_critic`."""


class CriticInputs(NamedTuple):
    """One micro-batch after the critic's forward pass. Arrays are [rows, targets], as above.

    A segment's targets are next to each other in one row, in their order.
    """

    values: Array
    """The value of the tokens before each target."""
    old_values: Array | None
    """With `train.value_clip`, those of the critic as it was before its last update."""
    columns: Mapping[str, Array]


class Algorithm(abc.ABC):
    """Says how graded episodes become a loss. `registry` lists the algorithms by name."""

    presets: ClassVar[Mapping[str, Mapping[str, Any]]]
    """Each value of `train.algorithm` that chooses this class, with its defaults for other keys."""

    columns: tuple[Column, ...] = (
        Column("logprobs", _sampler_logprobs),
        Column("weights", lambda targets: targets.weight),
        Column("environments", lambda targets: targets.environment, INT),
    )
    """The trainer itself reads these three. A subclass adds its own to them."""

    has_critic: ClassVar[bool] = False
    """Whether the trainer holds a second model, which gives values and learns by `critic_loss`."""

    def __init__(self, train: TrainConfig) -> None:
        self.train = train

    @classmethod
    def with_defaults(cls, name: str, keys: Mapping[str, Any]) -> dict[str, Any]:
        """The `train` section as written, plus the defaults of the preset `name`."""
        return {**cls.presets[name], **keys}

    # In the broker

    def check(self) -> None:  # noqa: B027
        """Raises InputError before the run starts, if the broker's methods could not work."""

    def check_group_size(self, size: int) -> None:  # noqa: B027
        """Raises InputError before the run starts, if such groups could teach nothing."""

    @property
    def compares_episodes(self) -> bool:
        """Whether an episode's baseline comes from its group, so that one alone teaches nothing."""
        return False

    @property
    def reads_episodes(self) -> bool:
        """Whether `advantages` needs more than rewards. The broker then reads the episodes back."""
        return False

    @abc.abstractmethod
    def advantages(
        self, rewards: Sequence[float], episodes: Sequence[EpisodeJson] = ()
    ) -> Sequence[Advantage | None] | None:
        """One for each of a group's graded episodes, or None to replace the group with another.

        None for an episode leaves it out of the loss and of the denominator. `episodes` is empty
        unless the algorithm `reads_episodes`. The answer is logged, so it is asked for only once.
        """

    @abc.abstractmethod
    def weigh(self, tokens: int) -> tuple[float, float]:
        """For an episode with so many targets: the weight of each, and its share of the denominator."""

    def denominator(self, tokens: Sequence[int]) -> float:
        """What a step's loss is divided by, given the number of targets in each of its episodes."""
        return sum(self.weigh(count)[1] for count in tokens) or 1

    def has_gradient(self, advantage: Advantage) -> bool:
        """Whether an episode with this advantage is worth a forward pass."""
        return True

    @property
    def needs_whole_episodes(self) -> bool:
        """Whether all of an episode's segments must be in one micro-batch."""
        return False

    # In the trainer

    @property
    def needs_reference(self) -> bool:
        """Whether the loss reads the starting model's logprobs, which costs a forward pass."""
        return False

    def own_parameters(self) -> dict[str, np.ndarray]:
        """The first values of what it trains beside the policy, in float32.

        They are in every checkpoint. Only the policy's parameters are published and exported.
        """
        return {}

    @abc.abstractmethod
    def loss(self, inputs: LossInputs) -> tuple[Array, dict[str, Array]]:
        """Each target's loss before its weight, and metrics of the same shape. Runs under `jax.jit`."""

    def critic_loss(self, inputs: CriticInputs) -> tuple[Array, dict[str, Array]]:
        """Like `loss`, for an algorithm that `has_critic`. The targets have the same weights."""
        raise NotImplementedError
