"""Runs a server in a process of its own, so that its CPU time can be read apart from its peers'."""

import contextlib
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from tests.support.runs import TUNIXCTL
from tunix_console.local.processes import service_environment

_START_SECONDS = 120


def service(name: str, run_file: Path, address: str) -> contextlib.AbstractContextManager:
    """One of the product's services, as a container would start it."""
    return _listening([*TUNIXCTL, "serve", name, str(run_file), "--listen", address], address)


def bare_server(database: Path | str, address: str) -> contextlib.AbstractContextManager:
    command = [sys.executable, "-m", "benchmarks.bare", str(database), address]
    return _listening(command, address)


def cpu_seconds(process: psutil.Process) -> float:
    """Of all its threads, in user and system mode."""
    times = process.cpu_times()
    return times.user + times.system


@contextlib.contextmanager
def _listening(command: list[str], address: str) -> Iterator[psutil.Process]:
    with (
        tempfile.TemporaryFile("w+") as output,
        subprocess.Popen(command, stdout=output, stderr=output, env=service_environment()) as child,
    ):
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _accepts(address):
                if child.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit(f"Nothing listens on {address}.")
                time.sleep(0.05)
            yield psutil.Process(child.pid)
        except BaseException:
            output.seek(0)
            print(output.read()[-4000:], file=sys.stderr)
            raise
        finally:
            child.kill()


def _accepts(address: str) -> bool:
    host, _, port = address.rpartition(":")
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0
