"""Keeping idle memory for reuse, but not for long."""

from __future__ import annotations

import math
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from aiocl._core.sweeper import Sweeper

T = TypeVar("T")

# The rounds for which memory may lie idle. Pinning it again takes far longer than any allocation.
PATIENCE, PINNED_PATIENCE = 2, 15
_MOST = 4096  # Items.


class Pool(Generic[T]):
    """Idle memory by size class. Past the cap, the class that has been idle longest goes."""

    def __init__(
        self, cap: int, sweeper: Sweeper, free: Callable[[list[T]], None], patience: int = PATIENCE
    ) -> None:
        """`free` gets what has lain idle for too long."""
        self.cap = cap
        self.nbytes = 0
        self._sweeper = sweeper
        self._free = free
        self._patience = patience
        # Items with their sizes and rounds, oldest first. The shelf that was last added to is last.
        self._shelves: OrderedDict[Hashable, deque[tuple[T, int, int]]] = OrderedDict()
        self._count = 0
        sweeper.pools.append(self._sweep)

    def take(self, key: Hashable) -> T | None:
        shelf = self._shelves.get(key)
        if not shelf:
            return None
        item, size, _ = shelf.pop()  # The newest is the likeliest to be in a cache.
        self.nbytes -= size
        self._count -= 1
        return item

    def give(self, key: Hashable, item: T, size: int) -> list[T]:
        """Keep `item`, and return what no longer fits."""
        if size > self.cap:
            return [item]
        shelves, sweeper = self._shelves, self._sweeper
        if key in shelves:
            shelves.move_to_end(key)
        else:
            shelves[key] = deque()
        shelves[key].append((item, size, sweeper.round))
        if sweeper.due == math.inf:
            sweeper.wake()
        self.nbytes += size
        self._count += 1
        return self.trim(self.cap) if self.nbytes > self.cap or self._count > _MOST else []

    def trim(self, nbytes: int) -> list[T]:
        """Keep no more than `nbytes`, and return the rest."""
        surplus: list[T] = []
        while (self.nbytes > nbytes and self._count) or self._count > _MOST:
            if shelf := next(iter(self._shelves.values())):
                surplus.append(self._take_oldest(shelf))
            else:
                self._shelves.popitem(last=False)
        return surplus

    def clear(self) -> list[T]:
        return self.trim(-1)

    def _take_oldest(self, shelf: deque[tuple[T, int, int]]) -> T:
        item, size, _ = shelf.popleft()
        self.nbytes -= size
        self._count -= 1
        return item

    def _sweep(self) -> bool:
        oldest_kept, surplus = self._sweeper.round - self._patience, []
        for key, shelf in list(self._shelves.items()):
            while shelf and shelf[0][2] < oldest_kept:
                surplus.append(self._take_oldest(shelf))
            if not shelf:
                del self._shelves[key]
        self._free(surplus)
        return bool(self._shelves)
