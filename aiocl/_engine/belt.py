"""Work that runs in helper threads, a few nodes at a time."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, Protocol

from aiocl._plan.ranges import HELD

if TYPE_CHECKING:
    from aiocl._engine.unit import Unit


class Errand(Protocol):
    state: int

    def begin(self) -> None:
        """Start the threads' work, or fail. Either way, `Belt.leave` follows."""


class Belt:
    def __init__(self, unit: Unit, limit: int) -> None:
        self.running = 0
        self.ready: deque[Errand] = deque()
        self._unit = unit
        self._limit = limit
        self._holds = 0
        self._pumping = False

    def offer(self, errand: Errand, *, small: bool = False) -> None:
        """Small errands do not queue behind large ones."""
        if small and not self._holds:
            self.running += 1
            errand.begin()
        else:
            self.ready.append(errand)
            self.pump()

    def leave(self) -> None:
        self.running -= 1
        self.pump()

    def hold(self) -> None:
        self._holds += 1

    def resume(self) -> None:
        self._holds -= 1
        self.pump()

    def pump(self) -> None:
        if self._pumping:
            return
        self._pumping = True
        while self.ready and (self._unit.lost or (self.running < self._limit and not self._holds)):
            errand = self.ready.popleft()
            if errand.state == HELD:
                self.running += 1
                errand.begin()
        self._pumping = False
