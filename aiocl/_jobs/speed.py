"""Learning how long a device takes for one kind of job."""

from __future__ import annotations

_SMOOTHING = 0.25
_OUTLIER = 4.0


class Speed:
    """Seconds per unit of cost, from the intervals between a busy device's results."""

    __slots__ = ("_surprised", "samples", "seconds", "updated")

    def __init__(self) -> None:
        self.seconds = 0.0
        self.samples = 0
        self.updated = 0.0
        self._surprised = False

    def learn(self, seconds: float, now: float, alone: bool) -> None:
        """`alone` says that no other job overlapped, so that the sample is exact."""
        seconds = max(seconds, 1e-6)
        slow = seconds > _OUTLIER * self.seconds
        if self.samples < 2 or (alone and seconds * _OUTLIER < self.seconds):
            # The first job pays for compilation, so the second replaces it.
            self.seconds = seconds
        elif slow and self._surprised:
            self.seconds = seconds  # Twice in a row: the device has slowed down.
        else:
            # One slow job is a hiccup, or a kernel compiled for a new size.
            self.seconds += _SMOOTHING * (min(seconds, _OUTLIER * self.seconds) - self.seconds)
        self._surprised = slow and self.samples >= 2
        self.samples += 1
        self.updated = now
