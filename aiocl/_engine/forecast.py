"""Foreseeing the end of a command whose kind takes a steady time.

Waking a helper thread and then the loop takes a tenth of a 2 ms kernel. So an alarm wakes the
loop itself just before the end, and it polls from there.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable
from time import perf_counter
from typing import TYPE_CHECKING

from aiocl._driver.threads import LONGEST_NAP
from aiocl._loop import Alarm, Loop

if TYPE_CHECKING:
    from aiocl._engine.completion import Completion
    from aiocl._engine.lane import Lane

MAX_LEAD = 500e-6  # The most that the loop is woken ahead of an end,
_MIN_LEAD = 60e-6  # and the least.
_LONGEST = 0.02  # In a longer command, two wake-ups do not show.
_FIRST_LOOK = 0.5e-3
_SURE = 8  # Steady runs in a row, after which the forecast is trusted.


class Forecast:
    def __init__(self, loop: Loop, completion: Completion) -> None:
        self._completion = completion
        self._lead = 150e-6
        self._due = math.inf
        self._ending: tuple[Lane, float] | None = None  # With its `since`, which names a command.
        self._alarm: Alarm | None = None
        with contextlib.suppress(OSError):
            self._alarm = Alarm(loop, self._ring, self._leave_to_threads)

    def hand_over(self, lanes: Iterable[Lane]) -> None:
        """The loop stops polling: have the alarm or a thread wake it for each of these lanes."""
        now = perf_counter()
        soonest, ending = math.inf, None
        for lane in lanes:
            pace = lane.inflight[0].pace
            end = lane.since + pace.seconds - self._lead
            if self._alarm is None or end < now or not _is_worth_it(lane):
                lane.hand_over()
                continue
            # Nothing else watches the lane, so look now and then in case the forecast is off.
            nap = max(4 * (now - lane.since), _FIRST_LOOK) if pace.steady < _SURE else math.inf
            due = min(end, now + nap, now + LONGEST_NAP)
            if due < soonest:
                soonest, ending = due, (lane, lane.since) if due == end else None
        # An alarm that is overdue is set anew, in case its ring was interrupted.
        if self._due < now:
            self._due = math.inf
        if self._alarm is not None and soonest < self._due:
            self._due, self._ending = soonest, ending
            self._alarm.set(soonest - now)

    def close(self) -> None:
        if self._alarm is not None:
            self._alarm.close()
            self._alarm = None

    def _leave_to_threads(self) -> None:
        self.close()
        self._completion.wake()

    def _ring(self) -> None:
        ending, self._ending, self._due = self._ending, None, math.inf
        completion = self._completion
        if ending is not None and ending[0].inflight and ending[0].since == ending[1]:
            # These steps settle where one wake-up in four is a little late.
            step = 30e-6 if ending[0].poll() else -10e-6
            self._lead = min(max(self._lead + step, _MIN_LEAD), MAX_LEAD)
            completion.spin_for(self._lead)
        completion.look()


def _is_worth_it(lane: Lane) -> bool:
    pace = lane.inflight[0].pace
    if lane.waiter is None:
        return pace.steady > 0 and pace.seconds < _LONGEST
    # A thread that blocks in the driver is never late, and takes no core from the next command.
    return pace.steady >= _SURE and pace.seconds < _LONGEST and len(lane.inflight) == 1
