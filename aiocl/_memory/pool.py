"""Keeping idle memory for reuse, but not for long."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable
from time import perf_counter
from typing import Generic, TypeVar

T = TypeVar("T")

# The rounds for which memory may lie idle. Pinning it again takes far longer than any allocation.
PATIENCE, PINNED_PATIENCE = 2, 15

_ROUND = 1.0  # Seconds.


class Sweeper:
    """Has the pools give back what is idle. The progress thread calls `sweep` when `due`."""

    def __init__(self) -> None:
        self.round = 0
        self.due = math.inf
        self.pools: list[Callable[[], bool]] = []  # Each returns whether it has more to give.

    def wake(self) -> None:
        self.due = min(self.due, perf_counter() + _ROUND)

    def sweep(self) -> None:
        self.round, self.due = self.round + 1, math.inf
        for sweep in self.pools:
            if sweep():
                self.wake()


class Pool(Generic[T]):
    """Idle memory by size class. Past the cap, whatever has been idle longest goes."""

    _MAX_COUNT = 4096

    def __init__(
        self, cap: int, sweeper: Sweeper, free: Callable[[list[T]], None], patience: int = PATIENCE
    ) -> None:
        """`free` gets what has lain idle for too long."""
        self.cap = cap
        self.nbytes = 0
        self._sweeper = sweeper
        self._free = free
        self._patience = patience
        self._by_key: dict[Hashable, dict[T, None]] = {}
        self._by_age: OrderedDict[T, tuple[Hashable, int, int]] = OrderedDict()
        sweeper.pools.append(self._sweep)

    def take(self, key: Hashable) -> T | None:
        shelf = self._by_key.get(key)
        if shelf is None:
            return None
        item, _ = shelf.popitem()  # The newest is the likeliest to be in a cache.
        if not shelf:
            del self._by_key[key]
        self.nbytes -= self._by_age.pop(item)[1]
        return item

    def give(self, key: Hashable, item: T, size: int) -> list[T]:
        """Keep `item`, and return what no longer fits."""
        if size > self.cap:
            return [item]
        self._by_key.setdefault(key, {})[item] = None
        self._by_age[item] = key, size, self._sweeper.round
        if self._sweeper.due == math.inf:
            self._sweeper.wake()
        self.nbytes += size
        return self.trim(self.cap)

    def trim(self, nbytes: int) -> list[T]:
        """Keep no more than `nbytes`, and return the rest."""
        surplus = []
        while (self.nbytes > nbytes and self._by_age) or len(self._by_age) > self._MAX_COUNT:
            oldest, (key, size, _) = self._by_age.popitem(last=False)
            del self._by_key[key][oldest]
            if not self._by_key[key]:
                del self._by_key[key]
            self.nbytes -= size
            surplus.append(oldest)
        return surplus

    def clear(self) -> list[T]:
        items = list(self._by_age)
        self._by_key.clear()
        self._by_age.clear()
        self.nbytes = 0
        return items

    def _sweep(self) -> bool:
        oldest_kept = self._sweeper.round - self._patience
        kept = sum(size for _, size, given in self._by_age.values() if given >= oldest_kept)
        self._free(self.trim(kept))
        return bool(self._by_age)
