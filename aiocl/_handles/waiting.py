"""Waiting for several Ops, or for a foreign event, on any loop."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
from collections import deque
from collections.abc import AsyncIterator, Iterable
from time import perf_counter
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import anyio.lowlevel

from aiocl._driver import api
from aiocl._driver.threads import Napper, Watch
from aiocl._engine.completion import SPIN_SECONDS, yield_core
from aiocl._engine.foreign import event_error
from aiocl._handles.op import Op
from aiocl._loop import Waiters, current_loop, wake_all
from aiocl._plan.ranges import FAILED

if TYPE_CHECKING:
    import pyopencl

T = TypeVar("T")


class _Arrivals(Generic[T]):
    """A class, not a generator, so that leaving the loop early needs no clean-up."""

    def __init__(self, what: str, ops: Iterable[Op[T]]) -> None:
        self._ops = list(ops)
        for op in self._ops:
            if not isinstance(op, Op):
                spread = what == "gather" and isinstance(op, Iterable)
                hint = " Unpack it: gather(*ops)." if spread else ""
                raise TypeError(f"{what} takes Ops, not {type(op).__name__}.{hint}")
            op._runtime._engine.check_home()
        self._left = len(self._ops)
        self._arrived: deque[int] = deque()
        self._waiters: Waiters = {}
        for index, op in enumerate(self._ops):
            node = op._node
            if node.state >= FAILED:
                self._arrived.append(index)
            else:
                node.waiters = node.waiters or {}
                node.waiters[self, index] = self._arrive

    def _arrive(self, token: tuple[object, int]) -> None:
        self._arrived.append(token[1])
        wake_all(self._waiters)

    async def _next_index(self) -> int:
        while not self._arrived:
            await current_loop().wait(self._waiters)
        return self._arrived.popleft()

    def _close(self) -> None:
        for index, op in enumerate(self._ops):
            if op._node.waiters:
                op._node.waiters.pop((self, index), None)

    def __aiter__(self) -> _Arrivals[T]:
        return self

    async def __anext__(self) -> Op[T]:
        await anyio.lowlevel.checkpoint()
        while self._left and not self._arrived:  # Another task may take the last one.
            await current_loop().wait(self._waiters)
        if not self._left:
            raise StopAsyncIteration
        self._left -= 1
        return self._ops[self._arrived.popleft()]


def as_completed(ops: Iterable[Op[T]]) -> AsyncIterator[Op[T]]:
    """Yield each Op when it is done: `async for op in as_completed(ops): await op`."""
    return _Arrivals("as_completed", ops)


async def gather(*ops: Op[Any], return_exceptions: bool = False) -> list[Any]:
    """Wait for all the Ops and return their results in order.

    The first failure is raised as soon as it is known, and the other Ops go on. With
    `return_exceptions=True`, errors take the place of results instead.
    """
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


_nappers: dict[int, Napper] = {}  # By process: a forked child has lost its parent's thread.
_napper_lock = threading.Lock()


def _napper() -> Napper:
    with _napper_lock:
        if os.getpid() not in _nappers:
            _nappers[os.getpid()] = Napper()
        return _nappers[os.getpid()]


@atexit.register
def _stop_napper() -> None:
    with contextlib.suppress(KeyError):
        _nappers.pop(os.getpid()).stop()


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
            _napper().add(Watch(event, lambda _: None, start))
        raise
    if status > 0:
        loop, napper = current_loop(), _napper()
        waiters: Waiters = {}
        watch = Watch(event, lambda _: loop.call_soon_threadsafe(lambda: wake_all(waiters)), start)
        napper.add(watch)
        try:
            await loop.wait(waiters)
        finally:
            napper.forget(watch)
        status = api.status_of(event)
    if status < 0:
        raise event_error(status)
