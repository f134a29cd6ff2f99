"""asyncio and uvloop."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
from collections.abc import Callable, Coroutine, Generator
from typing import Any

from aiocl._loop.base import Loop, Waiters


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


class AsyncioLoop(Loop):
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        # Callbacks must not capture the context variables of whichever task came by.
        self._context = contextvars.Context()

    def is_current(self) -> bool:
        return asyncio._get_running_loop() is self._loop

    def call_soon(self, callback: Callable[[], None]) -> None:
        self._loop.call_soon(callback, context=self._context)

    def call_later(self, seconds: float, callback: Callable[[], None]) -> None:
        async def call() -> None:
            callback()

        self._loop.call_later(
            seconds, lambda: self._loop.create_task(call()), context=self._context
        )

    def call_from_any_thread(self, callback: Callable[[], None]) -> None:
        self._from_any_thread(self.call_soon, callback)

    def is_running(self) -> bool:
        return self._loop.is_running()

    def watch(self, fd: int, callback: Callable[[], None]) -> Callable[[], None]:
        contextvars.Context().run(self._loop.add_reader, fd, callback)
        return lambda: self._from_any_thread(self._loop.remove_reader, fd)

    def spawn(
        self,
        work: Callable[[], Coroutine[Any, Any, None]],
        context: contextvars.Context,
        then: Callable[[], None],
    ) -> Callable[[], None]:
        tasks: list[asyncio.Task[None]] = []

        def start() -> None:
            tasks.append(self._loop.create_task(work(), context=context))
            tasks[0].add_done_callback(end)

        def end(_: object) -> None:
            tasks.clear()
            then()

        def cancel() -> None:
            for task in tasks:
                task.cancel()

        try:
            self._loop.call_soon_threadsafe(start, context=self._context)
        except RuntimeError:  # The loop is closed.
            then()
        return lambda: self.call_from_any_thread(cancel)

    def checkpoint(self) -> Generator[Any, Any, None]:
        yield

    def park(self, waiters: Waiters, done: Callable[[], object]) -> Generator[Any, Any, None]:
        # Each wait has its own future, since cancelling a task cancels the future.
        future: asyncio.Future[None] = self._loop.create_future()
        try:
            waiters[future] = self._wake
            if done():
                yield
            else:
                yield from future
        finally:
            waiters.pop(future, None)

    def _wake(self, future: asyncio.Future[None]) -> None:
        self._from_any_thread(_resolve, future)

    def _from_any_thread(self, callback: Callable[[Any], object], arg: object) -> None:
        if self.is_current():
            callback(arg)
            return
        with contextlib.suppress(RuntimeError):  # The loop is closed.
            self._loop.call_soon_threadsafe(callback, arg, context=self._context)
