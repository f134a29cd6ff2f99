"""Letting the tasks that have been woken run, since they may be about to drop their buffers."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from time import perf_counter

from aiocl._core.progress import Progress
from aiocl._loop import Lock, Loop

_TURNS = 8  # From the wake-up to the end of a job, through its scope and its task group.


class TasksTurn:
    def __init__(
        self,
        lock: Lock,
        progress: Progress,
        running_loop: Callable[[], Loop | None],
        on_end: Callable[[], None],
    ) -> None:
        self._lock = lock
        self._progress = progress
        self._running_loop = running_loop
        self._on_end = on_end
        self._round = 0
        self._deadline: float | None = None  # None until it has begun.
        self._over = False
        self._loop: Loop | None = None

    def is_over(self, patience: float = math.inf) -> bool:
        """Whether the loop has turned a few times since this was first asked, or is too late."""
        if self._deadline is None:
            self._deadline = perf_counter() + patience
            self._progress.chores[self] = None
            self.tend()
        return self._over

    def reset(self) -> None:
        self._round += 1
        self._deadline, self._over, self._loop = None, False, None

    def tend(self) -> bool:
        if self._deadline is None or self._over:
            return False
        loop = self._running_loop()
        if loop is None or perf_counter() > self._deadline:
            self._end(self._round)
        elif loop is not self._loop:
            self._loop = loop
            turn = functools.partial(self._turn, loop, self._round, _TURNS)
            self._lock.outside(functools.partial(loop.call_from_any_thread, turn))
        return True

    def _turn(self, loop: Loop, round_: int, left: int) -> None:
        """The loop's thread, without the lock."""
        if round_ == self._round and left:
            loop.call_soon(functools.partial(self._turn, loop, round_, left - 1))
        elif round_ == self._round:
            self._progress.deliver(self._end, round_)

    def _end(self, round_: int) -> None:
        if round_ == self._round:
            self._over = True
            self._on_end()
