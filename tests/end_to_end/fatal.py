"""An environment that does to its host what the task says."""

import ctypes
import resource

from tests.support.environments import Echo


class Fatal(Echo):
    def _step_impl(self, action):
        if self.task.get("do") == "segfault":
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            ctypes.string_at(0)
        if self.task.get("do") == "hold the GIL":
            ctypes.PyDLL(None).sleep(10_000)
        return super()._step_impl(action)
