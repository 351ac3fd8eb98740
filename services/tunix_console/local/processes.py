"""The services of a run on this machine, as child processes on loopback.

Each child leads a process group and watches a pipe from here, so none outlives this process,
however it ends.
"""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tunix_common.config import RunConfig
from tunix_common.errors import EXIT_BAD_INPUT, EXIT_INTERRUPTED, HAS_FAILED
from tunix_console.local.accelerators import find_machine
from tunix_console.local.devices import DeviceLayout, Variables, choose_devices
from tunix_console.local.logs import CappedLog
from tunix_console.local.ports import reserve_addresses

_STOP_SECONDS = 3
_LOST_A_HOST = (EXIT_INTERRUPTED, -signal.SIGABRT)
# As faulthandler writes it. An exception's traceback has a comma before "in".
_STACK_FRAME = re.compile(r'\n  File ".*", line \d+ in ')


@dataclass
class Process:
    """One service of a local run: a child process that the launcher starts, watches and restarts.

    A trainer of several hosts is one Process, host 0, with the others as its `followers`.
    """

    name: str
    service: str
    address: str
    command: list[str]
    log: Path
    variables: Variables = field(default_factory=dict)
    """Those that give it its devices."""
    has_sampler: bool = False
    """Whether this trainer's process runs the sampler too. `address` is then the sampler's, which
    is the later of the two to be ready."""
    child: subprocess.Popen[bytes] | None = field(default=None, repr=False)
    followers: list["Process"] = field(default_factory=list)
    """The trainer's other hosts. They start and end with this one, as none can work alone."""

    def __post_init__(self) -> None:
        self._output = CappedLog(self.log)

    def start(self) -> None:
        for follower in self.followers:
            follower.start()
        self.log.parent.mkdir(parents=True, exist_ok=True)
        self.log.touch()
        with self._output.pipe() as log:
            self.child = subprocess.Popen(
                self.command,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=subprocess.STDOUT,
                env=service_environment() | self.variables,
                process_group=0,
            )

    @property
    def status(self) -> int | None:
        """The exit status, or None while it runs."""
        return self.cause._own_status

    @property
    def _own_status(self) -> int | None:
        return self.child.poll() if self.child else None

    @property
    def cause(self) -> "Process":
        """Which of this process and its followers caused the exit.

        When one trainer host fails, the others exit because they lost it. So an exit for any other
        reason is preferred. If none has exited, it is this process.
        """
        ended = [one for one in (self, *self.followers) if one._own_status is not None]
        for one in ended:
            if one._own_status not in _LOST_A_HOST:
                return one
        return ended[0] if ended else self

    def kill(self) -> None:
        """Ends the process and whatever it started."""
        for follower in self.followers:
            follower.kill()
        if self.child:
            # macOS refuses to signal a group whose only member has exited.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.child.pid, signal.SIGKILL)
            self.child.communicate()
            self.child = None
            self._output.catch_up()

    @property
    def was_stuck(self) -> bool:
        """Whether its watchdog ended it, which logs its threads' stacks. A child may log after that."""
        if self.status != 1:
            return False
        return bool(_STACK_FRAME.search(self.cause._end_of_log().rpartition(HAS_FAILED)[2]))

    def _end_of_log(self) -> str:
        return self._output.tail(4000)

    def describe_exit(self) -> str:
        if self.was_stuck:
            return "was stuck"
        status = self.status or 0
        if status >= 0:
            return f"exited with status {status}"
        guess = ", perhaps for lack of memory" if status == -signal.SIGKILL else ""
        return f"was killed by {signal.Signals(-status).name}{guess}"

    def explain_exit(self) -> str:
        cause = self.cause
        end = cause._end_of_log()
        _, found, refusal = f"\n{end}".rpartition("\nerror: ")
        if found and self.status == EXIT_BAD_INPUT:
            return f"The {cause.name} has stopped: {refusal.rstrip()}\nIts log is {cause.log}"
        tail = "\n".join(f"  {line}" for line in end.splitlines()[-8:])
        return f"The {cause.name} {self.describe_exit()}. The end of {cause.log}:\n{tail}"


def plan_processes(
    config: RunConfig, run_file: Path, overrides: Sequence[str], layout: DeviceLayout | None = None
) -> list[Process]:
    """Chooses a free port for each service, and a command line that tells it of the others."""
    layout = layout or choose_devices(config, find_machine())
    is_shared = layout.sampler_bytes is not None
    hosted = [environment for environment in config.environments if environment.cls]
    # The slowest to start come first. Each is a service, a name for --name, and a replica count.
    kinds: list[tuple[str, str | None, int]] = [
        ("trainer", None, 0 if config.train.steps == 0 else config.train.hosts),
        ("sampler", None, 1 if is_shared else len(layout.samplers)),
        ("teacher", None, len(layout.teachers)),
        ("broker", None, 1),
        ("rollout", None, config.rollout.replicas),
        *(("environment", environment.name, environment.replicas) for environment in hosted),
    ]
    free = iter(reserve_addresses(sum(count for _, _, count in kinds) + 1))
    addresses = {
        (service, name): [next(free) for _ in range(count)] for service, name, count in kinds
    }
    network = {
        "broker": addresses["broker", None][0],
        "trainer": next(iter(addresses["trainer", None]), config.network.trainer),
        "coordinator": next(free),
        "samplers": addresses["sampler", None] or config.network.samplers,
        "teachers": addresses["teacher", None] or config.network.teachers,
        "environments": {e.name: addresses["environment", e.name] for e in hosted},
    }
    common = [
        str(run_file),
        *overrides,
        *(f"network.{k}={json.dumps(v)}" for k, v in network.items()),
    ]
    for_samplers = [f"sampler.{key}={value}" for key, value in layout.sampler_settings.items()]

    processes = []
    for (service, name), replicas in addresses.items():
        if service == "sampler" and is_shared:
            continue
        for number, address in enumerate(replicas):
            label = f"{service}-{name}" if name else service
            if len(replicas) > 1:
                label += f"-{number}"
            python = sys.executable
            if service == "sampler" and config.sampler.python:
                python = str(config.sampler.python)
            command = [python, "-P", "-m", "tunix_console", "serve", service, *common]
            command += ["--tied", "--listen", address, "--name", name or label]
            variables = layout.others
            if service == "trainer":
                command += ["--host-index", str(number)]
                variables = layout.trainer
            elif service == "sampler":
                command += for_samplers
                variables = layout.samplers[number]
            elif service == "teacher":
                variables = layout.teachers[number]
            log = config.run_dir / "logs" / f"{label}.log"
            processes.append(Process(label, service, address, command, log, variables))
    if trainers := [process for process in processes if process.service == "trainer"]:
        trainers[0].name, trainers[0].followers = "trainer", trainers[1:]
    if is_shared:
        trainers[0].command += ["--sampler-bytes", str(layout.sampler_bytes), *for_samplers]
        trainers[0].address, trainers[0].has_sampler = addresses["sampler", None][0], True
    return [process for process in processes if process not in trainers[1:]]


def stop_all(processes: Sequence[Process], drain_seconds: float = 0) -> None:
    """Stops the workers first, so that the hosts can close the environments of their episodes.

    The trainer then has `drain_seconds` for a last checkpoint, if the broker is there to log it.
    """
    try:
        for process in processes:
            if process.service in ("rollout", "sampler", "teacher"):
                process.kill()
        if any(process.service == "broker" and process.status is None for process in processes):
            _terminate([p for p in processes if p.service == "trainer"], drain_seconds)
        _terminate([p for p in processes if p.service != "trainer"], _STOP_SECONDS)
    finally:
        for process in processes:
            process.kill()


def _terminate(processes: Sequence[Process], seconds: float) -> None:
    running = [process.child for process in processes if process.child]
    for child in running:
        child.terminate()
    deadline = time.monotonic() + seconds
    for child in running:
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(max(deadline - time.monotonic(), 0))


def service_environment() -> dict[str, str]:
    defaults = {
        "PYTHONUNBUFFERED": "1",
        # XLA allocates a step's buffers anew each time. Huge pages make that cheap, where glibc runs.
        "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
    }
    return defaults | dict(os.environ)
