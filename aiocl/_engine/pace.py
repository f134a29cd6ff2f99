"""How many commands of one kind make a window's worth of work."""

from __future__ import annotations

MIN_WINDOW = 2  # One running and one behind it, so that the device never waits for the loop.
MAX_WINDOW = 64


class Pace:
    """What has been learnt about one kind of command in one lane."""

    __slots__ = ("depth", "seconds", "steady")

    def __init__(self, depth: int = MIN_WINDOW) -> None:
        self.depth = depth  # Submit one only if fewer than this many are in flight.
        self.seconds = 0.0
        self.steady = 0  # How many in a row have taken about as long as the one before.

    def resize(self, finished: int, windows: float, starved: bool) -> None:
        """`finished` of this kind ended in `windows` times the time that a window may take.

        If the device `starved` while work was held, the loop is the slow party, and the depth
        grows whatever the clock says. One poll may only have met a hiccup, so it moves by steps.
        """
        fit = int(finished / max(windows, 1e-3))
        least = 2 * finished if starved else MIN_WINDOW
        self.depth = min(max(fit, least, self.depth // 2), 2 * self.depth, MAX_WINDOW)
