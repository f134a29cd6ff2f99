"""Running the blocks as jobs.

1. A job reads its block and computes. Its result is written afterwards, so that the device has its
   next job meanwhile. Files are touched only in threads.
2. A result is written in one call, which no cancellation interrupts. So a block of `out` is whole
   or untouched.
3. If the usual block might not fit the devices, a small corner goes first, alone. The memory that
   it takes sets the size of the others.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import math
from collections.abc import Awaitable, Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeAlias

import anyio
import anyio.to_thread
import numpy as np
from numpy.typing import NDArray

from aiocl._api.buffer import Buffer
from aiocl._api.device import Device
from aiocl._driver import api
from aiocl._driver.datasets import Box, identity_of
from aiocl._errors import OutOfMemoryError
from aiocl._features.blocks.checking import check_halo
from aiocl._features.blocks.operands import WHAT, Operands
from aiocl._features.blocks.tiling import Boxes, Ints
from aiocl._features.jobs import mapping
from aiocl._features.jobs.lines import PER_DEVICE, Terms
from aiocl._features.jobs.reporting import Progress, check_progress, reporter
from aiocl._features.jobs.running import background

if TYPE_CHECKING:
    from aiocl._api.runtime import Runtime

BlockFunction: TypeAlias = Callable[..., Buffer | Awaitable[Buffer]]

_WRITERS = 3  # Results that are being written, for each device.
_GREEDY = 32  # Until it has been seen, a function may take this many times its blocks' memory.
_SPARE = 1.25  # Its memory may not go quite by their size.
_FOR_EACH_DEVICE = 8  # Blocks, so that all end at about the same time.
_WORTH_OVERLAPPING = 8 << 20
# Times that each element is read, for the halos' sake.
_WORTH_EVICTING = 8
_HOPELESS = 200


def check_function(fn: object) -> None:
    if not callable(fn):
        raise TypeError(f"{WHAT}: fn must be a function fn(device, *blocks), not {fn!r}.")


class BlockMap:
    def __init__(
        self, runtime: Runtime, fn: BlockFunction, operands: Operands, terms: Terms
    ) -> None:
        check_function(fn)
        self._runtime = runtime
        self._fn = fn
        self._operands = operands
        self._grid = operands.grid
        self._terms = terms
        devices = [each for each in runtime.devices if each in terms.devices]
        self._devices = [each for each in devices if not each.lost] or devices

    async def run(self, progress: Progress) -> Any:
        try:
            return await self._run(progress)
        finally:
            del self._operands  # A finished map is in a cycle, which would keep files mapped.

    async def _run(self, progress: Progress) -> Any:
        operands, terms = self._operands, self._terms
        check_progress(progress)
        if 0 in operands.shape:
            operands.prepare(operands.dtype or operands.inputs[0].dtype)
            return operands.out
        self._check_idle()
        block, corner = self._grid.fixing((1,) * len(operands.shape)), None
        self._check_room(block)
        if None in self._grid.fixed:
            block, corner, jobs = await self._choose()
            terms = terms._replace(per_device=terms.per_device or jobs)
        boxes = Boxes(self._grid, block, corner)
        done = itertools.count(first := int(corner is not None))
        with reporter(progress, total := first + len(boxes), "block") as report:
            if next(done):
                report(first, total)
            await self._run_all(boxes, terms, lambda: report(next(done), total))
        return operands.out

    async def _run_all(
        self, boxes: Iterable[Box], terms: Terms, tell: Callable[[], object]
    ) -> None:
        @functools.wraps(self._fn)  # The balancer times jobs by their function.
        async def job(device: Device, box: Box) -> tuple[Box, NDArray[Any]]:
            values = await self._compute(device, box)
            if self._runtime._debugger is not None:
                await check_halo(self._operands, box, functools.partial(self._trial, device))
            return box, values

        async def write(box: Box, values: NDArray[Any]) -> None:
            try:
                await anyio.to_thread.run_sync(self._operands.write, box, values, self._copy)
                tell()
            except Exception as error:
                errors.append(error)
                tasks.cancel_scope.cancel()
            finally:
                writers.release()

        errors: list[Exception] = []
        writers = anyio.Semaphore(_WRITERS * len(terms.devices))
        ahead = len(terms.devices) * ((terms.per_device or PER_DEVICE) + 1)
        plan = mapping.Plan(self._runtime._balancer, job, boxes, terms, False, ahead)
        async with background() as tasks, mapping.stream(plan, ordered=False) as results:
            async for box, values in results:
                await writers.acquire()
                tasks.start_soon(write, box, values)
            for _ in range(_WRITERS * len(terms.devices)):
                await writers.acquire()
        if errors:
            raise errors.pop(0)

    def _check_idle(self) -> None:
        """Its own reads and writes are not ordered among the Ops."""
        buffers, out = self._runtime._engine.buffers, self._operands.out
        for array in (*self._operands.inputs, *([] if out is None else [out])):
            if isinstance(array, np.ndarray):
                buffers.writer_of(array)
                is_lent = array is out and buffers.is_lent(array)
            else:
                buffers.check_saved(identity := identity_of(array))
                is_lent = array is out and buffers.is_dataset_lent(identity)
            if is_lent:
                raise ValueError(
                    f"{WHAT}: out is lent to a buffer by rt.array(copy=False), and still holds its "
                    "data. Write to another array, or release that buffer."
                )

    # Sizes.

    def _check_room(self, block: Ints) -> None:
        nbytes, itemsize = self._grid.nbytes(block), self._grid.itemsize
        widest = nbytes // itemsize * max(each.dtype.itemsize for each in self._operands.inputs)
        memories = [device._state.memory for device in self._devices]
        if all(nbytes > each.limit or widest > each.max_allocation for each in memories):
            device, room = self._devices[0], min(memories[0].limit, memories[0].max_allocation)
            raise OutOfMemoryError(
                f"{WHAT}: a block of {block} with its halo of {self._grid.halo} takes {nbytes:,} "
                f"bytes, but {device.name} has room for {room:,}. Use a smaller halo or block, or "
                "raise memory_limit.",
                device,
                api.ALLOCATION_FAILURE,
            )

    def _check_share(self, block: Ints) -> None:
        grid = self._grid
        if grid.share(block) > _HOPELESS and grid.count(block) > _HOPELESS:
            raise OutOfMemoryError(
                f"{WHAT}: with its halo of {grid.halo}, only a block of {block} fits, so each "
                f"element would be read {grid.share(block):,.0f} times. Use a smaller halo, or "
                "raise memory_limit.",
                self._devices[0],
                api.ALLOCATION_FAILURE,
            )

    def _room(self) -> float:
        """Buffers that fill a device are evicted, and leave at least a half."""
        marks = (device._memory_marks() for device in self._devices)
        return min(max(limit - taken, limit / 2) for limit, taken, _ in marks)

    async def _choose(self) -> tuple[Ints, Ints | None, int | None]:
        """Rule 3. Returns the block, the corner if there was one, and the jobs on each device if
        there is room for only a few."""
        grid, most = self._grid, self._terms.per_device or PER_DEVICE
        fewest = _FOR_EACH_DEVICE * len(self._devices)
        if len(self._devices) == 1:
            fewest = min(grid.nbytes(grid.shape) // _WORTH_OVERLAPPING, fewest)
        largest = min(device._state.memory.max_allocation for device in self._devices)
        usual, room = grid.block_within(largest / 4, fewest), self._room()
        if _GREEDY * most * grid.nbytes(usual) <= room:
            return usual, None, None
        self._check_share(grid.block_within(room / 2))
        corner = grid.block_within(min(room / _GREEDY, grid.nbytes(usual)), fewest)
        greed, room = _SPARE * await self._greed_of(corner), self._room()
        for jobs in [most] if self._terms.per_device else range(most, 0, -1):
            share = min(room / jobs, largest) / greed
            if grid.is_fair(block := grid.block_within(share, fewest), share):
                break
        if grid.share(block) > _WORTH_EVICTING:
            block = min(block, grid.block_within(min(room / 4, largest)), key=grid.share)
            self._check_share(block)
        return block, corner, jobs if jobs < most else None

    async def _greed_of(self, corner: Ints) -> float:
        """Run it. Returns the memory that it took, for each byte of its blocks."""
        box = tuple(slice(0, side) for side in corner)
        before = [device._memory_marks(self, stays=True)[1] for device in self._devices]
        try:
            await self._run_all([box], self._terms, lambda: None)
        finally:
            marks = zip(before, [each._memory_marks(self) for each in self._devices], strict=True)
        taken = max(peak - max(first, last) for first, (_, last, peak) in marks)
        sides = [part.stop for part in self._grid.with_halo(box)[0]]
        return max(taken / (self._grid.itemsize * math.prod(sides)), 1.0)

    # One block.

    async def _trial(self, device: Device, box: Box) -> NDArray[Any]:
        async with self._runtime.scope():  # Its failures are not the job's.
            return await self._compute(device, box)

    async def _compute(self, device: Device, box: Box) -> NDArray[Any]:
        runtime, (outer, inner) = self._runtime, self._grid.with_halo(box)
        shape, result = tuple(part.stop - part.start for part in outer), None
        # Pinned memory is pooled, so it has no page faults, and a GPU moves it at full speed.
        hosts: list[Any] = [
            None if dtype is None else await runtime.pinned(shape, dtype)
            for dtype in self._operands.direct
        ]
        hosts = await anyio.to_thread.run_sync(self._operands.read, outer, hosts)
        try:
            result = self._fn(device, *[runtime.array(each, copy=False) for each in hosts])
            if not isinstance(result, Buffer) and inspect.isawaitable(result):
                result = await result
            result = self._checked(result, shape)[inner]
            result = result.astype(self._operands.dtype or result.dtype, copy=False)
            self._operands.prepare(result.dtype)
            reading = result.read(out=await runtime.pinned(result.shape, result.dtype))
        finally:
            del hosts, result  # An error keeps this frame.
        return await reading

    def _checked(self, result: object, shape: Ints) -> Buffer:
        operands = self._operands
        if not isinstance(result, Buffer):
            raise TypeError(f"{WHAT}: fn must return a Buffer, not {type(result).__name__}.")
        if result.shape != shape:
            raise ValueError(
                f"{WHAT}: fn has returned the shape {result.shape} for a block of {shape}. It must "
                "keep the shape, halo and all."
            )
        if not (
            operands.is_forced
            or operands.dtype is None
            or np.can_cast(result.dtype, operands.dtype, "same_kind")
        ):
            raise TypeError(
                f"{WHAT}: fn has returned {result.dtype}, but out holds {operands.dtype}. Make out "
                f'of {result.dtype}, or pass dtype="{operands.dtype}" to convert as astype does.'
            )
        return result

    def _copy(self, target: NDArray[Any], values: NDArray[Any]) -> None:
        """One thread would be slower than a GPU's bus."""
        threads = self._runtime._engine.host.threads
        threads.copy_rows(*np.atleast_1d(target.squeeze(), values.squeeze()))
