"""Waiting in a thread that runs no loop."""

from __future__ import annotations

import threading
from collections.abc import Callable
from time import perf_counter

from aiocl._loop.base import Waiters

# A signal ends a lock's wait only on POSIX, and only if it is this thread that gets the signal.
_LONGEST_SLEEP = 0.1


def sleep_until(waiters: Waiters, done: Callable[[], object], deadline: float) -> bool:
    """Block until `done()`, by which time `waiters` is woken. Returns False at the deadline."""
    while not done():
        left = deadline - perf_counter()
        if left <= 0:
            return False
        bell = threading.Lock()
        bell.acquire()
        try:
            waiters[bell] = type(bell).release
            if not done():
                bell.acquire(timeout=min(left, _LONGEST_SLEEP))
        finally:
            waiters.pop(bell, None)
    return True
