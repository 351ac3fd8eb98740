"""A stuck service logs where it is and exits. A busy one is left alone."""

import subprocess
import sys
import textwrap

import pytest

from tests.support.network import bare_config
from tunix_common.runtime.watchdog import silence_limit


def run(body):
    script = f"""
import asyncio, ctypes, threading, time
from tunix_common.runtime import watchdog

def hold_the_gil():
    ctypes.PyDLL(None).sleep(1000)

def wait_for_a_device():
    threading.Event().wait()

async def main():
{textwrap.indent(textwrap.dedent(body), "    ")}

asyncio.run(main())
"""
    return subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=False
    )


def test_a_thread_that_holds_the_gil_is_named_and_ends_the_process():
    result = run("""
        watching = asyncio.create_task(watchdog.watch_event_loop(0.5))
        await asyncio.sleep(0)
        await asyncio.to_thread(hold_the_gil)
    """)
    assert result.returncode == 1 and "in hold_the_gil" in result.stderr


def test_a_long_call_in_a_thread_is_not_taken_for_stuck():
    result = run("""
        watching = asyncio.create_task(watchdog.watch_event_loop(2))
        with watchdog.deadline(2, "a computation"):
            pass
        await asyncio.to_thread(time.sleep, 2.5)
    """)
    assert (result.returncode, result.stderr) == (0, "")


def test_work_past_its_deadline_is_named_and_ends_the_process():
    result = run("""
        with watchdog.deadline(0.5, "a computation"):
            await asyncio.to_thread(wait_for_a_device)
    """)
    assert result.returncode == 1
    assert "in wait_for_a_device" in result.stderr and "stuck: a computation" in result.stderr


@pytest.mark.parametrize(
    ("service", "episode_timeout", "limit"),
    [("environment", 600, 120), ("environment", 50, 50), ("rollout", 1, 30), ("trainer", 1, 120)],
)
def test_short_episodes_shorten_only_their_own_services_limit(
    tmp_path, service, episode_timeout, limit
):
    config = bare_config(tmp_path)
    rollout = config.rollout.model_copy(update={"episode_timeout": episode_timeout})
    assert silence_limit(config.model_copy(update={"rollout": rollout}), service) == limit
