"""Turns the rewards of one group's graded episodes into advantages: float64 [episodes], in and out.

Where they are compared, equal rewards give exact zeros, which spares their group the forward pass.
"""

import numpy as np

_ROUNDING = 1e-12


def all_equal(rewards: np.ndarray) -> bool:
    """Whether the rewards differ by no more than rounding, as 0.1 + 0.2 and 0.3 do.

    Parts may cancel, as in 0.1 + 0.2 - 0.3, so the tolerance does not shrink with a reward below 1.
    """
    return bool(np.ptp(rewards) <= _ROUNDING * max(1, np.abs(rewards).max()))


def raw(rewards: np.ndarray) -> np.ndarray:
    """The rewards as they are, for an algorithm whose critic is the baseline."""
    return rewards


def centered(rewards: np.ndarray) -> np.ndarray:
    """Each reward less the group's mean."""
    if all_equal(rewards):
        return np.zeros_like(rewards)
    return rewards - rewards.mean()


def standardized(rewards: np.ndarray) -> np.ndarray:
    """Each reward's distance from the group's mean, in standard deviations."""
    return centered(rewards) / (rewards.std() + 1e-6)


def leave_one_out(rewards: np.ndarray) -> np.ndarray:
    """Each reward less the mean of the others."""
    return centered(rewards) * len(rewards) / max(len(rewards) - 1, 1)
