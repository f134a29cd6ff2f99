"""Moving work on, whatever the event loop is doing.

`advance` polls the timelines and starts whatever has become ready. Three parties call it:

- A user's thread, now and then during enqueues and while it waits. It then *attends* to
  the engine for the next millisecond, and the others keep out of its way.
- Helper threads, when they deliver a result. Where a driver's `wait()` sleeps, each timeline has a
  thread that waits for its oldest event. Where only `wait()` tells of a hang, it does so after a
  while.
- The progress thread, soon after that attention has lapsed. It naps between polls while a
  driver has work, and otherwise sleeps until it is needed, or the pools are to be swept.
"""

from __future__ import annotations

import functools
import logging
import math
from collections import deque
from collections.abc import Callable
from operator import attrgetter
from time import perf_counter
from typing import Protocol

from aiocl._core.deadline import Deadline
from aiocl._core.graph import Graph
from aiocl._core.limiter import Limiter
from aiocl._core.sweeper import Sweeper
from aiocl._core.timeline import Timeline
from aiocl._driver import api
from aiocl._driver.threads import LONGEST_NAP, SHORTEST_NAP, HelperThread, Workers, wait_quietly
from aiocl._loop import Lock, fine_ticks

_ATTENTION = 1e-3
_LATE = 2.5e-3  # Half of the time for which Python code may keep the GIL from another thread.
_AWAY_FOR = 0.02  # After one late turn, the next ones are expected to be late for this long.
_LONGEST_TURN = 2e-3
_COLLECT_EVERY = 0.01
_SHORTEST_SLEEP = 70e-6  # With less, the thread would hardly leave its core.
_LONGEST_SLEEP = 0.016  # While a driver has work.

_inflight = attrgetter("inflight")
_log = logging.getLogger("aiocl")


class Chore(Protocol):
    def tend(self) -> bool:
        """Called at every `advance`, until it returns False."""


class Progress:
    def __init__(self, lock: Lock, graph: Graph) -> None:
        self.timelines: list[Timeline] = []
        self.limiters: list[Limiter] = []
        self.collectors: list[Callable[[], None]] = []  # They take back dropped memory.
        self.chores: dict[Chore, None] = {}
        self.sweeper = Sweeper()
        self.poll_by = 0.0  # Whoever enqueues after this time must `attend`.
        self._dozing = True  # Nobody will look within a millisecond or so.
        self._lock = lock
        self._graph = graph
        self._waiters: dict[Timeline, Workers] = {}
        self._on_cpus: list[Timeline] = []
        self._wait_after: dict[Timeline, float] = {}
        self._awaited: dict[Timeline, api.Event] = {}
        self._posted: deque[Callable[[], None]] = deque()
        self._noted = False
        self._attended_until = 0.0
        self._away_until = self._collect_at = 0.0
        self._next_look = Deadline()  # The thread's.
        self.is_stopped = False
        self._last_act: Callable[[], None] | None = None
        self.thread = HelperThread("progress", self._serve)

    def add_timeline(self, timeline: Timeline, wait_after: float, on_a_cpu: bool) -> None:
        """Set-up thread. A thread waits for each command that has run for that many seconds."""
        self.timelines.append(timeline)
        self._wait_after[timeline] = wait_after
        if on_a_cpu:
            self._on_cpus.append(timeline)
        if not wait_after:
            self.waiter_of(timeline)

    def waiter_of(self, timeline: Timeline) -> Workers:
        """The thread that may block on a timeline's commands. Most GPUs never need theirs."""
        if timeline not in self._waiters:
            self._waiters[timeline] = Workers("wait")
        return self._waiters[timeline]

    def advance(self, demand: bool = False) -> bool:
        """Move on what can move. Returns whether a command has finished."""
        finished = False
        if self.is_stopped:
            return False
        for timeline in self.timelines:
            if timeline.inflight and timeline.poll(demand):
                finished = True
        if self._noted:
            self._noted = False  # First, so that a note that comes meanwhile is not missed.
            while self._posted:
                self._posted.popleft()()
        graph = self._graph
        if graph.runnable or graph.cascades:
            graph.advance()
        if self.chores:
            for chore in list(self.chores):
                if not chore.tend():
                    del self.chores[chore]
        return finished

    def is_busy(self) -> bool:
        """Whether anything will happen without a new call or a foreign event."""
        return (
            bool(self._graph.runnable or self._graph.cascades)
            or any(timeline.inflight for timeline in self.timelines)
            or any(limiter.running for limiter in self.limiters)
        )

    def needs_cores(self) -> bool:
        """Whether a CPU device has work."""
        return any(map(_inflight, self._on_cpus))

    def attend(self, demand: bool = False) -> bool:
        """`advance`, in a user's thread. The progress thread takes over if it is not back."""
        finished = self.advance(demand)
        now = perf_counter()
        self._attended_until, self.poll_by = now + _ATTENTION, now + _ATTENTION / 2
        if self._away_until and now > self._away_until:
            self._set_away(0.0)
        if self._dozing or self._next_look.due < self._attended_until:
            self._stand_by()
            if now > self._collect_at:
                self._collect(now)
        return finished

    def hand_over(self, back_at: float = 0.0) -> None:
        """The loop's thread will not poll for now, or not until it is `back_at` some time."""
        self._attended_until, self.poll_by = back_at and back_at + _ATTENTION, 0.0
        self._plan_next_look()

    def deliver(self, callback: Callable[..., None], *args: object) -> None:
        """Helper thread, without the lock. Call back under it, and advance."""
        with self._lock:
            if not self.is_stopped:
                callback(*args)
                self._take_turn()

    def post(self, callback: Callable[[], None]) -> None:
        """Any thread, also in a finaliser. Call back under the lock soon."""
        if not self.is_stopped:
            self._posted.append(callback)
            self.nudge()

    def nudge(self) -> None:
        """Any thread, also in a finaliser that has left a note. Have somebody advance soon."""
        self._noted = True
        if self._dozing:
            now = perf_counter()
            self._look_by(now + _ATTENTION, now)

    def stop(self, last_act: Callable[[], None] | None) -> None:
        """Nothing advances from now on. The progress thread ends, after its `last_act`."""
        if not self.is_stopped:
            self.is_stopped, self._last_act = True, last_act
            self._next_look.move(0.0)

    def join_waiters(self) -> None:
        for waiter in self._waiters.values():
            waiter.stop()
        self._awaited.clear()
        self._posted.clear()

    @fine_ticks()
    def _serve(self) -> None:
        """The progress thread."""
        look = self._next_look
        while not self.is_stopped:
            look.wait()
            now = perf_counter()
            try:
                self.deliver(self._begin_look, now, now - look.due > _LATE)
            except Exception:
                _log.exception("The progress thread met an error.")
                look.move(now + LONGEST_NAP)
        look.close()
        last_act, self._last_act = self._last_act, None
        if last_act is not None:
            last_act()

    def _begin_look(self, now: float, late: bool) -> None:
        # Before anything is looked at: a note that comes too late for this turn then rings.
        self._next_look.move(math.inf)
        self._dozing, self.poll_by = True, 0.0
        if now >= self.sweeper.due:
            self.sweeper.sweep()
        if late:
            self._set_away(now + _AWAY_FOR)
        elif self._away_until and now > self._away_until:
            self._set_away(0.0)

    def _take_turn(self) -> None:
        graph, end = self._graph, perf_counter() + _LONGEST_TURN
        self.advance()
        while (graph.runnable or graph.cascades) and perf_counter() < end:
            self.advance()
        self._collect(end)
        self._plan_next_look()

    def _collect(self, now: float) -> None:
        """Not at every poll: a program that drops buffers soon makes others, which take over."""
        self._collect_at = now + _COLLECT_EVERY
        for collect in self.collectors:
            collect()

    def _plan_next_look(self) -> None:
        now = perf_counter()
        if now < self._attended_until:
            self._stand_by()
            return
        nap = LONGEST_NAP if self.chores else self.sweeper.due - now
        if self._graph.runnable or self._graph.cascades:
            nap = SHORTEST_NAP
        elif self._noted:
            nap = _ATTENTION
        for timeline in self.timelines:
            if not timeline.inflight:
                continue
            # A long command is looked at more seldom, but noticed within 1/64 of its time.
            longest = min(max(LONGEST_NAP, timeline.running_for(now) / 64), _LONGEST_SLEEP)
            nap = min(nap, longest)
            if timeline.unflushed:
                nap = SHORTEST_NAP
            elif (after := self._wait_after[timeline]) and timeline.running_for(now) < after:
                nap = min(nap, timeline.nap(now, longest))
            elif timeline not in self._awaited:
                event = self._awaited[timeline] = timeline.event_to_await()
                self.waiter_of(timeline).submit(functools.partial(self._wait, timeline, event))
        self._look_by(now + max(nap, _SHORTEST_SLEEP), now)

    def _look_by(self, when: float, now: float) -> None:
        if when <= now + _ATTENTION:
            self._dozing = False
        if when < self._next_look.due:
            self._next_look.move(when)

    def _stand_by(self) -> None:
        """Have the thread look just after the loop's attention has lapsed, and no sooner."""
        look, lapse = self._next_look, self._attended_until
        self._dozing = False
        if not self.is_stopped and not lapse <= look.due <= lapse + look.step:
            look.move(lapse + look.step)

    def _wait(self, timeline: Timeline, event: api.Event) -> None:
        """A timeline's waiting thread."""
        self.deliver(self._waited, timeline, wait_quietly(event, 0.0))

    def _waited(self, timeline: Timeline, status: int) -> None:
        timeline.waited(self._awaited.pop(timeline), status)

    def _set_away(self, until: float) -> None:
        self._away_until = until
        for timeline in self.timelines:
            timeline.set_away(bool(until))
