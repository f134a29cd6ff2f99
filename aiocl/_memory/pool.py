"""Keeping idle memory for reuse."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class Pool(Generic[T]):
    """Idle memory by size class. Past the cap, whatever has been idle longest goes."""

    _MAX_COUNT = 4096

    def __init__(self, cap: int) -> None:
        self.cap = cap
        self.nbytes = 0
        self._by_key: dict[Hashable, dict[T, None]] = {}
        self._by_age: OrderedDict[T, tuple[Hashable, int]] = OrderedDict()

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
        self._by_age[item] = key, size
        self.nbytes += size
        return self.trim(self.cap)

    def trim(self, nbytes: int) -> list[T]:
        """Keep no more than `nbytes`, and return the rest."""
        surplus = []
        while (self.nbytes > nbytes and self._by_age) or len(self._by_age) > self._MAX_COUNT:
            oldest, (key, size) = self._by_age.popitem(last=False)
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
