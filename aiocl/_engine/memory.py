"""One device's memory: handing it out, pooling it, and taking it back."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

from aiocl._driver import api, blocks
from aiocl._driver.blocks import Block, Pool
from aiocl._engine.site import RELEASE_PATIENCE

if TYPE_CHECKING:
    from aiocl._driver.images import ImageSpec
    from aiocl._engine.node import Use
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
        self._taken = 0  # From the driver, and not pooled.

    def block_of(self, storage: Storage) -> Block:
        """The storage's memory on this device, taken now if this is its first use."""
        unit = self._unit
        block = storage.blocks.get(unit)
        if block is None:
            block = storage.blocks[unit] = self.take(storage.nbytes, storage.image)
            self.used += storage.nbytes
            self.tenants[id(storage)] = weakref.ref(storage)
        return block

    def take_for(self, uses: Sequence[Use]) -> None:
        """Memory for all of an Op's buffers, or for none.

        Whatever brings an Op its first buffer does this. Otherwise the uploads of later Ops
        could fill the device, and leave this one no room to run.
        """
        new = [use[0] for use in uses if self._unit not in use[0].blocks and not use[0].released]
        try:
            for storage in new:
                self.block_of(storage)
        except (api.Error, MemoryError):
            vacated = self.vacated
            for storage in new:
                if (block := storage.blocks.pop(self._unit, None)) is not None:
                    self.vacate(id(storage), storage.nbytes, storage.image, block)
            self.vacated = vacated  # Nobody is better off than before.
            raise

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

    def reclaim(self) -> bool:
        """Give the pool back to the driver, or failing that, the spare replicas."""
        unit = self._unit
        vacated = self.vacated
        if not self.pool.nbytes:
            for tenant, ref in list(self.tenants.items()):
                storage = ref()
                block = storage and storage.blocks.get(unit)
                if storage and block and not block.adopted and storage.drop_spare(unit):
                    self.vacate(tenant, storage.nbytes, storage.image, storage.blocks.pop(unit))
        if idle := self.pool.clear():
            self._release(idle, 0.0)
        return bool(idle) or self.vacated != vacated

    def _release(self, surplus: list[Block], patience: float) -> None:
        for block in surplus:
            self._unit.site.do(block.release, patience)


def _key(size: int, image: ImageSpec | None) -> Hashable:
    return size if image is None else (size, image)
