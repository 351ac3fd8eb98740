"""Episodes of a fixed shape, for the `slice` benchmark. With its tokenizer, a letter is a token."""

import random
import string

from tunix_common.environments import BaseTaskEnv, EnvStepResult


class Shaped(BaseTaskEnv):
    def __init__(self, task, *, pair_index, prompt, observation, turns, **kwargs):
        super().__init__(task, max_steps=turns, **kwargs)
        self._prompt, self._observation, self._index = prompt, observation, pair_index

    def _initial_observation(self):
        return self._letters(self._prompt, random.Random(self.seed))

    async def _step_impl(self, action):
        # No reward is its group's mean, so that every episode is trained.
        return EnvStepResult(self._letters(self._observation, random), 2.0**self._index, False)

    def _letters(self, count, draw):
        return "".join(draw.choices(string.ascii_uppercase, k=count))
