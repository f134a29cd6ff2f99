"""What the runtime needs from an event loop.

anyio offers all of this, but its thread calls block and its events cost several times
what an empty kernel does. Everything off the hot path uses anyio.
"""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Generator
from typing import Any, TypeVar

import anyio

T = TypeVar("T")

# Who waits for something: a token, and the function that wakes it. A dict, so that one
# of 10,000 waiters can leave in constant time.
Waiters = dict[Any, Callable[[Any], None]]


def wake_all(waiters: Waiters) -> None:
    for token, wake in waiters.items():
        wake(token)
    waiters.clear()


class Loop(ABC):
    @abstractmethod
    def call_soon(self, callback: Callable[[], None]) -> None:
        """Run `callback` in the next iteration. Loop thread only."""

    @abstractmethod
    def call_soon_threadsafe(self, callback: Callable[[], None]) -> None:
        """The same from any thread or finaliser. Does nothing once the loop has ended."""

    @abstractmethod
    def checkpoint(self) -> Generator[Any, Any, None]:
        """Let other tasks run, and deliver a pending cancellation."""

    @abstractmethod
    def park(self, waiters: Waiters) -> Generator[Any, Any, None]:
        """Sleep until `wake_all(waiters)`. A cancellation leaves `waiters` as it was."""

    @abstractmethod
    def watch(
        self, fd: int, callback: Callable[[], None], on_end: Callable[[], None]
    ) -> Callable[[], object]:
        """Call back whenever `fd` is readable, until the function returned is called.

        `on_end` is called if the loop stops watching by itself, and may still run other tasks.
        """

    @abstractmethod
    def is_current(self) -> bool:
        """Whether this loop is the one that runs the caller."""

    def wait(self, waiters: Waiters) -> Awaitable[None]:
        """`park`, for use in a coroutine."""
        return _Steps(self.park(waiters))

    async def wait_shielded(self, waiters: Waiters, done: Callable[[], bool]) -> None:
        """Wait until `done()`, holding back every kind of cancellation until then."""
        cancelled: BaseException | None = None
        with anyio.CancelScope(shield=True):
            while not done():
                try:
                    await self.wait(waiters)
                except (anyio.get_cancelled_exc_class(), KeyboardInterrupt) as error:
                    # Task.cancel() passes through the shield, and on trio so does Ctrl-C.
                    if not isinstance(cancelled, KeyboardInterrupt):
                        cancelled = error
        if cancelled is not None:
            raise cancelled

    async def run_in_thread(self, work: Callable[[], T]) -> T:
        """Run `work` to its end in a thread that is gone when this returns."""
        waiters: Waiters = {}
        results: list[T] = []
        errors: list[BaseException] = []

        def run() -> None:
            try:
                results.append(work())
            except BaseException as error:
                errors.append(error)
            self.call_soon_threadsafe(lambda: wake_all(waiters))

        thread = threading.Thread(target=run, name="aiocl-setup")
        thread.start()
        try:
            await self.wait_shielded(waiters, lambda: bool(results or errors))
        finally:
            thread.join()
        if errors:
            raise errors.pop()
        return results[0]


class _Steps:
    def __init__(self, steps: Generator[Any, Any, None]) -> None:
        self._steps = steps

    def __await__(self) -> Generator[Any, Any, None]:
        return self._steps
