"""`device.call`: other people's code, as a command."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter_ns
from typing import Any, ClassVar

import numpy as np

from aiocl._commands.binding import Binding
from aiocl._commands.device_state import DeviceState
from aiocl._commands.work import Work, device_of
from aiocl._core.node import GIVEN, Node, Use
from aiocl._core.progress import Progress
from aiocl._core.storage import Storage
from aiocl._driver import api, arrays, queues
from aiocl._driver.threads import wait_quietly
from aiocl._errors import without_frames
from aiocl._functions import kind_of
from aiocl._loop import Lock


@dataclass(slots=True)
class ArrayArgument:
    """Becomes a `pyopencl.array.Array` over `uses[use]`; an empty one if `use` is None."""

    use: int | None
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


@dataclass(slots=True)
class RawArgument:
    """Becomes the OpenCL buffer or image of `uses[use]`."""

    use: int


class Call(Work):
    """Runs a function in the device's call thread, with the device's call queue."""

    __slots__ = ("_lock", "_progress", "args", "function", "keywords", "result")

    kind: ClassVar[str] = "call"

    def __init__(
        self,
        lock: Lock,
        progress: Progress,
        device: DeviceState,
        uses: Sequence[Use],
        function: Callable[..., Any],
        args: list[Any],
        keywords: list[str],
    ) -> None:
        """The last of `args` are passed by these `keywords`."""
        name = str(getattr(function, "__name__", type(function).__name__))
        super().__init__(name, device, uses)
        self.function = function
        self.args = args
        self.keywords = keywords
        self.result: list[Any] = []  # Shared with the Op, which alone keeps it afterwards.
        self._lock = lock
        self._progress = progress

    def details(self) -> dict[str, object]:
        return {}

    def copy_size(self, storage: Storage, lo: int, hi: int, block: range, refused: bool) -> int:
        aliased = self.device.quirks.in_place and (lo - block.start) % self.device.alignment == 0
        return 0 if aliased or hi - lo == len(block) else hi - lo

    def start(self, node: Node) -> None:
        self.device.calls.offer(node)

    def begin(self, node: Node) -> None:
        device, binding = self.device, Binding(self.device)
        try:
            if device.lost:
                device.fail(node, api.DEVICE_NOT_AVAILABLE)
            else:
                memories = [binding.memory_for(node, use, foreign=True) for use in self.uses]
                device.graph.submitted(node)
                device.caller.submit(
                    _Execution(node, binding, memories, self._lock, self._progress).run
                )
                return
        except (api.Error, MemoryError) as error:
            binding.release()
            device.refuse(node, api.code_of(error))
        device.calls.leave()


class _Execution:
    """One run of a Call. The traceback of an exception keeps the frames of `run` and their
    variables, so none of them may refer to a buffer once the run is over."""

    def __init__(
        self,
        node: Node,
        binding: Binding,
        memories: list[api.Memory],
        lock: Lock,
        progress: Progress,
    ) -> None:
        self._node = node
        self._device = device_of(node)
        self._binding = binding
        self._memories = memories
        self._lock = lock
        self._progress = progress
        self._args: list[Any] = []
        self._kwargs: dict[str, Any] = {}
        self._own_arrays: list[arrays.Array] = []
        self._events: list[api.Event] = []
        self._new_queues: list[object] = []
        self._raised: BaseException | None = None

    def run(self) -> None:
        """The call thread."""
        start = perf_counter_ns()
        try:
            self._prepare()
            self._call().result.append(self._invoke())
        except BaseException as error:
            self._raised = error
        status = self._finish()
        self._progress.deliver(self._end, status, (start, perf_counter_ns()))

    def _invoke(self) -> object:
        def run() -> object:
            return self._call().function(self._device.call_queue, *self._args, **self._kwargs)

        if self._call().kind != "call":  # The function is aiocl's own.
            return run()
        return queues.watching(kind_of(self._call().function), run, self._new_queues)

    def _call(self) -> Call:
        call = self._node.command
        assert isinstance(call, Call)
        return call

    def _prepare(self) -> None:
        context, queue = self._device.context.raw, self._device.call_queue
        for arg in self._call().args:
            if isinstance(arg, ArrayArgument):
                memory = None if arg.use is None else self._memories[arg.use]
                arg = arrays.as_array(context, queue, memory, arg.shape, arg.dtype)
                self._own_arrays.append(arg)
            elif isinstance(arg, RawArgument):
                arg = self._memories[arg.use]
            self._args.append(arg)
        keywords = self._call().keywords
        first = len(self._args) - len(keywords)
        self._kwargs.update(zip(keywords, self._args[first:], strict=True))
        del self._args[first:]
        self._binding.copy_in(queue, self._events)
        if self._events:  # The function may use them in another queue. `_finish` sees any failure.
            api.flush(queue)
            wait_quietly(self._events[-1], self._device.quirks.wait_after)

    def _finish(self) -> int:
        """Even after an exception, what the function enqueued must end before the memory is
        anyone else's. That may be in any queue of the context, or one that an array names."""
        queue, after, status = self._device.call_queue, self._device.quirks.wait_after, 0
        try:
            given = (*self._args, *self._kwargs.values())
            theirs = [e for arg in given if isinstance(arg, arrays.Array) for e in arg.events]
            for event in theirs:
                api.flush_queue_of(event)
            if self._call().kind == "call":
                for other in queues.beside(queue, self._device.context.raw):
                    theirs.append(api.marker(other))
                    api.flush(other)
            if self._raised is None and self._binding.has_copies():
                status = min((wait_quietly(event, after) for event in theirs), default=0)
                self._binding.copy_out(queue, self._events)
            self._events.append(api.marker(queue))
            api.flush(queue)
            # The marker first, so that the thread usually sleeps only once.
            for event in reversed(theirs + self._events):
                status = min(status, wait_quietly(event, after))
        except api.Error as error:
            status = api.code_of(error)
        if api.is_vague(status):
            self._device.check_up(queue)
        for array in self._own_arrays if self._raised is not None else ():
            arrays.detach(array)
        for kept in (self._args, self._own_arrays, self._memories, self._new_queues):
            kept.clear()
        self._kwargs.clear()
        return status

    def _end(self, status: int, times: tuple[int, int]) -> None:
        node, device, binding, raised = self._node, self._device, self._binding, self._raised
        self._raised = None
        # The function and its arguments are the user's, and may have finalisers.
        self._lock.outside([self._call().function, self._call().args].clear)
        node.times, node.event = times, self._events[-1] if self._events else None
        node.cleanup = binding.release
        self._events.clear()
        self._node = GIVEN
        if raised is not None and node.command.kind != "call":  # The function is aiocl's own.
            raised = without_frames(raised)
        if isinstance(raised, StopIteration):  # It cannot pass through an await.
            cause, raised = raised, RuntimeError(f"{node.name} raised StopIteration.")
            raised.__cause__ = cause
        if device.means_loss(status) or (status < 0 and raised is None):
            device.fail(node, status)
        elif raised is not None:
            device.graph.fail_with(node, raised)
        else:
            binding.count()
            device.graph.retire((node,))
        device.calls.leave()
