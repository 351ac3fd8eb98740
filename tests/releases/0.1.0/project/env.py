"""A game of three turns, and an agent that rewrites its history."""

import os
import time

from tunix_common.agents import ModelAgent
from tunix_common.environments import BaseTaskEnv, EnvStepResult

# It starts at version 1 and is due in step 4, so the run cannot get past step 3 without it.
HELD_GROUP = 9


class Echo(BaseTaskEnv):
    """Each reply should hold the question's first letter. With HOLD set, a few episodes hang."""

    def __init__(self, task, *, group_id, pair_index):
        super().__init__(task, max_steps=3)
        self.index = pair_index
        in_training = group_id == HELD_GROUP and pair_index >= 2
        in_evaluation = group_id > HELD_GROUP and task.get("held_out") and task["question"] == "b"
        self.hangs = "HOLD" in os.environ and (in_training or in_evaluation)

    def _initial_observation(self):
        return self.task["question"]

    def _step_impl(self, action):
        while self.hangs:
            time.sleep(1)
        # The second term gives every group unequal rewards, and so a gradient.
        reward = (self.task["question"][0] in action) + self.index / 16
        return EnvStepResult("abc"[self.step_count - 1], reward, self.step_count == 3)


class Forgetful(ModelAgent):
    """Shows the model only the last observation, so that each turn begins a segment."""

    def update_from_env(self, *args, **kwargs):
        super().update_from_env(*args, **kwargs)
        self._messages = self._messages[-1:]
