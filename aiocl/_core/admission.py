"""Who may use a runtime, while it is open and in the process that opened it.

Any thread but aiocl's own may enqueue and block. Only the *home* thread, whose loop opened the
runtime, may await.
"""

from __future__ import annotations

import os
from threading import get_ident
from typing import NoReturn

from aiocl._driver.threads import in_helper_thread
from aiocl._errors import ClosedError, Error, WrongLoopError
from aiocl._loop import Lock, is_in_a_loop, signals


class Admission:
    def __init__(self, home: int, lock: Lock) -> None:
        # The home thread. None once closing or forked, so that one test covers the usual call.
        self.thread: int | None = home
        self.closing = False
        self.aborted = False  # It is closing because of an exception.
        self._home = home
        self._guest: int | None = None  # The last other thread that was let in. None likewise.
        self._pid = os.getpid()
        self._lock = lock

    def check(self) -> None:
        caller = get_ident()
        if (caller != self.thread and caller != self._guest) or self._lock.is_held():
            if self.thread is None:
                self.refuse()
            self.check_caller()

    def check_await(self) -> None:
        if get_ident() != self.thread or self._lock.is_held():
            self.check()
            self.check_home()

    # These are for what is still allowed while the runtime closes, and afterwards.

    def check_caller(self) -> None:
        if self.thread is None and os.getpid() != self._pid:
            raise WrongLoopError(
                "This runtime was opened before a fork, and OpenCL drivers do not survive one. "
                'Start workers with the "spawn" method, and open a Runtime in each.'
            )
        if get_ident() != self._home:
            if in_helper_thread():
                raise WrongLoopError(
                    "aiocl's own threads may not use a runtime, and this is one. The function of "
                    "a device.call should take Buffers as arguments, and return its result."
                )
            signals.guard()
            self._guest = get_ident() if self.thread is not None else None
        if self._lock.is_held():
            raise Error(
                "The garbage collector ran a finaliser inside another call to this runtime. A "
                "finaliser may release buffers; leave other work to the event loop."
            )

    def check_home(self) -> None:
        self.check_caller()
        if get_ident() != self._home:
            raise WrongLoopError(
                "This runtime's event loop is in another thread, and only that may await it. Use "
                "`rt.wait(x)` here, or `await asyncio.wrap_future(rt.submit(x))`. For an "
                "`async with` block, x is a coroutine that has it."
            )

    def check_blocking(self, what: str, instead: str) -> None:
        caller = get_ident()
        if caller != self._guest or self._lock.is_held():
            self.check_caller()
        if caller == self._home and is_in_a_loop():
            raise WrongLoopError(f"{what} would block the runtime's own event loop. Use {instead}.")

    def refuse(self) -> NoReturn:
        if os.getpid() != self._pid:
            self.check_caller()
        raise ClosedError("The runtime is closed. Open a new one.")

    def close(self) -> None:
        self.closing, self.thread, self._guest = True, None, None

    def note_fork(self) -> None:
        self.thread = self._guest = None
