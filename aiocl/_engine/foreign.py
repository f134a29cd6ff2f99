"""Work that is not aiocl's own: other people's events, and their code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter, perf_counter_ns
from typing import TYPE_CHECKING, Any

import numpy as np

from aiocl._driver import api, arrays
from aiocl._driver.threads import Watch, wait_quietly
from aiocl._engine.binding import Binding
from aiocl._engine.node import Node, Use
from aiocl._errors import DeviceError, DeviceLostError
from aiocl._plan.ranges import SUBMITTED

if TYPE_CHECKING:
    from aiocl._engine.core import Engine
    from aiocl._engine.graph import Graph
    from aiocl._engine.unit import Unit


def event_error(status: int) -> DeviceError:
    kind = DeviceLostError if status in api.LOST else DeviceError
    return kind(f"A pyopencl event failed with {api.code_name(status)}.", None, status)


class Gate(Node):
    """Stands for a foreign event, so that no driver ever gets one in a wait list.

    It is in no epoch: only the node behind it is waited for.
    """

    __slots__ = ("engine", "watch")

    def __init__(self, engine: Engine, event: api.Event) -> None:
        Node.__init__(self, "an event in wait_for", None)
        self.state = SUBMITTED
        self.internal = True
        self.engine = engine
        self.watch: Watch | None = None
        try:
            api.flush_queue_of(event)
            status = api.status_of(event)
        except api.Error as error:
            status = api.code_of(error)
        if status <= 0:
            self._end(status)
            return
        post = engine.mailbox.post
        self.watch = Watch(event, lambda status: post(self._end, status), perf_counter())
        engine.napper.add(self.watch)

    def lift(self) -> None:
        """The node behind it has failed. The event may never complete, so stop waiting."""
        if self.watch is not None:
            self.engine.napper.forget(self.watch)
            self._end(0)

    def _end(self, status: int) -> None:
        self.watch = None
        if self.state != SUBMITTED:
            return
        if status < 0:
            self.engine.graph.fail_with(self, event_error(status))
        else:
            self.engine.graph.retire(self)


@dataclass(slots=True)
class ArrayArgument:
    """Becomes a `pyopencl.array.Array` over `uses[use]`; an empty one if `use` is None."""

    use: int | None
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class Call(Node):
    """Runs a function in the device's call thread, with the device's call queue."""

    __slots__ = ("args", "binding", "function", "result")

    kind = "call"
    unit: Unit

    def __init__(
        self,
        unit: Unit,
        uses: Sequence[Use],
        function: Callable[..., Any],
        args: list[Any],
        result: list[Any],
    ) -> None:
        Node.__init__(self, getattr(function, "__name__", type(function).__name__), unit, uses)
        self.function: Any = function
        self.args = args
        self.result = result  # Shared with the Op, which alone keeps it afterwards.
        self.binding = Binding(unit)

    def dispatch(self, graph: Graph) -> None:
        self.unit.calls.offer(self)

    def begin(self) -> None:
        unit = self.unit
        try:
            if unit.lost:
                unit.fail(self, api.DEVICE_NOT_AVAILABLE)
            else:
                memories = [self.binding.memory_for(use) for use in self.uses]
                self.state = SUBMITTED
                unit.caller.submit(lambda: self._run(memories))
                return
        except (api.Error, MemoryError) as error:
            self.binding.let_go(failed=True)
            code = api.code_of(error) if isinstance(error, api.Error) else api.ALLOCATION_FAILURE
            unit.refuse(self, code)
        unit.calls.leave()

    def _run(self, memories: list[api.Memory]) -> None:
        """The call thread."""
        unit = self.unit
        queue = unit.call_queue
        start = perf_counter_ns()
        raised: BaseException | None = None
        args, events, status = [], [], 0
        try:
            for arg in self.args:
                if isinstance(arg, ArrayArgument):
                    memory = None if arg.use is None else memories[arg.use]
                    arg = arrays.as_array(queue, memory, arg.shape, arg.dtype)
                args.append(arg)
            events += self.binding.copy_in(queue)
            self.result.append(self.function(queue, *args))
        except BaseException as error:
            raised = error
        # Even after an exception, what the function enqueued must end before the memory
        # is anyone else's. The arrays' events cover what it did in other queues.
        try:
            for arg in args:
                for event in arg.events if isinstance(arg, arrays.Array) else ():
                    api.flush_queue_of(event)
                    status = min(status, wait_quietly(event, unit.quirks.wait_spins))
            if raised is None:
                events += self.binding.copy_out(queue)
            events.append(api.marker(queue))
            api.flush(queue)
            status = min(status, *(wait_quietly(e, unit.quirks.wait_spins) for e in events))
        except api.Error as error:
            status = api.code_of(error)
        args.clear()
        memories.clear()
        self.times = start, perf_counter_ns()
        unit.engine.mailbox.post(self._end, raised, status, events[-1] if events else None)

    def _end(self, raised: BaseException | None, status: int, event: api.Event | None) -> None:
        unit = self.unit
        self.event = event
        if isinstance(raised, StopIteration):  # It cannot pass through an await.
            cause, raised = raised, RuntimeError(f"{self.name} raised StopIteration.")
            raised.__cause__ = cause
        if status in api.LOST or (status < 0 and raised is None):
            unit.fail(self, status)
        elif raised is not None:
            unit.engine.graph.fail_with(self, raised)
        else:
            self.binding.count()
            unit.engine.graph.retire(self)
        unit.calls.leave()

    def let_go(self) -> None:
        self.binding.let_go(failed=self.failure is not None)
        self.function, self.args, self.result = None, [], []
