"""The tiny learning task, behind the tools of the `slow_tools` benchmark."""

import asyncio

from benchmarks.slow_tools_env import latencies
from tests.support.environments import Echo
from tunix_common.environments import EnvStepResult


class SlowToolsEcho(Echo):
    """Each of its two turns takes half of what an episode's tools take there.

    A held-out task takes no time, so that an evaluation is of the weights of one moment.
    """

    def __init__(self, task: dict, *, repeat: int, **kwargs) -> None:
        super().__init__(task, **kwargs)
        seconds = sum(latencies(repeat, kwargs["group_id"], kwargs["pair_index"]))
        self.turn_seconds = 0 if task.get("held_out") else seconds / 2

    async def _step_impl(self, action: str) -> EnvStepResult:
        await asyncio.sleep(self.turn_seconds)
        return super()._step_impl(action)
