"""One device's memory: which buffers have some, and who has reserved more.

Memory is taken late, when a command is submitted, so that a backlog reuses a few blocks. But
the uploads of later Ops could then fill the device, and leave an earlier kernel no room for its
output. So a held Op reserves what it lacks, and reservations are honoured in call order.
"""

from __future__ import annotations

import itertools
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable

from aiocl._driver import api, blocks
from aiocl._driver.blocks import Block, size_class
from aiocl._driver.images import ImageSpec
from aiocl._memory.pool import Pool
from aiocl._memory.storage import Storage
from aiocl._native import mypyc_attr
from aiocl._plan.coherence import Place
from aiocl._plan.node import Node

RELEASE_PATIENCE = 0.25  # Seconds that a release may wait for a moment that suits the driver.


@mypyc_attr(native_class=False)
class _Owner(weakref.ref[Storage]):
    """The buffer that has a block, and what must be known of it once it is gone."""

    __slots__ = ("block", "image", "nbytes")

    block: Block
    image: ImageSpec | None
    nbytes: int


class DeviceMemory:
    def __init__(
        self,
        place: Place,
        context: api.Context,
        hardware: api.Hardware,
        in_place: bool,
        defer: Callable[[Callable[[], None], float], None],
        on_dropped: Callable[[], None],
    ) -> None:
        """`defer` runs a release in a helper thread. `on_dropped` asks, from any thread, that
        `collect` be called soon."""
        self.used = 0  # By live buffers.
        self.capacity = hardware.global_mem_size
        self.max_allocation = hardware.max_mem_alloc_size
        self.pool: Pool[Block] = Pool(self.capacity // (4 if in_place else 8))
        self.vacated = 0  # How many times a buffer has given its memory back.
        self.dropped: deque[_Owner] = deque()
        self.place = place
        self._context: api.Context | None = context
        self._in_place = in_place
        self._defer = defer
        self._on_dropped = on_dropped
        self._owners: dict[Block, _Owner] = {}
        self._reservations: OrderedDict[Storage, tuple[int, Node]] = OrderedDict()
        self._reserved = 0
        self._exempt: weakref.WeakSet[Storage] = weakref.WeakSet()
        self._serials = itertools.count()
        self._taken = 0  # From the driver, and not pooled.
        # Free, but foreign code still refers to them, so they can be neither reused nor released.
        self._escaped: deque[tuple[Block, ImageSpec | None]] = deque()

    def block_of(self, storage: Storage) -> Block:
        """The storage's memory on this device, taken now if this is its first use."""
        block = storage.blocks.get(self)
        if block is None:
            if self.dropped:
                self.collect()
            if self._reservations and self._is_reserved_for_others(storage):
                raise MemoryError
            block = self.take(storage.nbytes, storage.image)
            self.assign(storage, block)
            if self._reservations:
                self.cancel_reservation(storage)
        return block

    def block_to_write(self, storage: Storage) -> Block:
        """`block_of`, for a command that changes the buffer and not the image beside it."""
        block = self.block_of(storage)
        block.image_is_current = False
        return block

    def assign(self, storage: Storage, block: Block) -> None:
        storage.blocks[self] = block
        owner = self._owners[block] = _Owner(storage, self._note_dropped)
        owner.block, owner.nbytes, owner.image = block, storage.nbytes, storage.image
        self.used += storage.nbytes

    def evict(self, storage: Storage) -> None:
        """Take back the memory of a storage that no pending node uses here."""
        self._vacate(self._owners[storage.blocks.pop(self)])

    def _note_dropped(self, owner: _Owner) -> None:
        """Any thread, from the collector. No handle or pending node has the storage now."""
        self.dropped.append(owner)
        self._on_dropped()

    def collect(self) -> None:
        while self.dropped:
            self._vacate(self.dropped.popleft())

    def _vacate(self, owner: _Owner) -> None:
        del self._owners[owner.block]
        self.used -= owner.nbytes
        self.vacated += 1
        self.give(owner.block, owner.image)

    def reserve(self, storage: Storage, node: Node) -> None:
        """The held `node` will be the storage's first use here."""
        if storage not in self._reservations:
            self._reservations[storage] = next(self._serials), node
            self._reserved += size_class(storage.nbytes)

    def cancel_reservation(self, storage: Storage, node: Node | None = None) -> None:
        """Drop the storage's reservation, if `node` made it, or in any case."""
        reservation = self._reservations.get(storage)
        if reservation is not None and node in (None, reservation[1]):
            del self._reservations[storage]
            self._reserved -= size_class(storage.nbytes)

    def exempt(self, storages: Iterable[Storage]) -> None:
        """Let these take memory that others have reserved."""
        self._exempt.update(storages)

    def rank(self, node: Node) -> int:
        """Its place in the order of reservations. One that needs no new buffer comes first."""
        found = (self._reservations.get(use[0]) for use in node.command.uses)
        return min((reservation[0] for reservation in found if reservation), default=-1)

    def _is_reserved_for_others(self, storage: Storage) -> bool:
        room = self.capacity - self._taken - storage.nbytes
        if self._reserved <= room or storage in self._exempt:
            return False
        if storage not in self._reservations:  # Its Op is the newest, so all others come first.
            return True
        for earlier in self._reservations:
            if earlier is storage or room < 0:
                break
            room -= size_class(earlier.nbytes)
        return room < 0

    def take(self, nbytes: int, image: ImageSpec | None = None) -> Block:
        size = size_class(nbytes)
        if size > self.max_allocation:
            size = self.max_allocation
        if self._escaped:
            self._recheck_escaped(2)
        block = self.pool.take(size if image is None else (size, image))
        if block is None:
            # Drivers allocate lazily or overcommit, so they report a shortage too late.
            if nbytes > size or self._taken + self.pool.nbytes + size > self.capacity:
                raise MemoryError
            assert self._context is not None
            block = blocks.allocate(self._context, size, self._in_place)
        block.image_is_current = False
        self._taken += size
        return block

    def give(self, block: Block, image: ImageSpec | None = None) -> None:
        if block.adopted:
            self._release([block], RELEASE_PATIENCE)
        elif block.has_escaped():
            self._escaped.append((block, image))
        else:
            self._taken -= block.size
            size = block.size
            key, cost = (size, size) if image is None else ((size, image), 2 * size)
            if surplus := self.pool.give(key, block, cost):
                self._release(surplus, RELEASE_PATIENCE)

    def reclaim(self, needed: Collection[Storage] | None = None) -> bool:
        """Give the pool back to the driver, or failing that, the spare replicas.

        Given the storages that are `needed` here, which take time to find, it also takes the
        replicas of buffers that are in use elsewhere.
        """
        vacated = self.vacated
        self._recheck_escaped(len(self._escaped))
        if needed is not None or not self.pool.nbytes:
            for block, owner in list(self._owners.items()):
                storage = owner()
                # A released buffer's map no longer shows the work that is pending on it.
                if storage is None or block.adopted or storage.released:
                    continue
                busy = any(storage.unfinished()) if needed is None else storage in needed
                if not busy and storage.drop_spare(self.place):
                    self.evict(storage)
        if idle := self.pool.clear():
            self._release(idle, 0.0)
        return bool(idle) or self.vacated != vacated

    def close(self) -> list[Block]:
        """Take every block away."""
        found = [*self.pool.clear(), *self._owners, *(block for block, _ in self._escaped)]
        for owner in self._owners.values():
            if (storage := owner()) is not None:
                del storage.blocks[self]
        for kept in (self._owners, self._escaped, self.dropped, self._reservations):
            kept.clear()
        self.used = 0
        self._context = None
        return found

    def _recheck_escaped(self, count: int) -> None:
        for _ in range(min(count, len(self._escaped))):
            self.give(*self._escaped.popleft())

    def _release(self, surplus: list[Block], patience: float) -> None:
        for block in surplus:
            self._defer(block.release, patience)
