"""Hazards on host arrays, by address, so that any two views of one memory are chained.

1. A node that reads an array needs the data of the nodes that write an element of it.
2. A node that writes an array comes after those too, and after every reader within its bounds.
3. A failed write spoils its array until the failure is seen, or the array is overwritten
   or freed.

Most programs only upload. Looking up addresses is put off until something is written.
"""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiocl._core.failures import Failure
from aiocl._core.footprints import Footprint, FootprintMap, footprint_of
from aiocl._core.intervals import Intervals
from aiocl._core.node import FAILED, Join, Node
from aiocl._core.readers import order_write


class Loan:
    """One node's use of one array."""

    __slots__ = ("footprint", "node", "owner", "parts", "sightings")

    def __init__(self, node: Node) -> None:
        self.node = node
        self.footprint: Footprint | None = None
        self.owner: weakref.ref[Any] | None = None  # Set for writes.
        self.parts: dict[Footprint, None] = {}  # What no later write has overwritten.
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


class Loans:
    def __init__(self, join: Join) -> None:
        self.writes = 0  # Pending, or spoils. With none, reading any array needs no care.
        self._join = join
        self._readers: Intervals[Node] = Intervals()
        self._writers: FootprintMap[Loan] = FootprintMap()
        self._unplaced: dict[Loan, NDArray[Any]] = {}
        self._spoils: list[Loan] = []
        self._sweep_at = 0

    def read(self, node: Node, array: NDArray[Any], after: list[Node], sources: list[Node]) -> Loan:
        loan = Loan(node)
        if not self.writes:
            self._unplaced[loan] = array
            return loan
        for writer in self._writers_of(self._place_reader(loan, array)):
            (sources if writer.matters() else after).append(writer.node)
        return loan

    def write(self, node: Node, array: NDArray[Any], after: list[Node]) -> Loan:
        for reader, lent in self._unplaced.items():
            self._place_reader(reader, lent)
        self._unplaced.clear()
        loan = Loan(node)
        loan.footprint = new = footprint_of(array)
        while isinstance(array.base, np.ndarray):
            array = array.base
        loan.owner = weakref.ref(array)
        self.writes += 1
        order_write(self._readers, new.lo, new.hi, after, self._join, new.dense)
        for old in self._writers.touching(new):
            writer = self._writers.values[old]
            after.append(writer.node)
            # A strided write leaves what others wrote between its elements.
            if new.dense or new.layout == old.layout:
                self._writers.remove(old)
                del writer.parts[old]
                for lo, hi in ((old.lo, new.lo), (new.hi, old.hi)):
                    if lo < hi:
                        self._list(writer, old.clipped(lo, hi))
        self._list(loan, new)
        return loan

    def writers(self, array: NDArray[Any]) -> list[Node]:
        """The nodes that will write `array`, or have spoiled it."""
        if not self.writes or not array.size:
            return []
        return [loan.node for loan in self._writers_of(footprint_of(array)) if loan.matters()]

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
                if loan.matters() and loan.parts:
                    self._spoils.append(loan)
                else:
                    self._erase(loan)
            self._sweep_at = len(self._spoils)

    def _erase(self, loan: Loan) -> None:
        assert loan.footprint is not None
        if loan.owner is None:
            self._readers.discard(loan.footprint.lo, loan.footprint.hi, loan.node)
            return
        self.writes -= 1
        for part in loan.parts:
            self._writers.remove(part)
        loan.parts.clear()

    def _place_reader(self, loan: Loan, array: NDArray[Any]) -> Footprint:
        loan.footprint = footprint = footprint_of(array)
        self._readers.add(footprint.lo, footprint.hi, loan.node)
        return footprint

    def _list(self, writer: Loan, part: Footprint) -> None:
        writer.parts[part] = None
        self._writers.add(part, writer)

    def _writers_of(self, footprint: Footprint) -> list[Loan]:
        return [self._writers.values[part] for part in self._writers.touching(footprint)]
