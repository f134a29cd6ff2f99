"""Who may use a runtime: its own thread, in its own process, while it is open."""

from __future__ import annotations

import os
from threading import get_ident
from typing import NoReturn

from aiocl._errors import ClosedError, Error, WrongLoopError
from aiocl._loop import Lock


class Admission:
    def __init__(self, home: int, lock: Lock) -> None:
        # The thread that may enqueue. None once closing or forked, so one test covers all.
        self.thread: int | None = home
        self.closing = False
        self._home = home
        self._pid = os.getpid()
        self._lock = lock

    def check(self) -> None:
        if get_ident() != self.thread or self._lock.is_held():
            self.refuse()

    def check_home(self) -> None:
        """For what is still allowed while the runtime closes, and afterwards."""
        if os.getpid() != self._pid:
            raise WrongLoopError(
                "This runtime was opened before a fork, and OpenCL drivers do not survive one. "
                'Start workers with the "spawn" method, and open a Runtime in each.'
            )
        if get_ident() != self._home:
            raise WrongLoopError(
                "This runtime belongs to the event loop of another thread. Call it there, for "
                "example through anyio.from_thread or asyncio.run_coroutine_threadsafe. The "
                "function of a device.call may not use it at all."
            )
        if self._lock.is_held():
            raise Error(
                "The garbage collector ran a finaliser inside another call to this runtime. A "
                "finaliser may release buffers; leave other work to the event loop."
            )

    def refuse(self) -> NoReturn:
        if not self.closing or os.getpid() != self._pid:
            self.check_home()
        raise ClosedError("The runtime is closed. Open a new one.")

    def close(self) -> None:
        self.closing, self.thread = True, None

    def note_fork(self) -> None:
        self.thread = None
