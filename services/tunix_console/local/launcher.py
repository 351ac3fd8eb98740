"""Runs all services on this machine, and restarts those that crash or are stuck, until the run ends."""

import asyncio
import shutil
import signal
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tunix_broker.store.resuming import check_resumable
from tunix_common.config import RunConfig, load_run_file
from tunix_common.errors import EXIT_BAD_INPUT, EXIT_REMOVED, InputError
from tunix_common.protos import broker_pb2_grpc
from tunix_common.protos.broker_pb2 import WatchRequest, WatchResponse
from tunix_common.rpc.channels import PeerLost, connect, reconnecting
from tunix_common.rpc.server import LIVENESS
from tunix_common.runtime.watchdog import silence_limit
from tunix_console.local.devices import DeviceLayout
from tunix_console.local.processes import Process, plan_processes, stop_all
from tunix_console.local.run_folder import sole_use
from tunix_console.views.progress import Progress

_FULL_BELOW_BYTES = 2**20
# Liveness checks in a service's limit of silence. They are counted, and no clock is read, so that
# time in which the launcher itself did not run is not held against the service.
_CHECKS = 4


class RunFailed(Exception):
    """The run stopped before its end. The message says why."""


def launch(
    config: RunConfig,
    run_file: Path,
    overrides: Sequence[str],
    progress: Progress,
    layout: DeviceLayout | None = None,
) -> None:
    def file_has_changed() -> bool:
        try:
            return load_run_file(run_file, overrides) != config
        except InputError:
            return True

    with sole_use(config.run_dir):
        check_resumable(config)
        processes = plan_processes(config, run_file, overrides, layout)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            for process in processes:
                process.start()
            asyncio.run(_Supervisor(config, processes, progress, file_has_changed).run())
        except* (RunFailed, InputError) as failures:
            raise failures.exceptions[0] from None
        finally:
            stop_all(processes, config.faults.drain_timeout)


class _Supervisor:
    """Follows the broker's progress and the processes' health, until the run ends."""

    def __init__(
        self,
        config: RunConfig,
        processes: Sequence[Process],
        progress: Progress,
        file_has_changed: Callable[[], bool],
    ) -> None:
        self._config = config
        self._processes = processes
        self._progress = progress
        self._file_has_changed = file_has_changed
        self._headway = (0, 0)
        """The published step, and the trials that have narrowed the search for a fatal task."""
        self._samplers = sum(process.service == "sampler" for process in processes)

    async def run(self) -> None:
        (broker,) = (process for process in self._processes if process.service == "broker")
        async with connect(self._config, broker.address) as channel, asyncio.TaskGroup() as group:
            tasks = [group.create_task(self._keep_up(process)) for process in self._processes]
            stub = broker_pb2_grpc.BrokerServiceStub(channel)
            await reconnecting("broker", lambda: self._watch(stub))
            for task in tasks:
                task.cancel()

    async def _watch(self, broker: broker_pb2_grpc.BrokerServiceStub) -> None:
        async for update in broker.Watch(WatchRequest()):
            self._headway = update.published, update.lost_trials
            self._progress.show(update)
            if update.state == WatchResponse.STATE_FAILED:
                raise RunFailed(update.reason)
            if update.state == WatchResponse.STATE_FINISHED:
                return
        raise PeerLost

    async def _keep_up(self, process: Process) -> None:
        """Starts the process again whenever it ends, and raises once that is of no use."""
        restarts, headway, has_worked = 0, self._headway, False
        while True:
            has_worked |= await self._attend(process)
            if self._can_do_without(process):
                self._progress.warn(
                    f"the {process.name} does not agree with the trainer, and the run goes on "
                    f"without it. Its log is {process.log}"
                )
                process.kill()
                return
            if self._headway > headway:
                restarts = 0
            headway = self._headway
            self._check_restartable(process, restarts, has_worked)
            self._progress.warn(
                f"the {process.name} {process.describe_exit()}, and is being restarted. Its log is "
                f"{process.cause.log}"
            )
            process.kill()
            await asyncio.sleep(min(0.1 * 2**restarts, 5))
            process.start()
            restarts += 1

    def _can_do_without(self, process: Process) -> bool:
        if process.service != "sampler" or process.status != EXIT_REMOVED:
            return False
        self._samplers -= 1
        return self._samplers > 0

    async def _attend(self, process: Process) -> bool:
        """Waits for the process to end. Returns whether it became ready."""
        names = [process.name, "sampler"] if process.has_sampler else [process.name]
        for name in names:
            self._progress.starting(name)
        watching = None
        async with connect(self._config, process.address) as channel, asyncio.TaskGroup() as tasks:
            while process.status is None:
                if not watching and await _is_serving(channel):
                    for name in names:
                        self._progress.ready(name)
                    watching = tasks.create_task(self._end_if_silent(process, channel))
                elif not watching and process.child:
                    self._progress.still_starting(process.name, process.child.pid)
                await asyncio.sleep(0.2)
            if watching:
                watching.cancel()
        # The trainer leaves by itself when the run ends, and the broker is about to say so.
        if process.service == "trainer" and process.status == 0:
            await asyncio.sleep(2)
        return watching is not None

    async def _end_if_silent(self, process: Process, channel: grpc.aio.Channel) -> None:
        """Acts as Kubernetes' liveness probe does, on a process whose own watchdog cannot run."""
        seconds = silence_limit(self._config, process.service) / _CHECKS
        missed = 0
        while missed <= _CHECKS:
            asked = time.monotonic()
            if await _is_serving(channel, LIVENESS, seconds):
                missed = 0
                await asyncio.sleep(1)
            else:
                await asyncio.sleep(asked + seconds - time.monotonic())
                missed += 1
        self._progress.warn(f"the {process.name} has stopped answering, and is being ended.")
        assert process.child
        process.child.send_signal(signal.SIGCONT)  # If it was stopped, it now logs its stacks.
        await asyncio.sleep(1)
        process.child.kill()

    def _check_restartable(self, process: Process, restarts: int, has_worked: bool) -> None:
        """Raises RunFailed, with the end of the process's log, if restarting it would not help."""
        failed_to_start = not has_worked and process.status == 1 and not process.was_stuck
        if shutil.disk_usage(self._config.run_dir).free < _FULL_BELOW_BYTES:
            advice = (
                f"The disk that holds {self._config.run_dir} is full. Make room, and run the same "
                "command again to resume."
            )
        elif process.status in (EXIT_BAD_INPUT, EXIT_REMOVED) or failed_to_start:
            raise RunFailed(process.explain_exit().rstrip())
        elif restarts >= self._config.faults.max_restarts:
            advice = (
                f"It has used up faults.max_restarts ({restarts}) with no step published in between. "
                "Run the same command again to resume."
            )
        elif self._file_has_changed():
            advice = (
                "It was not restarted, because the run file has changed since the other services "
                "read it. Run the same command again to resume."
            )
        else:
            return
        raise RunFailed(f"{process.explain_exit()}\n{advice}")


async def _is_serving(channel: grpc.aio.Channel, name: str = "", seconds: float = 1) -> bool:
    try:
        answer = await health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(service=name), timeout=seconds
        )
    except grpc.aio.AioRpcError:
        return False
    return bool(answer.status == health_pb2.HealthCheckResponse.SERVING)
