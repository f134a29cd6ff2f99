"""Having pools give back what is idle."""

from __future__ import annotations

import math
from collections.abc import Callable
from time import perf_counter

_ROUND = 1.0  # Seconds.


class Sweeper:
    """The progress thread calls `sweep` when `due`."""

    def __init__(self) -> None:
        self.round = 0
        self.due = math.inf
        self.pools: list[Callable[[], bool]] = []  # Each returns whether it has more to give.

    def wake(self) -> None:
        self.due = min(self.due, perf_counter() + _ROUND)

    def sweep(self) -> None:
        self.round, self.due = self.round + 1, math.inf
        for sweep in self.pools:
            if sweep():
                self.wake()
