"""The time that the progress thread sleeps until."""

import contextlib
import math
import sys
import threading
import time

import pytest

from aiocl._core.deadline import Deadline
from tests.support import naps_taken, no_timers


@contextlib.contextmanager
def asleep(deadline):
    """A thread that waits for the deadline, and the list of its naps."""
    thread = threading.Thread(target=deadline.wait)
    with naps_taken() as naps:
        thread.start()
        while not naps and thread.is_alive():
            time.sleep(0.001)
        try:
            yield thread, naps
        finally:
            deadline.move(0.0)
            thread.join()
            deadline.close()


@pytest.mark.parametrize("timers", [True, False], ids=["timers", "no timers"])
@pytest.mark.parametrize("first", [1e6, math.inf])
def test_the_thread_wakes_at_the_last_time_that_was_set(monkeypatch, timers, first):
    if not timers:
        no_timers(monkeypatch)
    deadline = Deadline()
    deadline.move(time.perf_counter() + first)
    with asleep(deadline) as (thread, _):
        deadline.move(due := time.perf_counter() + 0.02)
        thread.join()
        assert time.perf_counter() >= due


@pytest.mark.skipif(sys.platform != "linux", reason="it takes a timerfd")
def test_moving_it_does_not_wake_the_thread():
    deadline = Deadline()
    with asleep(deadline) as (thread, naps):
        for seconds in (3000, 1000, math.inf, 2000):
            deadline.move(time.perf_counter() + seconds)
            time.sleep(0.005)
        assert (thread.is_alive(), len(naps)) == (True, 1)
