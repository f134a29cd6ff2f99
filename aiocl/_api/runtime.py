"""The runtime: the one object that a program opens."""

from __future__ import annotations

import dataclasses
import functools
import os
import weakref
from collections import OrderedDict
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from types import TracebackType
from typing import Any, NoReturn, Self, TypeAlias, TypeVar

import anyio
import anyio.lowlevel
from numpy.typing import DTypeLike

from aiocl._api import checks, stats
from aiocl._api.device import Device, Devices
from aiocl._api.factory import Factory
from aiocl._api.futures import TaskFutures, discard, run_on
from aiocl._api.program import Program
from aiocl._api.scope import ScopeManager
from aiocl._checks import count_of
from aiocl._core.planner import Planner
from aiocl._driver import discovery, process
from aiocl._driver.discovery import Selector
from aiocl._errors import ClosedError
from aiocl._features.arrays.arrays import Arrays
from aiocl._features.arrays.numpy_calls import NumPyCalls
from aiocl._features.arrays.reductions import Reductions
from aiocl._features.arrays.views import Views
from aiocl._features.blocks.mapping import BlockFunction, BlockMap
from aiocl._features.blocks.operands import Lengths, Operands
from aiocl._features.debug.debugger import Debugger
from aiocl._features.interop import Interop
from aiocl._features.jobs import mapping
from aiocl._features.jobs.balancer import Balancer
from aiocl._features.jobs.lines import Terms
from aiocl._features.jobs.reporting import Progress
from aiocl._features.jobs.running import run_job
from aiocl._features.placing.candidates import Auto, distances
from aiocl._features.placing.costs import Costs
from aiocl._features.replay.recorders import Recorders
from aiocl._features.replay.recording import Recording
from aiocl._features.trace.recorder import Trace, recording
from aiocl._loop import Loop, OwnLoop, current_loop, signals
from aiocl._runtime import lifecycle
from aiocl._runtime.engine import Engine, Settings

T = TypeVar("T")
R = TypeVar("R")

Job: TypeAlias = Callable[[Device, T], Awaitable[R]]


class Runtime(Factory):
    """Drives a set of OpenCL devices from one event loop: asyncio, uvloop or trio.

    Use it as `async with Runtime() as rt`, or with `open` and `aclose`. In a program that has no
    loop, `with Runtime() as rt` runs one in a thread, and `wait` takes the place of `await`.

    A normal exit finishes all work. An exit by exception or cancellation withdraws what the drivers
    do not have yet, and waits for the rest.

    Args:
        devices: Anything that `find_devices` takes. Each entry of a list becomes one
            `Device`, repeats included. A `pyopencl.Context` is adopted, and so are the context
            and the device of a `pyopencl.CommandQueue`.
        shared_context: One context for each platform instead of one for each device.
        profile: Record `Op.profile`.
        max_pending: With this many Ops pending, an enqueue raises `OverloadedError`.
        memory_limit: The most bytes that buffers may take on each device. Beyond that, data is
            evicted to the host. By default it is all of the device's memory, but the devices that
            use the host's share half of what the host or its container has.
        spill_limit: The most bytes of evicted data on the host; by default, half of the host's
            memory, or a quarter beside such devices. With 0, nothing is written back.
        debug: Check what each kernel does to its arguments, and name the line of each enqueue that
            fails. This is slow. By default it is on if `AIOCL_DEBUG=1`.
    """

    _lifecycle: lifecycle.Lifecycle
    _engine: Engine
    _planner: Planner
    _costs: Costs
    _recorders: Recorders
    _debugger: Debugger | None
    _balancer: Balancer
    _futures: TaskFutures
    _arrays: Arrays
    _reductions: Reductions
    _views: Views
    _numpy: NumPyCalls
    _interop: Interop
    _own_loop: OwnLoop

    def __init__(
        self,
        devices: Selector = None,
        *,
        shared_context: bool = False,
        profile: bool = False,
        max_pending: int = 100_000,
        memory_limit: int | None = None,
        spill_limit: int | None = None,
        debug: bool | None = None,
    ) -> None:
        self._settings = Settings(
            discovery.checked(devices),
            shared_context,
            bool(profile),
            count_of("max_pending", max_pending),
            checks.limit_of("memory_limit", memory_limit, least=256),
            checks.limit_of("spill_limit", spill_limit, least=0),
            os.environ.get("AIOCL_DEBUG", "") not in ("", "0") if debug is None else bool(debug),
        )
        self._opening = False
        self._auto = Auto(self)
        self._programs: OrderedDict[Program, None] = OrderedDict()  # The recent ones.
        self._devices: tuple[Device, ...] = ()

    async def open(self) -> Self:
        """Find the devices and make their contexts. A runtime is opened once."""
        if self._is_closed():
            self._engine.admission.refuse()
        if self._opening:
            raise ValueError("This runtime is open already.")
        process.check_threads()
        self._opening = True
        try:
            await lifecycle.open_engine(self._settings, self._take_over)
        except BaseException:
            self._opening = False
            raise
        return self

    def _take_over(self, opened: lifecycle.Lifecycle) -> None:
        self._lifecycle = opened
        weakref.finalize(self, opened.abandon).atexit = False  # type: ignore[misc, unused-ignore]
        self._engine = engine = opened.engine
        self._planner = engine.planner
        self._costs = Costs(engine)
        self._recorders = Recorders(engine)
        self._debugger = Debugger(engine) if engine.debug else None
        self._turnstile: tuple[Loop, anyio.Lock] | None = None
        devices = tuple(Device(self, state) for state in engine.devices)
        self._balancer = Balancer(devices, functools.partial(distances, self._costs, devices))
        self._futures = TaskFutures(engine)
        self._arrays = arrays = Arrays(self)
        self._reductions, self._views = Reductions(arrays), Views(self, arrays)
        self._numpy, self._interop = NumPyCalls(self, arrays), Interop(self)
        self._devices = devices

    def _keep_within(self, nbytes: int) -> None:
        """Before opening. The default limits then take the host to have no more memory."""
        self._settings = dataclasses.replace(self._settings, host_limit=nbytes)

    def _is_closed(self) -> bool:
        return bool(self._devices) and self._engine.admission.closing

    async def aclose(self) -> None:
        """Finish all work, free everything, and raise the first failure that nobody saw."""
        await self.__aexit__(None, None, None)

    async def __aenter__(self) -> Self:
        return self if self._devices and not self._is_closed() else await self.open()

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if not self._devices:
            return
        if not self._lifecycle.closed:
            self._engine.admission.check_home()
        try:
            self._interop.close()
            await self._lifecycle.close(finish=error is None)
        finally:
            self._balancer.close()
            self._futures.close()
            self._programs.clear()
            unseen = self._engine.unseen()
        if unseen is not None and error is None:
            raise unseen

    def __enter__(self) -> Self:
        process.check_threads()
        own, opening = OwnLoop(), self.open()
        was_open = bool(self._devices)
        try:
            own.start()
            run_on(own.loop, opening)
            self._own_loop = own
            signals.guard()
            return self
        except BaseException:
            own.stop()
            opening.close()  # An interrupt may have come before it began,
            if self._devices and not was_open:  # or after it had ended.
                self._lifecycle.abandon()
                self._engine.progress.thread.join()
                self._lifecycle.unprotect()
            raise

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            if error is None:
                self._futures.finish()
        except BaseException as interruption:
            error = interruption
            raise
        finally:
            try:
                run_on(self._own_loop.loop, self.__aexit__(kind, error, traceback))
            finally:
                self._own_loop.stop()
                self._lifecycle.unprotect()

    def wait(self, awaitable: Awaitable[T], timeout: float | None = None) -> T:
        """Block for an Op or any coroutine, and return its result. It is `await` for threads.

        A timeout or Ctrl-C cancels a coroutine, and abandons the wait for an Op.

        Raises:
            TimeoutError: It has taken more than `timeout` seconds.
            WrongLoopError: This would block the runtime's own loop.
        """
        return self._opened_futures(awaitable).wait(awaitable, timeout)

    def submit(self, awaitable: Awaitable[T]) -> Future[T]:
        """Have the runtime's loop await an Op or any coroutine, in the caller's scope.

        Cancelling the future cancels a coroutine, and abandons the wait for an Op.
        """
        return self._opened_futures(awaitable).submit("submit", awaitable)

    def _opened_futures(self, awaitable: object) -> TaskFutures:
        if not self._devices:
            discard(awaitable)
            self._open_engine()
        return self._futures

    def _open_engine(self) -> Engine:
        if not self._devices:
            raise ClosedError(
                "The runtime is not open. Use `async with Runtime() as rt`, `with Runtime() as rt` "
                "or `rt = await Runtime().open()`."
            )
        self._engine.admission.check()
        return self._engine

    def _open_unrecorded(self, what: str, remedy: str | None = None) -> None:
        """For what makes a buffer's contents without a command, and so cannot be recorded."""
        (self._engine.admission.check if self._devices else self._open_engine)()
        if self._recorders.tapes:
            self._recorders.refuse(what, remedy)

    def _home_engine(self) -> Engine:
        """For what awaits."""
        self._open_engine().admission.check_await()
        return self._engine

    @property
    def devices(self) -> tuple[Device, ...]:
        """The devices, in the order given; by default, GPUs first."""
        if not self._devices:
            self._open_engine()
        return self._devices

    @property
    def auto(self) -> Auto:
        """In a launch, it stands for the device that is expected to finish that first.

        The choice is made at the call, and `op.device` tells it.
        """
        return self._auto

    async def finish(self) -> None:
        """Wait for the Ops enqueued so far, and raise the first failure that nobody saw."""
        engine = self._home_engine()
        with engine.lock:
            barrier = engine.graph.barrier()
        if barrier is not None:
            await engine.waiting.wait(barrier.waiters, lambda: barrier.passed)
        await anyio.lowlevel.checkpoint()  # Tasks that await a failed Op get to see it first.
        if (unseen := engine.unseen()) is not None:
            raise unseen

    def stats(self) -> stats.Stats:
        """Counts of work, traffic and memory. They stay readable after closing."""
        if not self._is_closed():
            self._open_engine()
        return stats.snapshot(self._engine)

    async def run(
        self,
        fn: Job[T, R],
        item: T,
        *,
        cost: float = 1.0,
        devices: Devices = None,
        idempotent: bool = False,
        max_waiting: int | None = None,
        priority: int | None = None,
    ) -> R:
        """Run the job `fn(device, item)` on the device expected to finish it first.

        Cancelling the call cancels the job. A job started inside another uses its slot.

        Args:
            fn: An `async def fn(device, item)`. It runs in a `scope`.
            item: Passed on to `fn`.
            cost: The job's size, relative to other jobs of the same function.
            devices: Choose among these only.
            idempotent: The job may run twice, so it is redone if its device is lost or slow.
            max_waiting: Raise `OverloadedError` rather than wait behind this many jobs.
            priority: Waiting jobs of a higher one go first. It is also that of the job's `scope`.
        """
        self._home_engine()
        terms = Terms(self._choose("run", devices), None, idempotent, self._rank("run", priority))
        return await run_job(self._balancer, fn, item, cost, terms, max_waiting)

    async def map(
        self,
        fn: Job[T, R],
        items: Iterable[T] | AsyncIterable[T],
        *,
        devices: Devices = None,
        per_device: int | None = None,
        idempotent: bool = False,
        progress: Progress = False,
        priority: int | None = None,
    ) -> list[R]:
        """Run the job `fn(device, item)` for each item, balanced over the devices.

        Returns the results in order. The first error cancels the rest and is raised bare.

        Args:
            fn: An `async def fn(device, item)`. Each job runs in a `scope`.
            items: Any iterable, or async iterable.
            devices: Use these only.
            per_device: Jobs in flight on each device. The default overlaps copies with kernels,
                as far as the device has memory for that many.
            idempotent: A job may run twice, so a straggler or a lost device's job is redone.
            progress: `True` for a tqdm bar, or a function that takes `(done, total)`. The
                total is `None` while it is unknown.
            priority: As for `run`.
        """
        self._home_engine()
        chosen = self._choose("map", devices)
        terms = Terms(chosen, per_device, idempotent, self._rank("map", priority))
        return await mapping.collect(mapping.Plan(self._balancer, fn, items, terms, progress))

    def imap(
        self,
        fn: Job[T, R],
        items: Iterable[T] | AsyncIterable[T],
        *,
        ordered: bool = True,
        ahead: int | None = None,
        devices: Devices = None,
        per_device: int | None = None,
        idempotent: bool = False,
        progress: Progress = False,
        priority: int | None = None,
    ) -> AbstractAsyncContextManager[AsyncIterator[R]]:
        """`map` as a stream, in bounded memory.

        Use it as `async with rt.imap(fn, items) as results: async for result in results`.
        Leaving the block cancels the jobs that still run. With `ordered=False`, results come
        as they finish. If `items` raises, its error comes after the results of the earlier items.
        The block holds a task group, so close an async generator that yields inside it with
        `contextlib.aclosing`.

        At most `ahead` items are taken before their results are; by default, 8 for each job that
        the devices may have in flight.
        """
        self._home_engine()
        chosen = self._choose("imap", devices)
        terms = Terms(chosen, per_device, idempotent, self._rank("imap", priority))
        plan = mapping.Plan(self._balancer, fn, items, terms, progress, ahead)
        return mapping.stream(plan, ordered)

    async def map_blocks(
        self,
        fn: BlockFunction,
        *arrays: Any,
        out: Any = None,
        halo: Lengths = 0,
        block: Lengths | None = None,
        dtype: DTypeLike | None = None,
        devices: Devices = None,
        per_device: int | None = None,
        idempotent: bool = False,
        progress: Progress = False,
        priority: int | None = None,
    ) -> Any:
        """Run `fn(device, *blocks)` over arrays of any size, block by block. Returns `out`.

        After a failure or a cancellation, each block of `out` is whole or untouched.

        Args:
            fn: Async or plain. It gets a Buffer for each array, and returns one of that shape.
            arrays: Of one shape: NumPy's, mapped files, h5py's, zarr's, or any that slice so.
            out: Another such array. By default, a NumPy array is made.
            halo: The elements that each block has on either side, as one number, one for each
                axis, or a dict by axis. It is clipped at the edges, and is cut off the results.
            block: The shape without the halo, likewise, with -1 for a whole axis. Sides that are
                missing or `None` follow the files' chunks, give each device work, and fit the
                memory that `fn` turns out to need.
            dtype: Of `out`. The results are converted to it.
            devices: As for `map`.
            per_device: As for `map`.
            idempotent: As for `map`. No block is written twice.
            progress: As for `map`, in blocks.
            priority: As for `map`.

        Raises:
            OutOfMemoryError: Even the smallest block, with its halo, does not fit a device.
        """
        self._home_engine()
        chosen, rank = self._choose("map_blocks", devices), self._rank("map_blocks", priority)
        jobs = None if per_device is None else count_of("per_device", per_device)
        operands = Operands(arrays, out, halo, block, dtype)
        return await BlockMap(self, fn, operands, Terms(chosen, jobs, idempotent, rank)).run(
            progress
        )

    def scope(self, *, priority: int | None = None) -> ScopeManager:
        """Tie the Ops enqueued in an `async with` block, by child tasks too, to a request.

        In a thread that may block, use a plain `with`.

        A normal exit waits for them, and raises a failure among them that nobody saw. An
        exception or cancellation does not wait. It withdraws each held Op that writes only
        buffers made in the scope, and on which nothing else depends.

        Args:
            priority: Held Ops of a higher one go first, and so do the Ops that they wait for.
                The default is that of the enclosing scope or job, and 0 outside any.
        """
        own = None if priority is None else checks.priority_of("scope", priority)
        return ScopeManager(self._open_engine(), own)

    def record(self) -> Recording:
        """Collect the work of a `with` block and of the tasks that it starts.

        That is its launches, array expressions, calls, fills and copies. Nothing runs until
        `replay`. Any other enqueue raises there, and so do `zeros` and `array`.
        """
        self._open_engine()
        return Recording(self)

    async def throttle(self) -> None:
        """Return once the backlog is short, in Ops and in bytes.

        Waiters are admitted one at a time, in order.
        """
        engine = self._home_engine()
        graph, admission = engine.graph, engine.admission
        if self._turnstile is None or not self._turnstile[0].is_current():
            self._turnstile = current_loop(), anyio.Lock()

        def has_room() -> bool:
            return admission.closing or engine.backlog_is_short()

        # The lock is fair, and its next owner runs only after this task has enqueued its
        # work and reached another await.
        async with self._turnstile[1]:
            if not has_room():
                await engine.waiting.wait(graph.throttled, has_room)
        admission.check()

    def trace(self, *, max_events: int = 100_000) -> AbstractContextManager[Trace]:
        """Record what the devices do during a `with` block, keeping the last `max_events`."""
        return recording(self._open_engine(), count_of("max_events", max_events))

    def _rank(self, what: str, priority: int | None) -> int:
        if priority is None:
            return self._engine.graph.callers_priority()
        return checks.priority_of(what, priority)

    def _choose(self, what: str, devices: Devices) -> tuple[Device, ...]:
        if devices is None:
            return self._devices
        if isinstance(devices, str):
            if found := tuple(device for device in self._devices if device._matches(devices)):
                return found
            raise ValueError(f"{what}: devices={devices!r} matches none of {self._devices}.")
        chosen = tuple(devices) if isinstance(devices, Iterable) else (devices,)
        for device in chosen:
            if not isinstance(device, Device):
                raise TypeError(f"{what}: devices must be taken from rt.devices, not {device!r}.")
            if device._runtime is not self:
                raise ValueError(f"{what}: {device!r} in devices belongs to another runtime.")
        if not chosen:
            raise ValueError(f"{what}: devices is empty. Pass None to use all of them.")
        return tuple(dict.fromkeys(chosen))

    def __reduce__(self) -> NoReturn:
        checks.refuse_pickling(self, "Open one in each process; a job finds it as device.runtime.")

    def __repr__(self) -> str:
        if not self._devices or self._is_closed():
            return f"<Runtime, {'closed' if self._devices else 'not open'}>"
        names = ", ".join(device.name for device in self._devices)
        return f"<Runtime on {names}; {self._engine.graph.pending} pending>"
