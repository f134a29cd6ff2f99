"""How many jobs of one function a device has the memory for.

Nobody tells what a job will need. So the first on each device runs alone, and the device's peak
shows it. After that the peak is shared among the jobs that ran together, in case they have grown.
A first job that takes long is judged by what it has taken so far, since it may be waiting for the
others.
"""

from __future__ import annotations

from aiocl._features.jobs.protocols import Device

_PATIENCE = 1.0  # Seconds for which a first job runs alone.


class Appetite:
    def __init__(self, device: Device) -> None:
        self.is_known = False
        self._device = device
        self._running = 0
        self._most = 1
        self._each = 0.0  # Bytes.
        self._since = 0.0  # When the device got a job, having had none of these,
        self._base = 0  # and the memory that was taken then.
        self._together = 0  # The most jobs at once, since the last look at the peak.

    def allows(self, now: float) -> bool:
        if self._running and not self.is_known and now > self._since + _PATIENCE:
            self._look()
        return self._running < self._most

    def begin(self, now: float) -> None:
        if not self._running:
            self._since, self._base = now, self._device._memory_marks()[1]
        self._running += 1
        self._together = max(self._together, self._running)

    def end(self, finished: bool) -> None:
        self._running -= 1
        if finished:
            self._look()

    def _look(self) -> None:
        limit, taken, peak = self._device._memory_marks()
        if not self._running:  # What they have left behind is shared, such as a table.
            self._base = max(self._base, taken)
        each = max((peak - self._base) / self._together, 1.0)
        self._each = max(each, self._each) if self._together > 1 else each
        self._most = max(int((limit - self._base) / self._each), 1)
        self._together, self.is_known = self._running, True
