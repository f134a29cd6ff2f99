"""Sleeping and waking tasks, and the engine's lock. The only code that tells asyncio from trio."""

from __future__ import annotations

import asyncio
import sys

from aiocl._loop.alarm import Alarm
from aiocl._loop.base import Loop, Steps, Waiters, wake_all
from aiocl._loop.lock import Lock
from aiocl._loop.on_asyncio import AsyncioLoop
from aiocl._loop.timer import Timer

__all__ = ["Alarm", "Lock", "Loop", "Steps", "Timer", "Waiters", "current_loop", "wake_all"]


def current_loop() -> Loop:
    """Adapt the event loop that runs the calling task."""
    # Trio comes first: in guest mode an asyncio loop is running underneath it.
    if "trio" in sys.modules:
        from aiocl._loop.on_trio import TrioLoop, in_trio_task

        if in_trio_task():
            return TrioLoop()
    return AsyncioLoop(asyncio.get_running_loop())
