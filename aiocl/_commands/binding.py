"""Giving a kernel or a foreign function the memory of a view, or of an image, as its own object."""

from __future__ import annotations

from aiocl._commands.device_state import DeviceState
from aiocl._core.node import READ, WRITE, Node, Use
from aiocl._driver import api
from aiocl._driver.blocks import Block
from aiocl._driver.images import ImageSpec


def alias_for(device: DeviceState, block: Block, lo: int, hi: int) -> api.Memory | None:
    """Where a device uses host memory in place, an aligned view is a second buffer over it."""
    at = lo - block.lo
    return None if block.host is None or at % device.alignment else block.alias(at, hi - block.lo)


class Binding:
    """The OpenCL objects for one node's uses, and the copies that they take.

    A view that has no alias is copied into a spare block and back. An image lives in a buffer, so
    that it moves like one, and is copied likewise to and from a real OpenCL image beside it, unless
    the two can share their memory.
    """

    __slots__ = ("_copies", "_device", "_images")

    def __init__(self, device: DeviceState) -> None:
        self._device = device
        self._copies: list[tuple[Block, Block, int, int, int, int]] = []
        self._images: list[tuple[Block, ImageSpec, int]] = []

    def memory_for(self, node: Node, use: Use, foreign: bool = False) -> api.Memory:
        """Call it once for each use. `foreign` code may keep what it gets."""
        storage, lo, hi, mode = use
        device = self._device
        block = device.memory.block_of(storage, node, lo)
        if storage.image is not None:
            over = block.host if device.quirks.images_in_place else None
            if block.image is None:
                block.image = storage.image.allocate(device.context.raw, over)
            if over is None:
                self._images.append((block, storage.image, mode))
            return block.image
        if hi - lo == block.nbytes:
            memory = block.mem
        elif (memory := alias_for(device, block, lo, hi)) is None:
            block = self.copy_of(node, use, 0)
            memory = block.mem
        if foreign:
            block.lend(memory)
        return memory

    def copy_of(self, node: Node, use: Use, lead: int) -> Block:
        """A spare block that will have the view's bytes from `lead` on."""
        storage, lo, hi, mode = use
        block = self._device.memory.block_of(storage, node, lo)
        spare = self._device.memory.take(lead + hi - lo)
        self._copies.append((block, spare, lo - block.lo, lead, hi - lo, mode))
        return spare

    def has_copies(self) -> bool:
        return bool(self._copies or self._images)

    def copy_in(self, queue: api.Queue, events: list[api.Event]) -> None:
        for block, spare, lo, lead, size, mode in self._copies:
            if mode & READ:
                events.append(api.copy(queue, block.mem, spare.mem, size, lo, lead))
        for block, spec, mode in self._images:
            if mode & READ and not block.image_is_current:
                events.append(spec.copy(queue, block.image, block.mem))
                block.image_is_current = True

    def copy_out(self, queue: api.Queue, events: list[api.Event]) -> None:
        for block, spare, lo, lead, size, mode in self._copies:
            if mode & WRITE:
                events.append(api.copy(queue, spare.mem, block.mem, size, lead, lo))
        for block, spec, mode in self._images:
            if mode & WRITE:
                events.append(spec.copy(queue, block.mem, block.image))
                block.image_is_current = True

    def count(self) -> None:
        counters = self._device.counters
        for *_, size, _ in self._copies:
            counters.view_copies += 1
            counters.view_copy_bytes += size

    def release(self, node: Node | None = None) -> None:
        """Only once the commands that use the spare blocks are over. Without a node that has
        succeeded, the images count as stale."""
        for _, spare, *_ in self._copies:
            self._device.memory.give(spare)
        if node is None or node.failure is not None:
            for block, _, _ in self._images:
                block.image_is_current = False
        self._copies.clear()
        self._images.clear()
