"""Sleeping and waking tasks, and the engine's lock. The only code that tells asyncio from trio."""

from __future__ import annotations

import asyncio
import sys
from asyncio import InvalidStateError

from aiocl._loop.alarm import Alarm
from aiocl._loop.base import Loop, Outcome, Steps, Waiters, wake_all
from aiocl._loop.blocking import sleep_until
from aiocl._loop.lock import Lock
from aiocl._loop.on_asyncio import AsyncioLoop
from aiocl._loop.own import OwnLoop
from aiocl._loop.timer import BlockingTimer, Timer, fine_ticks

__all__ = [
    "Alarm",
    "BlockingTimer",
    "InvalidStateError",
    "Lock",
    "Loop",
    "Outcome",
    "OwnLoop",
    "Steps",
    "Timer",
    "Waiters",
    "current_loop",
    "fine_ticks",
    "is_in_a_loop",
    "sleep_until",
    "wake_all",
]


def current_loop() -> Loop:
    """Adapt the event loop that runs the calling task."""
    # Trio comes first: in guest mode an asyncio loop is running underneath it.
    if _trio_task() is not None:
        from aiocl._loop.on_trio import TrioLoop

        return TrioLoop()
    return AsyncioLoop(asyncio.get_running_loop())


def is_in_a_loop() -> bool:
    return asyncio._get_running_loop() is not None or _trio_task() is not None


def _trio_task() -> object:
    if "trio" not in sys.modules:
        return None
    from aiocl._loop.on_trio import trio_task

    return trio_task()
