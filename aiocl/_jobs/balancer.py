"""Deciding which device gets the next job, and when.

Jobs wait in *lines*, one for each `map` or function, and get a *slot* on a device. The rule:

    A device with a free slot takes the first job of a line, unless it would finish that job
    later than the other devices would finish the whole line.

With a long line, every device works. Near the end, and for a lone `run`, a slow device gets
nothing that a fast one would finish sooner. A device that has not been timed gets one job.
When a line is empty, a free device repeats an idempotent job that it would finish sooner.
"""

from __future__ import annotations

import functools
import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import anyio

from aiocl._errors import ClosedError, DeviceLostError, Error, OverloadedError
from aiocl._jobs.speed import Speed

if TYPE_CHECKING:
    from aiocl._handles.device import Device

PER_DEVICE = 3  # One job uploading, one computing and one downloading.
RECHECK_SECONDS = 0.02  # A job becomes a straggler by the clock alone, so look this often.
_KINDS_REMEMBERED = 256
_FIRST_JOB_DISCOUNT = 0.25  # How much of a first job's time may be its real cost.
_REPEAT_MARGIN = 1.5  # Repeat a job only if that is expected to be this much sooner.
_RETIME_AFTER = 20  # A shunned device is timed again after this many of its job times,
_RETIME_SECONDS = 1.0  # and at least this long.


def kind_of(fn: Callable[..., Any]) -> Hashable:
    """Jobs of one kind are expected to take similar times. Closures of one def are one kind."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    kind: Any = getattr(fn, "__code__", type(fn))
    return kind  # type: ignore[no-any-return]


class Ticket:
    """One job's place in a line. `grant` and `refuse` are called in the balancer's turn."""

    __slots__ = ("cost", "grant", "refuse", "settled", "slots")

    def __init__(
        self, cost: float, grant: Callable[[Slot], None], refuse: Callable[[Error], None]
    ) -> None:
        self.cost = cost
        self.grant = grant
        self.refuse = refuse
        self.slots: list[Slot] = []
        self.settled = False  # It has its result, or nobody wants one.


class Slot:
    """One attempt at a job on one device."""

    __slots__ = ("alone", "line", "seat", "speed", "ticket")

    def __init__(self, seat: _Seat, line: Line, ticket: Ticket) -> None:
        self.seat = seat
        self.line = line
        self.ticket = ticket
        self.speed = line.speeds[seat.device]
        self.alone = not seat.slots

    @property
    def device(self) -> Device:
        return self.seat.device


class _Seat:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.slots: list[Slot] = []
        self.since = 0.0  # When the device began the oldest of its jobs.

    def backlog(self, now: float, until: Slot | None = None) -> float:
        """Seconds until its jobs are through. An overdue one will take as long again."""
        total = 0.0
        for index, slot in enumerate(self.slots):
            expected = slot.speed.seconds * slot.ticket.cost
            total += abs(expected - (now - self.since)) if index == 0 else expected
            if slot is until:
                break
        return total


class Line:
    def __init__(
        self,
        balancer: Balancer,
        kind: Hashable,
        devices: Sequence[Device],
        per_device: int | None,
        idempotent: bool,
    ) -> None:
        self.seats = [balancer.seats[device] for device in devices]
        self.speeds = balancer.speeds_of(kind)
        self.per_device = per_device
        self.idempotent = idempotent
        self.tickets: OrderedDict[Ticket, None] = OrderedDict()
        self.cost = 0.0  # Of the tickets.
        self.to_come: Callable[[], float] = lambda: 0.0  # Jobs that have no ticket yet.
        self.running = 0
        self.endless = False  # Jobs keep arriving, as in a service.


class Balancer:
    def __init__(self, devices: Sequence[Device]) -> None:
        self.seats = {device: _Seat(device) for device in devices}
        self._shared: WeakValueDictionary[Hashable, Line] = WeakValueDictionary()
        self._lines: OrderedDict[Line, None] = OrderedDict()
        self._speeds: OrderedDict[Hashable, dict[Device, Speed]] = OrderedDict()
        self._closed = False

    def speeds_of(self, kind: Hashable) -> dict[Device, Speed]:
        if kind not in self._speeds:
            self._speeds[kind] = {device: Speed() for device in self.seats}
            if len(self._speeds) > _KINDS_REMEMBERED:
                self._speeds.popitem(last=False)
        self._speeds.move_to_end(kind)
        return self._speeds[kind]

    def shared_line(self, kind: Hashable, devices: Sequence[Device], idempotent: bool) -> Line:
        """The line in which all single jobs of this kind wait."""
        key = kind, tuple(devices), idempotent
        line = self._shared.get(key)
        if line is None:
            line = self._shared[key] = Line(self, kind, devices, None, idempotent)
            line.endless = True
        return line

    async def acquire(self, line: Line, cost: float, max_waiting: int | None = None) -> Slot:
        """Wait for a slot, which the caller must `release`."""
        refusals: list[Error] = []
        over = anyio.Event()

        def refuse(error: Error) -> None:
            refusals.append(error)
            over.set()

        ticket = Ticket(cost, lambda _: over.set(), refuse)
        self.join(line, ticket)
        try:
            self.admit(line, ticket, max_waiting)
            await over.wait()
        except BaseException:
            self.leave(line, ticket)
            if ticket.slots:
                self.release(ticket.slots[0], False)
            self.dispatch()
            raise
        if refusals:
            raise refusals.pop()
        return ticket.slots[0]

    def admit(self, line: Line, ticket: Ticket, max_waiting: int | None) -> None:
        self.dispatch()
        if max_waiting is not None and ticket in line.tickets and len(line.tickets) > max_waiting:
            raise OverloadedError(f"{max_waiting} jobs are waiting already, which is max_waiting.")

    def join(self, line: Line, ticket: Ticket, *, front: bool = False) -> None:
        line.tickets[ticket] = None
        line.tickets.move_to_end(ticket, last=not front)
        line.cost += ticket.cost
        self._lines[line] = None

    def leave(self, line: Line, ticket: Ticket) -> None:
        if ticket in line.tickets:
            del line.tickets[ticket]
            line.cost = line.cost - ticket.cost if line.tickets else 0.0

    def release(self, slot: Slot, finished: bool) -> None:
        """An attempt is over. One that was overtaken shows only that it takes longer."""
        seat, speed, now = slot.seat, slot.speed, perf_counter()
        if slot not in seat.slots:
            return
        seconds = (now - seat.since) / slot.ticket.cost
        if finished or (seat.slots[0] is slot and slot.ticket.settled and seconds > speed.seconds):
            speed.learn(seconds, now, slot.alone and len(seat.slots) == 1)
        if finished or seat.slots[0] is slot:
            seat.since = now
        seat.slots.remove(slot)
        slot.ticket.slots.remove(slot)
        slot.line.running -= 1

    def close(self) -> None:
        self._closed = True
        self.dispatch()

    def dispatch(self) -> None:
        """Grant every slot that should be granted now. Lines take turns."""
        now = perf_counter()
        granted = True
        while granted:
            granted = False
            for line in list(self._lines):
                if self._serve(line, now):
                    self._lines.move_to_end(line)
                    granted = True
                elif not line.tickets and not line.running:
                    del self._lines[line]

    def _serve(self, line: Line, now: float) -> bool:
        seats = [seat for seat in line.seats if not seat.device.lost]
        if self._closed or not seats:
            while line.tickets:
                ticket = next(iter(line.tickets))
                self.leave(line, ticket)
                ticket.refuse(
                    ClosedError("The runtime is closed.")
                    if self._closed
                    else DeviceLostError("Every device that this job may use has been lost.")
                )
            return False
        free = [seat for seat in seats if self._has_room(line, seat, len(seats))]
        if not free:
            return False
        seat: _Seat | None = None
        if line.tickets:
            ticket = next(iter(line.tickets))
            seat = free[0] if len(seats) == 1 else self._choose(line, ticket, free, seats, now)
            if seat is not None:
                self.leave(line, ticket)
        elif line.idempotent and (repeat := self._straggler(line, free, now)):
            seat, ticket = repeat
        if seat is None:
            return False
        slot = Slot(seat, line, ticket)
        if not seat.slots:
            seat.since = now
        seat.slots.append(slot)
        ticket.slots.append(slot)
        line.running += 1
        ticket.grant(slot)
        return True

    @staticmethod
    def _has_room(line: Line, seat: _Seat, choices: int) -> bool:
        if line.per_device is not None:
            return len(seat.slots) < line.per_device
        if choices > 1 and line.speeds[seat.device].samples < 2:
            # Until it is timed, a device might be hundreds of times slower than the rest.
            return len(seat.slots) < PER_DEVICE and not any(s.line is line for s in seat.slots)
        return len(seat.slots) < PER_DEVICE

    @staticmethod
    def _choose(
        line: Line, ticket: Ticket, free: list[_Seat], seats: list[_Seat], now: float
    ) -> _Seat | None:
        each, backlog = {}, {}
        for seat in seats:
            speed = line.speeds[seat.device]
            backlog[seat] = seat.backlog(now)
            each[seat] = max(speed.seconds, 1e-6)
            if seat.slots and seat.slots[0].speed is speed:  # Overdue: it may have slowed down.
                each[seat] = max(each[seat], (now - seat.since) / seat.slots[0].ticket.cost)
        for seat in sorted(free, key=lambda seat: len(seat.slots)):
            if _needs_timing(line, seat, now):
                return seat
        work = line.cost + line.to_come()
        for seat in sorted(free, key=lambda seat: backlog[seat] + ticket.cost * each[seat]):
            others = [other for other in seats if other is not seat]
            # The soonest of idle devices always passes, so a line never stalls.
            deadline = max(
                (work + sum(backlog[o] / each[o] for o in others))
                / sum(1 / each[o] for o in others),
                min(backlog[o] + ticket.cost * each[o] for o in others),
            )
            doubt = _FIRST_JOB_DISCOUNT if line.speeds[seat.device].samples == 1 else 1.0
            if backlog[seat] + ticket.cost * each[seat] * doubt <= deadline:
                return seat
        return None

    @staticmethod
    def _straggler(line: Line, free: list[_Seat], now: float) -> tuple[_Seat, Ticket] | None:
        best, gain = None, 0.0
        for seat in free:
            speed = line.speeds[seat.device]
            for slot in (s for other in line.seats if other is not seat for s in other.slots):
                if (
                    not speed.samples
                    or slot.line is not line
                    or len(slot.ticket.slots) > 1
                    or slot.ticket.settled
                ):
                    continue
                theirs = slot.seat.backlog(now, slot) if slot.speed.samples else math.inf
                mine = seat.backlog(now) + slot.ticket.cost * speed.seconds
                if theirs - _REPEAT_MARGIN * mine > gain:
                    best, gain = (seat, slot.ticket), theirs - _REPEAT_MARGIN * mine
        return best


def _needs_timing(line: Line, seat: _Seat, now: float) -> bool:
    speed = line.speeds[seat.device]
    if not speed.samples:
        return not seat.slots or line.per_device is not None
    # The end of a map is no time for experiments, but a service's line is always short.
    stale = now - speed.updated > max(_RETIME_AFTER * speed.seconds, _RETIME_SECONDS)
    return (
        stale
        and line.endless
        and not seat.slots
        and any(other.updated > speed.updated + _RETIME_SECONDS for other in line.speeds.values())
    )
