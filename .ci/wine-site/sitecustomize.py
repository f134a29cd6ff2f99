"""Makes up for two ways in which Wine differs from Windows.

Python's clocks are finer, and Dask hangs on those. And about one `call_soon_threadsafe` in 50,000
fails to wake asyncio's loop, with or without aiocl, so no loop sleeps for more than a second.
"""

import _overlapped
import time
from collections.abc import Callable


def _coarse(clock: Callable[[], float]) -> Callable[[], float]:
    return lambda: int(clock() * 64) / 64


time.time, time.monotonic = (staticmethod(_coarse(clock)) for clock in (time.time, time.monotonic))

_wait = _overlapped.GetQueuedCompletionStatus
_overlapped.GetQueuedCompletionStatus = lambda port, ms: _wait(port, min(ms, 1000))
