"""trio. Imported only when the application has imported trio itself."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Awaitable, Callable, Generator
from contextvars import Context
from typing import Any

import trio

from aiocl._loop.base import Loop, Waiters


def trio_task() -> trio.lowlevel.Task | None:
    try:
        return trio.lowlevel.current_task()
    except RuntimeError:
        return None


class _Sleeper:
    """A task for as long as it sleeps. A wake-up from another thread may come too late."""

    __slots__ = ("task",)

    def __init__(self) -> None:
        self.task: trio.lowlevel.Task | None = trio.lowlevel.current_task()

    def wake(self) -> None:
        task, self.task = self.task, None
        if task is not None:
            trio.lowlevel.reschedule(task)

    def abort(self, _: object) -> trio.lowlevel.Abort:
        self.task = None
        return trio.lowlevel.Abort.SUCCEEDED


class TrioLoop(Loop):
    def __init__(self) -> None:
        self._token = trio.lowlevel.current_trio_token()

    def is_current(self) -> bool:
        return trio_task() is not None and trio.lowlevel.current_trio_token() is self._token

    def call_soon(self, callback: Callable[[], None]) -> None:
        with contextlib.suppress(trio.RunFinishedError):
            self._token.run_sync_soon(callback)

    def call_later(self, seconds: float, callback: Callable[[], None]) -> None:
        async def call() -> None:
            await trio.sleep(seconds)
            callback()

        with contextlib.suppress(RuntimeError):  # The loop is ending already.
            trio.lowlevel.spawn_system_task(call, name="aiocl")

    def call_from_any_thread(self, callback: Callable[[], None]) -> None:
        self.call_soon(callback)

    def is_running(self) -> bool:
        try:
            self._token.run_sync_soon(tuple, idempotent=True)
        except trio.RunFinishedError:
            return False
        return True

    def watch(self, fd: int, callback: Callable[[], None]) -> Callable[[], None]:
        scope = trio.CancelScope()

        async def serve() -> None:
            with scope:
                while True:
                    await trio.lowlevel.wait_readable(fd)
                    callback()

        with contextlib.suppress(RuntimeError):  # The loop is ending already.
            trio.lowlevel.spawn_system_task(serve, name="aiocl")
        return functools.partial(self.call_soon, scope.cancel)

    def spawn(
        self, work: Callable[[], Awaitable[None]], context: Context, then: Callable[[], None]
    ) -> Callable[[], None]:
        scope = trio.CancelScope()

        async def run() -> None:
            with scope:
                await work()
            then()

        def start() -> None:
            try:
                trio.lowlevel.spawn_system_task(run, name="aiocl", context=context)
            except RuntimeError:  # The loop is ending already.
                then()

        try:
            self._token.run_sync_soon(start)
        except trio.RunFinishedError:
            then()
        return functools.partial(self.call_soon, scope.cancel)

    def checkpoint(self) -> Generator[Any, Any, None]:
        return trio.lowlevel.checkpoint().__await__()

    def park(self, waiters: Waiters, done: Callable[[], object]) -> Generator[Any, Any, None]:
        sleeper = _Sleeper()
        try:
            waiters[sleeper] = self._wake
            if done():
                sleeper.task = None
                yield from self.checkpoint()
            else:
                yield from trio.lowlevel.wait_task_rescheduled(sleeper.abort).__await__()
        finally:
            sleeper.task = None
            waiters.pop(sleeper, None)

    def _wake(self, sleeper: _Sleeper) -> None:
        if self.is_current():
            sleeper.wake()
        else:
            self.call_soon(sleeper.wake)
