"""The awaitable that every enqueue returns."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Generator, Iterable
from contextvars import Context, copy_context
from dataclasses import dataclass
from threading import get_ident
from typing import TYPE_CHECKING, Any, Generic, NoReturn, Self, TypeAlias, TypeVar

from aiocl._api import checks
from aiocl._core.composite import share_done_of
from aiocl._core.node import FAILED, HELD, RETIRED, Node
from aiocl._core.pace import times_of
from aiocl._driver import api
from aiocl._errors import WithdrawnError
from aiocl._features.replay.recorders import RECORDED, is_recorded, no_run
from aiocl._loop import InvalidStateError

if TYPE_CHECKING:
    import pyopencl

    from aiocl._api.device import Device
    from aiocl._api.runtime import Runtime

T_co = TypeVar("T_co", covariant=True)

WaitFor: TypeAlias = "Op[Any] | pyopencl.Event | Iterable[Op[Any] | pyopencl.Event] | None"


@dataclass(frozen=True, slots=True)
class Profile:
    """When an Op ran, in nanoseconds.

    The clock is the device's for a driver command, and `time.perf_counter_ns` for work done
    by the runtime's threads, so compare differences only.
    """

    queued: int
    submit: int
    start: int
    end: int

    @property
    def duration(self) -> float:
        """From start to end, in seconds."""
        return (self.end - self.start) * 1e-9


@dataclass(eq=False, slots=True)
class _Callback:
    function: object


class Op(Generic[T_co]):
    """Enqueued work. Await it any number of times, from any number of tasks, or never.

    Cancelling an await abandons only that wait. To take the work back, `withdraw` it. It has
    the methods of a future that `asyncio.wait` needs.
    """

    __slots__ = ("__weakref__", "_node", "_result", "_runtime")

    def __init__(self, runtime: Runtime, node: Node, result: list[Any] | None = None) -> None:
        self._runtime = runtime
        self._node = node
        self._result = result

    def __await__(self) -> Generator[Any, Any, T_co]:
        node, engine = self._node, self._runtime._engine
        if get_ident() != engine.admission.thread:
            engine.admission.check_home()
        yield from engine.waiting.for_node(node)
        if node.failure is None and node.command is not RECORDED:
            return self._result and self._result[0]  # type: ignore[return-value]
        return self._outcome()

    def _outcome(self) -> T_co:
        if self._node.failure is not None:
            raise self._error()
        if is_recorded(self._node):
            raise no_run(self._node)
        return self._result and self._result[0]  # type: ignore[return-value]

    def _error(self) -> BaseException:
        node, failure = self._node, self._node.failure
        assert failure is not None
        self._runtime._engine.see(failure)
        if failure.first() is node:
            return failure.error_for()
        return failure.error_for(
            node.describe() + (f", enqueued at {node.site}," if node.site else "")
        )

    def __bool__(self) -> bool:
        if self._runtime._engine.debug:
            raise TypeError("An Op is always true. Await it for its result, or ask op.done().")
        return True

    def done(self) -> bool:
        """Whether the Op has succeeded, failed or been withdrawn."""
        engine = self._runtime._engine
        if self._node.state < FAILED and engine.admission.thread is not None:
            engine.poll()
        return self._node.state >= FAILED

    def result(self) -> T_co:
        """Of an Op that is done: its result, or its error is raised.

        Raises:
            asyncio.InvalidStateError: It is not done.
        """
        self._check_done()
        return self._outcome()

    def exception(self) -> BaseException | None:
        """Of an Op that is done: its error, which then counts as seen, or `None`."""
        self._check_done()
        return None if self._node.failure is None else self._error()

    def cancelled(self) -> bool:
        """Always false, for `asyncio.wait`. A withdrawn Op has `WithdrawnError`."""
        return False

    def add_done_callback(
        self, callback: Callable[[Self], object], /, *, context: Context | None = None
    ) -> None:
        """Have the event loop call `callback(op)` soon after the Op is done. Loop thread only."""
        node, engine = self._node, self._runtime._engine
        engine.admission.check_home()
        if is_recorded(node):
            raise no_run(node)
        loop = engine.waiting.loop()
        run: Any = functools.partial((context or copy_context()).run, callback, self)
        with engine.lock:
            if node.state >= FAILED:
                loop.call_soon(run)
            else:
                node.waiting_list()[_Callback(callback)] = lambda _: loop.call_from_any_thread(run)
                engine.progress.hand_over()

    def remove_done_callback(self, callback: Callable[[Self], object], /) -> int:
        """Returns how often it had been added and was still to be called."""
        waiters = self._node.waiters or {}
        tokens = [t for t in list(waiters) if type(t) is _Callback and t.function == callback]
        return sum(waiters.pop(token, None) is not None for token in tokens)

    def _check_done(self) -> None:
        if is_recorded(self._node):
            raise no_run(self._node)
        if not self.done():
            raise InvalidStateError(f"{self._node.describe()} is not done. Await it first.")

    def withdraw(self) -> bool:
        """Take the Op back, unless the driver has it, and return whether that was done.

        What it would have written is spoiled. It and the Ops that read that data raise
        `WithdrawnError`.
        """
        engine = self._runtime._engine
        engine.admission.check_caller()
        return engine.planner.withdraw(self._node)

    def stop(self) -> Self:
        """End a replay after the round that has begun, or after its first. Returns the Op.

        Its data is valid, what depends on it runs, and its result is the number of rounds.
        """
        raise ValueError(
            f"{self._node.describe()} is no replay, so it has no point at which its data is valid. "
            "To take it back, use withdraw()."
        )

    @property
    def progress(self) -> float:
        """The share that is done, of a sliced or split launch or a replay; otherwise 0 or 1."""
        engine = self._runtime._engine
        self.done()
        with engine.lock:
            return 0.0 if is_recorded(self._node) else share_done_of(self._node)

    @property
    def event(self) -> pyopencl.Event | None:
        """The event of its last device command; `None` while held, or if it needs none.

        Other queues may wait for it. But a read's array is ready only once the Op is done.
        """
        event: api.Event | None = self._node.event
        if event is not None and self._node.state < FAILED:
            with contextlib.suppress(api.Error):  # The Op will tell.
                api.flush_queue_of(event)
        return event

    @property
    def device(self) -> Device | None:
        """Where it runs. `None` for a read of data that is on no device, a launch in bands, or a
        replay on several."""
        state = self._node.device
        return None if state is None else self._runtime._devices[state.index]

    @property
    def profile(self) -> Profile | None:
        """Its times, once it has succeeded in a `Runtime(profile=True)`; otherwise `None`."""
        node = self._node
        if not self._runtime._engine.profile or node.state != RETIRED or node.failure is not None:
            return None
        if node.times is not None and node.times[0] != node.times[1]:
            start, end = node.times
            return Profile(start, start, start, end)
        times = times_of(node)
        return Profile(*times) if times else None

    def __reduce__(self) -> NoReturn:
        checks.refuse_pickling(self, "Await it, or read its buffer first, and pass the array.")

    def __repr__(self) -> str:
        node = self._node
        if node.failure is not None and node.state >= FAILED:
            error = node.failure.error
            state = (
                "withdrawn"
                if isinstance(error, WithdrawnError)
                else f"failed ({type(error).__name__})"
            )
        elif is_recorded(node):
            state = "recorded"
        else:
            state = {HELD: "held", RETIRED: "done"}.get(node.state, "submitted")
        return f"<Op {node.describe()}, {state}>"


def prerequisites(what: str, wait_for: WaitFor, runtime: Runtime) -> list[Node | api.Event]:
    if wait_for is None:
        return []
    found: list[Node | api.Event] = []
    for item in wait_for if isinstance(wait_for, Iterable) else [wait_for]:
        if isinstance(item, Op):
            if item._runtime is not runtime:
                raise ValueError(
                    f"{what}: wait_for holds an Op of another runtime. Await it first."
                )
            if is_recorded(item._node) and runtime._recorders.callers() is None:
                raise no_run(item._node)
            found.append(item._node)
        elif isinstance(item, api.Event):
            found.append(item)
        else:
            raise TypeError(
                f"{what}: wait_for takes Ops and pyopencl events, not {type(item).__name__}."
            )
    return found
