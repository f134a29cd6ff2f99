"""A launch, or one device's share of it, as a series of bands that are made as they are needed.

To other work it is one command. A band has whole work-groups, and no more rows than the device has
room for. In a *sliced* launch it should also take about `split.seconds`:

1. The first band is the least that fills the device, and none is smaller: it would be no quicker.
2. Each later one is sized by the last that has ended. As its `Pace` falls only so steeply, the
   sizes grow by steps.
3. Only two are made ahead. One runs, and one keeps the device from waiting for the host.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import ClassVar

from aiocl._commands.device_state import DeviceState
from aiocl._commands.entry import Entry
from aiocl._core.composite import Composite
from aiocl._core.node import GIVEN, READ, Node, Use, is_sound
from aiocl._core.pace import Pace
from aiocl._core.storage import Storage
from aiocl._features.placing.band import Band, Split
from aiocl._features.placing.shares import rows_of

_AHEAD = 8  # If it is not sliced, so that some bands are moved while another runs.
_FEWEST_SLICES = 16  # A kernel's first work-items may be far cheaper than the rest.


class Slice(Band):
    """A band with a pace of its own."""

    __slots__ = ("_by_rows", "_entry")

    def __init__(self, split: Split, entry: Entry, first: int, end: int, seconds: float) -> None:
        super().__init__(split, entry, first, end)
        self._by_rows = bool(split.by_rows)
        self._entry, self.pace = entry, Pace(seconds)  # type: ignore[assignment]

    @property
    def entry(self) -> Entry:
        return self._entry

    def way_to_need_less(self) -> str:
        if self._by_rows:
            return super().way_to_need_less()
        return "A slice needs all its arguments. Use kernel.split(...).sliced(), with Rows()"


class Series(Composite):
    __slots__ = ("_bands", "_done", "_entry", "_most", "_rate", "_rows", "_split", "extent")

    kind: ClassVar[str] = "series"
    device: DeviceState

    def __init__(self, split: Split, entry: Entry, rows: range, most: int) -> None:
        """A band has at most `most` of the `rows`."""
        device, uses = entry.device, split.uses(rows.start, rows.stop)
        ahead = _AHEAD if split.seconds is None else 2
        super().__init__(device.graph, split.launch.name, device, uses, iter(()), ahead)
        self.extent = len(rows)
        self._split, self._entry, self._rows, self._most = split, entry, rows, most
        self._bands: deque[tuple[Node, int, Pace]] | None = None  # Those that may be pending.
        self._done = 0
        self._rate: float | None = None  # Seconds for each row.

    @property
    def entry(self) -> Entry:
        return self._entry

    def again(self) -> Series:
        """A series runs once, so a replay needs one for each round."""
        return Series(self._split, self._entry, self._rows, self._most)

    def label_of(self, storage: Storage) -> str:
        return self._split.launch.label_of(storage)

    def start(self, node: Node) -> bool:
        if self._bands is None:
            self._bands = deque()
            self.feed = self._members(node, self._bands)
        return super().start(node)

    def share_done(self) -> float:
        bands = self._bands
        while bands and is_sound(bands[0][0]):
            _, rows, pace = bands.popleft()
            self._done, self._rate = self._done + rows, pace.seconds / rows
        return self._done / self.extent

    def _members(self, op: Node, bands: deque[tuple[Node, int, Pace]]) -> Iterator[Sequence[Node]]:
        split, first, last = _keeping_the_rest(self._split), self._rows.start, GIVEN
        while first < self._rows.stop:
            self.share_done()
            end = first + self._next_size()
            if end >= min(self._rows.stop, rows_of(split)):  # Work-items beyond the rows go along.
                end = self._rows.stop
            if split.seconds is None:
                band = Band(split, self._entry, first, end)
            else:
                seconds = split.seconds if self._rate is None else self._rate * (end - first)
                band = Slice(split, self._entry, first, end, seconds)
            node = self._graph.member_of(op, band)
            self._graph.add(node, [], [GIVEN if split.seconds is None else last])
            bands.append((node, end - first, band.pace))
            first, last = end, node
            yield (node,)

    def _next_size(self) -> int:
        split = self._split
        if split.seconds is None:
            return self._most
        side, work = split.group[split.dim], split.launch.sizes[0]
        across = math.prod(work) // work[split.dim] * side // math.prod(split.group)
        least = side * -(-self.device.groups_to_fill(math.prod(split.group)) // across)
        wanted = min(split.seconds / self._rate, self.extent / _FEWEST_SLICES) if self._rate else 0
        # In multiples of that, so that the device is full until each band ends.
        return min(least * max(round(wanted / least), 1), self._most)


def _keeping_the_rest(split: Split) -> Split:
    """What the whole launch overwrites, a band that has all of it must leave as it is."""
    launch = split.launch

    def kept(use: Use) -> Use:
        return (*use[:3], use[3] | READ)

    whole = launch.with_sizes(launch.entry, launch.sizes)
    whole.views = [(at, kept(use), bounded, origin) for at, use, bounded, origin in launch.views]
    return replace(split, launch=whole, shared=[*map(kept, split.shared)])
