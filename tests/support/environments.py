"""Environments for the tiny model."""

import random

from tunix_common.environments import BaseTaskEnv, EnvStepResult


class Echo(BaseTaskEnv):
    """After the first reply it says a letter, which the second reply must repeat."""

    def __init__(self, task, **kwargs):
        super().__init__(task, max_steps=2, **kwargs)
        self.letter = random.Random(self.seed).choice("abc")

    def _initial_observation(self):
        return "?"

    def _step_impl(self, action):
        if self.step_count == 1:
            return EnvStepResult(self.letter, 0.0, False)
        return EnvStepResult("", float(action == self.letter), True)


class UnpaidEcho(Echo):
    """It pays nothing, so only a judge or a teacher can tell what is right."""

    def _step_impl(self, action):
        result = super()._step_impl(action)
        return EnvStepResult(result.observation, 0.0, result.done)


class HalfHopeless(BaseTaskEnv):
    """Of every four tasks, one takes any reply, one none, and two only a single character."""

    def _initial_observation(self):
        return "?"

    def _step_impl(self, action):
        has_letter = action in ("a", "b", "c", "?")
        passes = (True, False, has_letter, has_letter)[self.task["id"] % 4]
        return EnvStepResult("", float(passes), True)
