"""Which extent is evicted next. Each step takes logarithmic time.

Spare replicas go first. Then goes what no held Op uses, the least recently used first; and then
what the held Ops use last.
"""

from __future__ import annotations

import heapq
import itertools

from aiocl._paging.holding import Extent

_Rank = tuple[int, int]
_Entry = tuple[_Rank, int, Extent]


def _rank(extent: Extent) -> _Rank:
    if (serial := extent.holding.next_use(extent)) is not None:
        return 2, -serial
    return 0 if extent.holding.is_spare(extent) else 1, extent.last_used


class Victims:
    """The extents that nothing has pinned."""

    def __init__(self) -> None:
        self._heap: list[_Entry] = []  # With entries that are out of date.
        self._entries: dict[Extent, _Entry] = {}
        self._aside: dict[Extent, None] = {}
        self._serials = itertools.count()

    def put(self, extent: Extent) -> None:
        """Add it, or give it its new place."""
        rank, entry = _rank(extent), self._entries.get(extent)
        if entry is not None and entry[0] == rank:
            return
        self._aside.pop(extent, None)
        self._entries[extent] = entry = rank, next(self._serials), extent
        heapq.heappush(self._heap, entry)
        if len(self._heap) > 2 * len(self._entries) + 64:
            self._heap = sorted(self._entries.values())

    def discard(self, extent: Extent) -> None:
        self._entries.pop(extent, None)
        self._aside.pop(extent, None)

    def first(self) -> Extent | None:
        while self._heap:
            rank, _, extent = entry = self._heap[0]
            if self._entries.get(extent) is not entry:
                heapq.heappop(self._heap)
            elif rank[0] or rank == _rank(extent):
                return extent
            else:  # The replica that made it spare has gone.
                self.put(extent)
        return None

    def set_aside(self, extent: Extent) -> None:
        """The spill store has no room for it."""
        del self._entries[extent]
        self._aside[extent] = None

    def reconsider(self) -> None:
        """Put back those that were set aside."""
        for extent in list(self._aside):
            self.put(extent)
