"""A time that one thread sleeps until, and that any thread may move.

A thread that wakes only to find its deadline put off still needs the GIL, and until it has that,
each of the loop's system calls wakes it again. So on Linux and Windows the kernel keeps the
deadline, and moving it wakes nobody.
"""

from __future__ import annotations

import contextlib
import math
from time import perf_counter

from aiocl._driver.threads import LONGEST_NAP, Bell
from aiocl._loop import BlockingTimer


class Deadline:
    def __init__(self) -> None:
        self.due = math.inf
        self._asleep = False
        self._bell = Bell()
        self._timer: BlockingTimer | None = None
        with contextlib.suppress(OSError):
            self._timer = BlockingTimer()
        # Putting it off by less than this at a time would cost more than it is worth.
        self.step = 0.5e-3 if self._timer else LONGEST_NAP

    def move(self, when: float) -> None:
        """Any thread, also in a finaliser."""
        sooner, self.due = when < self.due, when
        if not self._asleep:
            return
        if self._timer is not None:
            self._set(self._timer)
        elif sooner:
            self._bell.ring()

    def wait(self) -> None:
        """The one thread."""
        self._asleep = True
        while (left := self.due - perf_counter()) > 0:
            self._sleep(left)
        self._asleep = False

    def close(self) -> None:
        if self._timer is not None:
            self._timer.close()

    def _sleep(self, seconds: float) -> None:
        if self._timer is None:
            self._bell.sleep(None if seconds == math.inf else seconds)
        else:
            self._set(self._timer)
            self._timer.read()

    def _set(self, timer: BlockingTimer) -> None:
        due = None
        while due != self.due:  # Another thread may move it meanwhile.
            due = self.due
            timer.set(due - perf_counter())
