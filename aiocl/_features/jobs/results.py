"""The stream behind every `map` and `imap`: drawing items, and handing out their results.

A subclass runs the jobs, on this host or on a cluster.
"""

from __future__ import annotations

from collections.abc import AsyncIterable, Iterable, Sized
from typing import Generic, Self, TypeVar

import anyio
import anyio.lowlevel

from aiocl._errors import ClosedError
from aiocl._features.jobs.reporting import Report
from aiocl._features.jobs.running import disguised, is_cancelled
from aiocl._features.jobs.signal import Signal

T = TypeVar("T")
R = TypeVar("R")

_ENDINGS = StopIteration, StopAsyncIteration


def check_items(items: object) -> None:
    if not isinstance(items, Iterable | AsyncIterable):
        raise TypeError(f"items must be an iterable or async iterable, not {type(items).__name__}.")


def total_of(items: object) -> int | None:
    try:
        return len(items) if isinstance(items, Sized) else None
    except TypeError:  # A wrapper, such as tqdm, round an iterator.
        return None


class Results(Generic[T, R]):
    def __init__(self, total: int | None, report: Report, ordered: bool, bounded: bool) -> None:
        """If `bounded`, a result counts as outstanding until the reader has taken it."""
        self._total = total
        self._report = report
        self._ordered = ordered
        self._bounded = bounded
        self._ahead = 1  # Drawing stops at this many outstanding items,
        self._refill_at = 0  # and goes on at this many.
        self._drawn = self._done = self._taken = 0
        self._exhausted = False
        self._results: dict[int, R] = {}
        self._error: Exception | None = None
        self._items_error: Exception | None = None  # It comes after the results.
        self._arrived = Signal()
        self._room = Signal()

    def _add(self, index: int, item: T) -> bool:
        """Take a job. Returns whether to `_send` without waiting for more."""
        raise NotImplementedError

    async def _send(self) -> None:
        """Start the jobs that have been added."""
        raise NotImplementedError

    def _give_up(self) -> None:
        """Cancel every job that has not finished."""
        raise NotImplementedError

    async def _feed(self, items: Iterable[T] | AsyncIterable[T]) -> None:
        """The body of a task."""
        if self._error is not None:
            return
        try:
            await self._draw_all(items)
            self._exhausted, self._total = True, self._drawn
            self._arrived.notify()
            await self._send()
        except anyio.get_cancelled_exc_class() as stray:
            if self._error is not None or is_cancelled():
                raise
            self._fail(disguised(stray))
        except Exception as error:
            self._fail(error)

    async def _draw_all(self, items: Iterable[T] | AsyncIterable[T]) -> None:
        try:
            if isinstance(items, AsyncIterable):
                async for item in items:
                    self._draw(item)
                    await self._send_and_wait()  # The next item may be long in coming.
            else:
                for item in items:
                    if self._draw(item):
                        await self._send_and_wait()
        except Exception as error:
            if not self._bounded:  # No reader could get the results so far.
                raise
            self._items_error = disguised(error) if isinstance(error, _ENDINGS) else error

    def _draw(self, item: T) -> bool:
        """Returns whether it is time to send."""
        urgent = self._error is not None or self._add(self._drawn, item)
        self._drawn += 1
        return urgent or self._outstanding() >= self._ahead

    async def _send_and_wait(self) -> None:
        await self._send()
        while self._outstanding() >= self._ahead or self._error is not None:
            await self._room.wait()

    def _outstanding(self) -> int:
        return self._drawn - (self._taken if self._bounded else self._done)

    def _make_room(self) -> None:
        if self._outstanding() <= self._refill_at:
            self._room.notify()

    def _keep(self, index: int, result: R) -> None:
        self._results[index if self._ordered else self._done] = result
        self._done += 1
        self._make_room()
        if self._bounded or self._done == self._drawn:
            self._arrived.notify()
        try:
            self._report(self._done, self._total)
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        if self._error is None:
            self._error = disguised(error) if isinstance(error, _ENDINGS) else error
            self._give_up()
            self._arrived.notify()

    def _close(self) -> None:
        # An earlier error's traceback holds the job's buffers, and would make a cycle.
        self._error = ClosedError("imap: read the results inside the `async with` block.")
        self._items_error = None
        self._results.clear()
        self._give_up()
        self._arrived.notify()

    async def _everything(self) -> list[R]:
        while self._error is None and not (self._exhausted and self._done == self._drawn):
            await self._arrived.wait()
        if self._error is not None:
            raise self._error
        return [self._results[index] for index in range(self._done)]

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> R:
        if self._taken in self._results:
            await anyio.lowlevel.checkpoint()
        while self._taken not in self._results:
            if self._error is not None:
                raise self._error
            if self._exhausted and self._taken == self._drawn:
                raise self._items_error or StopAsyncIteration
            await self._arrived.wait()
        self._taken += 1
        self._make_room()
        return self._results.pop(self._taken - 1)
