"""Linux's timerfd. Python has its own wrapper only from 3.13."""

from __future__ import annotations

import ctypes
import math
import os
import sys
import time
from typing import Any


class Timer:
    """A descriptor that becomes readable when the time is up."""

    fd = -1

    def __init__(self, blocking: bool) -> None:
        """Raises OSError where there is no such timer."""
        if sys.platform != "linux":
            raise OSError("timerfd is Linux's.")
        libc = ctypes.PyDLL(None)
        flags = os.O_CLOEXEC | (0 if blocking else os.O_NONBLOCK)
        self.fd = libc.timerfd_create(time.CLOCK_MONOTONIC, flags)
        if self.fd < 0:
            raise OSError("timerfd_create failed.")
        self._settime: Any = libc.timerfd_settime

    def set(self, seconds: float) -> None:
        """Any thread. Be up once, this long from now, instead of at any time set before."""
        times = _Times()
        if seconds != math.inf:
            times[2], times[3] = divmod(int(seconds * 1e9) + 1 if seconds > 0 else 1, 10**9)
        self._settime(self.fd, 0, times, None)

    def read(self) -> None:
        """Sleep until the time is up, or raise BlockingIOError if the timer is not blocking."""
        os.read(self.fd, 8)

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)

    __del__ = close


_Times = ctypes.c_long * 4  # Seconds and nanoseconds: of the period, and then of the wait.
