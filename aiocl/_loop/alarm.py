"""Waking the loop at a precise time. Its own timers round up to whole milliseconds."""

from __future__ import annotations

import ctypes
import os
import sys
import time
from collections.abc import Callable
from typing import Any

from aiocl._loop.base import Loop


class Alarm:
    """A timerfd that the loop watches. Python has its own wrapper only from 3.13."""

    _fd = -1

    def __init__(self, loop: Loop, callback: Callable[[], None]) -> None:
        """Raises OSError where there is no such timer."""
        if sys.platform != "linux":
            raise OSError("timerfd is Linux's.")
        libc = ctypes.PyDLL(None)
        self._fd = libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_NONBLOCK | os.O_CLOEXEC)
        if self._fd < 0:
            raise OSError("timerfd_create failed.")
        self._settime: Any = libc.timerfd_settime
        self._times = (ctypes.c_long * 4)()  # Seconds and nanoseconds: the period, then the wait.
        self._callback = callback
        try:
            self.close = loop.watch(self._fd, self._ring)  # From any thread.
        except (OSError, NotImplementedError) as error:
            raise OSError("This loop cannot watch a timer.") from error

    def set(self, seconds: float) -> None:
        """Ring once, less than a second from now, instead of at any time set before."""
        self._times[3] = max(int(seconds * 1e9), 1)
        self._settime(self._fd, 0, self._times, None)

    def __del__(self) -> None:
        """The loop has let go, because it was told to or because it has ended."""
        if self._fd >= 0:
            os.close(self._fd)

    def _ring(self) -> None:
        try:
            os.read(self._fd, 8)
        except BlockingIOError:  # It has been set anew meanwhile.
            return
        self._callback()
