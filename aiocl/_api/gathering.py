"""Waiting for several Ops, or for a foreign event, on any loop."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Iterable
from time import perf_counter
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar, overload

import anyio.lowlevel

from aiocl._api.buffer import Buffer
from aiocl._api.op import Op
from aiocl._core.events import event_error
from aiocl._core.node import FAILED
from aiocl._driver import api
from aiocl._driver.threads import SPIN_SECONDS, Poller, Watch, yield_core
from aiocl._features.replay.recorders import is_recorded, no_run
from aiocl._loop import Waiters, current_loop, wake_all

if TYPE_CHECKING:
    import pyopencl

T = TypeVar("T")
T2 = TypeVar("T2")
T3 = TypeVar("T3")
T4 = TypeVar("T4")
T5 = TypeVar("T5")


class _Arrivals(Generic[T]):
    """A class, not a generator, so that leaving the loop early needs no clean-up."""

    def __init__(self, what: str, ops: Iterable[Op[T]]) -> None:
        self._ops = list(ops)
        for op in self._ops:
            if not isinstance(op, Op):
                spread = what == "gather" and isinstance(op, Iterable)
                hint = " Unpack it: gather(*ops)." if spread else ""
                raise TypeError(f"{what} takes Ops, not {type(op).__name__}.{hint}")
            op._runtime._engine.admission.check_home()
            if is_recorded(op._node):
                raise no_run(op._node)
        self._left = len(self._ops)
        self._arrived: deque[int] = deque()
        self._waiters: Waiters = {}
        for index, op in enumerate(self._ops):
            node = op._node
            with op._runtime._engine.lock:
                if node.state >= FAILED:
                    self._arrived.append(index)
                else:
                    node.waiting_list()[self, index] = self._arrive

    def _arrive(self, token: tuple[object, int]) -> None:
        """Any thread."""
        self._arrived.append(token[1])
        wake_all(self._waiters)

    async def _wait(self) -> None:
        """Until an Op has arrived, or another task has taken the last one."""
        waiting = self._ops[0]._runtime._engine.waiting
        await waiting.wait(self._waiters, lambda: self._arrived or not self._left)

    async def _next_index(self) -> int:
        if not self._arrived:
            await self._wait()
        return self._arrived.popleft()

    def _close(self) -> None:
        for index, op in enumerate(self._ops):
            if op._node.waiters:
                op._node.waiters.pop((self, index), None)

    def __aiter__(self) -> _Arrivals[T]:
        return self

    async def __anext__(self) -> Op[T]:
        await anyio.lowlevel.checkpoint()
        if self._left and not self._arrived:
            await self._wait()
        if not self._left:
            raise StopAsyncIteration
        self._left -= 1
        if not self._left:
            wake_all(self._waiters)
        return self._ops[self._arrived.popleft()]


def as_completed(ops: Iterable[Op[T]]) -> AsyncIterator[Op[T]]:
    """Yield each Op when it is done: `async for op in as_completed(ops): await op`."""
    return _Arrivals("as_completed", ops)


# As for asyncio.gather, a few results are typed as a tuple, so that each keeps its own type.
@overload
async def gather(a: Awaitable[T], b: Awaitable[T2], /) -> tuple[T, T2]: ...
@overload
async def gather(a: Awaitable[T], b: Awaitable[T2], c: Awaitable[T3], /) -> tuple[T, T2, T3]: ...
@overload
async def gather(
    a: Awaitable[T], b: Awaitable[T2], c: Awaitable[T3], d: Awaitable[T4], /
) -> tuple[T, T2, T3, T4]: ...
@overload
async def gather(
    a: Awaitable[T], b: Awaitable[T2], c: Awaitable[T3], d: Awaitable[T4], e: Awaitable[T5], /
) -> tuple[T, T2, T3, T4, T5]: ...
@overload
async def gather(*ops: Awaitable[T], return_exceptions: Literal[False] = False) -> list[T]: ...


@overload
async def gather(*ops: Awaitable[T], return_exceptions: bool) -> list[T | BaseException]: ...


async def gather(*ops: Any, return_exceptions: bool = False) -> Any:
    """Wait for all the Ops and return a list of their results, in order. A Buffer is read.

    The first failure is raised as soon as it is known, and the other Ops go on. With
    `return_exceptions=True`, errors take the place of results instead.
    """
    ops = tuple(op.read() if isinstance(op, Buffer) else op for op in ops)
    arrivals = _Arrivals("gather", ops)
    results: list[Any] = [None] * len(ops)
    try:
        await anyio.lowlevel.checkpoint()
        for _ in ops:
            index = await arrivals._next_index()
            op = ops[index]
            if op._node.failure is None:
                results[index] = op._result and op._result[0]
            elif return_exceptions:
                results[index] = op._error()
            else:
                raise op._error()
    finally:
        arrivals._close()
    return results


_pollers: dict[int, Poller] = {}  # By process: a forked child has lost its parent's thread.
_poller_lock = threading.Lock()


def _poller() -> Poller:
    with _poller_lock:
        if os.getpid() not in _pollers:
            _pollers[os.getpid()] = Poller()
        return _pollers[os.getpid()]


@atexit.register
def _stop_poller() -> None:
    with contextlib.suppress(KeyError):
        _pollers.pop(os.getpid()).stop()


async def wrap(event: pyopencl.Event) -> None:
    """Wait for any pyopencl event, with no Runtime. The event's queue is flushed first.

    Raises:
        DeviceError: The event failed.
    """
    if not isinstance(event, api.Event):
        raise TypeError(f"wrap takes a pyopencl.Event, not {type(event).__name__}.")
    try:
        api.flush_queue_of(event)
    except api.Error as error:
        raise event_error(api.code_of(error)) from None
    start = perf_counter()
    try:
        await anyio.lowlevel.checkpoint()
        while (status := api.status_of(event)) > 0 and perf_counter() < start + SPIN_SECONDS:
            yield_core()
            await anyio.lowlevel.checkpoint()
    except BaseException:
        if isinstance(event, api.NannyEvent):  # Dropping an unfinished copy's event blocks.
            _poller().add(Watch(event, lambda _: None, start))
        raise
    if status > 0:
        loop, poller = current_loop(), _poller()
        waiters: Waiters = {}
        ends: list[int] = []

        def report(status: int) -> None:
            ends.append(status)
            wake_all(waiters)

        watch = Watch(event, report, start)
        poller.add(watch)
        try:
            await loop.wait(waiters, lambda: ends)
        finally:
            poller.forget(watch)
        status = ends[0]
    if status < 0:
        raise event_error(status)
