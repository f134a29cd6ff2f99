"""Learning how long a device takes for one kind of work: a job, a kernel or a copy."""

from __future__ import annotations

_OUTLIER = 4.0
_MEMORY = 3  # Samples that the average remembers, besides one for each job in flight.
_RETIME_AFTER = 20  # A shunned device is timed again once it has missed this many trials,
_RETIME_SECONDS = 1.0  # and at least this much work. So a retiming costs 5% at most.
_RECENT = 5
TINY = 1e-9
# A device that adds less than this to the others' speed is not worth its load on the host.
LEAST_HELP = 0.02


class Estimate:
    """Seconds for each unit of work. Neither the first time nor one outlier is believed."""

    __slots__ = ("is_measured", "missed", "samples", "seconds")

    def __init__(self) -> None:
        self.seconds = 0.0
        self.samples = 0
        self.is_measured = False
        self.missed = 0.0  # Seconds that the other devices have worked since it got any.

    def _count(self) -> None:
        self.samples += 1
        self.is_measured = self.samples >= 2

    def can_afford(self, seconds: float) -> bool:
        """Whether a trial of this length is small beside the work that the device has missed."""
        return self.missed > max(_RETIME_AFTER * seconds, _RETIME_SECONDS)


class Speed(Estimate):
    """Of a kernel or a copy, by the driver's clock: the median of the recent times."""

    __slots__ = ("_recent", "may_be_faster", "pending", "untimed")

    def __init__(self) -> None:
        super().__init__()
        self.pending = 0  # Units that the device has been given.
        self.untimed = 0  # Commands that have ended without being timed.
        self.may_be_faster = False  # The last time was under half the estimate.
        self._recent: list[float] = []

    def guess(self, seconds: float) -> None:
        """Until it is measured."""
        self.seconds = min([seconds, *self._recent])

    def measure(self, seconds: float) -> None:
        """Take in one command's time. Two very short ones in a row replace all the others, since
        a device that seemed slow gets only a trial now and then."""
        seconds = max(seconds, TINY * TINY)
        confirms = self.may_be_faster and 2 * seconds < self.seconds
        kept = self._recent[-1 if confirms else 1 - _RECENT :]
        self._recent = [*kept, seconds]
        self.seconds = sorted(self._recent)[len(kept) // 2]
        self.may_be_faster = 2 * seconds < self.seconds
        self._count()


class JobSpeed(Estimate):
    """Of a job, by the host's clock: a running average."""

    __slots__ = ("_latency", "_surprised", "warm_up")

    def __init__(self) -> None:
        super().__init__()
        self.warm_up = 0.0  # How much longer the first job took than the second.
        self._latency = 0.0
        self._surprised = False

    def learn(self, seconds: float, latency: float, depth: int) -> None:
        """Take in the interval before a job's result. Up to `depth` jobs shared the device.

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
        self._count()
