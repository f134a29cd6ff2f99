"""Which devices get a share of a kernel's work, and which only a trial. One rule serves `rt.auto`
and split launches.

A measured device gets a share, and so do the widest ones while none is measured. Any other gets
one trial at a time. That comes at once if it should be cheap, and otherwise when the others have
done enough work to make it a small part. A device that seems slow is tried again in the same way,
and once more at once if that trial was quick.
"""

from __future__ import annotations

from collections.abc import Sequence

from aiocl._commands.entry import Entry
from aiocl._features.speed import Speed

CHEAP = 4  # Times the best device's time.
COMPILING = 0.1  # What a first launch may cost besides.
SLOWER = 1.25  # A smaller difference may be noise.


def who_shares(entries: Sequence[Entry], speeds: list[Speed], items: int) -> list[bool]:
    measured = [speed.is_measured for speed in speeds]
    if True in measured:
        return measured
    widths = [min(entry.device.lanes, items) for entry in entries]
    return [width == max(widths) for width in widths]


def is_due(speed: Speed, best: Speed, seconds: float, cheap: bool) -> bool:
    """For a device that would get nothing. `seconds` is what its trial should take."""
    if speed.pending:
        return False
    if speed.is_measured:
        seems_slow = speed.seconds > SLOWER * best.seconds
        return seems_slow and speed.deserves_another_trial(seconds)
    return cheap or speed.can_afford(seconds + COMPILING)
