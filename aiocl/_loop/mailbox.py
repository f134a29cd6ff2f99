"""How helper threads and finalisers reach the loop thread."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

from aiocl._loop.base import Loop


class Mailbox:
    """Runs posted calls on the loop, waking it once per batch. It takes no lock."""

    def __init__(self, loop: Loop, after_batch: Callable[[], None]) -> None:
        self._loop = loop
        self._after_batch = after_batch
        self._letters: deque[tuple[Callable[..., None], tuple[Any, ...]]] = deque()
        self._rung = False
        self._closed = False

    def post(self, callback: Callable[..., None], *args: Any) -> None:
        """Any thread, also in a finaliser."""
        if self._closed:
            return
        self._letters.append((callback, args))
        # The loop clears the flag before it counts the letters, and we appended before
        # reading it. So a letter is either counted or rings; a race rings twice at worst.
        if not self._rung:
            self._rung = True
            self._loop.call_soon_threadsafe(self._deliver)

    def close(self) -> None:
        self._closed = True

    def collect(self) -> None:
        """Loop thread. Run what has been posted so far, without waiting for the loop's turn."""
        for _ in range(len(self._letters)):
            if not self._letters:  # A finaliser that enqueues has collected the rest.
                return
            callback, args = self._letters.popleft()
            callback(*args)

    def _deliver(self) -> None:
        self._rung = False
        if self._closed:
            self._letters.clear()
            return
        self.collect()
        self._after_batch()
