"""Learning how long a device takes for one kind of job."""

from __future__ import annotations

_OUTLIER = 4.0
_MEMORY = 3  # Samples that the average remembers, besides one for each job in flight.
_RETIME_AFTER = 20  # A shunned device is timed again once it has missed this many job times,
_RETIME_SECONDS = 1.0  # and at least this much work. So a retiming costs 5% at most.
TINY = 1e-9


class Speed:
    """Seconds per unit of cost, from the intervals between a busy device's results."""

    __slots__ = ("_latency", "_surprised", "missed", "samples", "seconds", "warm_up")

    def __init__(self) -> None:
        self.seconds = 0.0
        self.samples = 0
        self.warm_up = 0.0  # How much longer the first job took than the second.
        self.missed = 0.0  # Seconds that the other devices have worked since it got a job.
        self._latency = 0.0
        self._surprised = False

    def learn(self, seconds: float, latency: float, depth: int) -> None:
        """Take in one job, which shared the device with up to `depth` jobs, itself included.

        Overlapping jobs may end in a burst, as one long interval and several near zero. So
        an interval is trusted up to the previous job's whole `latency`.
        """
        seconds = max(seconds, TINY)
        slow = seconds > _OUTLIER * self.seconds
        if self.samples == 1:  # The first job paid for compilation.
            self.warm_up = max(self.seconds - seconds, 0.0)
        if self.samples < 2 or (depth == 1 and seconds * _OUTLIER < self.seconds):
            self.seconds = seconds
        elif slow and self._surprised:
            self.seconds = seconds  # Twice in a row: the device has slowed down.
        else:
            # One slow job is a hiccup, or a kernel compiled for a new size.
            credible = min(seconds, max(_OUTLIER * self.seconds, self._latency))
            self.seconds += (credible - self.seconds) / (_MEMORY + depth)
        self._surprised = slow and self.samples >= 2
        self._latency = latency if depth > 1 else 0.0
        self.samples += 1

    def is_stale(self, cost: float) -> bool:
        return self.missed > max(_RETIME_AFTER * self.seconds * cost, _RETIME_SECONDS)
