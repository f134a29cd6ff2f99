"""What happens when a device runs out of memory.

A node that finds no room joins the allocation queue: it stays held while other work goes on.
The queue is in call order. Its first node is tried again after the pool and the spare replicas
have been given up, and whenever a buffer is freed. It fails when nothing that runs could free more.
"""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter

from aiocl._exec.context import Context
from aiocl._exec.progress import Progress
from aiocl._memory.residency import DeviceMemory
from aiocl._plan.graph import Graph
from aiocl._plan.node import FAILED, Node

# Under constant load something always runs. Then the first in line waits for the work that
# was running when it became first, and at least this long.
_PATIENCE = 1.0
# A failed try can leave blocks in the pool, so reclaiming could otherwise go on for ever.
_RECLAIMS = 16


class AllocationQueue:
    def __init__(
        self,
        device: object,
        memory: DeviceMemory,
        context: Context,
        graph: Graph,
        progress: Progress,
        fail: Callable[[Node, int], None],
    ) -> None:
        self._device = device
        self._memory = memory
        self._context = context
        self._graph = graph
        self._progress = progress
        self._fail = fail
        self._line: dict[Node, int] = {}  # With the driver's code.
        self._in_order = True
        self._first: Node | None = None
        self._trying = self._worth_a_try = self._searched = self._last_chance = False
        self._reclaims = self._vacated = 0
        self._deadline = 0.0
        self._awaited: list[Node] = []

    def join(self, node: Node, code: int) -> None:
        self._line[node] = code
        self._in_order = False
        if node is self._first:
            self._trying = False
        self._progress.chores[self] = None

    def tend(self) -> bool:
        while self._line:
            if not self._in_order and not self._trying:
                self._line = {n: self._line[n] for n in sorted(self._line, key=self._memory.rank)}
                self._in_order = True
            node = next(iter(self._line))
            if node.state >= FAILED or node.event is not None:
                del self._line[node]
                self._trying &= node is not self._first
                continue
            if self._context.awaited_builds and not self._trying:
                self._first = None  # Launches that may free memory are held, so it starts anew.
                return True
            if node is not self._first:
                self._promote(node)
            if self._trying or self._context.has_deferred or not self._step(node):
                return True
        self._first = None
        self._awaited = []
        return False

    def _promote(self, node: Node) -> None:
        self._first, self._reclaims = node, 0
        self._trying = self._searched = self._last_chance = False
        self._deadline = perf_counter() + _PATIENCE
        self._awaited = [n for stream in self._progress.streams for n in stream.inflight]
        self._worth_a_try = True  # Room may have been made while it stood in line.

    def _step(self, node: Node) -> bool:
        """Do the next thing for the first in line. Returns False to wait."""
        memory = self._memory
        patient = perf_counter() < self._deadline or any(n.state < FAILED for n in self._awaited)
        if self._worth_a_try or (patient and self._vacated != memory.vacated):
            self._worth_a_try = False
        elif self._reclaims < _RECLAIMS and memory.reclaim():
            self._reclaims += 1
            self._worth_a_try = True  # Once the releases are through.
            return False
        elif patient and self._progress.is_busy():
            return False
        elif not self._searched:
            self._searched = True
            commands = [pending.command for pending in self._graph.unfinished()]
            needed = {s for command in commands for s in command.storages_on(self._device)}
            self._worth_a_try = memory.reclaim(needed)
            return not self._worth_a_try
        elif not self._last_chance:
            # The driver's own passing needs are over now. Any Op that has reserved this memory is
            # blocked on an external event, so this one may take it.
            self._last_chance = True
            memory.exempt(use[0] for use in node.command.uses)
        else:
            self._fail(node, self._line[node])
            return True
        self._vacated = memory.vacated
        self._trying = True
        self._graph.wait_for(node, ())
        return True
