"""Says from the rewards of a group's graded episodes whether to keep the group for training."""

import numpy as np

from tunix_common.algorithms.advantages import all_equal


def keep_all(rewards: np.ndarray) -> bool:
    return True


def keep_unequal(rewards: np.ndarray) -> bool:
    """DAPO's dynamic sampling: equal rewards teach nothing, so another group takes the place."""
    return not all_equal(rewards)
