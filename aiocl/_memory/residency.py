"""One device's memory: its limit, its pool, and which block a command gets for a buffer.

While everything fits, a buffer gets one block at its first use and keeps it. That memory is taken
late, when a command is submitted, so that a backlog reuses a few blocks. A held Op *claims* what it
lacks. So the shortage is noticed before a later Op can take an earlier one's room.

The pager has the blocks of *paged* buffers, and *grants* each node those that it needs. Those have
no claims: a buffer with a pending use is paged only by rationing, which drops them all.
"""

from __future__ import annotations

import functools
import weakref
from bisect import bisect_left
from collections import deque
from collections.abc import Callable
from operator import itemgetter
from typing import Any

from aiocl._core.node import GIVEN, Node
from aiocl._core.segments import Place
from aiocl._core.storage import HostSource, OnHost, Storage
from aiocl._core.sweeper import Sweeper
from aiocl._driver import api, blocks
from aiocl._driver.blocks import Block, size_class
from aiocl._driver.images import ImageSpec
from aiocl._memory.pool import Pool

RELEASE_PATIENCE = 0.25  # Seconds that a release may wait for a moment that suits the driver.
# A smaller block over a snapshot is simply dropped: waking a thread would cost a small job a third.
_DROPPED_UP_TO = 2 << 20

# Where a node finds some bytes of a buffer.
Grant = tuple[Storage, int, int, Block | OnHost]

_start = itemgetter(1)


class _Owner(weakref.ref[Storage]):
    """The buffer that has a block, and what must be known of it once it is gone."""

    __slots__ = ("block", "image")

    block: Block
    image: ImageSpec | None


class DeviceMemory:
    def __init__(
        self,
        place: Place,
        context: api.Context,
        hardware: api.Hardware,
        limit: int,
        sweeper: Sweeper,
        in_place: bool,
        back: Callable[[Block], None],
        defer: Callable[[Callable[[], None], float], None],
        on_dropped: Callable[[], None],
    ) -> None:
        """`back` makes the driver find memory for a new block. `defer` runs a release in a helper
        thread. `on_dropped` asks, from any thread, that `collect` be called soon."""
        size: int = hardware.global_mem_size
        self.limit = limit
        self.max_allocation: int = hardware.max_mem_alloc_size
        self.used = 0  # By live buffers.
        self.taken = 0  # Also by copies of views, and by what foreign code has kept.
        release = functools.partial(self._release, patience=RELEASE_PATIENCE)
        self.pool: Pool[Block] = Pool(size // (4 if in_place else 8), sweeper, release)
        self.grants: dict[Node, list[Grant]] = {}
        self.claimed = 0
        self.peak = 0  # The most that has been wanted at once, since the last look,
        self.peaks: dict[object, int] = {}  # and since each watcher's own.
        self.is_rationed = False  # The pager decides who gets memory, so nobody claims any.
        self.generation = 0  # While it stays the same, a live buffer keeps its block.
        self.dropped: deque[_Owner] = deque()
        self.place = place
        self._context: api.Context | None = context
        self._in_place = in_place
        self._back = back
        self._defer = defer
        self._on_dropped = on_dropped
        self._owners: dict[Block, _Owner] = {}
        self._claims: dict[Storage, Node] = {}
        self._slack = 0  # What rounding has added to `taken`.
        # Free, but foreign code still refers to them, so they can be neither reused nor released.
        self._escaped: deque[tuple[Block, ImageSpec | None]] = deque()

    # What commands ask for.

    def block_of(self, storage: Storage, node: Node = GIVEN, lo: int = 0) -> Block:
        """The memory in which `node` uses the bytes from `lo` on. The block starts at its `lo`."""
        block = storage.blocks.get(self)
        if block is not None:
            return block
        if storage.paged:
            for granted, start, end, where in self.grants[node]:
                if granted is storage and start <= lo < end and isinstance(where, Block):
                    return where
            raise AssertionError(f"{node.describe()} uses memory that it was not granted.")
        if self._claims:
            self.cancel_claim(storage)
        if self.dropped:
            block = self._take_over(storage)
        if block is None:
            block = self.take(storage.nbytes, storage.image)
        self.assign(storage, block)
        return block

    def _take_over(self, storage: Storage) -> Block | None:
        """A block that has just been dropped, if it is of the very size. It skips the pool."""
        owner = self.dropped.pop()
        block = owner.block
        if (
            block.nbytes != storage.nbytes
            or owner.image is not storage.image
            or block.lent
            or block.adopted
            or block.borrowed
            or self._owners.get(block) is not owner
        ):
            self._vacate(owner)
            self.collect()
            return None
        self.used -= block.nbytes
        block.image_is_current = False
        return block

    def block_to_write(self, storage: Storage, node: Node, lo: int) -> Block:
        """`block_of`, for a command that changes the buffer and not the image beside it."""
        block = storage.blocks.get(self) or self.block_of(storage, node, lo)
        block.image_is_current = False
        return block

    def sources_of(self, storage: Storage, node: Node, lo: int, hi: int) -> list[Grant]:
        """Where `node` reads this device's replica of `lo:hi`, some of which may be evicted."""
        block = storage.blocks.get(self)
        if block is not None:
            return [(storage, lo, hi, block)]
        grants = self.grants.get(node, [])
        # A node that fetches from a device is granted nothing else there, and these are in order.
        return grants[bisect_left(grants, lo, key=_start) : bisect_left(grants, hi, key=_start)]

    def bytes_sent(self, storage: Storage, node: Node, lo: int, hi: int) -> int:
        """How much of `sources_of` is on the device."""
        sources = self.sources_of(storage, node, lo, hi)
        return sum(end - start for _, start, end, where in sources if isinstance(where, Block))

    def can_share(self, storage: Storage, source: HostSource) -> bool:
        """Whether a snapshot's own memory is the buffer's here, or can become that.

        The two may share it because a write comes after every use of the replicas that it ends.
        """
        if (block := storage.blocks.get(self)) is not None:
            return block.host is source.bytes
        if not (source.may_be_taken and self._in_place) or storage.paged:
            return False
        self.collect()
        return storage in self._claims or self._has_room(storage.nbytes)

    def share(self, storage: Storage, source: HostSource) -> None:
        if self not in storage.blocks:
            data: Any = source.bytes
            block = blocks.over(self._context, data)
            source.may_be_taken = False
            self.cancel_claim(storage)
            self.taken += block.nbytes
            self.trim_pool(self.limit)
            self.assign(storage, block)

    # Whole buffers, while everything fits.

    def claim(self, storage: Storage, node: Node) -> bool:
        """The held `node` will be the storage's first use here. Returns whether all still fits."""
        if storage in self._claims or storage.paged or self.is_rationed:
            return True
        self.collect()
        if not self._has_room(storage.nbytes):
            return False
        self._claims[storage] = node
        self.claimed += storage.nbytes
        return True

    def cancel_claim(self, storage: Storage, node: Node | None = None) -> None:
        """Drop the storage's claim, if `node` made it, or in any case."""
        claimant = self._claims.get(storage)
        if claimant is not None and node in (None, claimant):
            del self._claims[storage]
            self.claimed -= storage.nbytes

    def assign(self, storage: Storage, block: Block) -> None:
        storage.blocks[self] = block
        owner = self._owners[block] = _Owner(storage, self._note_dropped)
        owner.block, owner.image = block, storage.image
        self.used += block.nbytes

    def vacate(self, storage: Storage) -> None:
        """Take back the memory of a storage that no pending node uses."""
        self._vacate(self._owners[storage.blocks.pop(self)])

    def _note_dropped(self, owner: _Owner) -> None:
        """Any thread, from the collector. No handle or pending node has the storage now."""
        self.dropped.append(owner)
        self._on_dropped()

    def collect(self) -> None:
        while self.dropped:
            self._vacate(self.dropped.popleft())

    def _vacate(self, owner: _Owner) -> None:
        if self._owners.pop(owner.block, None) is not None:
            self.used -= owner.block.nbytes
            self.give(owner.block, owner.image)

    # The pager's side.

    def start_rationing(self) -> list[Storage]:
        """Returns the buffers that have blocks."""
        self.is_rationed, self.claimed = True, 0
        self._claims.clear()
        self.collect()
        return [storage for owner in self._owners.values() if (storage := owner()) is not None]

    def give_up(self, storage: Storage) -> Block | None:
        """The buffer is paged now. Adopted memory is not ours to evict, and stays."""
        block = storage.blocks.get(self)
        if block is None or block.adopted:
            return None
        self.generation += 1
        del self._owners[block], storage.blocks[self]
        return block

    def take_back(self, storage: Storage, block: Block) -> None:
        self.used -= block.nbytes
        self.assign(storage, block)

    def take_rows(self, lo: int, hi: int, image: ImageSpec | None) -> Block:
        block = self.take(hi - lo, image)
        block.lo = lo
        self.used += block.nbytes
        return block

    def give_rows(self, block: Block, image: ImageSpec | None) -> None:
        self.used -= block.nbytes
        self.give(block, image)

    # Blocks.

    def _has_room(self, nbytes: int) -> bool:
        if (wanted := self.taken + self.claimed + nbytes) > self.peak:
            self.peak = wanted
        return nbytes <= self.max_allocation and wanted <= self.limit

    def take(self, nbytes: int, image: ImageSpec | None = None) -> Block:
        """Drivers allocate lazily or overcommit, and report a shortage too late. So this counts."""
        if self._escaped:
            self.recheck_escaped(2)
        if self.dropped:
            self.collect()
        if not self._has_room(nbytes):
            raise MemoryError
        # Rounded sizes share pooled blocks. The limit counts exact ones, so rounding is rationed.
        size = size_class(nbytes)
        if size > self.max_allocation or self._slack + size - nbytes > self.limit >> 7:
            size = nbytes
        block = self.pool.take(size if image is None else (size, image))
        if block is None:
            self.trim_pool(self.limit - size)
            block = blocks.allocate(self._context, size, self._in_place)
            try:
                self._back(block)
            except api.Error:
                self._release([block], 0.0)
                raise
        block.lo, block.nbytes, block.image_is_current = 0, nbytes, False
        self.taken += nbytes
        self._slack += size - nbytes
        return block

    def give(self, block: Block, image: ImageSpec | None = None) -> None:
        if block.adopted:
            self._release([block], RELEASE_PATIENCE)
        elif block.lent and block.has_escaped():
            self._escaped.append((block, image))
        else:
            size = block.size
            self.taken -= block.nbytes
            self._slack -= size - block.nbytes
            key, cost = (size, size) if image is None else ((size, image), 2 * size)
            if not block.borrowed:
                if surplus := self.pool.give(key, block, cost):
                    self._release(surplus, RELEASE_PATIENCE)
            elif size > _DROPPED_UP_TO:
                self._release([block], RELEASE_PATIENCE)

    def trim_pool(self, total: int) -> None:
        """Release pooled blocks until they and what is taken come to no more than `total`."""
        if self.pool.nbytes:
            self._release(self.pool.trim(total - self.taken), 0.0)

    def recheck_escaped(self, count: int | None = None) -> None:
        for _ in range(min(count or len(self._escaped), len(self._escaped))):
            self.give(*self._escaped.popleft())

    def close(self) -> list[Block]:
        """Take every block away."""
        found = [*self.pool.clear(), *self._owners, *(block for block, _ in self._escaped)]
        for owner in self._owners.values():
            if (storage := owner()) is not None:
                del storage.blocks[self]
        for kept in (self._owners, self._escaped, self.dropped, self._claims):
            kept.clear()
        self.used = 0
        self._context = None
        self.grants.clear()
        return found

    def _release(self, surplus: list[Block], patience: float) -> None:
        for block in surplus:
            self._defer(block.release, patience)
