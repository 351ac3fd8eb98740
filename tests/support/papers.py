"""Each algorithm's objective as its paper states it, one episode at a time, in float64.

It uses none of the product's code and no automatic differentiation.
"""

from dataclasses import dataclass

import numpy as np


@dataclass
class Sample:
    """An episode's reward, and the logprobs of its sampled tokens."""

    reward: float
    current: np.ndarray
    old: np.ndarray
    reference: np.ndarray


def _normalized(reward, rewards):
    return (reward - np.mean(rewards)) / (np.std(rewards) + 1e-6)


def _ppo(ratio, advantage, low, high):
    return np.minimum(ratio * advantage, np.clip(ratio, 1 - low, 1 + high) * advantage)


# Each takes the logprobs to differentiate by, the episode, and its group's rewards. What is computed
# from `sample.current` has no gradient.


def grpo(logprobs, sample, rewards, beta=0):
    """Shao et al., 2024."""
    advantage = _normalized(sample.reward, rewards)
    inverse = np.exp(sample.reference - logprobs)
    kl = inverse - np.log(inverse) - 1
    return np.mean(_ppo(np.exp(logprobs - sample.old), advantage, 0.2, 0.2) - beta * kl)


def dr_grpo(logprobs, sample, rewards):
    """Liu et al., 2025."""
    return np.sum(_ppo(np.exp(logprobs - sample.old), sample.reward - np.mean(rewards), 0.2, 0.2))


def dapo(logprobs, sample, rewards):
    """Yu et al., 2025."""
    advantage = _normalized(sample.reward, rewards)
    return np.sum(_ppo(np.exp(logprobs - sample.old), advantage, 0.2, 0.28))


def rloo(logprobs, sample, rewards):
    """Ahmadian et al., 2024. On policy, as the paper is, the truncated weights are all 1."""
    baseline = (sum(rewards) - sample.reward) / (len(rewards) - 1)
    weights = np.minimum(np.exp(sample.current - sample.old), 2)
    return (sample.reward - baseline) * np.sum(weights * logprobs)


def gspo(logprobs, sample, rewards):
    """Zheng et al., 2025."""
    ratio = np.exp(np.sum(logprobs) - np.sum(sample.old)) ** (1 / len(logprobs))
    return _ppo(ratio, _normalized(sample.reward, rewards), 3e-4, 4e-4)


def dppo(logprobs, sample, rewards, delta=0.2):
    """The binary total-variation mask of arXiv 2602.04879, on GRPO."""
    advantage, ratio = _normalized(sample.reward, rewards), np.exp(sample.current - sample.old)
    too_far = np.abs(np.exp(sample.current) - np.exp(sample.old)) > delta
    outwards = ratio > 1 if advantage > 0 else ratio < 1
    return np.mean(~(too_far & outwards) * np.exp(logprobs - sample.old) * advantage)


def cispo(logprobs, sample, rewards):
    """MiniMax-M1, 2025, with no lower bound and a ceiling of 2."""
    weights = np.minimum(np.exp(sample.current - sample.old), 2)
    return np.sum(weights * _normalized(sample.reward, rewards) * logprobs)


def loss_and_gradients(objective, groups):
    """Takes a list of Samples for each group. Returns a gradient for each Sample's logprobs."""
    samples = [(sample, [other.reward for other in group]) for group in groups for sample in group]
    divisor = sum(len(sample.current) if objective in (dapo, cispo) else 1 for sample, _ in samples)
    loss, gradients, nudge = 0, [], 1e-7
    for sample, rewards in samples:
        loss -= objective(sample.current, sample, rewards) / divisor
        differences = [
            objective(sample.current - step, sample, rewards)
            - objective(sample.current + step, sample, rewards)
            for step in nudge * np.eye(len(sample.current))
        ]
        gradients.append(np.array(differences) / (2 * nudge * divisor))
    return loss, gradients


def gae(rewards, values, gamma, lam, stretches=None):
    """Schulman et al., 2016, equation 16, for one episode's actions. Nothing follows the last.

    `stretches` numbers each action. Beyond an action's own stretch, its estimate has a lambda of 1.
    """
    errors = rewards + gamma * np.append(values[1:], 0) - values
    advantages = np.zeros(len(rewards))
    for t in range(len(rewards)):
        factor = 1
        for later in range(t, len(rewards)):
            advantages[t] += factor * errors[later]
            goes_on = stretches is None or stretches[later + 1 : later + 2] == [stretches[t]]
            factor *= gamma * (lam if goes_on else 1)
    return advantages


def dual_clip_ppo(logprobs, old, advantages, low=0.2, high=0.2, dual=3):
    """Each action's loss: Schulman et al., 2017, with the dual clip of Ye et al., 2020."""
    surrogate = _ppo(np.exp(logprobs - old), advantages, low, high)
    return -np.where(advantages < 0, np.maximum(surrogate, dual * advantages), surrogate)


def clipped_value_loss(values, old_values, returns, bound):
    """Each action's loss, as Engstrom et al., 2020, describe PPO's, with the usual larger of two."""
    bounded = np.clip(values, old_values - bound, old_values + bound)
    return np.maximum((values - returns) ** 2, (bounded - returns) ** 2) / 2


def slopes(losses, at, nudge=1e-7):
    """The derivative of a function that works element by element."""
    return (losses(at + nudge) - losses(at - nudge)) / (2 * nudge)
