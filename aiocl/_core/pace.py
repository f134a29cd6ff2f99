"""How long each kind of command takes, as learnt from those that have finished."""

from __future__ import annotations

from operator import attrgetter

from aiocl._core.node import Node
from aiocl._driver import api

_LEAST = 1e-6
_seconds_of = attrgetter("seconds")
_STEEPEST_FALL = 4
_BYTES_PER_SECOND = 5e9  # A first guess for copies and fills.
UNKNOWN = 1.0  # The seconds of a kernel that has never run. It is more than any window.


class Pace:
    __slots__ = ("_unwatched", "depth", "seconds", "steady")

    def __init__(self, seconds: float, depth: int = 2) -> None:
        self.seconds = seconds
        # However long they take, this many may be in a queue: one running and one behind it.
        self.depth = depth
        self.steady = 0  # How many in a row have taken about as long as expected.
        self._unwatched = 0

    def learn(self, seconds: float, watched: bool = True) -> None:
        """One command of this kind took this long, or perhaps much less if nobody `watched`."""
        # Whoever trusts the pace sleeps through the command, and would never see it get quicker.
        self._unwatched = 0 if watched else self._unwatched + 1
        alike = 0.75 * seconds < self.seconds < 1.25 * seconds
        self.steady = self.steady + 1 if alike and self._unwatched % 4 != 3 else 0
        # If the end of the one before was noticed late, this one seems much quicker than it was.
        if self.depth > 1 and seconds * _STEEPEST_FALL < self.seconds:
            seconds = self.seconds / _STEEPEST_FALL
        self.seconds, self.depth = seconds, 2


def times_of(node: Node) -> tuple[int, int, int, int] | None:
    """As `api.times_of`, in nanoseconds, from its first driver command to the end of its last."""
    last = node.event and api.times_of(node.event)
    first = api.times_of(node.earlier_events[0]) if node.earlier_events else last
    if not (first and last):
        return None
    if node.device is None or (tick := node.device.tick) == 1:
        return first[0], first[1], first[2], last[3]
    return int(first[0] * tick), int(first[1] * tick), int(first[2] * tick), int(last[3] * tick)


def paces_by_size() -> list[Pace]:
    """One pace for each `nbytes.bit_length()`."""
    return [Pace(10e-6 + (1 << bits) / 2 / _BYTES_PER_SECOND) for bits in range(65)]


def share(paces: list[Pace], seconds: float, at_most: bool) -> None:
    """One command for each of `paces` took this long together, or `at_most` this long.

    The error is shared in proportion, so a slow kind among quick ones gets most of it.
    """
    scale = seconds / max(sum(map(_seconds_of, paces)), _LEAST)
    if scale < 0.75 or (scale > 1.25 and not at_most):
        for pace in set(paces):
            pace.learn(max(pace.seconds * scale, _LEAST))
