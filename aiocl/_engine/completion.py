"""Noticing that commands have finished: poll briefly in the loop, then leave it to a thread."""

from __future__ import annotations

import operator
import os
import time
from collections.abc import Callable, Generator
from time import perf_counter
from typing import TYPE_CHECKING, Any

import anyio.lowlevel

from aiocl._engine.forecast import Forecast
from aiocl._plan.ranges import FAILED, SUBMITTED

if TYPE_CHECKING:
    from aiocl._engine.core import Engine
    from aiocl._engine.lane import Lane
    from aiocl._engine.node import Node

SPIN_SECONDS = 60e-6  # About what a thread's wake-up would cost instead.

# Between polls, or a CPU device's threads starve.
yield_core: Callable[[], None] = getattr(os, "sched_yield", lambda: time.sleep(0))


_in_flight = operator.attrgetter("inflight")


class Completion:
    def __init__(self, engine: Engine) -> None:
        self.lanes: list[Lane] = []
        self.scheduled = False
        self._engine = engine
        self._loop = engine.loop
        self.forecast = Forecast(self._loop, self)
        self._spin_until = 0.0
        self._task_is_spinning = False

    def wake(self) -> None:
        """Make sure that the loop comes back to the engine."""
        if not self.scheduled:
            self.scheduled = True
            self._spin_until = perf_counter() + SPIN_SECONDS
            self._loop.call_soon(self._tick)

    def spin_for(self, seconds: float) -> None:
        self._spin_until = perf_counter() + seconds

    def poll(self, demand: bool = False) -> bool:
        """Move everything on that can move. Returns whether a command finished.

        `demand` says that more work is on its way, so a lane that has run dry keeps its window.
        """
        engine = self._engine
        graph = engine.graph
        progress = False
        for lane in self.lanes:
            if lane.inflight and lane.poll(demand):
                progress = True
        if graph.runnable or graph.cascades:
            graph.advance()
        if engine.dropped or engine.chores:
            engine.housekeep()
        return progress

    def look(self) -> None:
        """A thread or the alarm has woken the loop."""
        self.poll()
        self._carry_on(False)

    def wait(self, node: Node) -> Generator[Any, Any, None]:
        """Wait until `node` is done, with at least one checkpoint."""
        loop = self._loop
        if node.state >= FAILED:
            yield from loop.checkpoint()
            return
        if not self._task_is_spinning and self.scheduled:
            # One task at a time polls for itself, which saves it the turn of the loop
            # that a wake-up takes.
            self._task_is_spinning = True
            try:
                yield from loop.checkpoint()
                while node.state < FAILED:
                    progress = self.poll()
                    if node.state >= FAILED or not self._is_worth_polling(progress):
                        break
                    yield_core()
                    yield from loop.checkpoint()
            finally:
                self._task_is_spinning = False
                if not self.scheduled and any(map(_in_flight, self.lanes)) and loop.is_current():
                    self._carry_on(False)
        elif node.state == SUBMITTED:
            yield from loop.checkpoint()  # Among many tasks, one turn is often all it takes.
        else:
            # On asyncio a wake-up that is already on its way would overtake the cancellation.
            yield from anyio.lowlevel.checkpoint_if_cancelled().__await__()
        if node.state < FAILED:
            if node.waiters is None:
                node.waiters = {}
            yield from loop.park(node.waiters)

    def _tick(self) -> None:
        self.scheduled = False
        self._carry_on(self.poll())

    def _carry_on(self, progress: bool) -> None:
        """Poll again in the next iteration, or hand over to the threads."""
        if self.scheduled:
            return
        if not self._engine.graph.runnable:
            if self._task_is_spinning or not any(map(_in_flight, self.lanes)):
                return
            if not self._is_worth_polling(progress):
                self.forecast.hand_over(filter(_in_flight, self.lanes))
                return
            yield_core()
        self.scheduled = True
        self._loop.call_soon(self._tick)

    def _is_worth_polling(self, progress: bool) -> bool:
        now = perf_counter()
        if progress:
            self._spin_until = now + SPIN_SECONDS
            return True
        hopeful = False
        for lane in filter(_in_flight, self.lanes):
            if lane.unflushed or lane.is_urgent(now):
                return True
            hopeful = hopeful or not lane.is_slow(now)
        return hopeful and now < self._spin_until
