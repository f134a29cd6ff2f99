"""Giving a kernel or a foreign function the memory of a view, from offset zero."""

from __future__ import annotations

from typing import TYPE_CHECKING

from aiocl._driver import api
from aiocl._driver.blocks import Block
from aiocl._plan.ranges import READ, WRITE

if TYPE_CHECKING:
    from aiocl._driver.images import ImageSpec
    from aiocl._engine.node import Use
    from aiocl._engine.unit import Unit


class Binding:
    """The OpenCL objects for one node's uses, and the copies that they take.

    An aligned view is a sub-buffer. Any other is copied into a spare block and back.
    An image lives in a buffer, so that it moves like one, and is copied likewise to and
    from a real OpenCL image beside it, unless the two can share their memory.
    """

    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self.refusal = 0  # The code, if the driver refused a copy after it took the kernel.
        self._copies: list[tuple[Block, Block, int, int, int]] = []
        self._subs: list[tuple[Block, int, int]] = []
        self._images: list[tuple[Block, ImageSpec, int]] = []

    def memory_for(self, use: Use) -> api.Memory:
        storage, lo, hi, mode = use
        unit = self.unit
        block = unit.memory.block_of(storage)
        if storage.image is not None:
            over = block.host if unit.quirks.images_in_place else None
            if block.image is None:
                block.image = storage.image.allocate(unit.site.context, over)
            if over is None:
                self._images.append((block, storage.image, mode))
            return block.image
        if hi - lo == storage.nbytes:
            return block.mem
        possible = block.host is not None or (unit.quirks.sub_buffers and not block.adopted)
        if possible and lo % unit.alignment == 0 and (sub := block.sub_buffer(lo, hi)) is not None:
            self._subs.append((block, lo, hi))
            return sub
        spare = unit.memory.take(hi - lo)
        self._copies.append((block, spare, lo, hi - lo, mode))
        return spare.mem

    def copy_in(self, queue: api.Queue) -> list[api.Event]:
        events = [
            api.copy(queue, block.mem, spare.mem, size, lo, 0)
            for block, spare, lo, size, mode in self._copies
            if mode & READ
        ]
        for block, spec, mode in self._images:
            if mode & READ and not block.image_is_current:
                events.append(spec.copy(queue, block.image, block.mem))
                block.image_is_current = True
        return events

    def copy_out(self, queue: api.Queue) -> list[api.Event]:
        events = [
            api.copy(queue, spare.mem, block.mem, size, 0, lo)
            for block, spare, lo, size, mode in self._copies
            if mode & WRITE
        ]
        for block, spec, mode in self._images:
            if mode & WRITE:
                events.append(spec.copy(queue, block.mem, block.image))
                block.image_is_current = True
        return events

    def count(self) -> None:
        counters = self.unit.engine.counters
        counters.view_copies += len(self._copies)
        counters.view_copy_bytes += sum(size for _, _, _, size, _ in self._copies)

    def let_go(self, failed: bool) -> None:
        """Only once the commands that use the spare blocks are over."""
        for _, spare, *_ in self._copies:
            self.unit.memory.give(spare)
        while self._subs:
            Block.done(*self._subs.pop())
        if failed:
            for block, *_ in self._images:
                block.image_is_current = False
        self._copies.clear()
        self._images.clear()
