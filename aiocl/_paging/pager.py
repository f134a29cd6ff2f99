"""The pager's place in the engine: waking, sleeping, and being the graph's gate.

It sleeps while everything fits. At the first shortage it takes over every device's blocks, and from
then on no node starts until `policy.py` has admitted it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

from aiocl._commands.compute import Evict
from aiocl._commands.device import DeviceState
from aiocl._commands.transfers import Means, unfinished_before
from aiocl._core.groups import Group
from aiocl._core.node import SUBMITTED, WRITE, Node
from aiocl._core.progress import Progress
from aiocl._loop import Loop
from aiocl._memory.storage import Storage
from aiocl._paging.divider import Divider
from aiocl._paging.grace import Grace
from aiocl._paging.line import Line
from aiocl._paging.policy import Policy
from aiocl._paging.register import Register
from aiocl._paging.room import Room
from aiocl._paging.spill import SpillStore

_SPILLS_KEPT_FOR = 1000  # Nodes. Sleeping forgets which data is unchanged since it came back.


class Pager:
    def __init__(
        self,
        means: Means,
        progress: Progress,
        devices: list[DeviceState],
        store: SpillStore,
        running_loop: Callable[[], Loop | None],
    ) -> None:
        self._means = means
        self._graph = means.graph
        self._progress = progress
        self._devices = devices
        self._store = store
        self._running_loop = running_loop
        self._register = register = Register(means.graph)
        self._lines = register.lines
        self._divider = Divider(means.graph, register)
        self._policy = Policy(means, progress, register, self._divider, store, self._schedule)
        self._next_rest = 0  # The serial from which it is worth asking whether paging can end.
        self._scheduled = False

    # Waking and sleeping.

    def start(self) -> None:
        if self._lines or self._register.stopped:
            return
        graph, wake = self._graph, functools.partial(self._progress.post, self._schedule)
        spawn = self._register.spawn
        for device in self._devices:
            room = Room(device, self._means, self._store, spawn, self._policy.loaded, wake)
            grace = Grace(self._means.lock, self._progress, self._running_loop, self._schedule)
            self._lines[device] = Line(room, self._store, grace)
        graph.gate = self._admits
        graph.observers.append(self)
        for node in graph.unfinished():
            self.added(node)
            if node.state == SUBMITTED:
                self._register.admit_running(self._register.requests[node])
        for device in self._devices:
            for entrance in device.entrances:
                for node in entrance.recall():
                    graph.wait_for(node, ())
        self._schedule()

    def _rest(self) -> None:
        """Sleep again if nothing is pending, nothing is evicted, and there is room to spare."""
        lines, serial = self._lines.values(), self._register.serial
        if self._store.used and serial < self._register.last_copy + _SPILLS_KEPT_FOR:
            return
        if any(line.room.memory.taken > line.ceiling * 3 // 4 for line in lines):
            return
        holdings = [holding for line in lines for holding in line.room.holdings.values()]
        self._next_rest = serial + len(holdings)  # So asking costs each node a constant.
        if all(holding.shed() for holding in holdings):
            for line in lines:
                line.room.leave()
            self._lines.clear()
            self._graph.gate = None
            self._graph.observers.remove(self)
            self._store.rest()

    def stop(self) -> None:
        self._register.stopped = True

    def close(self) -> None:
        for line in self._lines.values():
            line.room.close()
        self._lines.clear()
        self._register.requests.clear()
        self._store.close()

    # For the planner and the public objects.

    def collect(self) -> None:
        for line in self._lines.values():
            line.room.collect()

    def forget(self, storage: Storage) -> None:
        for line in self._lines.values():
            line.room.forget(line.room.find(storage))

    def holds(self, device: Any, storage: Storage, lo: int, hi: int) -> bool:
        """Whether a replica will be in the device's memory, as far as that is known."""
        line = self._lines.get(device)
        if line is None or (holding := line.room.find(storage)) is None:
            return True
        if holding.latest is not None and hi - lo <= device.memory.limit:
            command = holding.latest.command
            if any(used is storage and a <= lo and hi <= b for used, a, b, _ in command.uses):
                return not isinstance(command, Evict)
        return holding.is_resident(lo, hi)

    # Following the graph.

    def added(self, node: Node) -> None:
        self._register.add(node)

    def concluded(self, node: Node) -> None:
        if (whole := self._register.remove(node).whole) is not None:
            self._divider.note_end(whole, node)
        self._schedule()

    def _admits(self, node: Node) -> bool:
        """The gate."""
        request = self._register.requests.get(node)
        if request is None or request.admitted or isinstance(node.command, Group):
            return True
        if self._register.stopped:
            return not (request.needs or request.origins or isinstance(node.command, Evict))
        if isinstance(node.command, Evict):
            request.in_line = request.may_spill = True
            self._register.evictions[request] = None
            self._schedule()
            return False
        # Whatever the queue order, homes are known only once the writers are over.
        if (
            request.refusals
            or not all(
                self._lines[h.place].room.source_for(h, a, b) for h, a, b, _ in request.origins
            )
        ) and (unfinished := unfinished_before(node)):
            self._graph.wait_for(node, unfinished)
            return False
        if not request.needs and not request.refusals:
            self._register.grant_origins(request)
            return True
        line, source = self._lines[node.device], node.command.host_source()
        for holding, lo, hi, mode in request.needs:
            if source is not None and not holding.overlapping(lo, hi):  # The policy's rule 2.
                holding.set_home(lo, hi, source)
                self._graph.retire((node,))
                return False
            if mode == WRITE:  # Every earlier reader has been admitted, so the old data is dead.
                holding.set_home(lo, hi, None)
        line.join(request)
        if line.stuck:
            self._policy.slip_in(line, request, 0)
        self._schedule()
        return False

    def refused(self, node: Node, code: int) -> None:
        """A held node has found no memory."""
        if self._register.stopped:
            node.device.fail(node, code)
        elif not self._lines:
            self.start()
            self._graph.wait_for(node, ())
        elif (request := self._register.requests[node]).on_end is None:
            request.refusal = code
            self._policy.try_again(request)
        elif node.command.kind == "read":
            node.device.fail(node, code)
        else:
            self._graph.withdraw(node)  # Whoever waits for this load tries again.

    # Serving the lines. It is the graph's queued work, so it never runs in the middle of a plan.

    def _schedule(self) -> None:
        if self._lines and not self._scheduled:
            self._scheduled = True
            self._graph.cascades.append(self._serve())

    def _serve(self) -> Iterator[None]:
        self._scheduled = False
        self.collect()
        self._divider.advance()
        if not self._register.stopped:
            for request in self._register.next_evictions():
                self._policy.evict(request)
            for line in self._lines.values():
                line.stuck = False
                if self._policy.serve(line):
                    self._schedule()
        if not self._register.requests and self._register.serial >= self._next_rest and self._lines:
            self._rest()
        yield from ()
