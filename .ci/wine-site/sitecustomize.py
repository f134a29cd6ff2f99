"""Under Wine, make Python's clocks as coarse as they are on Windows. Dask hangs on finer ones."""

import time
from collections.abc import Callable


def _coarse(clock: Callable[[], float]) -> Callable[[], float]:
    return lambda: int(clock() * 64) / 64


time.time, time.monotonic = (staticmethod(_coarse(clock)) for clock in (time.time, time.monotonic))
