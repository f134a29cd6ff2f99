"""Every pending node's request, and the memory that it has been granted. It decides nothing."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from itertools import islice
from typing import Any

from aiocl._commands.compute import Evict
from aiocl._core.composite import Composite
from aiocl._core.graph import Graph
from aiocl._core.node import READ, WRITE, Command, Node
from aiocl._core.priorities import HIGHEST
from aiocl._paging.line import MemoryLine
from aiocl._paging.request import NO_WORK, Request

_EVICTIONS_AT_ONCE = 8


class Register:
    def __init__(self, graph: Graph) -> None:
        self.lines: dict[Any, MemoryLine] = {}  # By device. Empty until a buffer is paged.
        self.requests: dict[Node, Request] = {}
        self.running: dict[Request, None] = {}
        self.evictions: OrderedDict[Request, None] = OrderedDict()  # Of `buffer.evict()`.
        self.last_copy = 0  # The serial of the last load or write-back.
        self.stopped = False  # The runtime is closing, and its held work is being withdrawn.
        self._graph = graph

    @property
    def serial(self) -> int:
        return self._graph.serial

    # Entering.

    def enter(self, request: Request) -> None:
        node, command = request.node, request.node.command
        self.requests[node], node.gated = request, True
        wanted = [(request.work.device, request.needs, use) for use in request.work.needs()]
        for device, lo, hi in request.work.origins():
            wanted.append((device, request.origins, (command.uses[0][0], lo, hi, READ)))
        for device, listed, (storage, lo, hi, mode) in wanted:
            if device.memory not in storage.blocks:  # Or it is adopted.
                room = self.lines[device].room
                holding = room.holding(storage)
                listed.append((holding, lo, hi, mode))
                holding.users += 1
                holding.expect(node, request.serial, lo, hi)
                room.rank_anew(holding, lo, hi)
        for storage, _, _, _ in command.uses if isinstance(command, Composite) else ():
            for device, line in self.lines.items():
                if device.memory not in storage.blocks:
                    request.kept.append(line.room.holding(storage))
                    request.kept[-1].users += 1
        for holding, *_ in request.needs:
            holding.latest = node
        if request.needs and not request.is_part:
            self.lines[node.device].expect(request)
        for line in self.lines.values() if isinstance(command, Evict) else ():
            if (evicted := line.room.find(command.uses[0][0])) is not None:
                evicted.latest = node

    def spawn(self, command: Command, on_end: Callable[[Node], None]) -> Request:
        node = self._graph.new_node(command)
        node.internal = node.gated = True
        request = Request(node, node.serial)
        request.admitted, request.on_end, self.last_copy = True, on_end, self.serial
        if self._graph.ranked:  # Whoever comes next in the line waits for this copy.
            request.node.priority = HIGHEST
        self.requests[request.node] = request
        self._graph.add(request.node, [], [])
        return request

    # Running.

    def admit_running(self, request: Request) -> None:
        """It was under way before its buffers were paged, and so is ahead of all that are held."""
        request.serial = 0
        for holding, lo, hi, mode in request.needs + request.origins:
            room = self.lines[holding.place].room
            for extent in holding.extents:
                room.lend(request, extent, lo, hi)
                if mode & WRITE:
                    room.let_write(request, extent, lo, hi)
        self._mark_admitted(request)

    def grant_origins(self, request: Request) -> None:
        for holding, lo, hi, _ in request.origins:
            self.lines[holding.place].room.grant_origin(request, holding, lo, hi)
        self._mark_admitted(request)

    def _mark_admitted(self, request: Request) -> None:
        request.admitted = True
        self.running[request] = None
        for holding, lo, hi, _ in request.needs + request.origins:
            holding.stop_expecting(request.node, lo, hi)
        if request.node.device is not None:
            line = self.lines[request.node.device]
            line.leave(request)
            if request.needs:
                line.admitted[request] = None

    def next_evictions(self) -> list[Request]:
        return list(islice(self.evictions, _EVICTIONS_AT_ONCE))

    def can_run(self, request: Request, horizon: int) -> bool:
        """Whether another node up to this serial is running, or is ahead in another line."""
        firsts = (line.first() for line in self.lines.values())
        return (
            any(other.serial <= horizon for other in self.running)
            or any(first is not None and first.serial < request.serial for first in firsts)
            or any(o.serial < request.serial for o in self.next_evictions())
        )

    # Leaving.

    def remove(self, node: Node) -> None:
        request = self.requests.pop(node)
        if node.failure is None and not isinstance(node.command, Composite):  # Its members have.
            self._commit(request)
        for holding in request.kept:
            holding.users -= 1
        if node.device is not None:
            self.lines[node.device].leave(request)
        for holding, lo, hi, _ in request.needs + request.origins:
            holding.users -= 1
            holding.stop_expecting(node, lo, hi)
            if holding.latest is node:
                holding.latest = None
            self.lines[holding.place].room.rank_anew(holding, lo, hi)
        if isinstance(node.command, Evict):
            request.in_line = False
            self.evictions.pop(request, None)
            for line in self.lines.values():
                evicted = line.room.find(node.command.uses[0][0])
                if evicted is not None and evicted.latest is node:
                    evicted.latest = None
        if request.on_end is not None:
            request.on_end(node)
            request.on_end = None
        self.revoke(request)
        request.work = NO_WORK  # A line may keep the request for a while, but not its buffers.

    def _commit(self, request: Request) -> None:
        """What it wrote has a new home, and is out of date on the other devices."""
        node, command = request.node, request.node.command
        for extent, lo, hi in request.writes:
            extent.holding.set_home(lo, hi, request.work.host_source() or extent)
        for storage, lo, hi, mode in command.uses if request.on_end is None else ():
            for device, line in self.lines.items() if mode & WRITE else ():
                if device is not node.device and (stale := line.room.find(storage)) is not None:
                    stale.set_home(lo, hi, None)
                    line.room.rank_anew(stale, lo, hi)

    def revoke(self, request: Request) -> None:
        for extent, _, _ in request.writes:
            extent.writers -= 1
        for extent in request.pins:
            if request in extent.waiting:
                extent.waiting.remove(request)
            self.lines[extent.holding.place].room.unpin(extent)
        for device in self.lines:
            device.memory.grants.pop(request.node, None)
        if request.node.device is not None:
            line = self.lines[request.node.device]
            line.room.reserved -= request.reserved
            line.admitted.pop(request, None)
        self.running.pop(request, None)
        request.admitted, request.pins, request.writes, request.reserved = False, [], [], 0
