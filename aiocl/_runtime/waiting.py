"""How a task waits for the engine: it polls for a moment, and then sleeps until it is woken.

Being woken by a thread takes longer than a small kernel does. So one task at a time polls, once
in each turn of the loop, for as long as commands keep finishing. If it is done while others still
wait, a callback polls for them. These methods are called without the lock, and take it to
poll. They run in the loop's thread, except `block` and those that name another.
"""

from __future__ import annotations

from collections.abc import Callable, Generator
from time import perf_counter
from typing import Any

from aiocl._commands.work import device_of
from aiocl._core.graph import Graph
from aiocl._core.node import FAILED, Node
from aiocl._core.progress import Progress
from aiocl._core.queued import command_of
from aiocl._core.timeline import Timeline
from aiocl._driver.threads import SPIN_SECONDS, yield_core
from aiocl._loop import Lock, Loop, Steps, Waiters, current_loop, sleep_until
from aiocl._loop.signals import deferred
from aiocl._runtime.forecast import Forecast

_HOPELESS = 1e-3  # Polling is in vain for a command that should take this much longer.
_SHORT_COPY = 1.5e-3
_SLOW_YIELD = 0.5e-3


class Waiting:
    def __init__(
        self,
        loop: Loop,
        lock: Lock,
        graph: Graph,
        progress: Progress,
    ) -> None:
        self._home = self._guest = loop
        self._lock = lock
        self._graph = graph
        self._progress = progress
        self._forecast = Forecast(loop, self._on_alarm)
        self._polling = self._ticking = False
        self._sleepers = 0
        self._spin_until = 0.0
        self._crowded_until = 0.0
        self._quick_yields = 0

    def loop(self) -> Loop:
        """The caller's loop. A thread may run several in turn, as test runners do."""
        if self._home.is_current():
            return self._home
        self._guest = current_loop()
        return self._guest

    def running_loop(self) -> Loop | None:
        """Any thread. The loop on which tasks may be waiting."""
        return next((loop for loop in (self._home, self._guest) if loop.is_running()), None)

    def for_node(self, node: Node) -> Generator[Any, Any, None]:
        """Wait until it is done, with at least one checkpoint.

        A brief command ends within that turn of the loop, and then only its timeline is polled.
        """
        loop = self._home if self._home.is_current() else self.loop()
        if node.state >= FAILED or not (self._polling or self._ticking):
            yield from loop.checkpoint()
            if node.timeline is not None and node.state < FAILED:
                self._glance_at(node.timeline)
            if node.state < FAILED:
                yield from self._until(loop, node.is_done, node.waiting_list, False)
            return
        # Another task polls, so this one sleeps at once.
        self._sleepers += 1
        try:
            yield from loop.park(node.waiting_list(), node.is_done)
        finally:
            self._sleepers -= 1
        if node.state < FAILED:
            yield from self._until(loop, node.is_done, node.waiting_list, False)

    def _glance_at(self, timeline: Timeline) -> None:
        lock = self._lock
        lock.acquire()
        try:
            if timeline.inflight and not self._progress.is_stopped:
                timeline.poll(False)
        finally:
            lock.release()
            if lock.afterwards or deferred:
                lock.released()

    def _until(
        self, loop: Loop, done: Callable[[], object], waiters: Callable[[], Waiters], first: bool
    ) -> Generator[Any, Any, None]:
        """Wait until `done()`, by which time `waiters()` is woken."""
        if first:
            yield from loop.checkpoint()
            if done():
                return
        if not (self._polling or self._ticking):
            self._polling, self._spin_until = True, 0.0
            try:
                while (worth_it := self._poll(done)) and not done():
                    yield from loop.checkpoint()
                    if done():
                        break
            finally:
                self._polling = False
            if worth_it and self._sleepers and not self._ticking:
                self._ticking = True
                loop.call_soon(self._tick)
        while not done():
            self._sleepers += 1
            try:
                yield from loop.park(waiters(), done)
            finally:
                self._sleepers -= 1

    async def wait(self, waiters: Waiters, done: Callable[[], object]) -> None:
        """Wait until `done()`, with at least one checkpoint. `waiters` is woken by then."""
        await Steps(self._until(self.loop(), done, lambda: waiters, True))

    async def wait_shielded(self, node: Node) -> None:
        """Until it is done, holding back any cancellation."""
        if not node.is_done():
            with self._lock:
                self._progress.hand_over()
            await self.loop().wait_shielded(node.waiting_list(), node.is_done)

    def block(
        self, done: Callable[[], object], waiters: Callable[[], Waiters], deadline: float
    ) -> bool:
        """`wait`, for a thread that runs no loop. Returns False at the deadline."""
        self._spin_until = 0.0
        while not done():
            if not self._poll(done) or perf_counter() >= deadline:
                return sleep_until(waiters(), done, deadline)
        return True

    def _tick(self) -> None:
        self._ticking = False
        if self._sleepers and not self._polling and self._poll(lambda: False):
            self._ticking = True
            self.loop().call_soon(self._tick)

    def _poll(self, done: Callable[[], object]) -> bool:
        """Advance once. Returns False if the progress thread has taken over from here."""
        progress, lock = self._progress, self._lock
        lock.acquire()
        try:
            finished = progress.attend()
            if done():
                return True
            now = perf_counter()
            if finished or not self._spin_until:
                self._spin_until = now + SPIN_SECONDS
            if self._graph.runnable or self._graph.cascades:
                return True
            if now < self._crowded_until or not self._is_worth_polling(now):
                progress.hand_over(self._forecast.arm(progress.timelines, now))
                return False
        finally:
            lock.release()
            if lock.afterwards or deferred:
                lock.released()
        # A GPU needs no core, and a yield takes as long as its briefest kernel.
        if not finished and (now > self._spin_until - SPIN_SECONDS / 2 or progress.needs_cores()):
            self._give_way(now)
        return True

    def _on_alarm(self) -> None:
        with self._lock:
            self._forecast.rang(self._progress.advance)
        self._spin_until = perf_counter() + 2 * self._forecast.lead
        if not self._ticking:
            self._tick()

    def close(self) -> None:
        """Any thread."""
        self._forecast.close()

    def _is_worth_polling(self, now: float) -> bool:
        for timeline in self._progress.timelines:
            if not timeline.inflight:
                continue
            left = timeline.time_left(now)
            if now < self._spin_until and (left is None or left < _HOPELESS):
                return True
            # Sleeping costs two wake-ups, which is too much for a GPU's copy that is brief, or
            # that other work is waiting for.
            oldest = timeline.inflight[0]
            if (
                device_of(oldest).quirks.wait_after > 0
                and oldest.command.may_ride
                and (oldest.successors or command_of(oldest).pace.seconds < 4 * SPIN_SECONDS)
                and timeline.running_for(now) < _SHORT_COPY
            ):
                return True
        return False

    def _give_way(self, now: float) -> None:
        """On a crowded host, a yield gives the core away for milliseconds, while a thread that
        sleeps gets it back at once. So two slow yields close together stop polling for a while."""
        yield_core()
        took = perf_counter() - now
        if took < _SLOW_YIELD:
            self._quick_yields += 1
            return
        if self._quick_yields < 16:
            self._crowded_until = now + 20 * min(took, 0.01)
        self._quick_yields = 0
