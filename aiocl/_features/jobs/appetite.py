"""How many jobs of one function a device has the memory for.

1. Nobody tells what a job will need. So the first on each device runs alone, and the device's peak
   shows it. After that the peak is shared among the jobs that ran together, in case they grow.
2. Jobs may be waiting for one that is kept back. So if none ends for too long, one more may start,
   and that number holds until the next map.
3. A look at the memory costs a good part of a small job. So where there is plenty, looks are rare.
"""

from __future__ import annotations

from aiocl._features.jobs.protocols import Device

_PATIENCE = 1.0  # Seconds, at least.
_OVERDUE = 3  # Times as long as jobs have taken.
_LONGEST_FIRST = 30.0  # Seconds, for a first job that holds too much for a second.
_PLENTY = 100  # Jobs.
_LOOK_EVERY = 0.02


class Appetite:
    def __init__(self, device: Device) -> None:
        self.least = 1  # Rule 2.
        self._device = device
        self._running = 0
        self._most = 1
        self._each = 0.0  # Bytes.
        self._seconds: float | None = None  # Of the longer recent jobs.
        self._since = 0.0  # When a job ended, or the device got one, having had none of these.
        self._next_look = 0.0  # Rule 3.
        self._base = 0  # The memory that was taken before these jobs.
        self._peak = 0  # Since the last look at the end of one,
        self._together = 0  # and the most jobs at once.

    def allows(self, now: float) -> bool:
        if self._running < max(self._most, self.least):
            return True
        if (waited := now - self._since) < _PATIENCE:
            return False
        if self._seconds is None:
            limit, taken = self._look()
            if taken + (taken - self._base) / self._running <= limit:
                return True
        if waited < (_LONGEST_FIRST if self._seconds is None else _OVERDUE * self._seconds):
            return False
        self.least, self._since = self._running + 1, now
        return True

    def begin(self, now: float) -> None:
        self._running += 1
        if self._running == 1:
            self._since, self._base = now, self._look()[1]
            self._peak = self._together = 0
        self._together = max(self._together, self._running)

    def end(self, began: float, now: float, finished: bool) -> None:
        self._running, self._since = self._running - 1, now
        if self._running and now < self._next_look:
            return
        limit, taken = self._look()
        if not finished:
            return
        if not self._running:  # What they have left behind is shared, such as a table.
            self._base = max(self._base, taken)
        each = max((self._peak - self._base) / self._together, 1.0)
        self._each = max(each, self._each) if self._together > 1 else each
        self._most = max(int((limit - self._base) / self._each), 1)
        self._seconds = max(now - began, (self._seconds or 0.0) / 2)
        self._peak, self._together = 0, self._running
        self._next_look = now + _LOOK_EVERY * (self._most >= _PLENTY)

    def _look(self) -> tuple[int, int]:
        limit, taken, peak = self._device._memory_marks(self, self._running > 0)
        self._peak = max(self._peak, peak)
        return limit, taken
