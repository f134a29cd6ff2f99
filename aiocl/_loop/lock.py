"""The one lock round an engine's state.

Whoever holds it may advance the engine: the caller of an enqueue, an awaiting task, or a helper
thread. Nothing under it blocks or calls the user's code. What might, such as logging, is put off
until the lock is released, and so are signal handlers. Only a finaliser can still run there.
"""

from __future__ import annotations

import functools
import logging
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from aiocl._loop import signals
from aiocl._loop.base import Waiters, wake_all

_log = logging.getLogger("aiocl")


class Lock:
    """Use it as `with lock`. That costs as much as a tenth of a launch, so the hottest callers
    write out the same three steps: `acquire`, `release`, and `released` if anything is due."""

    def __init__(self, home: int) -> None:
        # Re-entrant, because the garbage collector may run any finaliser under it.
        mutex: Any = threading.RLock()
        self._mutex = mutex
        self.acquire: Callable[[], object] = mutex.acquire
        self.release: Callable[[], None] = mutex.release
        self.is_held: Callable[[], bool] = mutex._is_owned  # By the calling thread.
        self.afterwards: deque[Callable[[], object]] = deque()
        self._home = home

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, kind: object = None, error: object = None, traceback: object = None) -> None:
        self.release()
        if self.afterwards or signals.deferred:
            self.released()

    leave = __exit__

    def released(self) -> None:
        """Do what was put off."""
        if not self.is_held():
            self.run_afterwards()
            signals.deliver_deferred()

    def run_afterwards(self) -> None:
        while self.afterwards:
            try:
                callback = self.afterwards.popleft()
            except IndexError:  # Another thread has taken the last one.
                return
            try:
                callback()
            except Exception:  # The wake-ups behind it must not be lost.
                _log.exception("A deferred call failed.")

    def outside(self, callback: Callable[[], object]) -> None:
        """Call back at once or, if this thread holds the lock, when it is released."""
        if self.is_held():
            self.afterwards.append(callback)
        else:
            callback()

    def wake(self, waiters: Waiters) -> None:
        """Waking a loop from another thread gives up the GIL, so that waits for the release."""
        if threading.get_ident() == self._home:
            wake_all(waiters)
        else:
            self.afterwards.append(functools.partial(wake_all, waiters))

    def reset_after_fork(self) -> None:
        self._mutex._at_fork_reinit()
        self.afterwards.clear()
