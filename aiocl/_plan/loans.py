"""Hazards on host arrays, by address, so that any two views of one memory are chained.

1. A node that reads an array comes after the nodes that write within its bounds, and
   needs the data of those that share an element with it.
2. A node that writes an array comes after every node within its bounds.
3. A failed write spoils its array until the failure is seen, or the array is overwritten
   or freed.

Most programs only upload. Looking up addresses is put off until something is written.
"""

from __future__ import annotations

import weakref
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from aiocl._plan.failures import Failure
from aiocl._plan.node import FAILED, Node
from aiocl._plan.ranges import RangeMap

_OVERLAP_EFFORT = 10_000  # Deciding overlap exactly is NP-hard; past this, assume it.


class Footprint:
    """The addresses of an array, without a claim on its memory."""

    def __init__(self, array: NDArray[Any]) -> None:
        self.lo = self.hi = address = array.__array_interface__["data"][0]
        self.dense = array.flags.forc
        self.layout = (address, array.shape, array.strides, array.itemsize)
        if self.dense:
            self.hi += array.nbytes
            return
        for length, stride in zip(array.shape, array.strides, strict=True):
            self.lo += min(0, (length - 1) * stride)
            self.hi += max(0, (length - 1) * stride)
        self.hi += array.itemsize
        self.dense = self.hi - self.lo == array.nbytes  # Reversed or transposed, say.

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

    def touches(self, other: Footprint) -> bool:
        """Whether two footprints whose bounds overlap share an element."""
        if self.dense and other.dense:
            return True
        try:
            return np.shares_memory(np.asarray(self), np.asarray(other), _OVERLAP_EFFORT)  # type: ignore[arg-type, unused-ignore]
        except np.exceptions.TooHardError:
            return True


class Loan:
    """One node's use of one array."""

    __slots__ = ("footprint", "node", "owner", "sightings")

    def __init__(self, node: Node) -> None:
        self.node = node
        self.footprint: Footprint | None = None
        self.owner: weakref.ref[Any] | None = None  # Set for writes.
        # Of the node's failure, when the node failed. It may share one that was seen long ago.
        self.sightings = 0

    def spoil(self, failure: Failure) -> None:
        self.sightings = failure.sightings

    def matters(self) -> bool:
        """Whether this write is still to come, or has left a spoil."""
        if self.node.state < FAILED:
            return True
        failure = self.node.failure
        return (
            failure is not None
            and failure.sightings == self.sightings
            and self.owner is not None
            and (self.owner() is not None)
        )


class _Segment:
    __slots__ = ("hi", "last", "lo", "readers", "writers")

    def __init__(self, lo: int, hi: int) -> None:
        self.lo = lo
        self.hi = hi
        self.last: Node | None = None
        # By layout: a strided write leaves what others wrote between its elements.
        self.writers: dict[object, Loan] = {}
        self.readers: dict[Loan, Node] = {}

    def clone(self) -> Self:
        twin = type(self)(self.lo, self.hi)
        twin.last, twin.writers, twin.readers = self.last, self.writers.copy(), self.readers.copy()
        return twin

    def matches(self, other: Self) -> bool:
        return (self.last, self.writers, self.readers) == (other.last, other.writers, other.readers)


class Loans:
    def __init__(self) -> None:
        self._map: RangeMap[_Segment] = RangeMap(_Segment(0, 1 << 64))
        self._unplaced: dict[Loan, NDArray[Any]] = {}
        self.writes = 0  # Pending, or spoils. With none, reading any array needs no care.
        self._spoils: list[Loan] = []
        self._sweep_at = 0

    def read(self, node: Node, array: NDArray[Any], after: list[Node], sources: list[Node]) -> Loan:
        loan = Loan(node)
        if not self.writes:
            self._unplaced[loan] = array
            return loan
        loan.footprint = footprint = Footprint(array)
        for segment in self._map.cut(footprint.lo, footprint.hi):
            if segment.last is not None:
                after.append(segment.last)
            sources += self._writers(segment, footprint)
            segment.readers[loan] = node
        return loan

    def write(self, node: Node, array: NDArray[Any], after: list[Node]) -> Loan:
        self._place_readers()
        loan = Loan(node)
        loan.footprint = footprint = Footprint(array)
        while isinstance(array.base, np.ndarray):
            array = array.base
        loan.owner = weakref.ref(array)
        self.writes += 1
        for segment in self._map.cut(footprint.lo, footprint.hi):
            if segment.last is not None:
                after.append(segment.last)
            after += segment.readers.values()
            segment.last = node
            segment.readers.clear()
            if footprint.dense:
                segment.writers.clear()
            segment.writers[footprint.layout] = loan
        return loan

    def writers(self, array: NDArray[Any]) -> list[Node]:
        """The nodes that will write `array`, or have spoiled it."""
        if not self.writes or not array.size:
            return []
        footprint = Footprint(array)
        segments = self._map.overlapping(footprint.lo, footprint.hi)
        return [node for segment in segments for node in self._writers(segment, footprint)]

    def settle(self, loan: Loan) -> None:
        """End the loan of a retired node."""
        if loan.footprint is None:
            del self._unplaced[loan]
        elif loan.owner is not None and loan.matters():
            self._spoils.append(loan)
        else:
            self._erase(loan)
        if self._spoils:
            self._sweep()

    def _sweep(self) -> None:
        """Erase spoils that have lapsed, seldom enough to cost each loan a constant."""
        self._sweep_at -= 1
        if self._sweep_at <= 0:
            spoils, self._spoils = self._spoils, []
            for loan in spoils:
                if loan.matters() and self._is_listed(loan):
                    self._spoils.append(loan)
                else:
                    self._erase(loan)
            self._sweep_at = len(self._spoils)

    def _is_listed(self, loan: Loan) -> bool:
        footprint = loan.footprint
        assert footprint is not None
        segments = self._map.overlapping(footprint.lo, footprint.hi)
        return any(segment.writers.get(footprint.layout) is loan for segment in segments)

    def _erase(self, loan: Loan) -> None:
        footprint = loan.footprint
        assert footprint is not None
        self.writes -= loan.owner is not None
        for segment in self._map.overlapping(footprint.lo, footprint.hi):
            segment.readers.pop(loan, None)
            if segment.last is loan.node:
                segment.last = None
            if segment.writers.get(footprint.layout) is loan:
                del segment.writers[footprint.layout]
        self._map.coalesce(footprint.lo, footprint.hi)

    def _place_readers(self) -> None:
        for loan, array in self._unplaced.items():
            loan.footprint = footprint = Footprint(array)
            for segment in self._map.cut(footprint.lo, footprint.hi):
                segment.readers[loan] = loan.node
        self._unplaced.clear()

    @staticmethod
    def _writers(segment: _Segment, footprint: Footprint) -> list[Node]:
        return [
            loan.node
            for loan in segment.writers.values()
            if loan.matters() and loan.footprint is not None and loan.footprint.touches(footprint)
        ]
