"""Which buffers are paged, and the gate that their commands must pass.

1. A buffer is *plain* until it is evicted or memory is short. Only a command that uses a paged
   buffer meets the pager, and then all its buffers are paged.
2. At a shortage, memory is *rationed*: every buffer is paged, so that any can be evicted, and every
   pending node gets a request. That is also how a buffer with pending uses becomes paged. It ends
   when no node is waiting for memory.
3. A paged buffer that is idle, and whole wherever it is, becomes plain again at its next use.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from aiocl._commands.compute import Evict
from aiocl._commands.device_state import DeviceState
from aiocl._commands.transfers import Host
from aiocl._commands.work import device_of
from aiocl._core.composite import Composite
from aiocl._core.node import SUBMITTED, WRITE, Node, Use
from aiocl._core.progress import Progress
from aiocl._core.storage import Storage
from aiocl._loop import Loop
from aiocl._paging.line import MemoryLine
from aiocl._paging.policy import Policy
from aiocl._paging.register import Register
from aiocl._paging.request import Request
from aiocl._paging.room import Room
from aiocl._paging.spill import SpillStore
from aiocl._paging.tasks_turn import TasksTurn


class Pager:
    def __init__(
        self,
        host: Host,
        progress: Progress,
        devices: list[DeviceState],
        store: SpillStore,
        running_loop: Callable[[], Loop | None],
    ) -> None:
        self._host = host
        self._graph = host.graph
        self._progress = progress
        self._devices = devices
        self._store = store
        self._running_loop = running_loop
        self._register = register = Register(host.graph)
        self._lines = register.lines
        self._policy = Policy(host, progress, register, store, self._schedule, self._ration)
        self._scheduled = False
        self.is_needed = False  # Some buffer may be paged.
        self._graph.gate = self

    # Paging buffers, and handing them back.

    def take(self, uses: Sequence[Use]) -> None:
        """Rules 1 and 2."""
        plain = [storage for storage, _, _, _ in uses if not storage.paged]
        if not self._graph.is_rationed and any(any(each.unfinished()) for each in plain):
            self._ration()
        self._page(plain)

    def review(self, uses: Sequence[Use]) -> None:
        """Rule 3."""
        paged = {storage for storage, _, _, _ in uses if storage.paged}
        if self._graph.is_rationed or not all(map(self._can_be_plain, paged)):
            self.take(uses)
            return
        for storage in paged:
            storage.paged = False
            for line in self._lines.values():
                line.room.hand_back(storage)

    def _can_be_plain(self, storage: Storage) -> bool:
        holdings = [each for line in self._lines.values() if (each := line.room.find(storage))]
        if not all(each.can_be_handed_back() for each in holdings) or any(storage.unfinished()):
            return False
        # The evicted replicas are forgotten together, so none of them can stand in for another.
        evicted = [each.place for each in holdings if not each.extents]
        return all(segment.can_do_without(*evicted) for segment in storage.segments)

    def _page(self, storages: Iterable[Storage]) -> None:
        if not self.is_needed:
            self._wake()
        for storage in storages:
            if not storage.paged:
                storage.paged = True
                storage.leave_lane()
                for line in self._lines.values():
                    line.room.take(storage)

    def _wake(self) -> None:
        self.is_needed = True
        dropped = functools.partial(self._progress.post, self._schedule)
        spawn = self._register.spawn
        for device in self._devices:
            room = Room(device, self._host, self._store, spawn, self._policy.loaded, dropped)
            tasks_turn = TasksTurn(
                self._host.lock, self._progress, self._running_loop, self._schedule
            )
            self._lines[device] = MemoryLine(room, self._store, tasks_turn)

    def _ration(self) -> None:
        """Rule 2."""
        graph = self._graph
        if graph.is_rationed or self._register.stopped:
            return
        graph.is_rationed = True
        self._page([each for device in self._devices for each in device.memory.start_rationing()])
        for node in graph.unfinished():
            if not node.gated:
                graph.track(node)
                self.added(node)
                if node.state == SUBMITTED:
                    self._register.admit_running(self._register.requests[node])
        for device in self._devices:
            for entrance in device.entrances:
                for node in entrance.recall():
                    graph.wait_for(node, ())
        self._schedule()

    def _stop_rationing(self) -> None:
        self._graph.is_rationed = False
        for device in self._devices:
            device.memory.is_rationed = False
        if not self._store.used:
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
        uses = node.command.uses
        if not node.gated and (self._graph.is_rationed or any(use[0].paged for use in uses)):
            self._page([use[0] for use in uses])
            self._register.enter(Request(node, node.serial))

    def concluded(self, node: Node) -> None:
        self._register.remove(node)
        self._schedule()

    def lets_start(self, node: Node) -> bool:
        request = self._register.requests[node]
        if request.admitted or isinstance(node.command, Composite):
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
        ) and (unfinished := node.unfinished_before()):
            self._graph.wait_for(node, unfinished)
            return False
        if not request.needs and not request.refusals:
            self._register.grant_origins(request)
            return True
        line, source = self._lines[node.device], request.work.host_source()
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

    def refused(self, node: Node | None, code: int) -> None:
        """A held node has found no memory. Without one, a claim has."""
        if node is None:
            self._ration()
            self._graph.advance()
        elif self._register.stopped:
            device_of(node).fail(node, code)
        elif not node.gated:
            self._ration()
            self._graph.wait_for(node, ())
        elif (request := self._register.requests[node]).on_end is None:
            request.refusal = code
            self._policy.try_again(request)
        elif node.command.kind == "read":
            device_of(node).fail(node, code)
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
        if not self._register.stopped:
            for request in self._register.next_evictions():
                self._policy.evict(request)
            for line in self._lines.values():
                line.stuck = False
                if self._policy.serve(line):
                    self._schedule()
        if self._graph.is_rationed and not self._is_anybody_waiting():
            self._stop_rationing()
        yield from ()

    def _is_anybody_waiting(self) -> bool:
        lines = self._lines.values()
        return bool(self._register.evictions) or any(not line.is_empty() for line in lines)
