"""Keeping Ctrl-C, and any other signal whose handler raises, out of the engine's bookkeeping.

Python runs a handler in the main thread between any two steps of whatever that thread is doing.
So while that thread uses a runtime, each handler is wrapped:

- If the main thread holds an engine's lock, the handler runs when the lock is released.
- Where an exception would be lost, or would lose a task, the signal is sent again instead.

No other code may see a wrapper. asyncio and trio take over Ctrl-C only if they find Python's own
handler, and give it back only if they find theirs. So meanwhile the two functions beneath
`signal.signal` and `signal.getsignal` are replaced, by ones that wrap and unwrap.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import asyncio
import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

_NAMES = "SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGALRM", "SIGUSR1", "SIGUSR2", "SIGBREAK"
_NUMBERS = [int(getattr(signal, name)) for name in _NAMES if hasattr(signal, name)]
_handler_of: Callable[[int], Any] = _signal.getsignal
_install: Callable[[int, Any], Any] = _signal.signal
_RESENDS = 20
# The loops' own handlers do nothing but wake them, and must not see a signal twice.
_OF_A_LOOP = "asyncio.unix_events", "uvloop.loop"
_FRAGILE = "asyncio.", "weakref", "_weakrefset"  # The last two run in callbacks.

deferred: list[int] = []  # Signals that came while the main thread held a lock.
_locks: dict[Callable[[], bool], None] = {}  # Each tells whether this thread holds it.


class _Guarded:
    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self.handler = handler
        self._resent = 0

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if any(is_held() for is_held in list(_locks)):
            deferred.append(number)
        elif self._resent < _RESENDS and _is_fragile(frame):
            self._resent += 1
            _thread.start_new_thread(_send_again, (number, asyncio._get_running_loop()))
        else:
            self._resent = 0
            self.handler(number, frame)
            # ipykernel's handler queues a cancellation, but leaves the loop asleep.
            if (loop := asyncio._get_running_loop()) is not None:
                loop.call_soon_threadsafe(lambda: None)


def _is_fragile(frame: FrameType | None) -> bool:
    """Whether an exception here would be dropped by a finaliser, or drop a task's next step."""
    if frame is not None and str(frame.f_globals.get("__name__")).startswith(_FRAGILE):
        return True
    while frame is not None and str(frame.f_globals.get("__name__")).startswith("aiocl."):
        if frame.f_code.co_name in ("__del__", "_note_dropped", "run_afterwards"):
            return True
        frame = frame.f_back
    return False


def _send_again(number: int, loop: asyncio.AbstractEventLoop | None) -> None:
    if hasattr(signal, "pthread_kill"):  # This also interrupts a call that sleeps.
        signal.pthread_kill(threading.main_thread().ident or 0, number)
    else:
        _thread.interrupt_main(signal.Signals(number))
    # This thread gets the GIL just as the loop goes to sleep. A signal that comes before the sleep
    # has begun does not interrupt it, and its handler would wait for the loop's next event.
    if loop is not None:
        with contextlib.suppress(RuntimeError):  # The loop is closed.
            loop.call_soon_threadsafe(lambda: None)


def on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def protect(is_held: Callable[[], bool]) -> None:
    """Defer signals whenever `is_held()`."""
    _locks[is_held] = None
    guard()


def guard() -> None:
    """Only the main thread can wrap the handlers, so it calls this before it takes a lock."""
    if _locks and on_main_thread():
        _signal.signal, _signal.getsignal = _install_wrapped, _unwrapped_handler_of
        for number in _NUMBERS:
            if _needs_wrapping(number, handler := _handler_of(number)):
                _install(number, _Guarded(handler))


def unprotect(is_held: Callable[[], bool]) -> None:
    """Any thread. With the last lock gone, the main thread puts the handlers back."""
    _locks.pop(is_held, None)
    if not _locks and on_main_thread():
        for number in _NUMBERS:
            if isinstance(handler := _handler_of(number), _Guarded):
                _install(number, handler.handler)
        _signal.signal, _signal.getsignal = _install, _handler_of


@contextlib.contextmanager
def postponed() -> Iterator[None]:
    """No handler runs in this block, if it is the main thread's."""
    thread = threading.get_ident()

    def is_inside() -> bool:
        return threading.get_ident() == thread

    try:
        protect(is_inside)
        yield
    finally:
        unprotect(is_inside)
        deliver_deferred()


def _needs_wrapping(number: int, handler: Any) -> bool:
    is_safe = isinstance(handler, _Guarded) or getattr(handler, "__module__", "") in _OF_A_LOOP
    return number in _NUMBERS and callable(handler) and not is_safe


def _install_wrapped(number: int, handler: Any) -> Any:
    wrapped = _Guarded(handler) if _needs_wrapping(number, handler) else handler
    return _unwrapped(_install(number, wrapped))


def _unwrapped_handler_of(number: int) -> Any:
    return _unwrapped(_handler_of(number))


def _unwrapped(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _Guarded) else handler


def deliver_deferred() -> None:
    while deferred and on_main_thread():
        number = deferred.pop(0)
        if callable(handler := _handler_of(number)):
            handler(number, sys._getframe())
            if any(is_held() for is_held in list(_locks)):  # It was deferred again.
                return
