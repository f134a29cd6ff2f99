"""How long each kind of command takes, as learnt from those that have finished."""

from __future__ import annotations

_LEAST = 1e-6
_BYTES_PER_SECOND = 5e9  # A first guess for copies and fills.
UNKNOWN = 1.0  # The seconds of a kernel that has never run. It is more than any window.


class Pace:
    __slots__ = ("depth", "seconds", "steady")

    def __init__(self, seconds: float, depth: int = 2) -> None:
        self.seconds = seconds
        # However long they take, this many may be in a queue: one running and one behind it.
        self.depth = depth
        self.steady = 0  # How many in a row have taken about as long as expected.


def paces_by_size() -> list[Pace]:
    """One pace for each `nbytes.bit_length()`."""
    return [Pace(10e-6 + (1 << bits) / 2 / _BYTES_PER_SECOND) for bits in range(65)]


def learn(paces: set[Pace], expected: float, took: float) -> None:
    """Commands of these kinds were expected to take one time together, and took another.

    The error is shared in proportion, so a slow kind among quick ones gets most of it.
    """
    scale = took / max(expected, _LEAST)
    for pace in paces:
        pace.seconds = max(min(pace.seconds * scale, took), _LEAST)
        pace.steady = 0
        pace.depth = 2
