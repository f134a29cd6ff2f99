"""Waking the loop just before a command whose kind takes a steady time ends.

Waking a helper thread and then the loop takes a tenth of a 2 ms kernel. So where one such command
is all that runs, an alarm wakes the loop itself, and it polls from there.
"""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter

from aiocl._core.node import Node
from aiocl._core.timeline import Timeline
from aiocl._driver.threads import LONGEST_NAP
from aiocl._loop import Alarm, Loop

_MIN_LEAD, _MAX_LEAD = 60e-6, 500e-6  # How far ahead of the end the loop is woken.
_LONGEST = 0.02  # In a longer command, two wake-ups do not show.
_SURE = 2  # Steady runs in a row, after which the forecast is trusted.


class Forecast:
    def __init__(self, loop: Loop, on_alarm: Callable[[], None]) -> None:
        self.lead = 150e-6
        self._loop: Loop | None = loop  # None once there can be no alarm.
        self._on_alarm = on_alarm
        self._alarm: Alarm | None = None
        self._ending: Node | None = None

    def arm(self, timelines: list[Timeline], now: float) -> float:
        """Under the lock. Returns when the loop will look again, or zero if it will not."""
        busy = [timeline for timeline in timelines if timeline.inflight]
        if len(busy) != 1 or len(busy[0].inflight) != 1:
            return 0.0
        left = busy[0].time_left(now, _SURE)
        if left is None or not self.lead < left < _LONGEST or (alarm := self._get_alarm()) is None:
            return 0.0
        # Nothing else watches the timeline, so look now and then in case the forecast is off.
        wait = min(left - self.lead, LONGEST_NAP)
        self._ending = None if wait == LONGEST_NAP else busy[0].inflight[0]
        alarm.set(wait - (perf_counter() - now))
        return now + wait + self.lead

    def rang(self, poll: Callable[[], object]) -> None:
        """Under the lock. Poll, and learn from whether the alarm was in time."""
        ending, self._ending = self._ending, None
        if ending is not None and not ending.is_done():
            poll()
            # These steps settle where one wake-up in four is a little late.
            step = 30e-6 if ending.is_done() else -10e-6
            self.lead = min(max(self.lead + step, _MIN_LEAD), _MAX_LEAD)

    def _get_alarm(self) -> Alarm | None:
        if self._loop is None or not self._loop.is_current():
            return None
        if self._alarm is None:
            try:
                self._alarm = Alarm(self._loop, self._on_alarm)
            except OSError:
                self._loop = None
        return self._alarm

    def close(self) -> None:
        alarm, self._alarm, self._loop, self._ending = self._alarm, None, None, None
        if alarm is not None:
            alarm.close()
