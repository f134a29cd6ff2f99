"""Deciding which device gets the next job, and when.

Jobs wait in *lines*, one for each `map` or function, and get a *slot* on a device. The rule:

    A device with a free slot takes the first job of a line, unless it would finish that job
    later than the other devices would finish the whole line.

With a long line, every device works. Near the end, and for a lone `run`, a slow device gets
nothing that a fast one would finish sooner. A device that has not been timed gets one job, and
so does one that has been passed over for long. When a line is empty, a free device repeats an
idempotent job that it would finish sooner.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from time import perf_counter
from typing import Any
from weakref import WeakValueDictionary

import anyio
import anyio.lowlevel

from aiocl._errors import ClosedError, DeviceLostError, Error, OverloadedError
from aiocl._jobs.protocols import Device
from aiocl._jobs.signal import Signal
from aiocl._jobs.speed import TINY, Speed

PER_DEVICE = 3  # One job uploading, one computing and one downloading.
RECHECK_SECONDS = 0.02  # A job becomes a straggler by the clock alone, so look this often.
_KINDS_REMEMBERED = 256
_FIRST_JOB_DISCOUNT = 0.5  # The rest of a first job's time may be compilation.
_REPEAT_MARGIN = 1.5  # Repeat a job only if that is expected to be this much sooner.


def kind_of(fn: Callable[..., Any]) -> Hashable:
    """Jobs of one kind are expected to take similar times. Closures of one def are one kind."""
    while isinstance(fn := inspect.unwrap(fn), functools.partial):
        fn = fn.func
    kind: Any = getattr(fn, "__code__", type(fn))
    return kind  # type: ignore[no-any-return]


class Ticket:
    """One job's place in a line. Its callbacks are called in the balancer's turn.

    `watch` says that the job passed up a free device to wait for a better one. That one may
    stall, and the balancer has no timer, so the owner must now `dispatch` from time to time.
    """

    __slots__ = ("cost", "grant", "refuse", "settled", "slots", "watch")

    def __init__(
        self,
        cost: float,
        grant: Callable[[Slot], None],
        refuse: Callable[[Error], None],
        watch: Callable[[], None],
    ) -> None:
        self.cost = cost
        self.grant = grant
        self.refuse = refuse
        self.watch = watch
        self.slots: list[Slot] = []
        self.settled = False  # It has its result, or nobody wants one.


class Slot:
    """One attempt at a job on one device."""

    __slots__ = ("began", "depth", "line", "overtaken", "seat", "speed", "ticket")

    def __init__(self, seat: _Seat, line: Line, ticket: Ticket, now: float) -> None:
        self.seat = seat
        self.line = line
        self.ticket = ticket
        self.speed = line.speeds[seat.device]
        self.began = now
        self.depth = len(seat.slots) + 1
        self.overtaken = False  # Another attempt has finished the job.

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
        self.limit = per_device or PER_DEVICE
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
        changed = Signal()
        watching = False

        def refuse(error: Error) -> None:
            refusals.append(error)
            changed.notify()

        def watch() -> None:
            nonlocal watching
            if not watching:
                watching = True
                changed.notify()

        ticket = Ticket(cost, lambda _: changed.notify(), refuse, watch)
        await anyio.lowlevel.checkpoint()
        self.join(line, ticket)
        try:
            self.admit(line, ticket, max_waiting)
            while ticket in line.tickets:
                if not watching:
                    await changed.wait()
                    continue
                with anyio.move_on_after(RECHECK_SECONDS):
                    await changed.wait()
                self.dispatch()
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
        if max_waiting is not None and ticket in line.tickets and len(line.tickets) > max_waiting:
            raise OverloadedError(f"{max_waiting} jobs are waiting already, which is max_waiting.")

    def join(self, line: Line, ticket: Ticket, *, front: bool = False) -> None:
        line.tickets[ticket] = None
        if front:
            line.tickets.move_to_end(ticket, last=False)
        line.cost += ticket.cost
        self._lines[line] = None

    def leave(self, line: Line, ticket: Ticket) -> None:
        if ticket in line.tickets:
            del line.tickets[ticket]
            line.cost = line.cost - ticket.cost if line.tickets else 0.0

    def release(self, slot: Slot, finished: bool) -> None:
        """An attempt is over. One that was overtaken is thought to have been half done."""
        seat, speed, now = slot.seat, slot.speed, perf_counter()
        if slot not in seat.slots:
            return
        interval, cost = now - seat.since, slot.ticket.cost
        if finished:
            depth = max(slot.depth, len(seat.slots))
            speed.learn(interval / cost, (now - slot.began) / cost, depth)
            for other in slot.line.seats:
                if other is not seat:
                    slot.line.speeds[other.device].missed += interval / (len(slot.line.seats) - 1)
        elif slot.overtaken and seat.slots[0] is slot:
            speed.learn(max(2 * interval / cost, speed.seconds), 0.0, 1)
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
        seats, free = [], []
        for candidate in line.seats:
            if not candidate.device.lost:
                seats.append(candidate)
        if not seats and line.idempotent and line.running and not self._closed:
            # A refusal would cancel the running jobs before they have seen the loss, and
            # `finish` would then raise it a second time.
            return False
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
        if line.running >= line.limit * len(line.seats):  # Every seat is full, so ask none.
            return False
        for candidate in seats:
            if _has_room(line, candidate, len(seats)):
                free.append(candidate)
        if not free:
            return False
        seat: _Seat | None = None
        if line.tickets:
            ticket = next(iter(line.tickets))
            seat = free[0] if len(seats) == 1 else _choose(line, ticket, free, seats, now)
            if seat is None:
                ticket.watch()
            else:
                self.leave(line, ticket)
        elif line.idempotent and (repeat := _straggler(line, free, now)):
            seat, ticket = repeat
        if seat is None:
            return False
        slot = Slot(seat, line, ticket, now)
        slot.speed.missed = 0.0
        if not seat.slots:
            seat.since = now
        seat.slots.append(slot)
        ticket.slots.append(slot)
        line.running += 1
        ticket.grant(slot)
        return True


def _has_room(line: Line, seat: _Seat, choices: int) -> bool:
    """A device holds as many jobs as the most generous line on it allows, so none starves."""
    own, capacity = 0, line.limit
    for slot in seat.slots:
        own += slot.line is line
        if slot.line.limit > capacity:
            capacity = slot.line.limit
    # Until it is timed, a device might be hundreds of times slower than the rest.
    on_trial = line.per_device is None and choices > 1 and line.speeds[seat.device].samples < 2
    return own < (1 if on_trial else line.limit) and len(seat.slots) < capacity


def _needs_timing(line: Line, seat: _Seat, cost: float) -> bool:
    speed = line.speeds[seat.device]
    if not speed.samples:
        return not seat.slots or line.per_device is not None
    if seat.slots:
        return False
    # The end of a map is no time for a second trial, but a service's line is always short.
    return (speed.samples == 1 and (line.endless or line.idempotent)) or speed.is_stale(cost)


def _seconds_each(line: Line, seat: _Seat, now: float) -> float:
    """The time to expect for one unit of this line's cost."""
    speed = line.speeds[seat.device]
    seconds = speed.seconds
    if not speed.samples:
        seconds = min((s.seconds for s in line.speeds.values() if s.samples), default=0.0)
    if seat.slots and seat.slots[0].speed is speed:  # If that is overdue, it has slowed down.
        seconds = max(seconds, (now - seat.since) / seat.slots[0].ticket.cost)
    return max(seconds, TINY)


def _choose(
    line: Line, ticket: Ticket, free: list[_Seat], seats: list[_Seat], now: float
) -> _Seat | None:
    cost = ticket.cost
    if trials := [seat for seat in free if _needs_timing(line, seat, cost)]:
        return min(trials, key=lambda seat: (len(seat.slots), line.speeds[seat.device].samples))
    each = {seat: _seconds_each(line, seat, now) for seat in seats}
    backlog = {seat: seat.backlog(now) for seat in seats}
    finish = {seat: backlog[seat] + cost * each[seat] for seat in seats}
    work = line.cost + line.to_come()
    for seat in sorted(free, key=finish.__getitem__):
        jobs, rate, soonest = work, 0.0, math.inf
        for other in seats:
            if other is not seat:
                jobs += backlog[other] / each[other]
                rate += 1 / each[other]
                soonest = min(soonest, finish[other])
        mine = finish[seat]
        if line.speeds[seat.device].samples == 1:
            # What the others spent on their first job, such as a build, it spent too.
            warm_up = max(speed.warm_up for speed in line.speeds.values())
            mine = backlog[seat] + cost * max(each[seat] - warm_up, 0) * _FIRST_JOB_DISCOUNT
        # The soonest of idle devices always passes, so a line never stalls.
        if mine <= max(jobs / rate, soonest):
            return seat
    return None


def _straggler(line: Line, free: list[_Seat], now: float) -> tuple[_Seat, Ticket] | None:
    """The running job that would gain most from a second attempt, and where."""
    best, gain = None, 0.0
    for seat in free:
        speed = line.speeds[seat.device]
        if not speed.samples and seat.slots:
            continue
        for slot in (slot for other in line.seats if other is not seat for slot in other.slots):
            if slot.line is not line or len(slot.ticket.slots) > 1 or slot.ticket.settled:
                continue
            theirs = slot.seat.backlog(now, slot)
            mine = seat.backlog(now) + slot.ticket.cost * speed.seconds
            if not speed.samples:
                mine = RECHECK_SECONDS  # Worth a trial, unless the job is about to end.
            elif not slot.speed.samples:
                theirs = math.inf
            if theirs - _REPEAT_MARGIN * mine > gain:
                best, gain = (seat, slot.ticket), theirs - _REPEAT_MARGIN * mine
    return best
