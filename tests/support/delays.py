"""A synchronous run in which each step has one delay planted in it, and whose clocks disagree."""

import asyncio
import os
import sys
import time
from pathlib import Path

from tunix_common.agents import Action, ModelAgent
from tunix_common.environments import ToolEnvironment

SECONDS = float(
    os.environ.get("PLANTED_SECONDS") or max(2, os.getloadavg()[0] / os.cpu_count() / 3)
)
"""Longer on a crowded machine, where the rest of a step takes longer too."""
GROUPS = 2
STEP_OF = {"tool": 2, "reward": 3, "sampler": 4, "weights": 5, "gate": 6}
CLOCKS = {"rollout": 300, "trainer": 100, "sampler": 200}
"""How many seconds ahead of the broker's."""


class Delayed(ToolEnvironment):
    """Only the last episode of a step is delayed. In the gate's step it waits for a file."""

    def __init__(self, task, gate, **kwargs):
        def is_delayed(place):
            return (kwargs["group_id"], kwargs["pair_index"]) == (STEP_OF[place] * GROUPS - 1, 1)

        def search() -> str:
            """Finds nothing."""
            time.sleep(SECONDS * is_delayed("tool"))
            while is_delayed("gate") and not Path(gate).exists():
                time.sleep(0.02)
            return "a"

        def judge(task, action):
            time.sleep(SECONDS * is_delayed("reward"))
            return float(kwargs["pair_index"])

        super().__init__(task, tools=[search], reward_fn=judge, tool_timeout=None, **kwargs)

    def _initial_observation(self):
        return "?"


class Searcher(ModelAgent):
    """Whatever the model says, it calls the tool and then answers."""

    searched = False

    def update_from_model(self, response, **kwargs):
        action = super().update_from_model(response, **kwargs)
        if self.searched:
            return action
        self.searched = True
        return Action(
            [{"id": "1", "type": "function", "function": {"name": "search", "arguments": "{}"}}]
        )


def plant():
    """Called as each service's Python starts."""
    service = next((name for name in CLOCKS if name in sys.orig_argv), None)
    if service:
        real = time.time
        time.time = lambda: real() + CLOCKS[service]
    if service == "sampler":
        _slow_down_sampler()


def _slow_down_sampler():
    from tunix_sampler.engines.embedded.engine import EmbeddedEngine
    from tunix_sampler.weights import follower

    generate, download = EmbeddedEngine.generate, follower.WeightFollower._download

    async def slow_generate(self, request):
        await asyncio.sleep(SECONDS / 2 * (self._version == STEP_OF["sampler"] - 1))
        async for chunk in generate(self, request):
            yield chunk

    async def slow_download(self, offer, *arguments):
        await asyncio.sleep(SECONDS * (offer.version == STEP_OF["weights"] - 1))
        return await download(self, offer, *arguments)

    EmbeddedEngine.generate, follower.WeightFollower._download = slow_generate, slow_download
