"""One device's extents while memory is short: making room, granting them, and loading them."""

from __future__ import annotations

import functools
import weakref
from collections import deque
from collections.abc import Callable
from enum import Enum
from typing import Any

from aiocl._commands.compute import FirstZeros
from aiocl._commands.device_state import DeviceState
from aiocl._commands.migrations import Upload
from aiocl._commands.transfers import Host, Read
from aiocl._core.node import READ, WRITE, Command, Node
from aiocl._core.storage import OnHost, Storage
from aiocl._driver.blocks import Block
from aiocl._paging.holding import Extent, Holding, on_host
from aiocl._paging.layout import Layout
from aiocl._paging.request import Request
from aiocl._paging.spill import Spill, SpillStore
from aiocl._paging.victims import Victims

# Adds the pager's own node to the graph, with the function to call at its end.
Spawn = Callable[[Command, Callable[[Node], None]], Request]


class Outcome(Enum):
    DONE = "the memory is free"
    WAIT = "running work or a write-back will change things"
    WOULD_SPILL = "it takes a write-back, which was not allowed"
    FULL = "it takes a write-back, for which the store has no room"


DONE, WAIT, WOULD_SPILL, FULL = Outcome


class Room:
    def __init__(
        self,
        device: DeviceState,
        host: Host,
        store: SpillStore,
        spawn: Spawn,
        on_loaded: Callable[[Request, Node], None],
        on_dropped: Callable[[], None],
    ) -> None:
        """`on_loaded` gets each request that waited for an extent, and the last or failed load.
        `on_dropped` asks, from any thread, that `collect` be called soon."""
        self.device = device
        self.memory = device.memory
        self.holdings: dict[weakref.ref[Storage], Holding] = {}
        self.victims = Victims()
        self.pinned = 0  # Bytes.
        self.reserved = 0
        self._leaving = 0
        self._host = host
        self._store = store
        self._spawn = spawn
        self._on_loaded = on_loaded
        self._on_dropped = on_dropped
        self._dropped: deque[weakref.ref[Storage]] = deque()
        self._frees_seen = 0
        self._reloaded: dict[Extent, None] = {}  # The store may have their data too.
        spare = device.hardware.global_mem_size - self.memory.limit
        self._headroom = spare if device.quirks.stages else 0

    # Buffers.

    def take(self, storage: Storage) -> None:
        """The buffer is paged from now on."""
        if (block := self.memory.give_up(storage)) is not None:
            holding = self.holding(storage)
            holding.add(extent := Extent(holding, block, storage.age()))
            holding.set_home(0, storage.nbytes, extent)
            self.victims.put(extent)

    def hand_back(self, storage: Storage) -> None:
        """Once its holding `can_be_handed_back`."""
        if (holding := self.find(storage)) is None:
            return
        if holding.extents:
            extent = holding.extents.pop()
            self.victims.discard(extent)
            self._reloaded.pop(extent, None)
            self.memory.take_back(storage, extent.block)
        else:
            storage.drop_spare(self.device, 0, storage.nbytes)
        self.forget(holding)

    def find(self, storage: Storage) -> Holding | None:
        return self.holdings.get(weakref.ref(storage))

    def holding(self, storage: Storage) -> Holding:
        holding = self.find(storage)
        if holding is None:
            holding = Holding(storage, self.device, self._store, self._note_dropped)
            self.holdings[holding.storage] = holding
        return holding

    def _note_dropped(self, storage: weakref.ref[Storage]) -> None:
        """Any thread, from the collector."""
        self._dropped.append(storage)
        self._on_dropped()

    def collect(self) -> None:
        self.memory.collect()
        while self._dropped:
            self.forget(self.holdings.get(self._dropped.popleft()))

    def forget(self, holding: Holding | None) -> None:
        """No Op will use the buffer again."""
        if holding is not None:
            del self.holdings[holding.storage]
            holding.gone = True
            holding.set_home(0, holding.nbytes, None)
            for extent in holding.extents[::-1]:
                if not extent.pins:
                    self._drop(extent)

    def rank_anew(self, holding: Holding, lo: int, hi: int) -> None:
        extent = holding.covering(lo, hi)
        if extent is not None and not extent.pins:
            self.victims.put(extent)

    def close(self) -> None:
        """Give every block back, whatever is left of the nodes."""
        for holding in list(self.holdings.values()):
            for extent in holding.extents:
                extent.pins = 0
            self.forget(holding)

    # Granting.

    def grant(self, request: Request, layout: Layout) -> list[Extent]:
        """There is room. Returns the extents that are still loading. The driver may refuse."""
        self.reserved += layout.copies
        request.reserved = layout.copies
        loading = []
        for plot in layout.plots:
            holding, extent = plot.holding, plot.extent
            if extent is None:
                image = holding.image if plot.hi - plot.lo == holding.nbytes else None
                extent = Extent(holding, self.memory.take_rows(plot.lo, plot.hi, image), 0)
                holding.add(extent)
            self.lend(request, extent, plot.lo, plot.hi)
            for lo, hi, mode in plot.uses:
                holding.credit = min(holding.credit + hi - lo, holding.nbytes)
                if mode & WRITE:
                    self.let_write(request, extent, lo, hi)
            if plot.extent is None:
                homes = holding.homes.within(plot.lo, plot.hi)
                loaded = sum(hi - lo for lo, hi, home in homes if home is not None)
                holding.credit -= max(loaded - sum(hi - lo for lo, hi, _ in plot.uses), 0)
                self._load(extent, request.node.name)
            if extent.loads:
                loading.append(extent)
        return loading

    def lend(self, request: Request, extent: Extent, lo: int, hi: int) -> None:
        if not extent.pins:
            self.pinned += extent.nbytes
            self.victims.discard(extent)
        extent.pins += 1
        extent.last_used = max(extent.last_used, request.serial)
        request.pins.append(extent)
        self._list(request.node, extent.holding, lo, hi, extent.block)

    def let_write(self, request: Request, extent: Extent, lo: int, hi: int) -> None:
        extent.writers += 1
        request.writes.append((extent, lo, hi))

    def _list(self, node: Node, holding: Holding, lo: int, hi: int, at: Block | OnHost) -> None:
        storage = holding.storage()
        assert storage is not None
        self.memory.grants.setdefault(node, []).append((storage, lo, hi, at))

    def source_for(self, holding: Holding, lo: int, hi: int) -> Extent | None:
        """An extent from which all these bytes can be fetched."""
        extent = holding.covering(lo, hi)
        return (
            None
            if extent is None or extent.loads or extent.unwanted or self.device.lost
            else extent
        )

    def grant_origin(self, request: Request, holding: Holding, start: int, end: int) -> None:
        """Without a `source_for` the bytes, their writers must be over: those set the homes."""
        if (extent := self.source_for(holding, start, end)) is not None:
            self.lend(request, extent, start, end)
            return
        for lo, hi, home in holding.homes.within(start, end):
            if isinstance(home, Extent):
                self.lend(request, home, lo, hi)
            elif home is not None:
                self._list(request.node, holding, lo, hi, on_host(home, lo, hi))

    def unpin(self, extent: Extent) -> None:
        extent.pins -= 1
        if not extent.pins:
            self.pinned -= extent.nbytes
            if extent.unwanted or extent.holding.gone:
                self._drop(extent)
            else:
                self.victims.put(extent)

    def _load(self, extent: Extent, cause: str) -> None:
        holding, device, storage = extent.holding, self.device, extent.holding.storage()
        assert storage is not None
        for lo, hi, home in holding.homes.within(extent.lo, extent.hi):
            if home is None:
                continue
            assert not isinstance(home, Extent)
            use, data = (storage, lo, hi, WRITE), on_host(home, lo, hi)
            command: Command
            if data is None:
                command = FirstZeros(device, use)
            else:
                name = "reload" if isinstance(home, Spill) else "upload"
                command = Upload(name, self._host, device, use, data, cause)
            if isinstance(home, Spill):
                self._reloaded[extent] = None
            extent.loads += 1
            self.lend(self._spawn(command, functools.partial(self._loaded, extent)), extent, lo, hi)

    def _loaded(self, extent: Extent, load: Node) -> None:
        extent.loads -= 1
        extent.unwanted |= load.failure is not None
        if extent.unwanted or not extent.loads:
            waiting, extent.waiting = extent.waiting, []
            for request in waiting:
                self._on_loaded(request, load)

    # Evicting.

    def make_room(self, request: Request, layout: Layout, total: int, ahead: int) -> Outcome:
        """Evict until the layout fits within `total` bytes. Write-backs of up to `ahead` more bytes
        are started for the requests to come, so that they overlap this one's work."""
        kept = [plot.extent for plot in layout.plots if plot.extent and not plot.extent.pins]
        goal, outcome = total - self.reserved - layout.fresh, DONE
        if self.memory.taken - self._leaving > goal - ahead:
            for extent in kept:
                self.victims.discard(extent)
            outcome = self._evict_down_to(goal, ahead, request)
            for extent in kept:
                self.victims.put(extent)
        if self.memory.taken <= goal:
            return DONE
        return WAIT if outcome is DONE or (outcome is FULL and self.pinned) else outcome

    def _evict_down_to(self, goal: int, ahead: int, request: Request) -> Outcome:
        while True:
            excess = self.memory.taken - self._leaving - goal
            victim = self.victims.first()
            if victim is None and excess > 0 and self._frees_seen != self._store.frees:
                self._frees_seen = self._store.frees
                self.victims.reconsider()
                continue
            if victim is None:
                return FULL if excess > 0 else DONE
            if excess <= 0 and victim.nbytes > excess + ahead:
                return DONE
            outcome = self.evict(victim, request)
            if outcome is WOULD_SPILL:
                return outcome
            if outcome is FULL:
                self.victims.set_aside(victim)

    def evict(self, extent: Extent, cause: Request) -> Outcome:
        if extent.pins:
            return WAIT
        holding = extent.holding
        storage = holding.storage()  # Any thread may have dropped the buffer just now.
        if storage is None or not (unsaved := holding.unsaved(extent)):
            self._drop(extent)
            return DONE
        if not (cause.may_spill or self._store.used or not self._store.limit):
            return WOULD_SPILL
        if (targets := holding.hold_spills(unsaved, self._headroom)) is None:
            return FULL
        self._leaving += extent.nbytes
        for lo, hi, spill in targets:
            data: Any = on_host(spill, lo, hi)
            use = storage, lo, hi, READ
            command = Read("write-back", self._host, use, data, data).at(self.device)
            end = functools.partial(self._written_back, extent, lo, hi, spill, cause)
            extent.leaving += 1
            age = extent.last_used
            self.lend(self._spawn(command, end), extent, lo, hi)
            extent.last_used = age
        return WAIT

    def _written_back(
        self, extent: Extent, start: int, end: int, spill: Spill, cause: Request, node: Node
    ) -> None:
        holding = extent.holding
        if node.failure is None:
            self.device.counters.evicted_bytes += end - start
            for lo, hi in holding.homed_in(extent, start, end):
                holding.set_home(lo, hi, spill)
        elif cause.in_line:  # Or it would try the same again, for ever.
            self._host.graph.fail(cause.node, node.failure)
        holding.let_go(spill, end - start)
        extent.leaving -= 1
        if not extent.leaving:
            self._leaving -= extent.nbytes
            # It stays if a read has pinned it meanwhile.
            if extent.pins == 1 and not holding.homed_in(extent, extent.lo, extent.hi):
                extent.unwanted = True

    def free_twins(self, being_read: set[Holding]) -> None:
        """Free the spills whose data is on the device too, unless a copy may be reading them."""
        busy = being_read | {extent.holding for extent in self._reloaded if extent.loads}
        for extent in () if self.device.lost else list(self._reloaded):
            if extent.holding not in busy and not extent.is_going:
                del self._reloaded[extent]
                for lo, hi, home in extent.holding.homes.within(extent.lo, extent.hi):
                    if isinstance(home, Spill):
                        extent.holding.set_home(lo, hi, extent)

    def _drop(self, extent: Extent) -> None:
        holding = extent.holding
        self.victims.discard(extent)
        self._reloaded.pop(extent, None)
        holding.remove(extent)
        self.memory.give_rows(
            extent.block, holding.image if extent.nbytes == holding.nbytes else None
        )
        del extent.block
