"""Deciding which device gets the next job, and when.

Jobs wait in *lines*, one for each `map` or function, and get a *slot* on a device. The rule:

    A device with a free slot takes the first job of a line, unless it would finish that job
    later than the other devices would finish that line and all like it.

With a long line, every device works. Near the end, and for a lone `run`, a slow device gets
nothing that a fast one would finish sooner. A device that has not been timed gets one job, and
so does one that has been passed over for long. When a line is empty, a free device repeats an
idempotent job that it would finish sooner. Bringing a job's buffers counts as part of its time, and
a device looks first for a job whose buffers it has.

Lines of a higher priority are served first, and others of one priority take turns. Lines that are
alike share a *hall*, and a decision looks at only a few of them.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right, insort
from collections import OrderedDict, deque
from collections.abc import Hashable, Sequence
from itertools import islice
from time import perf_counter
from weakref import WeakValueDictionary

import anyio.lowlevel

from aiocl._errors import ClosedError, DeviceLostError, Error, OverloadedError
from aiocl._features.jobs.choice import (
    RECHECK_SECONDS,
    choose,
    may_have_more,
    next_ticket,
    straggler,
)
from aiocl._features.jobs.lines import FEW, Hall, Line, Seat, Slot, Terms, Ticket
from aiocl._features.jobs.protocols import Device, Distances
from aiocl._features.jobs.signal import Signal
from aiocl._features.speed import JobSpeed
from aiocl._loop import Loop, current_loop

_KINDS_REMEMBERED = 256
_BRIEF = 0.5e-3
_MOST_RENEWALS = 15
_FEW_LEFT = 4


class Balancer:
    def __init__(self, devices: Sequence[Device], distances: Distances) -> None:
        self.distances = distances
        self.seats = {device: Seat(device) for device in devices}
        self._shared: WeakValueDictionary[Hashable, Line] = WeakValueDictionary()
        self._alike: WeakValueDictionary[Hashable, Hall] = WeakValueDictionary()
        self._halls: OrderedDict[Hall, None] = OrderedDict()  # Those that may want a slot.
        self._speeds: OrderedDict[Hashable, dict[Device, JobSpeed]] = OrderedDict()
        self._recent: deque[Line] = deque(maxlen=FEW)  # So that they outlast a pause in a service.
        self._rechecks_on: Loop | None = None  # The loop that is to call `_recheck`.
        self._closed = False

    def _speeds_of(self, kind: Hashable) -> dict[Device, JobSpeed]:
        if kind not in self._speeds:
            self._speeds[kind] = {device: JobSpeed() for device in self.seats}
            if len(self._speeds) > _KINDS_REMEMBERED:
                self._speeds.popitem(last=False)
        self._speeds.move_to_end(kind)
        return self._speeds[kind]

    def new_line(self, kind: Hashable, terms: Terms) -> Line:
        devices, per_device, idempotent, priority = terms
        key, speeds = (kind, devices, per_device, idempotent), self._speeds_of(kind)
        hall = self._alike.get(key)
        if hall is None:
            seats = [self.seats[device] for device in devices]
            hall = self._alike[key] = Hall(seats, speeds, per_device, idempotent)
        return Line(hall, priority)

    def shared_line(self, kind: Hashable, terms: Terms) -> Line:
        """The line in which all single jobs of this kind wait."""
        key = kind, terms
        line = self._shared.get(key)
        if line is None:
            line = self._shared[key] = self.new_line(kind, terms)
            line.endless = True
            self._recent.append(line)
        return line

    async def acquire(
        self, line: Line, cost: float, item: object = None, max_waiting: int | None = None
    ) -> Slot:
        """Wait for a slot, which the caller must `release`."""
        refusals: list[Error] = []
        changed = Signal()

        def refuse(error: Error) -> None:
            refusals.append(error)
            changed.notify()

        ticket = Ticket(cost, lambda _: changed.notify(), refuse, self.distances(item))
        await anyio.lowlevel.checkpoint()
        self.join(line, ticket)
        try:
            self.admit(line, ticket, max_waiting)
            while ticket in line.tickets:
                await changed.wait()
            await anyio.lowlevel.checkpoint_if_cancelled()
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
        if max_waiting is None or ticket not in line.tickets:
            return
        singles = line.hall.singles
        if len(singles) - bisect_left(singles, line.priority) > max_waiting:
            raise OverloadedError(f"{max_waiting} jobs are waiting already, which is max_waiting.")

    def join(self, line: Line, ticket: Ticket, *, front: bool = False) -> None:
        line.tickets[ticket] = None
        if front:
            line.tickets.move_to_end(ticket, last=False)
        for device in ticket.homes if ticket.distances else ():
            line.at_home.setdefault(device, OrderedDict())[ticket] = None
        if line.endless:
            insort(line.hall.singles, line.priority)
        line.hall.cost += ticket.cost
        line.hall.waiting.add(line)
        self._halls[line.hall] = None

    def leave(self, line: Line, ticket: Ticket) -> None:
        if ticket in line.tickets:
            del line.tickets[ticket]
            for device in ticket.homes if ticket.distances else ():
                del line.at_home[device][ticket]
            hall = line.hall
            if line.endless:
                del hall.singles[bisect_right(hall.singles, line.priority) - 1]
            if not line.tickets:
                hall.waiting.remove(line)
            hall.cost = hall.cost - ticket.cost if hall.waiting.priorities else 0.0

    def release(self, slot: Slot, finished: bool) -> None:
        """An attempt is over. One that was overtaken is thought to have been half done."""
        seat, line, speed, now = slot.seat, slot.line, slot.speed, perf_counter()
        hall = line.hall
        if slot not in seat.slots:
            return
        interval, cost = now - seat.since, slot.ticket.cost
        if finished:
            depth = max(slot.depth, len(seat.slots))
            speed.learn(interval / cost, (now - slot.began) / cost, depth)
            for other in hall.seats:
                if other is not seat:
                    hall.speeds[other.device].missed += (
                        interval * (1 + slot.renewals) / (len(hall.seats) - 1)
                    )
        elif slot.overtaken and seat.oldest is slot:
            speed.learn(max(2 * interval / cost, speed.seconds), 0.0, 1)
        if finished or seat.oldest is slot:
            seat.since = now
        seat.remove(slot)
        slot.ticket.slots.remove(slot)
        line.held[seat] -= 1
        line.running -= 1
        if hall.idempotent:
            line.unrepeated[seat].pop(slot, None)
            _note_attempts(slot.ticket)
            if not line.running:
                del hall.repeatable[line]

    def renew(self, slot: Slot) -> Slot | None:
        """Its job has finished. A brief one costs less than a decision, so while only its line is
        waiting, the device goes on with the next few jobs of that. Returns the new slot."""
        seat, line, speed = slot.seat, slot.line, slot.speed
        hall, tickets = line.hall, line.tickets
        if slot.renewals == _MOST_RENEWALS or not (speed.is_measured and speed.seconds < _BRIEF):
            return None
        # With a cost of one for each ticket, the second test leaves no other line in the hall.
        if len(self._halls) > 1 or not _FEW_LEFT < len(tickets) == hall.cost or line.at_home:
            return None
        if self._closed or seat.device.lost or hall.idempotent or line.endless:
            return None
        ticket, _ = tickets.popitem(last=False)
        hall.cost -= 1.0
        seat.since = perf_counter()
        del seat.slots[slot]
        slot.ticket.slots.clear()
        renewed = Slot(seat, line, ticket, seat.since, slot.renewals + 1)
        seat.slots[renewed] = None
        seat.granted += 1
        ticket.slots.append(renewed)
        return renewed

    def close(self) -> None:
        self._closed = True
        self.dispatch()

    def dispatch(self) -> None:
        """Grant every slot that should be granted now. Halls take turns, and so do their lines."""
        now = perf_counter()
        while True:
            served = None
            halls = list(self._halls)
            if len(halls) > 1:
                halls.sort(key=_urgency, reverse=True)
            for hall in halls:
                urgency = _urgency(hall)
                if served is not None and urgency < served:
                    break
                if self._serve(hall, now):
                    self._halls.move_to_end(hall)
                    served = urgency
                elif not hall.waiting.priorities and not hall.repeatable:
                    del self._halls[hall]
            if served is None:
                return

    def _recheck_soon(self) -> None:
        """A job has passed up a free device to wait for a better one, or could be repeated. A
        device may stall meanwhile, and only the clock tells of that."""
        if self._rechecks_on is None or not self._rechecks_on.is_current():
            self._rechecks_on = current_loop()
            self._rechecks_on.call_later(RECHECK_SECONDS, self._recheck)

    def _recheck(self) -> None:
        self._rechecks_on = None
        self.dispatch()

    def _serve(self, hall: Hall, now: float) -> bool:
        seats, roomy = [], []
        for each in hall.seats:
            if not each.device.lost:
                seats.append(each)
                if (taken := len(each.slots)) < hall.limit or taken < each.capacity:
                    roomy.append(each)
        if self._closed or not seats:
            self._refuse(hall)
            return False
        if not roomy:
            return False
        passes = 0
        for line in hall.waiting:
            if not (free := [seat for seat in roomy if may_have_more(line, seat, len(seats))]):
                continue
            first = ticket = next(iter(line.tickets))
            seat: Seat | None = free[0]
            if len(seats) > 1:
                ticket = next_ticket(line, free) if line.at_home else first
                seat = choose(line, ticket, free, seats, now)
                if seat is not None and ticket is first and line.at_home:
                    ticket = next_ticket(line, [seat])
            if seat is not None:
                line.passed = 0 if ticket is first else line.passed + 1
                hall.waiting.end_turn(line)
                self.leave(line, ticket)
                self._grant(seat, line, ticket, now)
                return True
            self._recheck_soon()
            if (passes := passes + 1) == FEW:  # The others would reason as these did.
                break
        if hall.repeatable and len(seats) > 1:
            self._recheck_soon()
        for line in list(islice(hall.repeatable, FEW)):
            hall.repeatable.move_to_end(line)
            free = [seat for seat in roomy if may_have_more(line, seat, len(seats))]
            if free and not line.tickets and (repeat := straggler(line, free, now)):
                self._grant(repeat[0], line, repeat[1], now)
                return True
        return False

    def _refuse(self, hall: Hall) -> None:
        for line in list(hall.waiting):
            if hall.idempotent and line.running and not self._closed:
                # A refusal would cancel the running jobs before they have seen the loss, and
                # `finish` would then raise it a second time.
                continue
            while line.tickets:
                ticket = next(iter(line.tickets))
                self.leave(line, ticket)
                ticket.refuse(
                    ClosedError("The runtime is closed.")
                    if self._closed
                    else DeviceLostError("Every device that this job may use has been lost.")
                )

    def _grant(self, seat: Seat, line: Line, ticket: Ticket, now: float) -> None:
        slot = Slot(seat, line, ticket, now)
        slot.speed.missed = 0.0
        if not seat.slots:
            seat.since = now
        seat.add(slot)
        ticket.slots.append(slot)
        line.held[seat] += 1
        line.running += 1
        if line.hall.idempotent:
            line.hall.repeatable[line] = None
            _note_attempts(ticket)
        ticket.grant(slot)


def _urgency(hall: Hall) -> float:
    return hall.waiting.priorities[-1] if hall.waiting.priorities else -math.inf


def _note_attempts(ticket: Ticket) -> None:
    for slot in ticket.slots:
        unrepeated = slot.line.unrepeated.setdefault(slot.seat, OrderedDict())
        if len(ticket.slots) == 1:
            unrepeated[slot] = None
        else:
            unrepeated.pop(slot, None)
