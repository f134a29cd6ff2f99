"""`map` and `imap`: feeding a line from an iterable, and handing out the results."""

from __future__ import annotations

import contextlib
import math
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Sequence, Sized
from dataclasses import dataclass
from typing import Generic, TypeVar

import anyio
import anyio.lowlevel
from anyio.abc import TaskGroup

from aiocl._checks import count_of
from aiocl._errors import ClosedError
from aiocl._jobs.balancer import Balancer, Line, kind_of
from aiocl._jobs.progress import Progress, Report, check_progress, reporter
from aiocl._jobs.protocols import Device, Job
from aiocl._jobs.running import (
    Crew,
    background,
    check_job,
    disguised,
    for_nesting,
    is_cancelled,
    quietly,
)
from aiocl._jobs.signal import Signal

T = TypeVar("T")
R = TypeVar("R")

# Results that an imap may run ahead of its reader, for each slot. In order, a device this
# many times slower than the rest can still help.
_AHEAD = 8
_ENDINGS = StopIteration, StopAsyncIteration


@dataclass
class Plan(Generic[T, R]):
    balancer: Balancer
    fn: Job[T, R]
    items: Iterable[T] | AsyncIterable[T]
    devices: Sequence[Device]
    per_device: int | None
    idempotent: bool
    progress: Progress

    def __post_init__(self) -> None:
        check_job("map", self.fn)
        check_items(self.items)
        check_progress(self.progress)
        if self.per_device is not None:
            count_of("per_device", self.per_device)


def check_items(items: object) -> None:
    if not isinstance(items, Iterable | AsyncIterable):
        raise TypeError(f"items must be an iterable or async iterable, not {type(items).__name__}.")


class _Results(Generic[T, R]):
    def __init__(
        self, plan: Plan[T, R], tasks: TaskGroup, report: Report, ordered: bool, bounded: bool
    ) -> None:
        self._balancer, devices = for_nesting(plan.balancer, plan.devices)
        self._line = Line(
            self._balancer, kind_of(plan.fn), devices, plan.per_device, plan.idempotent
        )
        self._line.to_come = self._to_come
        self._crew = Crew(self._balancer, self._line, tasks, plan.fn, self._keep, self._fail)
        self._report = report
        self._ordered = ordered
        self._ahead = _AHEAD * len(devices) * self._line.limit
        self._bounded = bounded
        self._total = total_of(plan.items)
        self._drawn = self._done = self._taken = 0
        self._exhausted = False
        self._results: dict[int, R] = {}
        self._error: Exception | None = None
        self._arrived = Signal()
        self._room = Signal()
        tasks.start_soon(quietly, self._feed, plan.items)

    def _close(self) -> None:
        self._crew.dismiss()
        self._exhausted = True
        self._results.clear()
        # The old error's traceback holds the job's buffers, and would make a cycle.
        self._error = ClosedError("imap: read the results inside the `async with` block.")
        self._arrived.notify()
        self._balancer.dispatch()

    def _outstanding(self) -> int:
        return self._drawn - (self._taken if self._bounded else self._done)

    def _to_come(self) -> float:
        if self._exhausted:
            return 0
        left = math.inf if self._total is None else max(self._total - self._drawn, 0)
        if self._bounded and self._ordered:
            # Until a job is done, the others can get only so far ahead of it.
            return min(left, max(self._ahead - len(self._line.tickets), 0))
        return left

    async def _feed(self, items: Iterable[T] | AsyncIterable[T]) -> None:
        if self._exhausted:
            return
        try:
            if isinstance(items, AsyncIterable):
                async for item in items:
                    self._draw(item)
                    self._balancer.dispatch()
                    await self._wait_for_room()
            else:
                for item in items:
                    self._draw(item)
                    if self._outstanding() >= self._ahead:
                        self._balancer.dispatch()
                        await self._wait_for_room()
        except anyio.get_cancelled_exc_class() as stray:
            if self._exhausted or is_cancelled():
                raise
            self._crew.dismiss()
            self._fail(disguised(stray))
        except Exception as error:
            self._crew.dismiss()
            self._fail(error)
        else:
            self._exhausted = True
            self._total = self._drawn
            self._arrived.notify()
        self._balancer.dispatch()

    def _draw(self, item: T) -> None:
        if self._error is None and not self._exhausted:
            self._crew.add(self._drawn, item)
        self._drawn += 1

    async def _wait_for_room(self) -> None:
        while self._outstanding() >= self._ahead or self._error is not None:
            await self._room.wait()

    def _keep(self, index: int, result: R) -> None:
        self._results[index if self._ordered else self._done] = result
        self._done += 1
        if not self._bounded and self._outstanding() <= self._ahead // 2:
            self._room.notify()
        if self._bounded or self._done == self._drawn:
            self._arrived.notify()
        try:
            self._report(self._done, self._total)
        except Exception as error:
            self._crew.dismiss()
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        if self._error is None:
            self._error = disguised(error) if isinstance(error, _ENDINGS) else error
        self._arrived.notify()

    async def _everything(self) -> list[R]:
        while self._error is None and not (self._exhausted and self._done == self._drawn):
            await self._arrived.wait()
        if self._error is not None:
            raise self._error
        return [self._results[index] for index in range(self._done)]

    def __aiter__(self) -> _Results[T, R]:
        return self

    async def __anext__(self) -> R:
        if self._taken in self._results:
            await anyio.lowlevel.checkpoint()
        while self._taken not in self._results:
            if self._error is not None:
                raise self._error
            if self._exhausted and self._taken == self._drawn:
                raise StopAsyncIteration
            await self._arrived.wait()
        self._taken += 1
        self._room.notify()
        return self._results.pop(self._taken - 1)


def total_of(items: object) -> int | None:
    try:
        return len(items) if isinstance(items, Sized) else None
    except TypeError:  # A wrapper, such as tqdm, round an iterator.
        return None


@contextlib.asynccontextmanager
async def stream(
    plan: Plan[T, R], ordered: bool, bounded: bool = True
) -> AsyncIterator[_Results[T, R]]:
    with reporter(plan.progress, total_of(plan.items)) as report:
        async with background() as tasks:
            results = _Results(plan, tasks, report, ordered, bounded)
            try:
                yield results
            finally:
                results._close()


async def collect(plan: Plan[T, R]) -> list[R]:
    async with stream(plan, ordered=True, bounded=False) as results:
        return await results._everything()
