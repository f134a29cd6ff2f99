"""What the runtime needs from an event loop.

anyio offers all of this, but its thread calls block and its events cost several times
what an empty kernel does. Everything off the hot path uses anyio.

A task waits for a condition that any thread may bring about. No wake-up is lost, because the
task lists itself as a waiter before it tests the condition, and the other side makes the
condition true before it looks for waiters.
"""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Generator
from contextvars import Context
from typing import Any, Generic, TypeVar

import anyio

from aiocl._loop import signals

T = TypeVar("T")

# Who waits for something: a token, and the function that wakes it from any thread. It is a
# dict so that one of 10,000 waiters can leave in constant time.
Waiters = dict[Any, Callable[[Any], None]]


def wake_all(waiters: Waiters) -> None:
    """Any thread."""
    for token in list(waiters):
        if (wake := waiters.pop(token, None)) is not None:
            wake(token)


class Outcome(Generic[T]):
    """Of a function that a task has another thread `run`."""

    def __init__(self, work: Callable[[], T]) -> None:
        self.waiters: Waiters = {}
        self._work = work
        self._results: list[T] = []
        self._errors: list[BaseException] = []

    def run(self) -> None:
        try:
            self._results.append(self._work())
        except BaseException as error:
            self._errors.append(error)
        wake_all(self.waiters)

    def is_known(self) -> bool:
        return bool(self._results or self._errors)

    def take(self) -> T:
        if self._errors:
            raise self._errors.pop()
        return self._results.pop()


class Steps:
    """Makes a generator of the loop's own requests awaitable."""

    __slots__ = ("_steps",)

    def __init__(self, steps: Generator[Any, Any, None]) -> None:
        self._steps = steps

    def __await__(self) -> Generator[Any, Any, None]:
        return self._steps


class Loop(ABC):
    @abstractmethod
    def is_current(self) -> bool:
        """Whether this loop is the one that runs the caller."""

    @abstractmethod
    def call_soon(self, callback: Callable[[], None]) -> None:
        """Run `callback` in the next iteration. Loop thread only."""

    @abstractmethod
    def call_later(self, seconds: float, callback: Callable[[], None]) -> None:
        """Loop thread only. The callback runs in a task, since anyio works only in one. It does not
        keep the loop from ending."""

    @abstractmethod
    def call_from_any_thread(self, callback: Callable[[], None]) -> None:
        """`call_soon`, for any thread. It does nothing if the loop has ended."""

    @abstractmethod
    def is_running(self) -> bool:
        """Any thread."""

    @abstractmethod
    def watch(self, fd: int, callback: Callable[[], None]) -> Callable[[], None]:
        """Call back whenever `fd` is readable, until any thread calls the function returned."""

    @abstractmethod
    def spawn(
        self,
        work: Callable[[], Coroutine[Any, Any, None]],
        context: Context,
        then: Callable[[], None],
    ) -> Callable[[], None]:
        """Any thread. Run `work` as a task, and call `then` also if that could not begin.

        Returns a function with which any thread can cancel the task.
        """

    @abstractmethod
    def checkpoint(self) -> Generator[Any, Any, None]:
        """Let other tasks run, and deliver a pending cancellation."""

    @abstractmethod
    def park(self, waiters: Waiters, done: Callable[[], object]) -> Generator[Any, Any, None]:
        """Sleep until `wake_all(waiters)`, or only for a checkpoint if `done()` is true already."""

    async def wait(self, waiters: Waiters, done: Callable[[], object]) -> None:
        while not done():
            await Steps(self.park(waiters, done))

    async def wait_shielded(self, waiters: Waiters, done: Callable[[], object]) -> None:
        """Wait until `done()`, holding back every kind of cancellation until then."""
        held: BaseException | None = None
        with anyio.CancelScope(shield=True):
            while not done():
                try:
                    await self.wait(waiters, done)
                except (anyio.get_cancelled_exc_class(), KeyboardInterrupt, SystemExit) as error:
                    # Task.cancel() passes through the shield, and so does a signal.
                    if not isinstance(held, KeyboardInterrupt | SystemExit):
                        held = error
        if held is not None:
            raise held

    async def run_in_thread(self, work: Callable[[], T]) -> T:
        """Run `work` to its end in a thread that is gone when this returns."""
        outcome = Outcome(work)
        thread = threading.Thread(target=outcome.run, name="aiocl-setup")
        try:
            with signals.postponed():
                thread.start()
            await self.wait_shielded(outcome.waiters, outcome.is_known)
        finally:
            with signals.postponed():
                if thread.is_alive():
                    thread.join()
        return outcome.take()
