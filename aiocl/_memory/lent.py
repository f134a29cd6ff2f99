"""The arrays of `rt.array(copy=False)`, for as long as a buffer may still read them."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Hashable
from typing import Any

from numpy.typing import NDArray

from aiocl._core.footprints import Footprint, FootprintMap, footprint_of
from aiocl._core.storage import HostSource


class LentArrays:
    """Use it under the lock. A source may die in any thread, and then only leaves a note."""

    def __init__(self) -> None:
        self._sources: FootprintMap[weakref.ref[HostSource]] = FootprintMap()
        self._footprints: dict[weakref.ref[HostSource], Footprint] = {}
        self._dead: deque[weakref.ref[HostSource]] = deque()
        # Each set lasts as long as one of its sources.
        self._of_datasets = weakref.WeakValueDictionary[Hashable, weakref.WeakSet[HostSource]]()
        self._sets = weakref.WeakKeyDictionary[HostSource, object]()

    def add_dataset(self, source: HostSource, identity: Hashable) -> None:
        self._sets[source] = sources = self._of_datasets.setdefault(identity, weakref.WeakSet())
        sources.add(source)

    def of_dataset(self, identity: Hashable) -> list[HostSource]:
        return list(self._of_datasets.get(identity, ()))

    def add(self, source: HostSource, array: NDArray[Any]) -> None:
        self._forget_dead()
        reference = weakref.ref(source, self._dead.append)
        self._footprints[reference] = footprint = footprint_of(array)
        self._sources.add(footprint, reference)

    def within(self, array: NDArray[Any]) -> list[HostSource]:
        """Those that share an element with `array`."""
        self._forget_dead()
        if not self._sources.values:
            return []
        found = (self._sources.values[f]() for f in self._sources.touching(footprint_of(array)))
        return [source for source in found if source is not None]

    def _forget_dead(self) -> None:
        while self._dead:
            self._sources.remove(self._footprints.pop(self._dead.popleft()))
