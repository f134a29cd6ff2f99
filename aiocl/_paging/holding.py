"""One device's part in one buffer: which rows have device memory, and where the data is.

1. Each byte of the device's replica has one *home*: an extent, which is a block of device memory;
   a spill; or the replica on the host that it was uploaded from. A byte with no home is unwritten
   or out of date.
2. An extent that has been loaded has the current data of all its bytes. So it can be dropped
   unless it is a home, and only the bytes whose home it is are written back.
3. Extents may overlap, as windows with halos do, but none lies within another. A command writes
   bytes only when a single extent has them.
"""

from __future__ import annotations

import weakref
from bisect import bisect_left, bisect_right, insort
from collections import OrderedDict
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any, TypeAlias

from aiocl._core.labels import Labels
from aiocl._core.node import Node
from aiocl._core.segments import Place
from aiocl._core.storage import HostSource, OnHost, Storage
from aiocl._driver.blocks import Block
from aiocl._paging.spill import Spill, SpillStore

_CALM = 16
_lo, _hi = attrgetter("lo"), attrgetter("hi")


class Extent:
    __slots__ = (
        "block",
        "hi",
        "holding",
        "last_used",
        "leaving",
        "lo",
        "loads",
        "pins",
        "unwanted",
        "waiting",
        "writers",
    )

    def __init__(self, holding: Holding, block: Block, last_used: int) -> None:
        self.holding = holding
        self.block = block
        self.lo, self.hi = block.lo, block.lo + block.nbytes
        self.last_used = last_used
        self.pins = 0  # The nodes that were granted it. It can be evicted only when there are none.
        self.writers = 0  # Those of them that write it.
        self.loads = 0  # Uploads that it still lacks,
        self.waiting: list[Any] = []  # and the requests that wait for them.
        self.unwanted = False  # It goes with its last pin: a load has failed, or it is saved.
        self.leaving = 0  # Write-backs that are under way.

    @property
    def nbytes(self) -> int:
        return self.hi - self.lo

    @property
    def is_going(self) -> bool:
        return self.unwanted or self.leaving > 0


Home: TypeAlias = Extent | Spill | HostSource


def on_host(home: Spill | HostSource, lo: int, hi: int) -> OnHost:
    """The bytes `lo:hi` of the buffer in that home."""
    if isinstance(home, Spill):
        return home.bytes[lo - home.lo : hi - home.lo]
    return None if home.bytes is None else home.bytes[lo:hi]


class Holding:
    def __init__(
        self, storage: Storage, place: Place, store: SpillStore, on_dropped: Callable[[Any], None]
    ) -> None:
        """`on_dropped` gets `self.storage`, in any thread, once the buffer is gone."""
        self.storage = weakref.ref(storage, on_dropped)
        self.place = place
        self.nbytes = storage.nbytes
        self.image = storage.image
        self.extents: list[Extent] = []  # In order of both ends, by rule 3.
        self.homes: Labels[Home] = Labels(storage.nbytes)
        self.users = 0  # Pending nodes that use the replica.
        self.latest: Node | None = None  # The last pending one that brings it here or evicts it.
        self.gone = False
        self.calm_uses = 0  # Since it was last loaded, and while memory was not short.
        # The bytes that commands have used, less those that were loaded only for lying beside them.
        self.credit = 0
        self._store = store
        self._spills: Labels[Spill] = Labels(storage.nbytes)
        # The serials of the nodes that are yet to be admitted: all, and those of each range.
        self._upcoming: dict[tuple[int, int], OrderedDict[Node, int]] = {}

    # Extents.

    def overlapping(self, lo: int, hi: int) -> list[Extent]:
        extents = self.extents
        return extents[bisect_right(extents, lo, key=_hi) : bisect_left(extents, hi, key=_lo)]

    def covering(self, lo: int, hi: int) -> Extent | None:
        index = bisect_right(self.extents, lo, key=_lo) - 1
        return self.extents[index] if index >= 0 and self.extents[index].hi >= hi else None

    def add(self, extent: Extent) -> None:
        self.calm_uses = 0
        insort(self.extents, extent, key=_lo)

    def remove(self, extent: Extent) -> None:
        del self.extents[bisect_left(self.extents, extent.lo, key=_lo)]

    def is_resident(self, start: int, end: int) -> bool:
        for lo, hi, home in self.homes.within(start, end):
            for extent in self.overlapping(lo, hi):
                if extent.lo <= lo:
                    lo = extent.hi
            if lo < hi and home is not None:
                return False
        return True

    # Homes.

    def set_home(self, lo: int, hi: int, home: Home | None) -> None:
        former = self.homes.within(lo, hi)
        if len(former) == 1 and former[0][2] is home:
            return
        self.homes.set(lo, hi, home)
        if isinstance(home, Spill):
            home.held += hi - lo
        for start, end, old in former:
            if isinstance(old, Spill):
                self.let_go(old, end - start)

    def let_go(self, spill: Spill, nbytes: int) -> None:
        spill.held -= nbytes
        if not spill.held:
            self._spills.set(spill.lo, spill.hi, None)
            self._store.give(spill)

    def homed_in(self, extent: Extent, lo: int, hi: int) -> list[tuple[int, int]]:
        return [(start, end) for start, end, home in self.homes.within(lo, hi) if home is extent]

    def _other_homes(self, extent: Extent) -> Iterator[tuple[int, int, Home | None]]:
        """For the bytes whose home it is, what the coherence map knows to do as well."""
        storage = self.storage()
        for start, end in self.homed_in(extent, extent.lo, extent.hi):
            # A released buffer's map no longer shows the work that is pending on it.
            if storage is None or storage.released:
                yield start, end, extent
                continue
            for segment in storage.overlapping(start, end):
                # A replica on the host lasts only until the first write.
                source = next((p for p in segment.replicas if isinstance(p, HostSource)), None)
                home: Home | None = extent
                if not self.users and segment.can_do_without(self.place):
                    home = None
                elif source is not None:
                    home = source
                yield max(segment.lo, start), min(segment.hi, end), home

    def is_spare(self, extent: Extent) -> bool:
        return not self.users and all(home is not extent for *_, home in self._other_homes(extent))

    def unsaved(self, extent: Extent) -> list[tuple[int, int]]:
        """Move what needs no copy to another home, and return the ranges that are left."""
        storage = self.storage()
        for lo, hi, home in list(self._other_homes(extent)):
            self.set_home(lo, hi, home)
            if home is None and storage is not None:
                storage.drop_spare(self.place, lo, hi)
        return self.homed_in(extent, extent.lo, extent.hi)

    def hold_spills(
        self, ranges: list[tuple[int, int]], headroom: int
    ) -> list[tuple[int, int, Spill]] | None:
        """Where to write these back, or `None` if the store is full. `let_go` of each afterwards.

        Bytes go back to the spill that they came from, so a replica never takes more than its size.
        """
        gaps = [
            (lo, hi) for each in ranges for lo, hi, old in self._spills.within(*each) if old is None
        ]
        if (new := self._store.take(gaps, headroom)) is None:
            return None
        for spill in new:
            self._spills.set(spill.lo, spill.hi, spill)
        found = [(lo, hi, s) for each in ranges for lo, hi, s in self._spills.within(*each) if s]
        for lo, hi, spill in found:
            spill.held += hi - lo
        return found

    def can_be_handed_back(self) -> bool:
        """Whether it is idle, and has one block for all of the buffer or no block at all."""
        if self.users or not self.extents:
            return not self.users
        extent = self.extents[0]
        if extent.nbytes < self.nbytes or extent.pins:
            return False
        # Handing back forgets which data is unchanged since it came back, and needs no write-back.
        self.calm_uses += 1
        homes = self.homes.pieces()
        return self.calm_uses > _CALM or not any(isinstance(home, Spill) for *_, home in homes)

    # The held Ops.

    def expect(self, node: Node, serial: int, lo: int, hi: int) -> None:
        for span in {(lo, hi), (0, self.nbytes)}:
            if span not in self._upcoming:
                self._upcoming[span] = OrderedDict()
            self._upcoming[span][node] = serial

    def stop_expecting(self, node: Node, lo: int, hi: int) -> None:
        for span in {(lo, hi), (0, self.nbytes)}:
            nodes = self._upcoming.get(span)
            if nodes is not None and nodes.pop(node, None) is not None and not nodes:
                del self._upcoming[span]

    def next_use(self, extent: Extent) -> int | None:
        """For an extent of some rows, only a use of just those rows counts."""
        nodes = self._upcoming.get((extent.lo, extent.hi))
        return None if nodes is None else next(iter(nodes.values()))
