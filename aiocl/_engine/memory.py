"""One device's memory: handing it out, pooling it, and taking it back."""

from __future__ import annotations

import itertools
import weakref
from collections import OrderedDict
from collections.abc import Hashable
from typing import TYPE_CHECKING

from aiocl._driver import blocks
from aiocl._driver.blocks import Block, Pool
from aiocl._engine.site import RELEASE_PATIENCE

if TYPE_CHECKING:
    from aiocl._driver.images import ImageSpec
    from aiocl._engine.node import Node
    from aiocl._engine.storage import Storage
    from aiocl._engine.unit import Unit


class Memory:
    def __init__(self, unit: Unit) -> None:
        self.used = 0  # By live buffers.
        self.capacity = unit.hardware.global_mem_size
        self.pool: Pool[Block] = Pool(
            self.capacity // 4 if unit.quirks.in_place else self.capacity // 8
        )
        self.tenants: dict[int, weakref.ref[Storage]] = {}
        self.vacated = 0  # How many times a buffer has given its memory back.
        self._unit = unit
        self._promises: OrderedDict[Storage, tuple[int, Node]] = OrderedDict()
        self._promised = 0
        self._serials = itertools.count()
        self._taken = 0  # From the driver, and not pooled.

    def block_of(self, storage: Storage) -> Block:
        """The storage's memory on this device, taken now if this is its first use."""
        unit = self._unit
        block = storage.blocks.get(unit)
        if block is None:
            unit.engine.collect_dropped()
            if self._is_spoken_for(storage):
                raise MemoryError
            block = storage.blocks[unit] = self.take(storage.nbytes, storage.image)
            self.forget(storage)
            self.used += storage.nbytes
            self.tenants[id(storage)] = weakref.ref(storage)
        return block

    def promise(self, storage: Storage, node: Node) -> None:
        """`node` will be the storage's first use here.

        Memory is taken late, so that a backlog reuses a few blocks. But the uploads of later
        Ops could then fill the device, and leave an earlier kernel no room for its output.
        So room is kept for promises, in the order of the calls.
        """
        if storage not in self._promises:
            self._promises[storage] = next(self._serials), node
            self._promised += storage.nbytes

    def forget(self, storage: Storage, node: Node | None = None) -> None:
        """Drop the storage's promise, if it was made to `node`, or in any case."""
        promise = self._promises.get(storage)
        if promise is not None and node in (None, promise[1]):
            del self._promises[storage]
            self._promised -= storage.nbytes

    def rank(self, node: Node) -> int:
        """Its place in the order of promises. One that needs no new buffer comes first."""
        return min(
            (self._promises[u[0]][0] for u in node.uses if u[0] in self._promises), default=-1
        )

    def _is_spoken_for(self, storage: Storage) -> bool:
        room = self.capacity - self._taken - storage.nbytes
        if 2 * self._promised <= room or storage not in self._promises:
            return False
        for earlier in self._promises:
            if earlier is storage or room < 0:
                break
            room -= blocks.size_class(earlier.nbytes)
        return room < 0

    def adopt(self, storage: Storage, block: Block) -> None:
        block.adopted = True
        storage.blocks[self._unit] = block
        self.used += storage.nbytes
        self.tenants[id(storage)] = weakref.ref(storage)

    def vacate(self, tenant: int, nbytes: int, image: ImageSpec | None, block: Block) -> None:
        self.used -= nbytes
        self.vacated += 1
        # An id is reused as soon as its object is freed, which may be before the note comes.
        ref = self.tenants.get(tenant)
        storage = ref() if ref else None
        if storage is None or self._unit not in storage.blocks:
            self.tenants.pop(tenant, None)
        self.give(block, image)

    def take(self, nbytes: int, image: ImageSpec | None = None) -> Block:
        unit = self._unit
        if unit.engine.dropped:
            unit.engine.collect_dropped()
        size = min(blocks.size_class(nbytes), unit.max_allocation)
        block = self.pool.take(_key(size, image))
        if block is None:
            # Drivers allocate lazily or overcommit, so they report a shortage too late.
            if nbytes > size or self._taken + self.pool.nbytes + size > self.capacity:
                raise MemoryError
            block = blocks.allocate(unit.site.context, size, unit.quirks.in_place)
        block.image_is_current = False
        self._taken += size
        return block

    def give(self, block: Block, image: ImageSpec | None = None) -> None:
        if block.adopted:
            self._release([block], RELEASE_PATIENCE)
            return
        self._taken -= block.size
        cost = block.size * (1 if image is None else 2)
        if surplus := self.pool.give(_key(block.size, image), block, cost):
            self._release(surplus, RELEASE_PATIENCE)

    def everything(self) -> list[Block]:
        """Take every block away, for closing."""
        found = self.pool.clear()
        for ref in self.tenants.values():
            if (storage := ref()) is not None and self._unit in storage.blocks:
                found.append(storage.blocks.pop(self._unit))
        self.tenants.clear()
        self.used = 0
        return found

    def reclaim(self, thorough: bool = False) -> bool:
        """Give the pool back to the driver, or failing that, the spare replicas.

        Only a `thorough` search, which takes time, finds those of buffers in use elsewhere.
        """
        unit = self._unit
        vacated = self.vacated
        if thorough or not self.pool.nbytes:
            needed = self._needed() if thorough else None
            for tenant, ref in list(self.tenants.items()):
                storage = ref()
                block = storage and storage.blocks.get(unit)
                # A released buffer's map no longer shows the work that is pending on it.
                if not storage or not block or block.adopted or storage.released:
                    continue
                busy = any(storage.unfinished()) if needed is None else storage in needed
                if not busy and storage.drop_spare(unit):
                    self.vacate(tenant, storage.nbytes, storage.image, storage.blocks.pop(unit))
        if idle := self.pool.clear():
            self._release(idle, 0.0)
        return bool(idle) or self.vacated != vacated

    def _needed(self) -> set[Storage]:
        unit = self._unit
        return {s for node in unit.engine.graph.unfinished() for s in node.storages_on(unit)}

    def _release(self, surplus: list[Block], patience: float) -> None:
        for block in surplus:
            self._unit.site.do(block.release, patience)


def _key(size: int, image: ImageSpec | None) -> Hashable:
    return size if image is None else (size, image)
