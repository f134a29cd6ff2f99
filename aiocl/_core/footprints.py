"""Which addresses a host array covers, and finding the arrays that share an element with it."""

from __future__ import annotations

from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from aiocl._core.intervals import Intervals

T = TypeVar("T")

Layout = tuple[int, tuple[int, ...], tuple[int, ...], int]  # Address, shape, strides, item size.

_OVERLAP_EFFORT = 10_000  # Deciding overlap exactly is NP-hard; past this, assume it.


class Footprint:
    """The addresses of an array within `lo:hi`, without a claim on its memory.

    They lie in stripes of `width` bytes, the first at `start` and one in every `period`. A column
    has narrow stripes. With no period, there is only one.
    """

    def __init__(self, layout: Layout, contiguous: bool) -> None:
        address, shape, strides, extent = self.layout = layout
        self.start, self.period, self.width = address, 0, 0
        nbytes = extent
        for length in shape:
            nbytes *= length
        if contiguous:
            extent = nbytes
        else:
            axes = [(stride, n) for stride, n in zip(strides, shape, strict=True) if n > 1]
            self.start += sum((n - 1) * stride for stride, n in axes if stride < 0)
            axes = sorted((abs(stride), n) for stride, n in axes if stride)
            for index, (stride, length) in enumerate(axes):
                repeats = stride > extent and not any(outer % stride for outer, _ in axes[index:])
                if repeats and stride * self.width >= self.period * extent:
                    self.period, self.width = stride, extent
                extent += (length - 1) * stride
        self.lo, self.hi = self.start, self.start + extent
        self.dense = extent == nbytes and not self.period  # Also if reversed or transposed.

    @property
    def __array_interface__(self) -> dict[str, object]:
        address, shape, strides, itemsize = self.layout
        return {
            "version": 3,
            "data": (address, True),
            "shape": shape,
            "strides": strides,
            "typestr": f"|V{itemsize}",
        }

    def clipped(self, lo: int, hi: int) -> Footprint:
        part = Footprint(self.layout, False)
        part.lo, part.hi = lo, hi
        return part

    def touches(self, other: Footprint) -> bool:
        """Whether the two share an element."""
        if self.hi <= other.lo or other.hi <= self.lo:
            return False
        if (self.dense and other.dense) or self.layout == other.layout:
            return True
        try:
            return np.shares_memory(np.asarray(self), np.asarray(other), _OVERLAP_EFFORT)  # type: ignore[arg-type, unused-ignore]
        except np.exceptions.TooHardError:
            return True


def footprint_of(array: NDArray[Any]) -> Footprint:
    address = array.__array_interface__["data"][0]
    return Footprint((address, array.shape, array.strides, array.itemsize), array.flags.forc)


class FootprintMap(Generic[T]):
    """The columns of one array all have about the same bounds. So striped footprints are kept in
    families by their period and their rough bounds, and within one by where their stripes lie.
    """

    def __init__(self) -> None:
        self.values: dict[Footprint, T] = {}
        self._plain: Intervals[Footprint] = Intervals()
        self._periods: Intervals[int] = Intervals()
        self._families: dict[tuple[int, int, int], Intervals[Footprint]] = {}

    def add(self, footprint: Footprint, value: T) -> None:
        self.values[footprint] = value
        if not footprint.period:
            self._plain.add(footprint.lo, footprint.hi, footprint)
            return
        key, phase = _family_of(footprint), footprint.start % footprint.period
        if key not in self._families:
            self._families[key] = Intervals()
            self._periods.add(*key)
        self._families[key].add(phase, phase + footprint.width, footprint)

    def remove(self, footprint: Footprint) -> None:
        del self.values[footprint]
        if not footprint.period:
            self._plain.discard(footprint.lo, footprint.hi, footprint)
            return
        key, phase = _family_of(footprint), footprint.start % footprint.period
        self._families[key].discard(phase, phase + footprint.width, footprint)
        if not self._families[key].groups:
            del self._families[key]
            self._periods.discard(*key)

    def touching(self, footprint: Footprint) -> list[Footprint]:
        near = self._plain.things_in(footprint.lo, footprint.hi)
        for lo, hi in self._periods.overlapping(footprint.lo, footprint.hi):
            for period in self._periods.groups[lo, hi]:
                in_step = footprint.period and not footprint.period % period
                width = footprint.width if in_step else footprint.hi - footprint.lo
                phase, family = footprint.start % period, self._families[lo, hi, period]
                for start in (phase - period, phase, phase + period):  # Stripes may wrap round.
                    near += family.things_in(start, start + width)
        return [other for other in dict.fromkeys(near) if other.touches(footprint)]


def _family_of(footprint: Footprint) -> tuple[int, int, int]:
    lo, hi = footprint.lo, footprint.hi
    grain = 1 << (hi - lo).bit_length()
    return lo - lo % grain, hi + -hi % grain, footprint.period
