"""`rt.wait` and `rt.submit`: using a runtime from a thread that cannot await it."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
import logging
import math
import numbers
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, InvalidStateError
from time import perf_counter
from typing import Any, Generic, TypeVar

import anyio

from aiocl._api.buffer import Buffer
from aiocl._api.op import Op
from aiocl._core.admission import Admission
from aiocl._errors import ClosedError, WithdrawnError, WrongLoopError
from aiocl._loop import Loop, Waiters, sleep_until, wake_all
from aiocl._runtime.engine import Engine

T = TypeVar("T")

_log = logging.getLogger("aiocl")

# One object for a future, and for all that it submits in turn.
_family: contextvars.ContextVar[object] = contextvars.ContextVar("aiocl.family", default=None)

_TIME_TO_CANCEL = 0.25  # How long a wait that is given up lets its coroutine clean up.


class TaskFuture(Future[T], Generic[T]):
    """An awaitable that a loop runs for another thread. Cancelling this cancels its task.

    Users get it as a Future, so all that it adds is private. The frames in an error's traceback
    let go of it, or that cycle would keep the task's buffers.
    """

    def __init__(self, awaitable: Awaitable[T], admission: Admission | None) -> None:
        super().__init__()
        self._over = False  # Its task has ended, or will never begin.
        self._sleepers: Waiters = {}
        self._unstarted = [awaitable]
        self._admission = admission
        self._family = _family.get() or object()
        self._owed: BaseException | None = None  # A failure that nobody has asked for.
        self._cancel_task: Callable[[], object] = lambda: None

    def _start(self, loop: Loop) -> None:
        self._cancel_task = loop.spawn(self._run, contextvars.copy_context(), self._give_up)

    async def _run(self) -> None:
        try:
            awaitable = self._unstarted.pop()
        except IndexError:  # Another thread has given it up.
            return
        _family.set(self._family)
        try:
            self._end(self.set_result, await awaitable)
        except BaseException as error:  # Also SystemExit, which is the caller's to raise.
            if _is_only(error, anyio.get_cancelled_exc_class()):
                self._fail(_cut_short())
                raise
            self._fail(error)
            del self, awaitable  # The error's traceback has this frame.

    def _give_up(self) -> None:
        """Any thread. If its task has not begun, it never will."""
        with contextlib.suppress(IndexError):
            discard(self._unstarted.pop())
            self._fail(_cut_short())

    def _fail(self, error: BaseException) -> None:
        """To be cut short is no news after `cancel`, or when an exception stops the runtime."""
        expected = self.cancelled() or self._admission is None or self._admission.aborted
        if not (expected and _is_only(error, WithdrawnError, ClosedError)):
            self._owed = error
        self._end(self.set_exception, error)

    def _end(self, report: Callable[[Any], None], outcome: object) -> None:
        try:
            report(outcome)
        except InvalidStateError:  # It was cancelled. This tells `concurrent.futures.wait`.
            self.set_running_or_notify_cancel()
        self._over = True
        wake_all(self._sleepers)

    def cancel(self) -> bool:
        if not super().cancel():
            return False
        self._give_up()
        self._cancel_task()
        return True

    def result(self, timeout: float | None = None) -> T:
        try:
            self.exception(timeout)
            return super().result(0)
        finally:
            self = None  # type: ignore[assignment]

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if self._admission is not None and not self.done() and timeout != 0:
            instead = "`await asyncio.wrap_future(future)`"
            self._admission.check_blocking("Waiting for this future", instead)
        error = super().exception(timeout)
        self._owed = None
        return error

    def __del__(self) -> None:
        if self._owed is not None:
            _log.error("Work from rt.submit or rt.wait failed unseen.", exc_info=self._owed)

    def _outcome(self, deadline: float) -> T:
        """Block for it. A timeout or an interrupt cancels it."""
        try:
            if not sleep_until(self._sleepers, lambda: self._over, deadline):
                raise TimeoutError("wait: the time is up, and the coroutine has been cancelled.")
        except BaseException:
            self.cancel()
            sleep_until(self._sleepers, lambda: self._over, perf_counter() + _TIME_TO_CANCEL)
            raise
        try:
            return self.result()
        finally:
            self = None  # type: ignore[assignment]


def run_on(loop: Loop, awaitable: Awaitable[T]) -> T:
    """Block for it, on a loop that no runtime has yet, or has any more."""
    future = TaskFuture(awaitable, None)
    future._start(loop)
    return future._outcome(math.inf)


def _cut_short() -> ClosedError:
    return ClosedError("The task was cancelled, as when its runtime or its event loop ends.")


def _is_only(error: BaseException, *kinds: type[BaseException]) -> bool:
    """Whether it is of these kinds, or a group of nothing else."""
    return BaseExceptionGroup("", [error]).split(kinds)[1] is None


def discard(awaitable: object) -> None:
    if inspect.iscoroutine(awaitable):
        awaitable.close()  # Or Python would add a warning to the error.


class TaskFutures:
    """Those of one runtime that are not over."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._open: dict[TaskFuture[Any], None] = {}

    def wait(self, awaitable: Awaitable[T], timeout: float | None) -> T:
        engine = self._engine
        try:
            deadline = math.inf if timeout is None else perf_counter() + _seconds(timeout)
            engine.admission.check_blocking("rt.wait", "`await`")
        except BaseException:
            discard(awaitable)
            raise
        if isinstance(awaitable, Buffer):
            awaitable = awaitable.read()
        if not isinstance(awaitable, Op) or awaitable._runtime._engine is not engine:
            return self.submit("wait", awaitable)._outcome(deadline)
        node = awaitable._node
        if not engine.waiting.block(node.is_done, node.waiting_list, deadline):
            raise TimeoutError(f"wait: the time is up, but {node.describe()} goes on.")
        result: T = awaitable._outcome()
        return result

    def submit(self, what: str, awaitable: Awaitable[T]) -> TaskFuture[T]:
        engine = self._engine
        if not inspect.isawaitable(awaitable):
            if isinstance(awaitable, Future):
                raise TypeError(f"{what} takes an Op or a coroutine. For a Future, use .result().")
            hint = " Call it, and pass the result." if callable(awaitable) else ""
            raise TypeError(
                f"{what} takes an Op or a coroutine, not {type(awaitable).__name__}.{hint}"
            )
        try:
            engine.admission.check()
            if (loop := engine.waiting.running_loop()) is None:
                raise WrongLoopError(
                    f"{what}: the event loop that opened this runtime is not running. In a "
                    "program that has no loop, use `with aiocl.Runtime() as rt`."
                )
        except BaseException:
            discard(awaitable)
            raise
        if isinstance(awaitable, Buffer):  # Now, so that it takes its place in call order.
            awaitable = awaitable.read()
        future = TaskFuture(awaitable, engine.admission)
        self._open[future] = None
        future._sleepers[future] = self._open.pop
        future._start(loop)
        if engine.admission.closing:  # `close` may have missed it.
            future._give_up()
        return future

    def finish(self) -> None:
        """Block until those that have been submitted so far are over, and those that they submit
        in turn. Other threads might never stop adding theirs."""
        families = {future._family for future in list(self._open)}
        while futures := [future for future in list(self._open) if future._family in families]:
            for future in futures:
                sleep_until(future._sleepers, functools.partial(getattr, future, "_over"), math.inf)

    def close(self) -> None:
        """The loop may end without another turn."""
        for future in list(self._open):
            future._give_up()


def _seconds(timeout: object) -> float:
    if not isinstance(timeout, numbers.Real):
        raise TypeError(f"wait: timeout must be a number of seconds or None, not {timeout!r}.")
    if not float(timeout) >= 0:
        raise ValueError(f"wait: timeout must be 0 or more, not {timeout}.")
    return float(timeout)
