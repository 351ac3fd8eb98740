"""Environments of the verifiers library, which drives the loop itself and calls our endpoint.

Each episode has a process of its own. verifiers pins packages that ours conflict with, its reward
functions expect a main thread, and one that hangs must be killed.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tunix_common.environments import ProgramEnvironment
from tunix_common.errors import InputError
from tunix_common.user_code.loading import import_folders
from tunix_common.workloads import verifiers_runner
from tunix_common.workloads.checks import trial_instance
from tunix_common.workloads.verifiers_runner import KEY, SETTINGS, URL


class VerifiersEnvironment(ProgramEnvironment):
    """Plays a verifiers environment, and takes its weighted rewards as named parts.

    `config` is what verifiers' own files have under `[env]`: the `taskset`, and the `agent` with its
    harness and runtime. The tasks come from `verifiers_tasks`. `python` is one that has verifiers and
    the taskset, by default the host's own.

    The runtime must be named and local, since verifiers' default is Prime's cloud. Its judges still
    call the endpoint in their own settings, which by default is Prime's. Each episode starts a
    Python and its own tool servers, which takes seconds of CPU, so give a costly server a `url`.
    """

    def __init__(
        self,
        task: dict[str, Any] | None = None,
        *,
        config: Mapping[str, Any] | None = None,
        python: str | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(config, Mapping):
            raise InputError(
                "VerifiersEnvironment needs `config: {taskset: {id: ...}, agent: ...}`."
            )
        _check_taskset(config.get("taskset"), "config.taskset")
        super().__init__(task, command=_command(python, "play"), **kwargs)
        self._config = dict(config)
        self._python = python
        self._result: dict[str, Any] = {}

    @classmethod
    def start_host(cls, args: dict[str, Any]) -> None:
        if trial := trial_instance(cls, args):
            list(_ask(trial._python, "prepare", trial._config, trial._variables))

    def _variables_for(self, base_url: str, api_key: str) -> dict[str, str]:
        """Not the SDKs' usual ones: a judge in a reward function would find them, and be trained."""
        own = {SETTINGS: json.dumps(self._config), URL: base_url, KEY: api_key}
        return self._variables | _search_path(self._folder) | own

    def _answer_in(self, output: str) -> Any:
        self._result = json.loads(output)
        if "error" in self._result:
            raise RuntimeError(f"verifiers: {self._result['error']}")
        return ""

    def final_reward_fn(self) -> Any:
        """verifiers does not grade an episode that the run's `max_turns` cuts off, so that earns 0."""
        if "error" in self._result:  # The host overlooks a program's failure after a limit.
            raise RuntimeError(f"verifiers: {self._result['error']}")
        return self._result.get("reward", 0.0)


def verifiers_tasks(
    taskset: Mapping[str, Any], python: str | None = None
) -> Iterator[dict[str, Any]]:
    """Yields a taskset's tasks. Give it the same `taskset` and `python` as the environment."""
    _check_taskset(taskset, "taskset")
    for response in _ask(python, "tasks", dict(taskset), {}):
        yield response["task"]


def _check_taskset(taskset: Any, key: str) -> None:
    if not (isinstance(taskset, Mapping) and taskset.get("id")):
        raise InputError(f"`{key}` must name one, as in {{id: my-taskset}}, and is {taskset!r}.")


def _command(python: str | None, job: str) -> list[str]:
    if python and "/" in python:
        # Not resolved: a virtual environment's Python is a link to one without its packages.
        near = [folder / python for folder in import_folders() if (folder / python).exists()]
        python = str(near[0]) if near else python
    return [python or sys.executable, "-P", verifiers_runner.__file__, job]


def _search_path(*more: Path) -> dict[str, str]:
    """So that the script, and the tool servers that it starts, find a taskset beside the run file."""
    folders = [*filter(None, [os.environ.get("PYTHONPATH")]), *map(str, [*more, *import_folders()])]
    return {"PYTHONPATH": os.pathsep.join(folders)}


def _ask(
    python: str | None, job: str, settings: dict[str, Any], variables: Mapping[str, str]
) -> Iterator[dict[str, Any]]:
    env = {**os.environ, **variables, **_search_path(), SETTINGS: json.dumps(settings)}
    try:
        process = subprocess.Popen(_command(python, job), env=env, stdout=subprocess.PIPE)
    except OSError as error:
        raise InputError(f"python: `{python}` cannot be started: {error.strerror}.") from error
    with process:
        assert process.stdout
        try:
            for response in map(json.loads, process.stdout):
                if "error" in response:
                    raise InputError(f"verifiers: {response['error']}")
                yield response
            if status := process.wait():
                raise InputError(f"verifiers' process ended with status {status}.")
        finally:
            process.kill()  # A taskset may be endless.
