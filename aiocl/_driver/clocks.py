"""A device's clock should count nanoseconds, but Apple silicon's counts ticks of 125/3 ns."""

from __future__ import annotations

import math
import time

import numpy as np

from aiocl._driver import api, blocks
from aiocl._driver.threads import wait_quietly

_GAPS = 0.005, 0.1  # Seconds. The first usually shows that it does count nanoseconds.
_SLACK = 1.25


def tick_of(context: api.Context, device: api.Hardware, wait_after: float) -> float:
    """Helper thread. The nanoseconds in a unit of its events' times, by the host's clock."""
    queue, block = api.make_queue(context, device, profile=True), blocks.allocate(context, 4, False)

    def stamp() -> tuple[int, int, int]:
        """When a write was queued, between two of the host's times."""
        before = time.perf_counter_ns()
        event = api.write(queue, block.mem, np.zeros(4, np.uint8), 0, None, False)
        after = time.perf_counter_ns()
        api.flush(queue)
        times = None if wait_quietly(event, wait_after) else api.times_of(event)
        return before, times[0] if times else 0, after

    try:
        stamp()  # The first may take long, to find the memory.
        for gap in _GAPS:
            first = stamp()
            time.sleep(gap)
            last = stamp()
            if (ticks := last[1] - first[1]) <= 0:
                return 1.0
            least, most = (last[0] - first[2]) / ticks, (last[2] - first[0]) / ticks
            if least < _SLACK and most > 1 / _SLACK:
                return 1.0
        return math.sqrt(least * most)
    except api.Error:  # Its commands will say what is wrong.
        return 1.0
    finally:
        block.release()
