"""Waking the loop at a precise time. Its own timers round up to whole milliseconds."""

from __future__ import annotations

from collections.abc import Callable

from aiocl._loop.base import Loop
from aiocl._loop.timer import Timer


class Alarm:
    """A timer that the loop watches. It lasts until the loop lets go, or ends."""

    def __init__(self, loop: Loop, callback: Callable[[], None]) -> None:
        """Raises OSError where there is no such timer."""
        self._timer = Timer(blocking=False)
        self._callback = callback
        self.set = self._timer.set
        try:
            self.close = loop.watch(self._timer.fd, self._ring)  # From any thread.
        except (OSError, NotImplementedError) as error:
            raise OSError("This loop cannot watch a timer.") from error

    def _ring(self) -> None:
        try:
            self._timer.read()
        except BlockingIOError:  # It has been set anew meanwhile.
            return
        self._callback()
