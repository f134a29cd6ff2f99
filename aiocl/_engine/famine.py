"""What happens when a device runs out of memory.

A node that finds no room *starves*: it stays held while other work goes on. The starved
stand in call order, and the first is tried again after the pool and the spare replicas have been
given up, and whenever a buffer is freed. It fails when nothing that runs could free more.
"""

from __future__ import annotations

from time import perf_counter
from typing import TYPE_CHECKING

from aiocl._plan.ranges import FAILED

if TYPE_CHECKING:
    from aiocl._engine.node import Node
    from aiocl._engine.unit import Unit

# Under constant load something always runs. Then the first in line waits for the work that
# was running when it became first, and at least this long.
_PATIENCE = 1.0
# A failed try can leave blocks in the pool, so reclaiming could otherwise go on for ever.
_RECLAIMS = 16


class Famine:
    def __init__(self, unit: Unit) -> None:
        self._unit = unit
        self._line: dict[Node, int] = {}  # With the driver's code.
        self._in_order = True
        self._first: Node | None = None
        self._trying = self._worth_a_try = self._searched = self._last_chance = False
        self._reclaims = self._vacated = 0
        self._deadline = 0.0
        self._awaited: list[Node] = []

    def starve(self, node: Node, code: int) -> None:
        self._line[node] = code
        self._in_order = False
        if node is self._first:
            self._trying = False
        self._unit.engine.chores[self] = None
        self._unit.engine.completion.wake()

    def tend(self) -> bool:
        """Returns whether there is more to do."""
        while self._line:
            if not self._in_order and not self._trying:
                self._line = {
                    n: self._line[n] for n in sorted(self._line, key=self._unit.memory.rank)
                }
                self._in_order = True
            node = next(iter(self._line))
            if node.state >= FAILED or node.event is not None:
                del self._line[node]
                self._trying &= node is not self._first
                continue
            if node is not self._first:
                self._promote(node)
            if self._trying or self._unit.site.has_chores or not self._step(node):
                return True
        self._first = None
        self._awaited = []
        return False

    def _promote(self, node: Node) -> None:
        units = self._unit.engine.units
        self._first, self._reclaims = node, 0
        self._trying = self._searched = self._last_chance = False
        self._deadline = perf_counter() + _PATIENCE
        self._awaited = [n for unit in units for lane in unit.lanes for n in lane.inflight]
        self._worth_a_try = True  # Room may have been made while it stood in line.

    def _step(self, node: Node) -> bool:
        """Do the next thing for the first in line. Returns False to wait."""
        unit = self._unit
        memory = unit.memory
        patient = perf_counter() < self._deadline or any(n.state < FAILED for n in self._awaited)
        if self._worth_a_try or (patient and self._vacated != memory.vacated):
            self._worth_a_try = False
        elif self._reclaims < _RECLAIMS and memory.reclaim():
            self._reclaims += 1
            self._worth_a_try = True  # Once the releases are through.
            return False
        elif patient and unit.engine.is_busy():
            return False
        elif not self._searched:
            self._searched = True
            self._worth_a_try = memory.reclaim(thorough=True)
            return not self._worth_a_try
        elif not self._last_chance:
            # The driver's own transient needs are over now, and whoever was promised the
            # room is waiting for something else.
            self._last_chance = True
            for storage, *_ in node.uses:
                memory.forget(storage)
        else:
            unit.fail(node, self._line[node])
            return True
        self._vacated = memory.vacated
        self._trying = True
        if not unit.engine.graph.inherits_failure(node):
            node.dispatch(unit.engine.graph)
        unit.engine.completion.wake()
        return True
