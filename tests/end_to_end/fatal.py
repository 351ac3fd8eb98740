"""An environment that does to its host what the task says."""

import ctypes
import resource

from tunix_common.environments import BaseTaskEnv, EnvStepResult


class Fatal(BaseTaskEnv):
    def _initial_observation(self):
        return "?"

    def _step_impl(self, action):
        if self.task.get("do") == "segfault":
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            ctypes.string_at(0)
        if self.task.get("do") == "hold the GIL":
            ctypes.PyDLL(None).sleep(10_000)
        return EnvStepResult("", float(action == "a"), True)
