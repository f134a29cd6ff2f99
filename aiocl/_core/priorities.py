"""Which held node goes first.

1. A node has the priority of the scope that it was enqueued in.
2. Whatever a held node waits for has at least that node's priority.
3. A node that fails or is withdrawn loses its own priority, and so hurries nothing any more.
4. A line gives out the highest priority first, and equals in the order of their arrival.
5. Many nodes may come and go behind one long chain, and must not each pay for all of it. So after
   some changes a node's priority only rises, and only to powers of two.

Priorities choose only among nodes that may start, so they never change a result.
"""

from __future__ import annotations

from collections import deque
from heapq import heapify, heappop, heappush
from typing import Final

from aiocl._core.node import FAILED, HELD, Node

# Beyond any that a user may give.
LOWEST: Final = -(1 << 64)
HIGHEST: Final = 1 << 64
_MOST_CHANGES = 16


class NodeLine:
    """Nodes that wait for their turn. `entries` is empty only if there are none."""

    __slots__ = ("_arrivals", "_sweep_at", "entries")

    def __init__(self) -> None:
        # A heap, with some entries of nodes that have left or moved.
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


def enter(node: Node) -> None:
    """Rule 2, for a node that has just been added."""
    _pass_on(_waited_for(node), LOWEST, node.priority)


def give_up(node: Node) -> None:
    """Rule 3, for a held node that has just failed."""
    demands, before = _demands_on(node), node.priority
    demands.own = LOWEST
    node.priority = max(demands.counts, default=LOWEST)
    _pass_on(node.after, LOWEST, node.priority)
    _pass_on(node.sources + node.after, before, LOWEST)


def _waited_for(node: Node) -> list[Node]:
    """A failed node needs no data, but retires only after the earlier users."""
    return node.sources + node.after if node.state == HELD else node.after


def _demands_on(node: Node) -> Demands:
    demands = node.demands
    if demands is None:
        demands = node.demands = Demands(node.priority)
    return demands


def _pass_on(prerequisites: list[Node], old: int, new: int) -> None:
    """The priority of a node that waits for these has changed."""
    changes = deque([(prerequisites, old, new)])
    while changes:
        prerequisites, old, new = changes.popleft()
        for node in prerequisites:
            if node.state in (HELD, FAILED):
                before = node.priority
                node.priority = _demands_on(node).replace(old, new, before)
                if node.priority != before:
                    changes.append((_waited_for(node), before, node.priority))
                    if node.line is not None and node.state == HELD:
                        node.line.join(node)


class Demands:
    """How many of the nodes that wait for one node have each priority. `LOWEST` is no demand."""

    __slots__ = ("_changes", "counts", "own")

    def __init__(self, own: int) -> None:
        self.own = own
        self.counts: dict[int, int] = {}
        self._changes = 0

    def replace(self, old: int, new: int, priority: int) -> int:
        """Returns what the node's `priority` becomes."""
        counts = self.counts
        if new != LOWEST:
            counts[new] = counts.get(new, 0) + 1
        if (count := counts.pop(old, 0)) > 1:
            counts[old] = count - 1
        if new > priority:
            self._changes += 1
            return new if self._changes <= _MOST_CHANGES else _rounded_up(new)
        if old == priority > self.own and old not in counts and self._changes < _MOST_CHANGES:
            self._changes += 1
            return max([self.own, *counts])
        return priority


def _rounded_up(priority: int) -> int:
    """To zero, or a power of two with either sign."""
    if priority < 0:
        return -(1 << ((-priority).bit_length() - 1))
    return priority and 1 << (priority - 1).bit_length()
