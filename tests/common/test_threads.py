import threading
from concurrent.futures import FIRST_COMPLETED, wait

import pytest

from tunix_common.user_code.calls import Threads


def test_threads_do_not_grow_with_the_number_of_calls():
    threads, running, seen = Threads(), set(), set()
    for _ in range(20_000):
        if len(running) == 20:
            running = wait(running, return_when=FIRST_COMPLETED).not_done
        running.add(threads.submit(lambda: seen.add(threading.get_ident())))
    wait(running)
    # A thread is free a moment after its result is out, so there may be more than 20.
    assert len(seen) < 100


def test_no_call_waits_for_another():
    threads, everyone = Threads(), threading.Barrier(100, timeout=60)
    calls = [threads.submit(everyone.wait) for _ in range(100)]
    assert sorted(call.result() for call in calls) == list(range(100))


def test_an_error_reaches_the_caller():
    with pytest.raises(ValueError, match="invalid literal"):
        Threads().submit(int, "x").result()
