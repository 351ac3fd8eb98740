"""When the launcher gives up on a service, and how a service's own failure ends its process."""

import asyncio
import io
import signal
import subprocess
import sys
import textwrap

import pytest
from rich.console import Console

from tests.support.network import bare_config, free_address, own_server
from tests.support.runs import write_run_file
from tunix_common.config import load_run_file
from tunix_common.errors import HAS_FAILED
from tunix_console.local import launcher
from tunix_console.local.processes import Process
from tunix_console.views.progress import Progress


@pytest.fixture
def launch(tiny_model, tmp_path, monkeypatch):
    """Launches a run whose one service is this Python code. Returns the error and the starts."""

    def launch(code):
        run_file = write_run_file(tmp_path, tiny_model, faults={"max_restarts": 2})
        config, log = load_run_file(run_file), tmp_path / "broker.log"
        command = [sys.executable, "-uc", f"import os; print('started'); {code}"]
        process = Process("broker", "broker", free_address(), command, log)
        monkeypatch.setattr(launcher, "plan_processes", lambda *_: [process])
        monkeypatch.setattr(launcher.signal, "signal", lambda *_: None)
        with pytest.raises(launcher.RunFailed) as failure:
            launcher.launch(config, run_file, [], Progress(config, Console(file=io.StringIO())))
        return str(failure.value), log.read_text().count("started")

    return launch


def test_restarts_are_limited(launch):
    error, starts = launch("os.kill(os.getpid(), 9)")
    assert starts == 3
    assert "killed by SIGKILL" in error and "faults.max_restarts" in error


@pytest.mark.parametrize("status", [1, 2])
def test_a_service_that_cannot_start_is_not_restarted(launch, status):
    error, starts = launch(f"print('the cause'); exit({status})")
    assert starts == 1
    assert "the cause" in error


@pytest.mark.parametrize(
    ("last_words", "starts", "told"),
    [("a child's warning", 3, "was stuck"), (HAS_FAILED, 1, "exited with status 1")],
)
def test_stacks_mean_stuck_unless_a_failure_follows(launch, last_words, starts, told):
    dump = "import faulthandler; faulthandler.dump_traceback()"
    error, started = launch(f"{dump}; print({last_words!r}); exit(1)")
    assert started == starts and told in error


def test_a_service_is_not_restarted_with_another_run_file_than_its_peers(launch, tmp_path):
    change = f"print('seed: 5', file=open({str(tmp_path / 'run.yaml')!r}, 'a'), flush=True)"
    error, starts = launch(f"{change}; os.kill(os.getpid(), 9)")
    assert starts == 1
    assert "the run file has changed" in error


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        ("RuntimeError('the pump broke')", 1, "RuntimeError: the pump broke"),
        ("OSError(28, 'No space left on device')", 2, "The disk is full."),
    ],
)
def test_a_background_task_that_raises_ends_the_process_with_its_error(
    tiny_model, tmp_path, error, status, message
):
    code = f"""
        from tunix_broker.store.journals import Journal
        from tunix_console.cli import main

        def update(self):
            raise {error}

        Journal.update = update
        main()
    """
    arguments = [
        "serve",
        "broker",
        write_run_file(tmp_path, tiny_model),
        "--listen",
        free_address(),
    ]
    command = [sys.executable, "-c", textwrap.dedent(code), *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == status
    assert message in result.stderr


async def test_draining_ends_at_its_time_limit_whatever_is_held(tmp_path):
    config = bare_config(tmp_path)
    faults = config.faults.model_copy(update={"drain_timeout": 0.1})
    async with own_server(config.model_copy(update={"faults": faults})) as server:
        draining = asyncio.create_task(server.drained(is_idle=lambda: False))
        server.draining.set()
        assert await asyncio.wait([draining], timeout=120) == ({draining}, set())


def test_a_frozen_service_has_its_stack_logged_and_is_ended(tiny_model, tmp_path, monkeypatch):
    faults = {"max_restarts": 0, "stuck_timeout": 2}
    run_file = write_run_file(tmp_path, tiny_model, faults=faults)
    config = load_run_file(run_file)
    (broker,) = (p for p in launcher.plan_processes(config, run_file, []) if p.service == "broker")
    monkeypatch.setattr(launcher, "plan_processes", lambda *_: [broker])
    monkeypatch.setattr(launcher.signal, "signal", lambda *_: None)
    progress = Progress(config, Console(file=io.StringIO()))

    def freeze_soon(_):
        asyncio.get_running_loop().call_later(0.5, broker.child.send_signal, signal.SIGSTOP)

    monkeypatch.setattr(progress, "ready", freeze_soon)
    with pytest.raises(launcher.RunFailed, match="The broker was stuck"):
        launcher.launch(config, run_file, [], progress)
    assert "in run_service" in broker.log.read_text()
