"""The algorithms that `train.algorithm` can name."""

from typing import TYPE_CHECKING

from tunix_common.algorithms.base import Algorithm
from tunix_common.algorithms.distill import Distill
from tunix_common.algorithms.grpo import Grpo
from tunix_common.algorithms.ppo import Ppo
from tunix_common.algorithms.sft import Sft

if TYPE_CHECKING:
    from tunix_common.config.train import TrainConfig


def _by_name(*classes: type[Algorithm]) -> dict[str, type[Algorithm]]:
    named: dict[str, type[Algorithm]] = {}
    for cls in classes:
        if taken := named.keys() & cls.presets:
            raise TypeError(f"{cls.__name__} needs `presets` of its own: `{min(taken)}` is taken.")
        named |= dict.fromkeys(cls.presets, cls)
    return named


ALGORITHMS = _by_name(Grpo, Ppo, Distill, Sft)


def algorithm_of(train: "TrainConfig") -> Algorithm:
    return ALGORITHMS[train.algorithm](train)
