"""Running one job: in a slot, in a scope, and again elsewhere if that is allowed and useful."""

from __future__ import annotations

import contextlib
import math
import numbers
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextvars import ContextVar, copy_context
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar

import anyio
from anyio.abc import TaskGroup

from aiocl._errors import DeviceLostError
from aiocl._handles.checks import count_of
from aiocl._handles.scope import ScopeManager
from aiocl._jobs.balancer import RECHECK_SECONDS, Balancer, Line, Slot, Ticket, kind_of

if TYPE_CHECKING:
    from aiocl._handles.device import Device

T = TypeVar("T")
R = TypeVar("R")

Job: TypeAlias = Callable[["Device", T], Awaitable[R]]

current_slot: ContextVar[Slot | None] = ContextVar("aiocl.slot", default=None)


def check_job(what: str, fn: object) -> None:
    if not callable(fn):
        raise TypeError(f"{what}: fn must be an `async def fn(device, item)`, not {fn!r}.")


def disguised(signal: BaseException) -> RuntimeError:
    """An error in the place of an exception that the caller would take for a normal end."""
    error = RuntimeError(f"A job, or the source of its items, raised {type(signal).__name__}.")
    error.__cause__ = signal
    return error


def is_cancelled() -> bool:
    """If not, a cancellation that a job raises is only that of an asyncio task it awaited.

    Passed on, that would end the job's whole task group without a word.
    """
    return anyio.current_effective_deadline() == -math.inf


def for_nesting(balancer: Balancer, devices: Sequence[Device]) -> tuple[Balancer, Sequence[Device]]:
    """Jobs inside a job must not queue for slots, which their parents may all hold."""
    parent = current_slot.get()
    if (
        parent is None
        or parent not in parent.seat.slots
        or parent.device.runtime is not devices[0].runtime
    ):
        return balancer, devices
    if parent.device in devices:
        devices = [parent.device]
    return Balancer(devices), devices


@contextlib.asynccontextmanager
async def background() -> AsyncIterator[TaskGroup]:
    """A task group that is cancelled on exit, and lets the body's error through bare."""
    error: BaseException | None = None
    async with anyio.create_task_group() as tasks:
        try:
            yield tasks
        except anyio.get_cancelled_exc_class():
            raise
        except BaseException as caught:
            error = caught
        tasks.cancel_scope.cancel()
    if error is not None:
        try:
            raise error
        finally:
            del error


async def attempt(balancer: Balancer, slot: Slot, fn: Job[T, R], item: T) -> R:
    """Run the job in its slot, and give the slot back. The caller dispatches."""
    device = slot.device
    finished = False
    parent = current_slot.get()
    current_slot.set(slot)
    try:
        async with ScopeManager(device.runtime._open_engine(), of_job=True):
            work = fn(device, item)
            if not isinstance(work, Awaitable):
                raise TypeError(f"The job {fn!r} must be an `async def fn(device, item)`.")
            result = await work
        if device.lost and slot.line.idempotent:  # Its result may be unfinished: redo it.
            raise DeviceLostError(f"{device.name} was lost during the job.", device)
        finished = True
        return result
    finally:
        current_slot.set(parent)
        balancer.release(slot, finished)


class Crew(Generic[T, R]):
    """Runs the jobs of one line as tasks. `on_result` gets one result for each job."""

    def __init__(
        self,
        balancer: Balancer,
        line: Line,
        tasks: TaskGroup,
        fn: Job[T, R],
        on_result: Callable[[int, R], None],
        on_error: Callable[[Exception], None],
    ) -> None:
        self._balancer = balancer
        self._line = line
        self._fn = fn
        self._on_result = on_result
        self._on_error = on_error
        self._tasks = tasks
        # A task inherits the context of whoever starts it, and that may be another caller's
        # job that has just freed a slot.
        self._context = copy_context()
        self._unfinished: dict[Ticket, list[anyio.CancelScope]] = {}
        self._unstarted: set[Slot] = set()
        self._watching = False

    def add(self, index: int, item: T, cost: float = 1.0) -> Ticket:
        def grant(slot: Slot) -> None:
            self._unstarted.add(slot)
            self._context.run(self._tasks.start_soon, self._work, slot, index, item)

        ticket = Ticket(cost, grant, self._fail, self._watch)
        self._unfinished[ticket] = []
        self._balancer.join(self._line, ticket)
        return ticket

    def dismiss(self) -> None:
        """Give up every job that has not finished."""
        for ticket, scopes in self._unfinished.items():
            self._balancer.leave(self._line, ticket)
            ticket.settled = True
            for scope in scopes:
                scope.cancel()
        self._unfinished.clear()
        while self._unstarted:  # Such a task may be cancelled before its first line.
            self._balancer.release(self._unstarted.pop(), False)

    def _fail(self, error: Exception) -> None:
        self.dismiss()
        self._on_error(error)

    async def _work(self, slot: Slot, index: int, item: T) -> None:
        if slot not in self._unstarted:
            return
        self._unstarted.remove(slot)
        if self._line.idempotent and len(self._line.seats) > 1:
            self._watch()
        ticket = slot.ticket
        try:
            if ticket.settled:
                self._balancer.release(slot, False)
                return
            with anyio.CancelScope() as scope:
                self._unfinished[ticket].append(scope)
                result = await attempt(self._balancer, slot, self._fn, item)
                if not ticket.settled:
                    ticket.settled = True
                    for loser in ticket.slots:
                        loser.overtaken = True
                    for rival in self._unfinished.pop(ticket):
                        if rival is not scope:
                            rival.cancel()
                    self._on_result(index, result)
        except anyio.get_cancelled_exc_class() as stray:
            if ticket.settled or is_cancelled():
                raise
            self._fail(disguised(stray))
        except Exception as error:
            if ticket.settled:
                return
            if not (
                self._line.idempotent and isinstance(error, DeviceLostError) and slot.device.lost
            ):
                self._fail(error)
            elif not ticket.slots:
                self._balancer.join(self._line, ticket, front=True)
        finally:
            self._balancer.dispatch()

    def _watch(self) -> None:
        if not self._watching:
            self._watching = True
            self._context.run(self._tasks.start_soon, self._watch_for_stragglers)

    async def _watch_for_stragglers(self) -> None:
        while True:
            await anyio.sleep(RECHECK_SECONDS)
            self._balancer.dispatch()


async def run_job(
    balancer: Balancer,
    fn: Job[T, R],
    item: T,
    cost: float,
    devices: Sequence[Device],
    idempotent: bool,
    max_waiting: int | None,
) -> R:
    check_job("run", fn)
    if not isinstance(cost, numbers.Real):
        raise TypeError(f"run: cost must be a number, not {type(cost).__name__}.")
    if not 0 < cost < math.inf:
        raise ValueError(f"run: cost must be positive and finite, not {cost}.")
    if max_waiting is not None:
        count_of("run: max_waiting", max_waiting, least=0)
    balancer, devices = for_nesting(balancer, devices)
    line = balancer.shared_line(kind_of(fn), devices, idempotent)
    cost = float(cost)
    if idempotent:
        return await _run_repeatably(balancer, line, fn, item, cost, max_waiting)
    slot = await balancer.acquire(line, cost, max_waiting)
    try:
        return await attempt(balancer, slot, fn, item)
    finally:
        balancer.dispatch()


async def _run_repeatably(
    balancer: Balancer, line: Line, fn: Job[T, R], item: T, cost: float, max_waiting: int | None
) -> R:
    """Attempts may overlap, so they need tasks of their own."""
    results: list[R] = []
    errors: list[Exception] = []
    over = anyio.Event()

    def end(outcomes: list[Any], outcome: object) -> None:
        outcomes.append(outcome)
        over.set()

    async with background() as tasks:
        crew = Crew(
            balancer, line, tasks, fn, lambda _, r: end(results, r), lambda e: end(errors, e)
        )
        try:
            balancer.admit(line, crew.add(0, item, cost), max_waiting)
            await over.wait()
        finally:
            crew.dismiss()
            balancer.dispatch()
    if errors:
        raise errors.pop()
    return results[0]
