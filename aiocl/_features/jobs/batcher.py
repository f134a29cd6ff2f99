"""Gathering single requests into batches."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import math
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence, Set, Sized
from time import perf_counter
from types import TracebackType
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, cast

import anyio

from aiocl._api.runtime import Runtime
from aiocl._api.scope import leave_all_scopes
from aiocl._checks import count_of
from aiocl._errors import ClosedError, DeviceLostError, OverloadedError, copy_error
from aiocl._features.jobs.balancer import Balancer
from aiocl._features.jobs.lines import Slot, Terms
from aiocl._features.jobs.running import (
    attempt,
    background,
    check_job,
    disguised,
    for_nesting,
    is_cancelled,
)
from aiocl._features.jobs.signal import Signal
from aiocl._functions import kind_of
from aiocl._loop import Waiters, wake_all

if TYPE_CHECKING:
    from aiocl._api.device import Device, Devices

T = TypeVar("T")
R = TypeVar("R")

_PER_DEVICE = 2  # One batch computing, and one moving. More would only make them smaller.


class _Caller(Generic[T, R]):
    __slots__ = ("arrived", "error", "item", "over", "result", "waiters")

    result: R

    def __init__(self, item: T) -> None:
        self.item = item
        self.arrived = perf_counter()
        self.over = False  # Answered or cancelled.
        self.error: BaseException | None = None
        self.waiters: Waiters = {}

    def end(self, error: BaseException | None = None) -> None:
        if not self.over:
            self.over, self.error = True, error
            wake_all(self.waiters)


class Batcher(Generic[T, R]):
    """Turns concurrent calls for one item each into calls for a list, over all devices.

    Use it as `async with Batcher(rt, fn, max_size=64) as batcher`, then `await batcher(item)`.
    When nothing is running, an item starts at once. While the devices are busy, items gather,
    so batches grow with the load. An item whose caller is cancelled is dropped.

    If `fn` raises, the batch is halved and tried again until the bad items stand alone, so
    `fn` must be safe to repeat. A lost device's batch goes to another. A normal exit
    answers the items that were accepted. Like a task group, it is left by the task that entered.

    Args:
        rt: An open runtime.
        fn: `async def fn(device, items)`, which gets a list and returns one result per item.
        max_size: The most items in one batch.
        max_delay: While another batch runs, seconds that a partial one may wait to fill.
        max_waiting: With this many items waiting, a call raises `OverloadedError`.
            `None` sets no limit.
        devices: Use these only.
    """

    def __init__(
        self,
        rt: Runtime,
        fn: Callable[[Device, list[T]], Awaitable[Sequence[R] | Any]],
        *,
        max_size: int,
        max_delay: float = 0.0,
        max_waiting: int | None = 10_000,
        devices: Devices = None,
    ) -> None:
        if not isinstance(rt, Runtime):
            raise TypeError(f"Batcher: rt must be a Runtime, not {type(rt).__name__}.")
        check_job("Batcher", fn)
        if not isinstance(max_delay, int | float):
            raise TypeError(f"max_delay must be a number of seconds, not {max_delay!r}.")
        if not 0 <= max_delay < math.inf:
            raise ValueError(f"max_delay must be zero or more, and finite, not {max_delay}.")
        self._rt = rt
        self._fn = fn
        self._devices = devices
        self._max_size = count_of("max_size", max_size)
        self._max_delay = max_delay
        self._max_waiting = (
            math.inf if max_waiting is None else count_of("max_waiting", max_waiting)
        )
        self._waiting: OrderedDict[_Caller[T, R], None] = OrderedDict()
        self._running: set[_Caller[T, R]] = set()
        self._changed = Signal()
        self._accepting = False

    async def __aenter__(self) -> Self:
        if self._accepting:
            raise ValueError("This batcher is open already.")
        self._engine = self._rt._open_engine()
        devices = self._rt._choose("Batcher", self._devices)
        # Slots of its own: jobs that call the batcher may hold all of the runtime's.
        own = Balancer(devices, self._rt._balancer.distances)
        self._balancer, terms = for_nesting(own, Terms(devices, _PER_DEVICE))
        self._line = self._balancer.new_line(kind_of(self._fn), terms)
        self._line.endless = True
        self._line.to_come = lambda: max(len(self._waiting) - 1, 0) // self._max_size
        self._background = background()
        self._tasks = await self._background.__aenter__()
        self._tasks.start_soon(self._gather)
        self._accepting = True
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        self._accepting = False
        self._changed.notify()
        try:
            while error is None and (self._waiting or self._running):
                await self._changed.wait()
        except BaseException as interruption:
            self._refuse_all()
            if not await self._background.__aexit__(type(interruption), interruption, None):
                raise
            return None
        self._refuse_all()
        return await self._background.__aexit__(kind, error, traceback)

    def _refuse_all(self) -> None:
        for request in (*self._waiting, *self._running):
            request.end(ClosedError("The batcher was closed before it answered."))
        self._waiting.clear()
        self._running.clear()
        # A task that is cancelled before its first line would keep its slot.
        for slot in [
            s for load in self._line.workload.loads for s in load.slots if s.line is self._line
        ]:
            self._balancer.release(slot, False)
        self._balancer.dispatch()

    async def __call__(self, item: T) -> R:
        """The result for one item."""
        if not self._accepting:
            raise ClosedError("The batcher is not open. Use it inside `async with`.")
        self._engine.admission.check_await()
        waiting = self._waiting
        if len(waiting) >= self._max_waiting:
            raise OverloadedError(
                f"{len(waiting)} items are waiting already, which is max_waiting."
            )
        request: _Caller[T, R] = _Caller(item)
        waiting[request] = None
        if len(waiting) in (1, self._max_size):
            self._changed.notify()
        try:
            await self._engine.waiting.loop().wait(request.waiters, lambda: request.over)
        except BaseException:
            request.over = True
            waiting.pop(request, None)
            if not waiting:
                self._changed.notify()
            raise
        if request.error is not None:
            try:
                raise request.error
            finally:
                request.error = None  # A cycle would keep the batch's buffers alive.
        return request.result

    async def _gather(self) -> None:
        leave_all_scopes()  # A batch serves many requests, and belongs to none.
        while True:
            while not self._waiting:
                await self._changed.wait()
            await self._let_fill()
            try:
                slot = await self._balancer.acquire(self._line, 1.0)
            except DeviceLostError as error:
                while self._waiting:
                    self._waiting.popitem()[0].end(copy_error(error))
                self._changed.notify()
                continue
            self._tasks.start_soon(self._serve, slot, self._take())

    async def _let_fill(self) -> None:
        while self._running and self._accepting and 0 < len(self._waiting) < self._max_size:
            left = next(iter(self._waiting)).arrived + self._max_delay - perf_counter()
            if left <= 0:
                return
            with anyio.move_on_after(left):
                await self._changed.wait()

    def _take(self) -> list[_Caller[T, R]]:
        batch = list(itertools.islice(self._waiting, self._max_size))
        for request in batch:
            del self._waiting[request]
        self._running.update(batch)
        return batch

    async def _serve(self, slot: Slot, batch: list[_Caller[T, R]]) -> None:
        try:
            await attempt(self._balancer, slot, self._answer, batch)
        except _Empty:
            pass
        except DeviceLostError:
            # The unanswered items are innocent, and go first on another device.
            for request in reversed(batch):
                if not request.over:
                    self._waiting[request] = None
                    self._waiting.move_to_end(request, last=False)
        except Exception as error:  # The runtime has closed.
            for request in batch:
                request.end(copy_error(error))
        finally:
            self._running.difference_update(batch)
            self._changed.notify()
            self._balancer.dispatch()

    async def _answer(self, device: Device, batch: list[_Caller[T, R]]) -> None:
        batch = [request for request in batch if not request.over]
        if not batch:
            raise _Empty
        try:
            async with device._job_scope():
                results = await self._call(device, [request.item for request in batch])
        except Exception as error:
            if isinstance(error, DeviceLostError) and device.lost:
                raise
            if len(batch) == 1:
                batch[0].end(error)
                return
        else:
            _deliver(batch, results)
            return
        middle = len(batch) // 2
        for half in (batch[:middle], batch[middle:]):
            with contextlib.suppress(_Empty):
                await self._answer(device, half)

    async def _call(self, device: Device, items: list[T]) -> Any:
        try:
            if not inspect.isawaitable(work := self._fn(device, items)):
                raise TypeError("Batcher: fn must be an `async def fn(device, items)`.")
            return await work
        except anyio.get_cancelled_exc_class() as stray:
            if is_cancelled():
                raise
            raise disguised(stray) from stray


def _deliver(batch: list[_Caller[T, R]], results: Any) -> None:
    got = type(results).__name__
    if isinstance(results, Sized) and not isinstance(results, Mapping | Set | str):
        with contextlib.suppress(TypeError):  # A 0-d array only seems to have a length.
            got = f"{len(results)} results"
            if len(results) == len(batch):
                for request, result in zip(batch, cast("Iterable[R]", results), strict=True):
                    request.result = result
                    request.end()
                return
    message = f"The batch function returned {got} for {len(batch)} items. Return one for each."
    for request in batch:
        request.end(ValueError(message))


class _Empty(Exception):
    """Every caller has gone. Raised so that the balancer does not take it for a fast batch."""
