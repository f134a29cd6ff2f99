"""Keeping a notebook's interrupt out of the runtime's bookkeeping.

A script ends at Ctrl-C, but a notebook goes on with the same runtime. An interrupted await
is harmless. An interrupt in the middle of an enqueue would leave the graph half changed, so
under IPython it is put off until that call returns, microseconds later.
"""

from __future__ import annotations

import signal
import sys
import threading
from types import FrameType
from typing import Any

from aiocl._loop import current_loop

_MODULES = ("aiocl._engine.", "aiocl._handles.", "aiocl._plan.", "aiocl._loop.mailbox")


def guard_interrupts() -> None:
    ipython: Any = sys.modules.get("IPython")
    shell = ipython and ipython.get_ipython()
    if shell is None or threading.current_thread() is not threading.main_thread():
        return
    # ipykernel puts Python's own handler back before every cell.
    if _install not in shell.events.callbacks["pre_run_cell"]:
        shell.events.register("pre_run_cell", _install)
    _install()


def _install(_: object = None) -> None:
    if threading.current_thread() is not threading.main_thread():
        return
    handler = signal.getsignal(signal.SIGINT)
    if handler is signal.default_int_handler:
        signal.signal(signal.SIGINT, _on_interrupt)
    elif callable(handler) and str(getattr(handler, "__module__", "")).startswith("ipykernel."):
        # In a cell that awaits, ipykernel's handler queues a cancellation but leaves the loop
        # asleep, so the interrupt would be noticed only when the awaited Op ends.
        loop = current_loop()

        def interrupt_and_wake(number: int, frame: FrameType | None) -> None:
            handler(number, frame)
            loop.call_soon_threadsafe(lambda: None)

        signal.signal(signal.SIGINT, interrupt_and_wake)


def _on_interrupt(number: int, frame: FrameType | None) -> None:
    outermost = None
    while frame is not None:
        if str(frame.f_globals.get("__name__")).startswith(_MODULES):
            outermost = frame
        frame = frame.f_back
    # A second interrupt gets through, and so does one under a profiler.
    if outermost is None or sys.getprofile() is not None:
        raise KeyboardInterrupt

    def on_event(frame: FrameType, event: str, arg: object) -> None:
        if event == "return" and frame is outermost:
            sys.setprofile(None)
            raise KeyboardInterrupt

    sys.setprofile(on_event)
