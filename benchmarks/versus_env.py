"""The slow-tools environments, with a record of their episodes that neither system writes.

No training episode starts while the benchmark holds the lock on `gate`. So runs that go side by side
start together, once all have loaded and compiled.
"""

import fcntl
import json
import time
from pathlib import Path
from typing import Any

from benchmarks.groups_env import SlowToolsEcho
from benchmarks.slow_tools_env import SlowTools
from tunix_common.environments import BaseTaskEnv

RECORD = "episodes.jsonl"


class Recorded(BaseTaskEnv):
    """Appends a line to `RECORD` in `folder` as a training episode begins, and as it is closed."""

    def __init__(self, task: dict, *, folder: str, **kwargs: Any) -> None:
        super().__init__(task, **kwargs)
        self._folder = Path(folder)

    def _initial_observation(self) -> Any:
        if not self.task.get("held_out"):
            self._record("began")
            with (self._folder.parent / "gate").open("a") as gate:
                fcntl.flock(gate, fcntl.LOCK_SH)
        return super()._initial_observation()

    def close(self) -> None:
        if not self.task.get("held_out") and self.step_count == self.max_steps:
            self._record("ended")

    def _record(self, event: str) -> None:
        episode = self.extra_kwargs["group_id"], self.extra_kwargs["pair_index"]
        with (self._folder / RECORD).open("a") as file:
            file.write(json.dumps({"event": event, "episode": episode, "time": time.time()}) + "\n")


class RecordedSlowTools(Recorded, SlowTools):
    pass


class RecordedEcho(Recorded, SlowToolsEcho):
    pass
