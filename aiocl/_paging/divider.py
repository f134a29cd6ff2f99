"""Running a write, fill, copy or migration that is too large, or a batch, in parts."""

from __future__ import annotations

from collections import deque

from aiocl._commands.transfers import unfinished_before
from aiocl._core.graph import Graph
from aiocl._core.node import SUBMITTED, Node
from aiocl._errors import WithdrawnError
from aiocl._paging import spill
from aiocl._paging.line import Line
from aiocl._paging.register import Register
from aiocl._paging.request import Division, Request

_PARTS_AHEAD = 4


class Divider:
    def __init__(self, graph: Graph, register: Register) -> None:
        self._graph = graph
        self._register = register
        self._divisions: deque[Division] = deque()  # Those that have news.

    def divide(self, line: Line, request: Request, budget: int) -> bool:
        """Returns False if the command has no parts."""
        node = request.node
        nbytes = min(budget // 4, line.room.memory.max_allocation, spill.LARGEST)
        # A fill's pattern has up to 128 bytes.
        parts = None if request.whole else node.command.parts(max(nbytes & -128, 128))
        if parts is None:
            return False
        if unfinished := unfinished_before(node):  # The parts will have no edges of their own.
            line.step_out(request)
            self._graph.wait_for(node, unfinished)
            return True
        line.step_out(request)
        for holding, lo, hi, _ in request.needs + request.origins:
            holding.stop_expecting(node, lo, hi)
        self._graph.submitted(node)
        self._divisions.append(Division(request, parts))
        return True

    def note_end(self, whole: Division, part: Node) -> None:
        whole.note_end(part)
        self._divisions.append(whole)

    def advance(self) -> None:
        while self._divisions:
            self._go_on(self._divisions.popleft())

    def _go_on(self, whole: Division) -> None:
        node = whole.request.node
        ahead = 1 if node.command.is_series else _PARTS_AHEAD
        while len(whole.running) < ahead and not (whole.failure or self._register.stopped):
            if (command := next(whole.parts, None)) is None:
                break
            part = Request(Node(command, internal=True), whole.request.serial)
            part.whole, part.node.priority = whole, node.priority
            whole.running[part.node] = None
            self._register.enter(part)
            self._graph.add(part.node, [], [])
        for part_node in list(whole.running) if whole.failure else ():
            self._graph.withdraw(part_node)
        if whole.running or node.state != SUBMITTED:
            return
        if whole.failure is not None and whole.is_own:
            whole.failure.see()
            self._graph.fail_with(node, whole.failure.error)
        elif whole.failure is not None:
            self._graph.fail(node, whole.failure)
        elif next(whole.parts, None) is not None:
            message = f"{node.describe()} was withdrawn, because the runtime was closed."
            self._graph.fail_with(node, WithdrawnError(message))
        else:
            self._graph.retire((node,))
