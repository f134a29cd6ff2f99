"""The requests that wait for one device's memory."""

from __future__ import annotations

import heapq
import itertools
from collections import OrderedDict, deque
from time import perf_counter

from aiocl._core.node import Node
from aiocl._core.priorities import NodeLine
from aiocl._paging.holding import Holding
from aiocl._paging.layout import Layout
from aiocl._paging.request import Request
from aiocl._paging.room import Room
from aiocl._paging.spill import SpillStore
from aiocl._paging.tasks_turn import TasksTurn

_CEILING_LASTS = 5.0  # Seconds. By then other processes may have given memory back.


class MemoryLine:
    def __init__(self, room: Room, store: SpillStore, tasks_turn: TasksTurn) -> None:
        self.room = room
        self.tasks_turn = tasks_turn
        self.graced: tuple[Request, bool] | None = None  # Whose it is, and whether it is the last.
        self.stuck = False  # The first request needs a write-back, and the store is full.
        self.admitted: dict[Request, None] = {}
        self._store = store
        self._waiting: OrderedDict[Request, None] = OrderedDict()  # Also those that cannot start.
        self._ready: list[tuple[int, int, Request]] = []  # A heap, with some that have left.
        self._by_priority = NodeLine()
        self._ties = itertools.count()
        self._untried: deque[Request] = deque()  # Those that might pass one that is stuck,
        self._tried_in: object = None  # and the state of the memory when they were listed.
        self._ceiling = room.memory.limit
        self._refused = 0.0
        self._overtaken = 0  # The bytes that requests have got ahead of earlier ones,
        self._last_overtaker = -1  # up to this serial.

    def expect(self, request: Request, first: bool = False) -> None:
        self._waiting[request] = None
        if first:
            self._waiting.move_to_end(request, last=False)

    def join(self, request: Request) -> None:
        request.in_line = True
        heapq.heappush(self._ready, (request.serial, next(self._ties), request))
        self._by_priority.join(request.node)
        if len(self._ready) > 2 * len(self._waiting) + 64:  # Urgent ones leave from the middle.
            self._ready = sorted(entry for entry in self._ready if entry[2].in_line)
        if self._tried_in is not None:
            self._untried.append(request)

    def step_out(self, request: Request) -> None:
        """It is still expected."""
        request.in_line = False
        self._by_priority.leave(request.node)

    def leave(self, request: Request) -> None:
        self.step_out(request)
        self._waiting.pop(request, None)
        if self.graced is not None and self.graced[0] is request:
            self.end_tasks_turn()

    def first(self) -> Request | None:
        """In call order."""
        while self._ready and not self._ready[0][2].in_line:
            heapq.heappop(self._ready)
        return self._ready[0][2] if self._ready else None

    def most_urgent(self) -> Node | None:
        return self._by_priority.first()

    def put_in_call_order(self, request: Request) -> None:
        self._by_priority.leave(request.node)

    def next_to_try(self, state: object) -> Request | None:
        """The line, round and round, until all have been tried in this state of the memory.

        So a backlog that fails one by one does not cost each of them a look at all the others.
        """
        while self._untried or state != self._tried_in:
            if not self._untried:
                self._tried_in = state
                self._untried.extend(request for *_, request in sorted(self._ready))
                self.room.victims.reconsider()
            elif (request := self._untried.popleft()).in_line:
                return request
        return None

    def moves_again(self) -> None:
        self._untried.clear()
        self._tried_in = None

    def is_empty(self) -> bool:
        return not self._waiting

    def has_more(self) -> bool:
        return len(self._waiting) > 1

    def end_tasks_turn(self) -> None:
        self.graced = None
        self.tasks_turn.reset()

    # Overtaking.

    def overtakes(self, request: Request) -> bool:
        """Whether an earlier request, which cannot start yet, will need memory too."""
        earliest = next(iter(self._waiting), request).serial
        if earliest > self._last_overtaker:
            self._overtaken = 0
        return earliest < request.serial

    def can_be_undone(self, nbytes: int) -> bool:
        """Whether the store has room to evict all that has been given out of order, and this."""
        return min(self._overtaken, self.room.memory.taken) + nbytes <= self._store.room

    def note_overtaking(self, request: Request, nbytes: int) -> None:
        self._overtaken += nbytes
        self._last_overtaker = max(self._last_overtaker, request.serial)

    # What the driver really has.

    @property
    def ceiling(self) -> int:
        """The limit, or less for a while after the driver has refused."""
        if self._refused and perf_counter() > self._refused + _CEILING_LASTS:
            self.lift_ceiling()
        return self._ceiling

    def lower_ceiling(self, by: int) -> None:
        self._ceiling = max(min(self._ceiling, self.room.memory.taken - by), 0)
        self._refused = perf_counter()

    def lift_ceiling(self) -> None:
        self._ceiling, self._refused = self.room.memory.limit, 0.0

    # Layouts.

    def layout_of(self, request: Request) -> Layout:
        """Whole buffers, and rows that are here already, unless only the exact rows fit."""
        if not request.exact:
            layout = Layout(request, self._goes_whole)
            if self.fits(layout, self.ceiling) and not layout.has_overlaps():
                return layout
        return Layout(request, None)

    def fits(self, layout: Layout, total: int) -> bool:
        return layout.nbytes <= total and layout.largest <= self.room.memory.max_allocation

    def _goes_whole(self, holding: Holding) -> bool:
        """A large buffer would be moved for the sake of a few rows, and so would one whose last
        load has not paid off. But extents are joined only through the store, so without room there
        it is safer whole."""
        nbytes, memory = holding.nbytes, self.room.memory
        if nbytes > min(self._ceiling, memory.max_allocation):
            return False
        free = self._ceiling - memory.taken
        is_cheap = nbytes <= max(self._ceiling // 4, free) and holding.credit >= 0
        return is_cheap or nbytes > self._store.room
