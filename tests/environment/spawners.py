"""Environments that start processes. They are in a file of their own so that a worker starts fast."""

import ctypes
import os
import subprocess
from pathlib import Path

from tunix_common.environments import BaseTaskEnv, EnvStepResult


class Parent(BaseTaskEnv):
    """Starts a child, one in a session of its own and an orphan, and says all the process ids."""

    def _initial_observation(self):
        sleep = ["sleep", "600"]
        children = [subprocess.Popen(sleep), subprocess.Popen(sleep, start_new_session=True)]
        orphan = subprocess.check_output("sleep 600 >/dev/null 2>&1 & echo $!", shell=True)
        return [os.getpid(), int(orphan), *(child.pid for child in children)]

    def _step_impl(self, action):
        self.note("step")
        if action == "crash":
            os._exit(7)
        if action == "die":
            os.kill(os.getpid(), 9)
        if action == "sleep":
            ctypes.CDLL(None).sleep(600)
        if action == "hold the GIL":
            ctypes.PyDLL(None).sleep(600)
        return EnvStepResult("", 0, True)

    def close(self):
        self.note("close")

    def note(self, event):
        with Path(self.extra_kwargs["notes"]).open("a") as file:
            print(event, file=file)


class Shell(BaseTaskEnv):
    """Runs its action as a command 25 times, and shows all that those wrote."""

    def _initial_observation(self):
        return "go"

    def _step_impl(self, action):
        # `preexec_fn` makes Python fork, as older libraries do, which is what runs gRPC's handlers.
        options = {"shell": True, "stderr": subprocess.STDOUT, "preexec_fn": lambda: None}
        outputs = [subprocess.check_output(action, **options) for _ in range(25)]
        return EnvStepResult(b"".join(outputs), 0, True)
