"""Work that runs in helper threads, a few nodes at a time."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable

from aiocl._plan.graph import Graph
from aiocl._plan.node import Node

Begin = Callable[[Node], None]  # Starts the threads' work, or fails. `leave` follows either way.


class Limiter:
    def __init__(self, graph: Graph, limit: float = math.inf) -> None:
        self.running = 0
        self._graph = graph
        self._limit = limit
        self._line: deque[tuple[Node, Begin]] = deque()
        self._pauses = 0
        self._lost = False
        self._pumping = False

    def offer(self, node: Node, begin: Begin, *, small: bool = False) -> None:
        """Small work does not queue behind large work."""
        if small and not self._pauses:
            self.enter()
            begin(node)
        else:
            self._line.append((node, begin))
            self._pump()

    def enter(self) -> None:
        self.running += 1

    def leave(self) -> None:
        self.running -= 1
        self._pump()

    def recall(self) -> list[Node]:
        """Give up the nodes that are in line."""
        nodes = [node for node, _ in self._line]
        self._line.clear()
        return nodes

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
        while self._line and (self._lost or (self.running < self._limit and not self._pauses)):
            node, begin = self._line.popleft()
            if self._graph.may_start(node):
                self.enter()
                begin(node)
        self._pumping = False
