"""Work that runs in helper threads, a few nodes at a time."""

from __future__ import annotations

import math
from typing import Any

from aiocl._core.graph import Graph
from aiocl._core.node import Node
from aiocl._core.priorities import NodeLine


class Limiter:
    """It calls `begin(node)` of each command, which must `leave` whether it runs or fails."""

    def __init__(self, graph: Graph, limit: float = math.inf) -> None:
        self.running = 0
        self._graph = graph
        self._limit = limit
        self._line = NodeLine()
        self._pauses = 0
        self._lost = False
        self._pumping = False

    def offer(self, node: Node, *, small: bool = False) -> None:
        """Small work does not queue behind large work."""
        if small and not self._pauses:
            self._begin(node)
        else:
            self._line.join(node)
            self._pump()

    def _begin(self, node: Node) -> None:
        self.enter()
        command: Any = node.command
        command.begin(node)

    def enter(self) -> None:
        self.running += 1

    def leave(self) -> None:
        self.running -= 1
        self._pump()

    def take(self) -> Node | None:
        """The next in line, for whoever has a place already."""
        while (node := self._line.take()) is not None and not self._graph.may_start(node):
            pass
        return node

    def has_a_line(self) -> bool:
        return bool(self._line.entries)

    def is_paused(self) -> bool:
        return bool(self._pauses)

    def recall(self) -> list[Node]:
        """Give up the nodes that are in line."""
        return self._line.take_all()

    def pause(self) -> None:
        self._pauses += 1

    def resume(self) -> None:
        self._pauses -= 1
        self._pump()

    def lose(self) -> None:
        """The device is gone. Let every node through, to find that out."""
        self._lost = True
        self._pump()

    def _pump(self) -> None:
        if self._pumping:
            return
        self._pumping = True
        while self._lost or (self.running < self._limit and not self._pauses):
            if (node := self.take()) is None:
                break
            self._begin(node)
        self._pumping = False
