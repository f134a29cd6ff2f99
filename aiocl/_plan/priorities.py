"""Which held node goes first.

1. A node has the priority of the scope that it was enqueued in.
2. Whatever a held node waits for has at least that node's priority.
3. A line gives out the highest priority first, and equals in the order of their arrival.

Priorities choose only among nodes that may start, so they never change a result.
"""

from __future__ import annotations

from heapq import heapify, heappop, heappush
from typing import Final

from aiocl._plan.node import FAILED, HELD, Node

# Beyond any that a user may give.
LOWEST: Final = -(1 << 64)
HIGHEST: Final = 1 << 64
# Ever more urgent nodes may wait for one long chain, and must not each pay for all of it.
_MOST_RAISES = 16


class NodeLine:
    """Nodes that wait for their turn. `entries` is empty only if there are none."""

    __slots__ = ("_arrivals", "_sweep_at", "entries")

    def __init__(self) -> None:
        # A heap, with some entries of nodes that have left or moved up.
        self.entries: list[tuple[int, int, Node]] = []
        self._arrivals = 0
        self._sweep_at = 64

    def join(self, node: Node, in_front: bool = False) -> None:
        self._arrivals += 1
        node.line = self
        entries = self.entries
        heappush(entries, (-node.priority, -self._arrivals if in_front else self._arrivals, node))
        if len(entries) > self._sweep_at:  # What lies beneath a busy line must not pile up.
            entries[:] = [entry for entry in entries if self._is_current(entry)]
            heapify(entries)
            self._sweep_at = 2 * len(entries) + 64

    def _is_current(self, entry: tuple[int, int, Node]) -> bool:
        node = entry[2]
        return node.line is self and node.state == HELD and node.priority == -entry[0]

    def first(self) -> Node | None:
        entries = self.entries
        while entries:
            if self._is_current(entries[0]):
                return entries[0][2]
            heappop(entries)
        return None

    def take(self) -> Node | None:
        node = self.first()
        if node is not None:
            heappop(self.entries)
            node.line = None
        return node

    def take_all(self) -> list[Node]:
        nodes = []
        while (node := self.take()) is not None:
            nodes.append(node)
        return nodes

    def leave(self, node: Node) -> None:
        if node.line is self:
            node.line = None


def pass_on(node: Node) -> None:
    """Rule 2, for a node that has just been entered."""
    raised = [node]
    while raised:
        node = raised.pop()
        # A failed node needs no data, but retires only after the earlier users.
        for earlier in node.sources + node.after if node.state == HELD else node.after:
            if earlier.priority < node.priority and earlier.state in (HELD, FAILED):
                earlier.raises += 1
                earlier.priority = node.priority if earlier.raises < _MOST_RAISES else HIGHEST
                if earlier.line is not None and earlier.state == HELD:
                    earlier.line.join(earlier)
                raised.append(earlier)
