"""A band of a split launch, as a command."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from math import prod

from aiocl._build import offsets
from aiocl._build import preludes as bands
from aiocl._commands.entry import Entry
from aiocl._commands.launch import Launch, Size, View
from aiocl._core.node import Node, Use
from aiocl._core.storage import Storage
from aiocl._core.timeline import Timeline
from aiocl._driver import api


@dataclass(slots=True)
class RowsUsed:
    """An argument of which work-item `i` uses only the rows `i - halo` to `i + halo`."""

    position: int
    storage: Storage
    lo: int
    rows: int
    row_bytes: int
    halo: int
    mode: int

    def use(self, first: int, end: int) -> Use:
        """For the work-items `first:end`. Those beyond the last row may still look at that."""
        first, end = min(max(first - self.halo, 0), self.rows - 1), min(end + self.halo, self.rows)
        lo, row_bytes = self.lo, self.row_bytes
        return self.storage, lo + first * row_bytes, lo + end * row_bytes, self.mode


@dataclass(slots=True)
class Split:
    """A launch that is to be cut along `dim`. `shared` are the uses that every band has whole."""

    launch: Launch
    dim: int
    group: Size
    by_rows: list[RowsUsed]
    shared: list[Use]
    seconds: float | None = None  # What each band should take, if the launch is sliced.

    def uses(self, first: int, end: int) -> list[Use]:
        return self.with_shared([argument.use(first, end) for argument in self.by_rows])

    def with_shared(self, uses: list[Use]) -> list[Use]:
        """Arguments that are the same bytes make one use."""
        modes: dict[tuple[Storage, int, int], int] = {}
        for storage, lo, hi, mode in self.shared + uses:
            modes[storage, lo, hi] = modes.get((storage, lo, hi), 0) | mode
        return [(storage, lo, hi, mode) for (storage, lo, hi), mode in modes.items()]


class Band(Launch):
    """The kernel gets pointers to the first rows of its arguments, which the device may lack."""

    __slots__ = ("_prelude", "_rows", "extent", "whole_items")

    def __init__(self, split: Split, entry: Entry, first: int, end: int) -> None:
        whole, work = split.launch, split.launch.sizes[0]
        carries = whole.build.needs_prelude
        views: list[View] = [(a.position, a.use(first, end), False, a.lo) for a in split.by_rows]
        uses = split.with_shared([view[1] for view in views])
        if whole.views:
            positions = [argument.position for argument in split.by_rows]
            views += [view for view in whole.views if view[0] not in positions]
        sizes = bands.sizes_of(work, split.group, split.dim, first, end, carries)
        if (shift := whole.sizes[2]) is not None and not carries:
            sizes = *sizes[:2], tuple(map(operator.add, sizes[2], shift))
        Launch.__init__(self, whole.name, whole.build, entry, sizes, uses, whole.values, views)
        self._prelude = bands.prelude(split.dim, len(work)) if carries else ""
        self._rows, self.extent = (first, end), end - first
        self.whole_items = prod(work)

    def details(self) -> dict[str, object]:
        return {"band": "{}:{}".format(*self._rows)} | super().details()

    def may_be_drawn(self) -> bool:
        return False

    def _second_build(self) -> Node | None:
        return self.build.variant(self.device, self._prelude)

    def _kernel(self) -> Entry | None:
        return self.entry.for_bands.get(self._prelude) if self._prelude else self.entry

    def submit(self, node: Node, timeline: Timeline) -> api.Event:
        if (entry := self._kernel()) is not None:
            return self._submit_with_views(node, timeline.queue, entry)
        if (build := self._second_build()) is None:
            raise bands.explained(self.name, self.build.error_of(self.device, self._prelude))
        raise self._wait_for(build)

    def _may_have_offsets(self) -> bool:
        entry = self._kernel()
        return (
            entry is None
            or entry.with_offsets is not None
            or not self.build.has_tried(self.device, self._prelude)
        )

    def way_to_need_less(self) -> str:
        if self._may_have_offsets():
            return "Use a smaller local size or halo, and split more of the inputs with Rows()"
        return (
            "A band of this program needs room for all the rows before its own, because its "
            "kernels cannot be given offsets, as with -cl-std=CL2.0 or a required sub-group size. "
            "Build it without those. If the kernel declares local variables, pass "
            "aiocl.LocalMemory instead, or write its parameters right before its body, and call "
            "it from no other kernel"
        )

    def copy_size(self, storage: Storage, lo: int, hi: int, block: range, refused: bool) -> int:
        origins = [at for _, use, _, at in self.views if use[:3] == (storage, lo, hi)]
        if all(origin == lo for origin in origins):
            return super().copy_size(storage, lo, hi, block, refused)
        has_offsets = self._may_have_offsets()
        return sum(
            hi - lo + offsets.lead(lo - origin, has_offsets)
            for origin in set(origins)
            if origin != block.start
            and ((origin - block.start) % offsets.ALIGNMENT or not has_offsets)
        )
