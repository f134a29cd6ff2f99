"""Running one job: in a slot, in a scope, and again elsewhere if that is allowed and useful."""

from __future__ import annotations

import contextlib
import inspect
import math
import numbers
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Generator
from contextvars import Context, ContextVar, copy_context
from types import CoroutineType
from typing import Any, Generic, TypeVar

import anyio
import anyio.lowlevel
from anyio.abc import TaskGroup

from aiocl._checks import count_of
from aiocl._errors import DeviceLostError
from aiocl._features.jobs.balancer import Balancer
from aiocl._features.jobs.lines import JobLine, Slot, Terms, Ticket
from aiocl._features.jobs.protocols import Job
from aiocl._functions import kind_of

T = TypeVar("T")
R = TypeVar("R")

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
    """Whether this task is really cancelled. If not, its job has only awaited an asyncio task that
    was. Passed on, that cancellation would end the job's whole task group without a word.
    """
    return anyio.current_effective_deadline() == -math.inf


async def quietly(work: Callable[..., Awaitable[None]], *args: object) -> None:
    """The body of a task. If one ends cancelled, anyio's asyncio side keeps the exception in a
    cycle, and with it the frames of a job and their buffers."""
    try:
        await work(*args)
    except anyio.get_cancelled_exc_class():
        if not is_cancelled():
            raise


def for_nesting(balancer: Balancer, terms: Terms) -> tuple[Balancer, Terms]:
    """Jobs inside a job must not queue for slots, which their parents may all hold."""
    parent = current_slot.get()
    if (
        parent is None
        or parent not in parent.load.slots
        or parent.device.runtime is not terms.devices[0].runtime
    ):
        return balancer, terms
    if parent.device in terms.devices:
        terms = terms._replace(devices=(parent.device,))
    return Balancer(terms.devices, balancer.distances), terms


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


async def attempt(balancer: Balancer, slot: Slot, fn: Job[T, R], item: T, keep: bool = False) -> R:
    """Run the job in its slot. That is released, unless the job finishes and the caller will `keep`
    it. The caller dispatches."""
    device = slot.load.device
    finished = False
    parent = current_slot.get()
    current_slot.set(slot)
    try:
        async with device._job_scope(slot.line.priority):
            work = fn(device, item)
            if type(work) is not CoroutineType and not inspect.isawaitable(work):
                raise TypeError(f"The job {fn!r} must be an `async def fn(device, item)`.")
            result = await work
        if slot.line.workload.idempotent and device.lost:  # Its result may be unfinished: redo it.
            raise DeviceLostError(f"{device.name} was lost during the job.", device)
        finished = True
        return result
    finally:
        del item  # An error keeps this frame, and these may be buffers.
        result = None  # type: ignore[assignment]
        current_slot.set(parent)
        if not (finished and keep):
            balancer.release(slot, finished)


class _Apart:
    """Runs a coroutine with context variables of its own, as a new task would. Its result is
    whether the coroutine ever let the loop run."""

    __slots__ = ("_context", "_coroutine")

    def __init__(self, context: Context, coroutine: Coroutine[Any, Any, None]) -> None:
        self._context = context
        self._coroutine = coroutine

    def __await__(self) -> Generator[Any, Any, bool]:
        step: Callable[[Any], Any] = self._coroutine.send
        answer, paused = None, False
        while True:
            try:
                request = self._context.run(step, answer)
            except StopIteration:
                return paused
            finally:
                answer = None  # An exception here would make a cycle with this frame.
            paused = True
            try:
                step, answer = self._coroutine.send, (yield request)
            except BaseException as error:
                step, answer = self._coroutine.throw, error


class JobRunner(Generic[T, R]):
    """Runs the jobs of one line as tasks. `on_result` gets one result for each job."""

    def __init__(
        self,
        balancer: Balancer,
        line: JobLine,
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
        # Each job's number and item, and the cancel scopes of the tasks that are at it.
        self._unfinished: dict[Ticket, tuple[int, T, list[anyio.CancelScope]]] = {}
        # The list of a task that has just finished a job. The next slot goes there, to save a task.
        self._next: list[Slot] | None = None
        self._unstarted: set[Slot] = set()

    def add(self, index: int, item: T, cost: float = 1.0) -> Ticket:
        ticket = Ticket(cost, self._grant, self._fail, self._balancer.distances(item))
        self._unfinished[ticket] = index, item, []
        self._balancer.join(self._line, ticket)
        return ticket

    def _grant(self, slot: Slot) -> None:
        self._unstarted.add(slot)
        if self._next is not None:
            self._next.append(slot)
            self._next = None
        else:
            self._context.run(self._tasks.start_soon, quietly, self._work, slot)

    def dismiss(self) -> None:
        """Give up every job that has not finished."""
        for ticket, (_, _, attempts) in self._unfinished.items():
            self._balancer.leave(self._line, ticket)
            ticket.settled = True
            for scope in attempts:
                scope.cancel()
        self._unfinished.clear()
        while self._unstarted:  # Such a task may be cancelled before its first line.
            self._balancer.release(self._unstarted.pop(), False)

    def _fail(self, error: Exception) -> None:
        self.dismiss()
        self._on_error(error)

    async def _work(self, first: Slot) -> None:
        """Starting a task costs as much as a small job, so this one goes on with the next job
        that is granted when it has finished one."""
        slots, balancer = [first], self._balancer
        with anyio.CancelScope() as scope:
            while slots and (slot := slots.pop()) in self._unstarted:
                self._unstarted.remove(slot)
                renewed = None
                try:
                    paused = await _Apart(self._context.copy(), self._run(slot, scope))
                    if slot in slot.load.slots and (renewed := balancer.renew(slot)):
                        self._unstarted.add(renewed)
                        slots.append(renewed)
                    elif not scope.cancel_called:
                        self._next = slots
                finally:
                    if renewed is None:
                        balancer.release(slot, True)  # Unless `attempt` has.
                        balancer.dispatch()
                        self._next = None
                if slots and not paused:
                    await anyio.lowlevel.checkpoint()

    async def _run(self, slot: Slot, scope: anyio.CancelScope) -> None:
        ticket = slot.ticket
        if ticket.settled:
            self._balancer.release(slot, False)
            return
        order = self._unfinished[ticket]
        index, attempts, keep = order[0], order[2], not self._line.workload.idempotent
        attempts.append(scope)
        try:
            result = await attempt(self._balancer, slot, self._fn, order[1], keep)
            if not ticket.settled:
                ticket.settled = True
                for loser in ticket.slots:
                    loser.overtaken = loser is not slot
                del self._unfinished[ticket]
                for rival in attempts:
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
            attempts.remove(scope)  # The task goes on to other jobs.
            if not (
                self._line.workload.idempotent
                and isinstance(error, DeviceLostError)
                and slot.device.lost
            ):
                self._fail(error)
            elif not ticket.slots:
                self._balancer.join(self._line, ticket, front=True)


async def run_job(
    balancer: Balancer,
    fn: Job[T, R],
    item: T,
    cost: float,
    terms: Terms,
    max_waiting: int | None,
) -> R:
    check_job("run", fn)
    if not isinstance(cost, numbers.Real):
        raise TypeError(f"run: cost must be a number, not {type(cost).__name__}.")
    if not 0 < cost < math.inf:
        raise ValueError(f"run: cost must be positive and finite, not {cost}.")
    if max_waiting is not None:
        count_of("run: max_waiting", max_waiting, least=0)
    balancer, terms = for_nesting(balancer, terms)
    line = balancer.shared_line(kind_of(fn), terms)
    cost = float(cost)
    if terms.idempotent:
        return await _run_repeatably(balancer, line, fn, item, cost, max_waiting)
    slot = await balancer.acquire(line, cost, item, max_waiting)
    try:
        return await attempt(balancer, slot, fn, item)
    finally:
        balancer.dispatch()


async def _run_repeatably(
    balancer: Balancer, line: JobLine, fn: Job[T, R], item: T, cost: float, max_waiting: int | None
) -> R:
    """Attempts may overlap, so they need tasks of their own."""
    results: list[R] = []
    errors: list[Exception] = []
    over = anyio.Event()

    def end(outcomes: list[Any], outcome: object) -> None:
        outcomes.append(outcome)
        over.set()

    async with background() as tasks:
        runner = JobRunner(
            balancer, line, tasks, fn, lambda _, r: end(results, r), lambda e: end(errors, e)
        )
        try:
            balancer.admit(line, runner.add(0, item, cost), max_waiting)
            await over.wait()
        finally:
            runner.dismiss()
            balancer.dispatch()
    if errors:
        raise errors.pop()
    return results[0]
