"""The two ways to play a Harbor task: with the sandbox's tools, or with a program of the user's."""

import asyncio
import functools
import logging
import math
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from tunix_common.environments import EnvStepResult
from tunix_common.environments.program import Printed
from tunix_common.errors import InputError
from tunix_common.user_code import calls
from tunix_common.workloads.harbor.container import TaskContainer, obtain_image, settings_for
from tunix_common.workloads.harbor.folders import HarborTask, read_task
from tunix_common.workloads.sandbox.box import CommandResult, Sandbox
from tunix_common.workloads.sandbox.environment import SandboxEnvironment, Workspace
from tunix_common.workloads.sandbox.pool import is_on_kubernetes
from tunix_common.workloads.sandbox.program import SandboxProgramEnvironment
from tunix_common.workloads.sandbox.settings import Settings, read_settings
from tunix_common.workloads.sandbox.tools import show

_AT_ONCE = 4
_RETRY_SECONDS = 600
_log = logging.getLogger(__name__)


class _HarborWorkspace(Workspace):
    """A workspace that is a Harbor task's container, and is graded by that task's tests."""

    def __init__(
        self,
        task: dict[str, Any] | None = None,
        *,
        sandbox: dict[str, Any] | None = None,
        network: bool = False,
        variables: Mapping[str, Any] | None = None,
        check_solution: bool = True,
        **kwargs: Any,
    ) -> None:
        """`check_solution` is read by `can_start`."""
        if not (isinstance(network, bool) and isinstance(check_solution, bool)):
            raise InputError("`network` and `check_solution` must be true or false.")
        if not isinstance(variables or {}, Mapping):
            raise InputError(f"`variables` must be names and values, and is {variables!r}.")
        if read_settings(sandbox).image:
            raise InputError("sandbox.image: each Harbor task has its own image. Remove the key.")
        if network and is_on_kubernetes():
            raise InputError(
                "network: on Kubernetes, sandboxes have none. Put what the tasks download in their "
                "images, and remove the key."
            )
        super().__init__(task, sandbox=sandbox, **kwargs)
        if task:
            self._harbor = _task_of(task)
            self._sandbox = Sandbox(settings_for(self._harbor, sandbox, network))
            self._container = TaskContainer(self._harbor, self._sandbox, variables or {})
            self._prelude = self._container.prelude

    @classmethod
    def can_start(cls, task: dict[str, Any], args: dict[str, Any]) -> bool:
        return _preparations.is_done(_task_of(task), args)

    def _start_workspace(self) -> None:
        self._container.start(obtain_image(self._harbor, self._sandbox.settings))

    def final_reward_fn(self) -> Any:
        return self._container.grade()


class HarborEnvironment(_HarborWorkspace, SandboxEnvironment):
    """A Harbor task, which the model solves with the sandbox's tools. Use it with `ToolAgent`.

    Its tasks come from `tasks: {harbor: FOLDER}`. When the episode ends, the task's tests are copied in,
    and give the reward. The container has no network unless `network` is true. `variables` fills in a
    task's `${NAME}`. Before a task is first played its own solution must earn more than 0, unless
    `check_solution` is false.

    A task's `cpus`, `memory_mb`, `workdir`, `env`, `user` and time-outs are honoured, and
    `storage_mb` is not. Only the time in commands counts toward the agent's time-out, and
    `episode_timeout` must have room for that and the tests'. No `ENTRYPOINT` runs, and the agent's
    processes are killed before the tests. A task whose network has an allowlist gets no network.
    """

    def __init__(
        self, task: dict[str, Any] | None = None, *, max_steps: int = 50, **kwargs: Any
    ) -> None:
        super().__init__(task, max_steps=max_steps, **kwargs)

    def _initial_observation(self) -> Any:
        self._seconds_left = self._harbor.agent.timeout_sec or math.inf
        return super()._initial_observation()

    def _run(self, command: str, stdin: bytes = b"") -> CommandResult:
        """Only commands use up the agent's time, so that a busy sampler cannot change a reward."""
        if self._seconds_left <= 0:
            return CommandResult(b"", None, "The task's time is up.")
        start, seconds = time.monotonic(), min(self._sandbox.settings.timeout, self._seconds_left)
        ran = self._sandbox.run(self._prelude + command, stdin, max(round(seconds, 1), 0.1))
        self._seconds_left -= time.monotonic() - start
        return ran

    def _step_impl(self, action: Any) -> EnvStepResult:
        result = super()._step_impl(action)
        result.done = result.done or self._seconds_left <= 0
        return result


class HarborProgramEnvironment(_HarborWorkspace, SandboxProgramEnvironment):
    """A Harbor task, which a `command` or `function` of the user's solves inside its container.

    It has the arguments of `HarborEnvironment` and of a sandboxed program. The instruction is the
    task's `question`. At the agent's time-out the program is stopped, and the tests are run.
    """

    async def _run_command(self, base_url: str, api_key: str, printed: Printed) -> int:
        limit = asyncio.timeout(self._harbor.agent.timeout_sec)
        try:
            async with limit:
                return await super()._run_command(base_url, api_key, printed)
        except TimeoutError:
            if not limit.expired():
                raise
            return 0


def _task_of(task: Mapping[str, Any]) -> HarborTask:
    if "folder" not in task:
        raise InputError("This is not a Harbor task. Write `tasks: {harbor: FOLDER}`.")
    return read_task(Path(task["folder"]))


class _Preparations:
    """Gets each task's image and checks its tests in the background, once for each host."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._slots = threading.Semaphore(_AT_ONCE)
        self._begun: dict[tuple[Path, Settings], Future[None]] = {}
        self._failed_at: dict[Future[None], float] = {}

    def is_done(self, task: HarborTask, args: Mapping[str, Any]) -> bool:
        """Raises if it has failed. A registry may be down, so after a while it is tried again."""
        settings = settings_for(task, args.get("sandbox"), args.get("network", False))
        key, now = (task.folder, settings), time.monotonic()
        with self._lock:
            if key not in self._begun:
                prepare = functools.partial(self._prepare, task, settings, args)
                self._begun[key] = calls.submit(prepare)
            if not (preparing := self._begun[key]).done():
                return False
            if (error := preparing.exception()) is None:
                return True
            if now - self._failed_at.setdefault(preparing, now) > _RETRY_SECONDS:
                del self._begun[key], self._failed_at[preparing]
        raise InputError(str(error))

    def _prepare(self, task: HarborTask, settings: Settings, args: Mapping[str, Any]) -> None:
        with self._slots:
            _log.info("preparing the task %s", task.folder.name)
            image = obtain_image(task, settings)
            if args.get("check_solution", True) and task.has("solution/solve.sh"):
                _check_solution(task, image, Sandbox(settings), args.get("variables") or {})


def _check_solution(
    task: HarborTask, image: str, sandbox: Sandbox, variables: Mapping[str, Any]
) -> None:
    """Tests that cannot run here, as for want of a network, would give every episode a silent 0."""
    container = TaskContainer(task, sandbox, variables)
    try:
        container.start(image)
        solved = container.run_solution()
        reward = container.grade()
    finally:
        sandbox.close()
    if (total := sum(reward.values()) if isinstance(reward, dict) else reward) <= 0:
        raise InputError(
            f"The task `{task.folder.name}` gives its own solution {total:g}. If that or the tests "
            "download something, put it in the image or set `network: true`. To play the task anyway, "
            f"set `check_solution: false`. The solution: {show(solved, 300)} The tests: "
            f"{container.test_output}"
        )


_preparations = _Preparations()
