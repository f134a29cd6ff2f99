"""Deciding when the first node in a line gets its device memory.

1. A node joins the line only when nothing else keeps it from starting. So whatever is admitted
   ends without help from outside, and its memory can be waited for.
2. It is admitted with all its memory at once, and only then is that loaded. An upload from the host
   waits for the node that needs the data: until then it only says where the data is.
3. Nodes are admitted by priority and then in call order, and only a few ahead, since the rest is
   what can be evicted.
4. A node may pass an earlier one if the store has room to undo that, or if nothing earlier can run.
5. With the store full, a node fails only when nothing earlier can run, woken tasks have resumed,
   and no later node could run in the memory that is left.
6. When the driver refuses a node, it loses its memory and joins the line again. The pool is given
   back, and at each further refusal more is evicted. It fails when everything else has been.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from aiocl._commands.transfers import Host
from aiocl._core.composite import Composite
from aiocl._core.node import HELD, Command, Node
from aiocl._core.progress import Progress
from aiocl._driver import api
from aiocl._errors import warn_of_performance
from aiocl._paging import complaints, spill
from aiocl._paging.layout import Layout
from aiocl._paging.line import MemoryLine
from aiocl._paging.register import Register
from aiocl._paging.request import Request
from aiocl._paging.room import DONE, FULL, WAIT, WOULD_SPILL, Outcome
from aiocl._paging.spill import SpillStore

_WINDOW_SHARE = 8  # The admitted nodes may pin this part of a device,
_PARTS_AHEAD = 4
_FEWEST, _MOST = 2, 256  # if their number is between these.
_FIRST_SPILL_PATIENCE = 0.02
_REFUSALS_TO_EMPTY = 6  # The share that is evicted doubles at each, and at this one it is all.
_LEAST_BUDGET = 1 << 20  # However often the driver refuses, no smaller transfer is divided for it.


class Policy:
    def __init__(
        self,
        host: Host,
        progress: Progress,
        register: Register,
        store: SpillStore,
        schedule: Callable[[], None],
        ration: Callable[[], None],
    ) -> None:
        """`schedule` asks that the lines be served again, and `ration` pages every buffer."""
        self._graph = host.graph
        self._lock = host.lock
        self._progress = progress
        self._register = register
        self._store = store
        self._schedule = schedule
        self._ration = ration
        self._warned = False

    def serve(self, line: MemoryLine) -> bool:
        """Do the next thing for whoever has the turn. Returns False to wait."""
        first, urgent = line.first(), line.most_urgent()
        if first is None:
            return False
        if urgent is not None and urgent.priority > first.node.priority:
            return self._step(line, self._register.requests[urgent], jumps=True)
        return self._step(line, first, jumps=False)

    def _step(self, line: MemoryLine, request: Request, jumps: bool) -> bool:
        """A request `jumps` the line if its priority puts it before an earlier, ready one."""
        room, memory = line.room, line.room.memory
        if room.device.lost:
            room.device.fail(request.node, api.DEVICE_NOT_AVAILABLE)
            return True
        layout, ceiling = line.layout_of(request), line.ceiling
        if not self._graph.is_rationed and not self._has_room_to_spare(line, layout):
            self._ration()
            return True
        budget = min(memory.limit, max(ceiling, _LEAST_BUDGET))
        whole = line.fits(layout, budget) and not request.work.is_series
        if not whole and self._divide(line, request, budget):
            return True
        if not line.fits(layout, memory.limit):
            error = complaints.too_large(request, layout, room.device)
            self._graph.fail_with(request.node, error)
            return True
        if self._is_window_full(line, layout):
            return False
        overtakes = line.overtakes(request) and layout.fresh and not request.is_part
        if overtakes and not line.can_be_undone(layout.fresh):
            if jumps:
                line.put_in_call_order(request)
                return True
            if self._register.can_run(request, request.serial):
                return False
        spilled = self._store.used
        outcome = self._clear_the_way(line, request, layout)
        if self._store.used > spilled and not self._warned:
            self._warned = True
            warning = complaints.first_spill(room.device)
            self._lock.outside(functools.partial(warn_of_performance, warning))
        if outcome is WOULD_SPILL:
            return self._before_the_first_spill(line, request)
        if outcome is FULL and jumps:
            line.put_in_call_order(request)
            return True
        if outcome is FULL:
            return self._at_the_limit(line, request, layout)
        if outcome is WAIT or (request.refusals and not self._is_drained(line, request)):
            return False
        if overtakes:
            line.note_overtaking(request, layout.fresh)
        line.moves_again()
        self._admit(line, request, layout)
        return True

    def _has_room_to_spare(self, line: MemoryLine, layout: Layout) -> bool:
        """Whether it needs nothing evicted, and takes no room that a plain buffer has claimed."""
        memory = line.room.memory
        wanted = memory.taken + memory.claimed + line.room.reserved + layout.fresh
        return wanted <= line.ceiling and line.fits(layout, line.ceiling) and not layout.obstacles()

    def _divide(self, line: MemoryLine, request: Request, budget: int) -> bool:
        """Make a composite of a command that is too large. Returns False if it has no parts."""
        graph, node, work = self._graph, request.node, request.work
        nbytes = min(budget // 4, line.room.memory.max_allocation, spill.LARGEST)
        # A fill's pattern has up to 128 bytes.
        parts = None if request.is_part else work.parts(max(nbytes & -128, 128))
        if parts is None:
            return False
        line.step_out(request)
        if not (unfinished := node.unfinished_before()):  # The parts have no edges of their own.
            for holding, lo, hi, _ in request.needs + request.origins:
                holding.stop_expecting(node, lo, hi)
            members = ([self._add_part(request, part)] for part in parts)
            ahead = 1 if work.is_series else _PARTS_AHEAD
            node.command = Composite(graph, work.name, work.device, work.uses, members, ahead)
            node.command.migrates = work.migrates
        graph.wait_for(node, unfinished)
        return True

    def _add_part(self, whole: Request, command: Command) -> Node:
        part = Request(self._graph.member_of(whole.node, command), whole.serial)
        part.is_part = True
        self._register.enter(part)
        self._graph.add(part.node, [], [])
        return part.node

    def _is_window_full(self, line: MemoryLine, layout: Layout) -> bool:
        count = len(line.admitted)
        more = sum(p.hi - p.lo for p in layout.plots if p.extent is None or not p.extent.pins)
        window = line.ceiling // _WINDOW_SHARE
        return count >= _MOST or (
            count >= _FEWEST and more > 0 and line.room.pinned + more > window
        )

    def _clear_the_way(self, line: MemoryLine, request: Request, layout: Layout) -> Outcome:
        room, memory, ceiling = line.room, line.room.memory, line.ceiling
        if layout.has_an_extent_going():
            return WAIT
        outcomes = {room.evict(extent, request) for extent in layout.obstacles()}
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

    def _admit(self, line: MemoryLine, request: Request, layout: Layout) -> None:
        room = line.room
        self._register.grant_origins(request)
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

    def loaded(self, request: Request, load: Node) -> None:
        if load.failure is None:
            if not any(request in extent.waiting for extent in request.pins):
                self._graph.wait_for(request.node, ())
        elif load.failure.withdrawal and not self._register.stopped:
            self.try_again(request)  # The driver had no room for it.
        else:
            self._graph.fail(request.node, load.failure)

    # When there is no room.

    def _has_had_tasks_turn(self, line: MemoryLine, request: Request, last: bool) -> bool:
        if line.graced != (request, last):
            line.end_tasks_turn()
            line.graced = request, last
        return line.tasks_turn.is_over(math.inf if last else _FIRST_SPILL_PATIENCE)

    def _before_the_first_spill(self, line: MemoryLine, request: Request) -> bool:
        """A program that frees its buffers as it goes should wait for them, and not spill."""
        device = line.room.device
        if any(
            o.serial <= request.serial and o.node.device is device for o in self._register.running
        ):
            line.end_tasks_turn()
            return False
        request.may_spill = self._has_had_tasks_turn(line, request, False)
        return request.may_spill

    def _at_the_limit(self, line: MemoryLine, request: Request, layout: Layout) -> bool:
        """Rule 5."""
        room, line.stuck = line.room, True
        if request.horizon is None:
            request.horizon = self._register.serial
        if self._register.can_run(request, request.horizon):
            line.end_tasks_turn()
            return False
        if not self._has_had_tasks_turn(line, request, True):
            return False
        taken = room.memory.taken
        room.memory.recheck_escaped()
        if room.memory.taken < taken or self._free_twins():
            return True
        if self._lets_another_pass(line, request, request.horizon):
            line.end_tasks_turn()
        elif not request.exact:
            request.exact = True
        elif request.refused_at:
            line.lift_ceiling()  # Perhaps the fault was the node's own.
            room.device.fail(request.node, request.refusal)
        else:
            error = complaints.store_full(request, layout, room.device, self._store)
            self._graph.fail_with(request.node, error)
        return True

    def _free_twins(self) -> bool:
        """Returns whether the store has gained room. That data is no longer free to evict."""
        used, register = self._store.used, self._register
        being_read = {need[0] for request in register.running for need in request.origins}
        for line in register.lines.values():
            line.room.free_twins(being_read)
        return self._store.used < used

    def _lets_another_pass(self, line: MemoryLine, stuck: Request, horizon: int) -> bool:
        """Admit later requests that fit as they are, until one runs that is worth waiting for."""
        register, room = self._register, line.room
        while not register.can_run(stuck, horizon):
            free = line.ceiling - room.memory.taken - room.reserved
            if (other := line.next_to_try((free, register.last_copy))) is None:
                return False
            if other is not stuck:
                self.slip_in(line, other, free)
        return True

    def slip_in(self, line: MemoryLine, request: Request, free: int) -> None:
        """Admit a request out of turn, if that takes no eviction."""
        layout = line.layout_of(request)
        if (
            layout.fresh <= max(free, 0)
            and line.fits(layout, line.ceiling)
            and not (request.refusals or line.room.device.lost)
            and not (layout.obstacles() or layout.has_an_extent_going())
        ):
            self._admit(line, request, layout)

    # The driver's refusals.

    def try_again(self, request: Request) -> None:
        """Rule 6."""
        self._ration()
        line = self._register.lines[request.node.device]
        request.refusals += 1
        request.drained, request.refused_at = None, request.tried_at or request.refused_at
        if request.refusals > 1:  # At the first, giving back the pool may be enough.
            own = sum(extent.nbytes for extent in request.pins)
            share = line.room.memory.taken >> max(_REFUSALS_TO_EMPTY - request.refusals, 0)
            line.lower_ceiling(max(own, share, 1))
        self._register.revoke(request)
        line.expect(request, first=True)
        self._graph.wait_for(request.node, ())

    def _is_drained(self, line: MemoryLine, request: Request) -> bool:
        """Whether the driver has got back all that is free."""
        if request.drained is None:
            request.drained = False
            line.room.memory.trim_pool(0)
            self._store.stop_pinning()
            note = functools.partial(self._note_drained, request)
            line.room.device.context.defer(functools.partial(self._progress.post, note), 0.0)
        return request.drained

    def _note_drained(self, request: Request) -> None:
        request.drained = True
        self._schedule()

    # `buffer.evict()`.

    def evict(self, request: Request) -> None:
        if request.node.state != HELD:
            return
        storage, lo, hi, _ = request.node.command.uses[0]
        outcomes: dict[Outcome, MemoryLine] = {}
        for line in self._register.lines.values():
            holding = line.room.find(storage)
            for extent in holding.overlapping(lo, hi) if holding else ():
                outcomes[line.room.evict(extent, request)] = line
        if WAIT in outcomes:
            return
        if FULL not in outcomes:
            self._graph.retire((request.node,))
        elif not self._graph.is_rationed:  # Any earlier node might yet free some of the store.
            self._ration()
        elif self._free_twins():
            self._schedule()
        elif not self._register.can_run(request, request.serial):
            error = complaints.cannot_evict(hi - lo, outcomes[FULL].room.device, self._store)
            self._graph.fail_with(request.node, error)
