"""Deciding which node gets device memory next.

The pager sleeps while everything fits. At the first shortage it takes over every device's blocks,
and becomes the graph's gate.

1. A node asks for memory only when nothing else keeps it from starting. So whatever is admitted
   ends without help from outside, and its memory can be waited for.
2. It is admitted with all its memory at once, and only then is that loaded. An upload from the host
   waits for the node that needs the data: until then it only says where the data is.
3. Nodes are admitted in call order, and only a few ahead, since the rest is what can be evicted.
4. A node may pass an earlier one that cannot start if the store has room to undo that, or if
   nothing earlier can run.
5. With the store full, a node fails only when nothing earlier can run, woken tasks have resumed,
   and no later node could run in the memory that is left.
6. When the driver refuses a node, it loses its memory and joins the line again. The pool is given
   back, and at each further refusal more is evicted. It fails when everything else has been.
"""

from __future__ import annotations

import functools
import math
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from aiocl._driver import api
from aiocl._errors import WithdrawnError, warn_of_performance
from aiocl._exec.device import DeviceState
from aiocl._exec.progress import Progress
from aiocl._exec.transfers import Means, unfinished_before
from aiocl._loop import Loop
from aiocl._memory.storage import Storage
from aiocl._paging import complaints, spill
from aiocl._paging.grace import Grace
from aiocl._paging.layout import Layout
from aiocl._paging.line import Line
from aiocl._paging.request import Division, Evict, Request
from aiocl._paging.room import DONE, FULL, WAIT, WOULD_SPILL, Outcome, Room
from aiocl._paging.spill import SpillStore
from aiocl._plan.node import HELD, READ, SUBMITTED, WRITE, Command, Node

_WINDOW_SHARE = 8  # The admitted nodes may pin this part of a device,
_FEWEST, _MOST = 2, 256  # if their number is between these.
_PARTS_AHEAD = 4
_SPILLS_KEPT_FOR = 1000  # Nodes. Sleeping forgets which data is unchanged since it came back.
_EVICTIONS_AT_ONCE = 8
_FIRST_SPILL_PATIENCE = 0.02
_LEAST_BUDGET = 1 << 20  # However often the driver refuses, no smaller transfer is divided for it.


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
        self._lines: dict[Any, Line] = {}  # By device. Empty while the pager sleeps.
        self._requests: dict[Node, Request] = {}
        self._running: dict[Request, None] = {}
        self._evictions: OrderedDict[Request, None] = OrderedDict()
        self._divisions: deque[Division] = deque()  # Those that have news.
        self._serial = self._last_copy = 0
        self._next_rest = 0  # The serial from which it is worth asking whether paging can end.
        self._scheduled = self._stopped = self._warned = False

    # Waking and sleeping.

    def start(self) -> None:
        if self._lines or self._stopped:
            return
        graph, wake = self._graph, functools.partial(self._progress.post, self._schedule)
        for device in self._devices:
            room = Room(device, self._means, self._store, self._spawn, self._loaded, wake)
            grace = Grace(self._means.lock, self._progress, self._running_loop, self._schedule)
            self._lines[device] = Line(room, self._store, grace)
        graph.gate = self._admits
        graph.observers.append(self)
        for node in graph.unfinished():
            self.added(node)
            if node.state == SUBMITTED:
                self._admit_running(self._requests[node])
        for device in self._devices:
            for entrance in device.entrances:
                for node in entrance.recall():
                    graph.wait_for(node, ())
        self._schedule()

    def _admit_running(self, request: Request) -> None:
        """This node was under way before the pager woke, and so is ahead of all that are held."""
        request.serial = 0
        for holding, lo, hi, mode in request.needs + request.origins:
            room = self._lines[holding.place].room
            for extent in holding.extents:
                room.lend(request, extent, lo, hi)
                if mode & WRITE:
                    room.let_write(request, extent, lo, hi)
        self._mark_admitted(request)

    def _rest(self) -> None:
        """Sleep again if nothing is pending, nothing is evicted, and there is room to spare."""
        lines = self._lines.values()
        if self._store.used and self._serial < self._last_copy + _SPILLS_KEPT_FOR:
            return
        if any(line.room.memory.taken > line.ceiling * 3 // 4 for line in lines):
            return
        holdings = [holding for line in lines for holding in line.room.holdings.values()]
        self._next_rest = self._serial + len(holdings)  # So asking costs each node a constant.
        if all(holding.shed() for holding in holdings):
            for line in lines:
                line.room.leave()
            self._lines = {}
            self._graph.gate = None
            self._graph.observers.remove(self)
            self._store.drain()

    def stop(self) -> None:
        """The runtime is closing, and its held work is being withdrawn."""
        self._stopped = True

    def close(self) -> None:
        for line in self._lines.values():
            line.room.close()
        self._lines = {}
        self._requests.clear()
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
            return not isinstance(holding.latest.command, Evict)
        return holding.is_resident(lo, hi)

    # Following the graph.

    def added(self, node: Node) -> None:
        if node not in self._requests:
            self._serial += 1
            self._enter(Request(node, self._serial))

    def _enter(self, request: Request) -> None:
        node, command = request.node, request.node.command
        self._requests[node] = request
        wanted = [(node.device, request.needs, use) for use in command.needs()]
        for device, lo, hi in command.origins():
            wanted.append((device, request.origins, (command.uses[0][0], lo, hi, READ)))
        for device, listed, (storage, lo, hi, mode) in wanted:
            if device.memory not in storage.blocks:  # Or it is adopted.
                room = self._lines[device].room
                holding = room.holding(storage)
                listed.append((holding, lo, hi, mode))
                holding.users += 1
                holding.expect(node, request.serial, lo, hi)
                room.rank_anew(holding, lo, hi)
        for holding, *_ in request.needs:
            holding.latest = node
        if request.needs and request.whole is None:
            self._lines[node.device].expect(request)
        for line in self._lines.values() if isinstance(command, Evict) else ():
            if (evicted := line.room.find(command.uses[0][0])) is not None:
                evicted.latest = node

    def concluded(self, node: Node) -> None:
        request = self._requests.pop(node)
        if node.failure is None:
            self._commit(request)
        if node.device is not None:
            self._lines[node.device].leave(request)
        for holding, lo, hi, _ in request.needs + request.origins:
            holding.users -= 1
            holding.stop_expecting(node, lo, hi)
            if holding.latest is node:
                holding.latest = None
            self._lines[holding.place].room.rank_anew(holding, lo, hi)
        if isinstance(node.command, Evict):
            request.in_line = False
            self._evictions.pop(request, None)
            for line in self._lines.values():
                evicted = line.room.find(node.command.uses[0][0])
                if evicted is not None and evicted.latest is node:
                    evicted.latest = None
        if request.on_end is not None:
            request.on_end(node)
            request.on_end = None
        self._revoke(request)
        if (whole := request.whole) is not None:
            whole.note_end(node)
            self._divisions.append(whole)
        self._schedule()

    def _commit(self, request: Request) -> None:
        """What it wrote has a new home, and is out of date on the other devices."""
        node, command = request.node, request.node.command
        for extent, lo, hi in request.writes:
            extent.holding.set_home(lo, hi, command.host_source() or extent)
        for storage, lo, hi, mode in command.uses if request.on_end is None else ():
            for device, line in self._lines.items() if mode & WRITE else ():
                if device is not node.device and (stale := line.room.find(storage)) is not None:
                    stale.set_home(lo, hi, None)
                    line.room.rank_anew(stale, lo, hi)

    def _revoke(self, request: Request) -> None:
        for extent, _, _ in request.writes:
            extent.writers -= 1
        for extent in request.pins:
            if request in extent.waiting:
                extent.waiting.remove(request)
            self._lines[extent.holding.place].room.unpin(extent)
        for device in self._devices:
            if device.memory.grants:
                device.memory.grants.pop(request.node, None)
        if request.node.device is not None:
            line = self._lines[request.node.device]
            line.room.reserved -= request.reserved
            line.admitted.pop(request, None)
        self._running.pop(request, None)
        request.admitted, request.pins, request.writes, request.reserved = False, [], [], 0

    def _admits(self, node: Node) -> bool:
        """The gate."""
        request = self._requests.get(node)
        if request is None or request.admitted:
            return True
        if self._stopped:
            return not (request.needs or request.origins or isinstance(node.command, Evict))
        if isinstance(node.command, Evict):
            request.in_line = request.may_spill = True
            self._evictions[request] = None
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
            self._grant_origins(request)
            return True
        line, source = self._lines[node.device], node.command.host_source()
        for holding, lo, hi, mode in request.needs:
            if source is not None and not holding.overlapping(lo, hi):  # Rule 2.
                holding.set_home(lo, hi, source)
                self._graph.retire((node,))
                return False
            if mode == WRITE:  # Every earlier reader has been admitted, so the old data is dead.
                holding.set_home(lo, hi, None)
        line.join(request)
        if line.stuck:
            self._slip_in(line, request, 0)
        self._schedule()
        return False

    def _spawn(self, command: Command, on_end: Callable[[Node], None]) -> Request:
        self._serial += 1
        request = Request(Node(command, internal=True), self._serial)
        request.admitted, request.on_end, self._last_copy = True, on_end, self._serial
        self._requests[request.node] = request
        self._graph.add(request.node, [], [])
        return request

    # Serving the lines. It is the graph's queued work, so it never runs in the middle of a plan.

    def _schedule(self) -> None:
        if self._lines and not self._scheduled:
            self._scheduled = True
            self._graph.cascades.append(self._serve())

    def _serve(self) -> Iterator[None]:
        self._scheduled = False
        self.collect()
        while self._divisions:
            self._go_on(self._divisions.popleft())
        if not self._stopped:
            for request in list(islice(self._evictions, _EVICTIONS_AT_ONCE)):
                self._evict(request)
            for line in self._lines.values():
                line.stuck = False
                if (first := line.first()) is not None and self._step(line, first):
                    self._schedule()
        if not self._requests and self._serial >= self._next_rest and self._lines:
            self._rest()
        yield from ()

    def _step(self, line: Line, request: Request) -> bool:
        """Do the next thing for the first in line. Returns False to wait."""
        room, memory = line.room, line.room.memory
        if room.device.lost:
            room.device.fail(request.node, api.DEVICE_NOT_AVAILABLE)
            return True
        layout, ceiling = line.layout_of(request), line.ceiling
        budget = min(memory.limit, max(ceiling, _LEAST_BUDGET))
        if not line.fits(layout, budget) and self._divide(line, request, budget):
            return True
        if not line.fits(layout, memory.limit):
            error = complaints.too_large(request, layout, room.device)
            self._graph.fail_with(request.node, error)
            return True
        if self._is_window_full(line, layout):
            return False
        overtakes = line.overtakes(request) and layout.fresh and request.whole is None
        if (
            overtakes
            and not line.can_be_undone(layout.fresh)
            and self._can_run(request, request.serial)
        ):
            return False
        spilled = self._store.used
        outcome = self._clear_the_way(line, request, layout)
        if self._store.used > spilled and not self._warned:
            self._warned = True
            warning = complaints.first_spill(room.device)
            self._means.lock.outside(functools.partial(warn_of_performance, warning))
        if outcome is WOULD_SPILL:
            return self._before_the_first_spill(line, request)
        if outcome is FULL:
            return self._at_the_limit(line, request, layout)
        if outcome is WAIT or (request.refusals and not self._is_drained(line, request)):
            return False
        if overtakes:
            line.note_overtaking(request, layout.fresh)
        self._admit(line, request, layout)
        return True

    def _is_window_full(self, line: Line, layout: Layout) -> bool:
        count = len(line.admitted)
        more = sum(p.hi - p.lo for p in layout.plots if p.extent is None or not p.extent.pins)
        window = line.ceiling // _WINDOW_SHARE
        return count >= _MOST or (
            count >= _FEWEST and more > 0 and line.room.pinned + more > window
        )

    def _clear_the_way(self, line: Line, request: Request, layout: Layout) -> Outcome:
        room, memory, ceiling = line.room, line.room.memory, line.ceiling
        if any(p.extent and (p.extent.leaving or p.extent.unwanted) for p in layout.plots):
            return WAIT
        obstacles = {extent: None for plot in layout.plots for extent in plot.obstacles()}
        outcomes = {room.evict(extent, request) for extent in obstacles}
        for outcome in (WOULD_SPILL, WAIT, FULL):
            if outcome in outcomes:
                return outcome
        spilling = self._store.used and line.has_more()
        ahead = min(2 * layout.fresh, ceiling // _WINDOW_SHARE) if spilling else 0
        outcome = room.make_room(request, layout, ceiling, ahead)
        total = memory.taken + layout.fresh
        request.tried_at = 0
        if (outcome is FULL or (outcome is DONE and not ceiling)) and total <= memory.limit:
            # The ceiling is only a guess. Let the driver decide, unless it has refused as little.
            request.tried_at = max(total, 1)
            return FULL if 0 < request.refused_at <= request.tried_at else DONE
        return outcome

    def _admit(self, line: Line, request: Request, layout: Layout) -> None:
        room = line.room
        self._grant_origins(request)
        try:
            loading = room.grant(request, layout)
        except (api.Error, MemoryError) as error:
            room.device.refuse(request.node, api.code_of(error))
            return
        room.memory.trim_pool(line.ceiling)
        for extent in loading:
            extent.waiting.append(request)
        if not loading:
            self._graph.wait_for(request.node, ())

    def _grant_origins(self, request: Request) -> None:
        for holding, lo, hi, _ in request.origins:
            self._lines[holding.place].room.grant_origin(request, holding, lo, hi)
        self._mark_admitted(request)

    def _mark_admitted(self, request: Request) -> None:
        request.admitted = True
        self._running[request] = None
        for holding, lo, hi, _ in request.needs + request.origins:
            holding.stop_expecting(request.node, lo, hi)
        if request.node.device is not None:
            line = self._lines[request.node.device]
            line.leave(request)
            if request.needs:
                line.admitted[request] = None

    def _loaded(self, request: Request, load: Node) -> None:
        if load.failure is None:
            if not any(request in extent.waiting for extent in request.pins):
                self._graph.wait_for(request.node, ())
        elif load.failure.withdrawal and not self._stopped:  # The driver had no room for it.
            self._try_again(request)
        else:
            self._graph.fail(request.node, load.failure)

    # When there is no room.

    def _can_run(self, request: Request, horizon: int) -> bool:
        """Whether another node up to this serial is running, or is ahead in another line."""
        firsts = (line.first() for line in self._lines.values())
        return (
            any(other.serial <= horizon for other in self._running)
            or any(first is not None and first.serial < request.serial for first in firsts)
            or any(o.serial < request.serial for o in islice(self._evictions, _EVICTIONS_AT_ONCE))
        )

    def _has_had_grace(self, line: Line, request: Request, last: bool) -> bool:
        if line.graced != (request, last):
            line.end_grace()
            line.graced = request, last
        return line.grace.is_over(math.inf if last else _FIRST_SPILL_PATIENCE)

    def _before_the_first_spill(self, line: Line, request: Request) -> bool:
        """A program that frees its buffers as it goes should wait for them, and not spill."""
        device = line.room.device
        if any(o.serial <= request.serial and o.node.device is device for o in self._running):
            line.end_grace()
            return False
        request.may_spill = self._has_had_grace(line, request, False)
        return request.may_spill

    def _at_the_limit(self, line: Line, request: Request, layout: Layout) -> bool:
        """Rule 5."""
        room, line.stuck = line.room, True
        if request.horizon is None:
            request.horizon = self._serial
        if self._can_run(request, request.horizon):
            line.end_grace()
            return False
        if not self._has_had_grace(line, request, True):
            return False
        taken = room.memory.taken
        room.memory.recheck_escaped()
        if room.memory.taken < taken:
            return True
        for other in line.everyone():
            if other is not request:
                self._slip_in(line, other, line.ceiling - room.memory.taken - room.reserved)
        if self._can_run(request, request.horizon):
            line.end_grace()
        elif not request.exact:
            request.exact = True
            room.victims.reconsider()
        elif request.refused_at:
            line.lift_ceiling()  # Perhaps the fault was the node's own.
            room.device.fail(request.node, api.ALLOCATION_FAILURE)
        else:
            error = complaints.store_full(request, layout, room.device, self._store)
            self._graph.fail_with(request.node, error)
        return True

    def _slip_in(self, line: Line, request: Request, free: int) -> None:
        """Admit a request out of turn, if that takes no eviction."""
        layout = line.layout_of(request)
        if (
            layout.fresh <= max(free, 0)
            and line.fits(layout, line.ceiling)
            and not (request.refusals or line.room.device.lost)
            and not any(plot.obstacles() for plot in layout.plots)
            and not any(p.extent and (p.extent.leaving or p.extent.unwanted) for p in layout.plots)
        ):
            self._admit(line, request, layout)

    # The driver's refusals.

    def refused(self, node: Node, code: int) -> None:
        """A held node has found no memory."""
        if self._stopped:
            node.device.fail(node, code)
        elif not self._lines:
            self.start()
            self._graph.wait_for(node, ())
        elif (request := self._requests[node]).on_end is None:
            self._try_again(request)
        elif node.command.kind == "read":
            node.device.fail(node, code)
        else:
            self._graph.withdraw(node)  # Whoever waits for this load tries again.

    def _try_again(self, request: Request) -> None:
        """Rule 6."""
        line = self._lines[request.node.device]
        request.refusals += 1
        request.drained, request.refused_at = None, request.tried_at or request.refused_at
        if request.refusals > 1:
            own = sum(extent.nbytes for extent in request.pins)
            line.lower_ceiling(max(own, line.room.memory.taken >> max(6 - request.refusals, 0), 1))
        self._revoke(request)
        line.expect(request, first=True)
        self._graph.wait_for(request.node, ())

    def _is_drained(self, line: Line, request: Request) -> bool:
        """Whether the driver has got back all that is free."""
        if request.drained is None:
            request.drained = False
            line.room.memory.trim_pool(0)
            note = functools.partial(self._note_drained, request)
            line.room.device.context.defer(functools.partial(self._progress.post, note), 0.0)
        return request.drained

    def _note_drained(self, request: Request) -> None:
        request.drained = True
        self._schedule()

    # Commands that are too large.

    def _divide(self, line: Line, request: Request, budget: int) -> bool:
        node = request.node
        nbytes = min(budget // 4, line.room.memory.max_allocation, spill.LARGEST)
        # A fill's pattern has up to 128 bytes.
        parts = None if request.whole else node.command.parts(max(nbytes & -128, 128))
        if parts is None:
            return False
        if unfinished := unfinished_before(node):  # The parts will have no edges of their own.
            request.in_line = False
            self._graph.wait_for(node, unfinished)
            return True
        request.in_line = False
        for holding, lo, hi, _ in request.needs + request.origins:
            holding.stop_expecting(node, lo, hi)
        self._graph.submitted(node)
        self._divisions.append(Division(request, parts))
        return True

    def _go_on(self, whole: Division) -> None:
        node = whole.request.node
        while len(whole.running) < _PARTS_AHEAD and not (whole.failure or self._stopped):
            if (command := next(whole.parts, None)) is None:
                break
            part = Request(Node(command, internal=True), whole.request.serial)
            part.whole = whole
            whole.running[part.node] = None
            self._enter(part)
            self._graph.add(part.node, [], [])
        for part_node in list(whole.running) if whole.failure else ():
            self._graph.withdraw(part_node)
        if whole.running or node.state != SUBMITTED:
            return
        if whole.failure is not None:
            self._graph.fail(node, whole.failure)
        elif next(whole.parts, None) is not None:
            message = f"{node.describe()} was withdrawn, because the runtime was closed."
            self._graph.fail_with(node, WithdrawnError(message))
        else:
            self._graph.retire((node,))

    # `buffer.evict()`.

    def _evict(self, request: Request) -> None:
        if request.node.state != HELD:
            return
        storage, lo, hi, _ = request.node.command.uses[0]
        outcomes: dict[Outcome, Line] = {}
        for line in self._lines.values():
            holding = line.room.find(storage)
            for extent in holding.overlapping(lo, hi) if holding else ():
                outcomes[line.room.evict(extent, request)] = line
        if WAIT in outcomes:
            return
        if FULL not in outcomes:
            self._graph.retire((request.node,))
        elif not self._can_run(request, request.serial):
            error = complaints.cannot_evict(hi - lo, outcomes[FULL].room.device, self._store)
            self._graph.fail_with(request.node, error)
