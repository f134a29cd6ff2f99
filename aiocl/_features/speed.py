"""Learning how long a device takes for one kind of work: a job, a kernel or a copy."""

from __future__ import annotations

_RETIME_AFTER = 20  # A shunned device is timed again once it has missed this many trials,
_RETIME_SECONDS = 1.0  # and at least this much work. So a retiming costs 5% at most.
_RECENT = 5
TINY = 1e-9
# A device that adds less than this to the others' speed is not worth its load on the host.
LEAST_HELP = 0.02


class Speed:
    """Seconds for each unit of work: the median of the recent times, so that neither the first
    time, which may include a build, nor one outlier is believed."""

    __slots__ = (
        "_recent",
        "is_measured",
        "may_be_faster",
        "missed",
        "pending",
        "samples",
        "seconds",
        "untimed",
        "warm_up",
    )

    def __init__(self) -> None:
        self.seconds = 0.0
        self.samples = 0
        self.is_measured = False
        self.missed = 0.0  # Seconds that the other devices have worked since it got any.
        self.pending = 0  # Units that the device has been given.
        self.untimed = 0  # Commands that have ended without being timed.
        self.may_be_faster = False  # The last time was under half the estimate.
        self.warm_up = 0.0  # How much longer the first time was than the second.
        self._recent: list[float] = []

    def guess(self, seconds: float) -> None:
        """Until it is measured."""
        self.seconds = min([seconds, *self._recent])

    def measure(self, seconds: float) -> None:
        """Take in one time. Two very short ones in a row replace all the others, since a device
        that seemed slow gets only a trial now and then."""
        seconds = max(seconds, TINY * TINY)
        if self.samples == 1:
            self.warm_up = max(self._recent[0] - seconds, 0.0)
        confirms = self.may_be_faster and 2 * seconds < self.seconds
        kept = self._recent[-1 if confirms else 1 - _RECENT :]
        self._recent = [*kept, seconds]
        self.seconds = sorted(self._recent)[len(kept) // 2]
        self.may_be_faster = 2 * seconds < self.seconds
        self.samples += 1
        self.is_measured = self.samples >= 2

    def can_afford(self, seconds: float) -> bool:
        """Whether a trial of this length is small beside the work that the device has missed."""
        return self.missed > max(_RETIME_AFTER * seconds, _RETIME_SECONDS)

    def deserves_another_trial(self, seconds: float) -> bool:
        """For a device that is measured, and seems too slow to get any work."""
        return self.may_be_faster or self.can_afford(seconds)
