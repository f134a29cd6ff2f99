"""Which ranges of device memory a request is to get."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations

from aiocl._core.node import WRITE
from aiocl._paging.holding import Extent, Holding
from aiocl._paging.request import Request


@dataclass(slots=True)
class Plot:
    """The range of one extent, which may not exist yet."""

    holding: Holding
    lo: int
    hi: int
    extent: Extent | None
    uses: list[tuple[int, int, int]]

    def obstacles(self) -> list[Extent]:
        """The extents that must be evicted first, to keep the rules of a holding."""
        holding, lo, hi, found = self.holding, self.lo, self.hi, []
        for other in holding.overlapping(lo, hi):
            if other is self.extent:
                continue
            if any(mode & WRITE and a < other.hi and other.lo < b for a, b, mode in self.uses) or (
                self.extent is None
                and (
                    (other.lo <= lo and hi <= other.hi)
                    or (lo <= other.lo and other.hi <= hi)
                    or other.writers
                    or holding.homed_in(other, lo, hi)
                )
            ):
                found.append(other)
        return found


class Layout:
    __slots__ = ("copies", "fresh", "largest", "nbytes", "plots")

    def __init__(self, request: Request, goes_whole: Callable[[Holding], bool] | None) -> None:
        """With `goes_whole`, a use may be served by more rows than it names."""
        self.plots = plots = _used_ranges(request)
        for plot in plots:
            extent = plot.holding.covering(plot.lo, plot.hi)
            if goes_whole is not None and extent is not None:
                plot.lo, plot.hi = extent.lo, extent.hi
            elif goes_whole is not None and goes_whole(plot.holding):
                plot.lo, plot.hi = 0, plot.holding.nbytes
            if extent is not None and extent.nbytes == plot.hi - plot.lo:
                plot.extent = extent
        if len(plots) > 1:
            self.plots = plots = _without_twins(plots)
        self.copies = self.nbytes = self.fresh = self.largest = 0
        for plot in plots:
            size = plot.hi - plot.lo
            self.nbytes += size
            self.fresh += 0 if plot.extent else size
            self.largest = max(self.largest, size)
            storage, block = plot.holding.storage(), range(plot.lo, plot.hi)
            assert storage is not None
            for lo, hi, _ in plot.uses:
                self.copies += request.work.copy_size(storage, lo, hi, block, request.refusals > 0)
        self.nbytes += self.copies
        self.fresh += self.copies

    def obstacles(self) -> list[Extent]:
        return list({extent: None for plot in self.plots for extent in plot.obstacles()})

    def has_an_extent_going(self) -> bool:
        return any(plot.extent and plot.extent.is_going for plot in self.plots)

    def has_overlaps(self) -> bool:
        return any(
            a.holding is b.holding and a.lo < b.hi and b.lo < a.hi
            for a, b in combinations(self.plots, 2)
        )


def _used_ranges(request: Request) -> list[Plot]:
    """Uses that overlap share a plot."""
    plots: list[Plot] = []
    for holding, lo, hi, mode in sorted(request.needs, key=lambda need: (id(need[0]), need[1])):
        if plots and (last := plots[-1]).holding is holding and lo < last.hi:
            last.hi = max(last.hi, hi)
            last.uses.append((lo, hi, mode))
        else:
            plots.append(Plot(holding, lo, hi, None, [(lo, hi, mode)]))
    return plots


def _without_twins(plots: list[Plot]) -> list[Plot]:
    unique: dict[tuple[Holding, int, int], Plot] = {}
    for plot in plots:
        if (twin := unique.setdefault((plot.holding, plot.lo, plot.hi), plot)) is not plot:
            twin.uses += plot.uses
    return list(unique.values())
