"""Precise timers: Linux's timerfd, which Python wraps only from 3.13, and Windows' own.

On Windows, any other wait with a timeout ends only at a tick of 15.6 ms.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import sys
import time
from collections.abc import Iterator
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


if sys.platform == "win32":

    class BlockingTimer:
        """As a blocking `Timer`."""

        _handle = None

        def __init__(self) -> None:
            self._quick, self._slow = ctypes.PyDLL("kernel32"), ctypes.WinDLL("kernel32")
            self._quick.CreateWaitableTimerExW.restype = ctypes.c_void_p
            high_resolution, all_access = 2, 0x1F0003
            handle = self._quick.CreateWaitableTimerExW(None, None, high_resolution, all_access)
            if not handle:
                raise OSError("Windows has precise timers only from version 1803.")
            self._handle = ctypes.c_void_p(handle)

        def set(self, seconds: float) -> None:
            due = ctypes.c_int64(-int(min(max(seconds, 0), 1e9) * 1e7) - 1)
            self._quick.SetWaitableTimer(self._handle, ctypes.byref(due), 0, None, None, False)

        def read(self) -> None:
            self._slow.WaitForSingleObject(self._handle, -1)

        def close(self) -> None:
            handle, self._handle = self._handle, None
            if handle is not None:
                self._quick.CloseHandle(handle)

        __del__ = close

else:

    class BlockingTimer(Timer):
        def __init__(self) -> None:
            super().__init__(blocking=True)


@contextlib.contextmanager
def fine_ticks() -> Iterator[None]:
    """Meanwhile, the loop's timers and the handing over of the GIL are good to 1 ms on Windows."""
    with contextlib.ExitStack() as stack:
        if sys.platform == "win32":
            ctypes.windll.winmm.timeBeginPeriod(1)
            stack.callback(ctypes.windll.winmm.timeEndPeriod, 1)
        yield
