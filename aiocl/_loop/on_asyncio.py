"""asyncio and uvloop."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
from collections.abc import Callable, Generator
from typing import Any

from aiocl._loop.base import Loop, Waiters


def _wake(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


class AsyncioLoop(Loop):
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        # Callbacks must not capture the context variables of whichever task came by.
        self._context = contextvars.Context()

    def call_soon(self, callback: Callable[[], None]) -> None:
        self._loop.call_soon(callback, context=self._context)

    def call_soon_threadsafe(self, callback: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(callback, context=self._context)

    def checkpoint(self) -> Generator[Any, Any, None]:
        yield

    def park(self, waiters: Waiters) -> Generator[Any, Any, None]:
        # Each wait has its own future, since cancelling a task cancels the future.
        future: asyncio.Future[None] = self._loop.create_future()
        waiters[future] = _wake
        try:
            yield from future
        except BaseException:
            waiters.pop(future, None)
            raise

    def watch(
        self, fd: int, callback: Callable[[], None], on_end: Callable[[], None]
    ) -> Callable[[], object]:
        contextvars.Context().run(self._loop.add_reader, fd, callback)
        return lambda: self._loop.remove_reader(fd)

    def is_current(self) -> bool:
        try:
            return asyncio.get_running_loop() is self._loop
        except RuntimeError:
            return False
