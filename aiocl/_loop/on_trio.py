"""trio. Imported only when the application has imported trio itself."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator
from typing import Any

import trio

from aiocl._loop.base import Loop, Waiters


def in_trio_task() -> bool:
    try:
        trio.lowlevel.current_task()
    except RuntimeError:
        return False
    return True


class TrioLoop(Loop):
    def __init__(self) -> None:
        self._token = trio.lowlevel.current_trio_token()

    def call_soon(self, callback: Callable[[], None]) -> None:
        self._token.run_sync_soon(callback)

    def call_soon_threadsafe(self, callback: Callable[[], None]) -> None:
        with contextlib.suppress(trio.RunFinishedError):
            self._token.run_sync_soon(callback)

    def checkpoint(self) -> Generator[Any, Any, None]:
        return trio.lowlevel.checkpoint().__await__()

    def park(self, waiters: Waiters) -> Generator[Any, Any, None]:
        task = trio.lowlevel.current_task()
        waiters[task] = trio.lowlevel.reschedule

        def abort(_: object) -> trio.lowlevel.Abort:
            del waiters[task]
            return trio.lowlevel.Abort.SUCCEEDED

        yield from trio.lowlevel.wait_task_rescheduled(abort).__await__()

    def watch(
        self, fd: int, callback: Callable[[], None], on_end: Callable[[], None]
    ) -> Callable[[], object]:
        scope = trio.CancelScope()

        async def serve() -> None:
            try:
                with scope:
                    while not scope.cancel_called:
                        await trio.lowlevel.wait_readable(fd)
                        if not scope.cancel_called:
                            callback()
            finally:
                # trio ends its system tasks before it closes leftover async generators.
                if not scope.cancel_called:
                    on_end()

        def stop() -> None:
            scope.cancel()
            trio.lowlevel.notify_closing(fd)

        trio.lowlevel.spawn_system_task(serve, name="aiocl alarm")
        return stop

    def is_current(self) -> bool:
        return in_trio_task() and trio.lowlevel.current_trio_token() is self._token
