"""pyopencl's arrays as Buffers, and Buffers as its arrays."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any

from numpy.typing import DTypeLike

from aiocl._api import checks, indexing, making
from aiocl._api.access import In
from aiocl._api.buffer import Buffer
from aiocl._api.op import Op
from aiocl._commands.compute import Prefetch
from aiocl._commands.device_state import DeviceState
from aiocl._core.node import READ_WRITE, Node
from aiocl._core.storage import Storage
from aiocl._driver import api, arrays
from aiocl._errors import Error

if TYPE_CHECKING:
    from aiocl._api.runtime import Runtime


class Interop:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        # How many blocks have borrowed each storage. One that is adopted has no end of them.
        self._borrowers: weakref.WeakKeyDictionary[Storage, float] = weakref.WeakKeyDictionary()
        self.open: set[Borrowing] = set()

    def close(self) -> None:
        """The runtime is about to close, perhaps in the middle of some blocks."""
        for borrowing in list(self.open):
            borrowing._leave()

    def adopt(self, source: Any, shape: checks.Shape | None, dtype: DTypeLike | None) -> Buffer:
        if isinstance(source, arrays.Memory):
            source = _over(source, shape, dtype)
        elif shape is not None or dtype is not None:
            raise TypeError("adopt: shape and dtype are for a bare pyopencl.Buffer.")
        return self.take("adopt", source, math.inf)

    def check(self, what: str, array: Any) -> DeviceState:
        """Returns the device that will have its memory."""
        if not isinstance(array, arrays.Array):
            raise TypeError(
                f"{what} takes a pyopencl.array.Array, not {type(array).__name__}. "
                "For a NumPy array, use rt.array()."
            )
        devices = [
            each for each in self._runtime._engine.devices if each.context.raw == array.context
        ]
        if not devices:
            raise ValueError(
                f"{what}: the array is from another context. Open the runtime with "
                "Runtime(array.queue), or copy the data with rt.array(array.get())."
            )
        if not array.dtype.isnative:
            raise ValueError(f"{what}: the array must be in native byte order.")
        if array.size and arrays.memory_of(array) is None:
            raise ValueError(
                f"{what}: the array is in shared virtual memory. Use rt.array(array.get())."
            )
        if array.size and any(
            n > 1 and not by for n, by in zip(array.shape, array.strides, strict=True)
        ):
            raise ValueError(f"{what}: the array has a stride of zero. Pass what it repeats.")
        home = array.queue and array.queue.device
        return next((device for device in devices if device.hardware == home), devices[0])

    def take(self, what: str, array: Any, borrowers: float) -> Buffer:
        runtime, device = self._runtime, self.check(what, array)
        if not array.size or (place := arrays.memory_of(array)) is None:
            return making.blank(runtime, "adopt", array.shape, array.dtype, None)
        memory, offset = place
        events = arrays.pending_events(array)
        with runtime._engine.lock:
            storage = runtime._engine.buffers.adopt(device, memory, events)
            self._borrowers[storage] = self._borrowers.get(storage, 0) + borrowers
        shape, strides = (tuple(map(int, each)) for each in (array.shape, array.strides))
        whole: Buffer = Buffer(runtime, storage, (), array.dtype, 0, 0)
        return whole._view(indexing.Layout(int(offset), shape, strides))

    def bring_back(self, buffer: Buffer) -> Op[None]:
        """To its own memory. The Op comes after every use of it, and fails if it is spoiled."""
        runtime, storage = self._runtime, buffer._storage
        runtime._open_engine()
        with runtime._engine.lock:
            homes = [each.place for each, block in storage.blocks.items() if block.adopted]
        if storage.released:
            raise ValueError(
                "borrow: a buffer was released in the block, so its array is out of date."
            )
        command = Prefetch("borrow", homes[0], [(storage, buffer._lo, buffer._hi, READ_WRITE)])
        return Op(runtime, runtime._planner.submit(command))

    def let_go(self, buffers: Sequence[Buffer], ops: Sequence[Op[None]]) -> Node:
        """Returns a node that is done once nothing of the block can still touch the memory."""
        engine, earlier = self._runtime._engine, [op._node for op in ops]
        with engine.lock:
            for storage in (buffer._storage for buffer in buffers):
                self._borrowers[storage] = left = self._borrowers.get(storage, 1) - 1
                if not left:  # Other blocks may have the same memory.
                    engine.buffers.release(storage)
                earlier += [storage.release] if storage.release else []
            end = engine.graph.join(earlier, [])
            engine.graph.advance()
            engine.progress.nudge()
        return end

    def to_pyopencl(self, buffer: Buffer, queue: api.Queue) -> Op[Any]:
        if not isinstance(queue, api.Queue):
            raise TypeError(
                f"to_pyopencl takes a pyopencl.CommandQueue, not {type(queue).__name__}."
            )
        runtime = self._runtime
        runtime._open_unrecorded("to_pyopencl")
        near = [each for each in runtime._engine.devices if each.context.raw == queue.context]
        homes = runtime._arrays.homes
        device = homes.of_data([buffer], near) or (
            near[0] if near else homes.choose("to_pyopencl", [buffer], False)
        )
        return runtime._devices[device.index].call(arrays.to_pyopencl, In(buffer), queue)


def _over(memory: Any, shape: checks.Shape | None, dtype: DTypeLike | None) -> arrays.Array:
    if shape is None or dtype is None:
        raise TypeError("adopt: a bare pyopencl.Buffer needs a shape and a dtype.")
    lengths, element = checks.shape_of("adopt: shape", shape), checks.dtype_of("adopt", dtype)
    if (nbytes := math.prod(lengths) * element.itemsize) > memory.size:
        raise ValueError(
            f"adopt: {lengths} of {element} take {nbytes:,} bytes, but the buffer has "
            f"{memory.size:,}."
        )
    return arrays.as_array(memory.context, None, memory, lengths, element)


class Borrowing:
    """What `rt.borrow` returns."""

    def __init__(self, runtime: Runtime, arrays: Sequence[Any]) -> None:
        for array in arrays:
            runtime._interop.check("borrow", array)
        self._runtime = runtime
        self._arrays = arrays
        self._buffers: list[Buffer] | None = None
        self._left: tuple[list[Op[None]], list[Exception], Node] | None = None

    async def __aenter__(self) -> tuple[Buffer, ...]:
        self._runtime._home_engine()
        return self._enter()

    def __enter__(self) -> tuple[Buffer, ...]:
        self._runtime._open_engine().admission.check_blocking("`with rt.borrow()`", "`async with`")
        return self._enter()

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        ops, problems, end = self._leave()
        await self._runtime._engine.waiting.wait_shielded(end)
        self._report(ops, problems, error)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        ops, problems, end = self._leave()
        interrupt = None
        while not end.is_done():
            try:
                self._runtime._engine.waiting.block(end.is_done, end.waiting_list, math.inf)
            except (KeyboardInterrupt, SystemExit) as caught:  # The arrays are still being written.
                interrupt = caught
        if interrupt is not None:
            raise interrupt
        self._report(ops, problems, error)

    def _enter(self) -> tuple[Buffer, ...]:
        runtime = self._runtime
        runtime._open_unrecorded("rt.borrow")
        if self._buffers is not None:
            raise ValueError("This block is entered already. Call rt.borrow() for each.")
        self._buffers = [runtime._interop.take("borrow", array, 1) for array in self._arrays]
        self._left = None
        runtime._interop.open.add(self)
        return tuple(self._buffers)

    def _leave(self) -> tuple[list[Op[None]], list[Exception], Node]:
        if self._left is not None:
            return self._left
        buffers, self._buffers = self._buffers or [], None
        interop, ops = self._runtime._interop, []
        problems: list[Exception] = []
        for buffer in buffers:
            try:
                ops += [interop.bring_back(buffer)] if buffer.nbytes else []
            except (ValueError, Error) as problem:
                problems.append(problem)
        interop.open.discard(self)
        self._left = ops, problems, interop.let_go(buffers, ops)
        return self._left

    def _report(self, ops: list[Op[None]], problems: list[Exception], error: object) -> None:
        """With an exception on its way, a failure is left for `finish` to raise."""
        if error is None:
            for op in ops:
                op._outcome()
            if problems:
                raise problems.pop(0)
