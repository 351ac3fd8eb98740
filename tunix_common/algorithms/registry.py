"""The algorithms that `train.algorithm` can name."""

from typing import TYPE_CHECKING

from tunix_common.algorithms.base import Algorithm
from tunix_common.algorithms.grpo import Grpo

if TYPE_CHECKING:
    from tunix_common.config.train import TrainConfig

_CLASSES: list[type[Algorithm]] = [Grpo]
ALGORITHMS = {name: cls for cls in _CLASSES for name in cls.presets}


def algorithm_of(train: "TrainConfig") -> Algorithm:
    return ALGORITHMS[train.algorithm](train)
