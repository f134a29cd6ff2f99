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
alike share a *workload*, and a decision looks at only a few of them.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right, insort
from collections import OrderedDict, deque
from collections.abc import Hashable, Sequence
from itertools import islice
from time import perf_counter
from typing import NamedTuple
from weakref import WeakValueDictionary

import anyio.lowlevel

from aiocl._errors import ClosedError, DeviceLostError, Error, OverloadedError
from aiocl._features.jobs.appetite import Appetite
from aiocl._features.jobs.choice import (
    RECHECK_SECONDS,
    choose,
    may_have_more,
    next_ticket,
    straggler,
)
from aiocl._features.jobs.lines import FEW, DeviceLoad, JobLine, Slot, Terms, Ticket, Workload
from aiocl._features.jobs.protocols import Device, Distances
from aiocl._features.jobs.signal import Signal
from aiocl._features.speed import Speed
from aiocl._loop import Loop, current_loop

_KINDS_REMEMBERED = 256
_BRIEF = 0.5e-3
_MOST_RENEWALS = 15
_FEW_LEFT = 4


class _Kind(NamedTuple):
    """What is known of one function's jobs."""

    speeds: dict[Device, Speed]
    appetites: dict[DeviceLoad, Appetite]


class Balancer:
    def __init__(self, devices: Sequence[Device], distances: Distances) -> None:
        self.distances = distances
        self.loads = {device: DeviceLoad(device) for device in devices}
        self._shared: WeakValueDictionary[Hashable, JobLine] = WeakValueDictionary()
        self._alike: WeakValueDictionary[Hashable, Workload] = WeakValueDictionary()
        self._workloads: OrderedDict[Workload, None] = OrderedDict()  # Those that may want a slot.
        self._kinds: OrderedDict[Hashable, _Kind] = OrderedDict()
        # So that they outlast a pause in a service.
        self._recent: deque[JobLine] = deque(maxlen=FEW)
        self._rechecks_on: Loop | None = None  # The loop that is to call `_recheck`.
        self._closed = False

    def _kind(self, kind: Hashable) -> _Kind:
        if kind not in self._kinds:
            speeds = {device: Speed() for device in self.loads}
            self._kinds[kind] = _Kind(
                speeds, {load: Appetite(load.device) for load in self.loads.values()}
            )
            if len(self._kinds) > _KINDS_REMEMBERED:
                self._kinds.popitem(last=False)
        self._kinds.move_to_end(kind)
        return self._kinds[kind]

    def appetites_of(self, kind: Hashable) -> dict[DeviceLoad, Appetite]:
        """For a new map."""
        appetites = self._kind(kind).appetites
        for appetite in appetites.values():
            appetite.least = 1
        return appetites

    def new_line(self, kind: Hashable, terms: Terms) -> JobLine:
        devices, per_device, idempotent, priority = terms
        key, speeds = (kind, devices, per_device, idempotent), self._kind(kind).speeds
        workload = self._alike.get(key)
        if workload is None:
            loads = [self.loads[device] for device in devices]
            workload = self._alike[key] = Workload(loads, speeds, per_device, idempotent)
        return JobLine(workload, priority)

    def shared_line(self, kind: Hashable, terms: Terms) -> JobLine:
        """The line in which all single jobs of this kind wait."""
        key = kind, terms
        line = self._shared.get(key)
        if line is None:
            line = self._shared[key] = self.new_line(kind, terms)
            line.endless = True
            self._recent.append(line)
        return line

    async def acquire(
        self, line: JobLine, cost: float, item: object = None, max_waiting: int | None = None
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

    def admit(self, line: JobLine, ticket: Ticket, max_waiting: int | None) -> None:
        self.dispatch()
        if max_waiting is None or ticket not in line.tickets:
            return
        singles = line.workload.singles
        if len(singles) - bisect_left(singles, line.priority) > max_waiting:
            raise OverloadedError(f"{max_waiting} jobs are waiting already, which is max_waiting.")

    def join(self, line: JobLine, ticket: Ticket, *, front: bool = False) -> None:
        line.tickets[ticket] = None
        if front:
            line.tickets.move_to_end(ticket, last=False)
        for device in ticket.homes if ticket.distances else ():
            line.at_home.setdefault(device, OrderedDict())[ticket] = None
        if line.endless:
            insort(line.workload.singles, line.priority)
        line.workload.cost += ticket.cost
        line.workload.waiting.add(line)
        self._workloads[line.workload] = None

    def leave(self, line: JobLine, ticket: Ticket) -> None:
        if ticket in line.tickets:
            del line.tickets[ticket]
            for device in ticket.homes if ticket.distances else ():
                del line.at_home[device][ticket]
            workload = line.workload
            if line.endless:
                del workload.singles[bisect_right(workload.singles, line.priority) - 1]
            if not line.tickets:
                workload.waiting.remove(line)
            workload.cost = workload.cost - ticket.cost if workload.waiting.priorities else 0.0

    def release(self, slot: Slot, finished: bool) -> None:
        """Free the slot, and time its job. If another attempt has won, this counts as half done."""
        load, line, speed, now = slot.load, slot.line, slot.speed, perf_counter()
        workload = line.workload
        if slot not in load.slots:
            return
        interval, cost = now - load.since, slot.ticket.cost
        if finished:
            load.note_order(slot)
            # Overlapping jobs may end in a burst, so the time since the last result tells little
            # of one. But among other kinds of job, it is the only way to tell them apart.
            speed.measure((now - slot.began) / slot.depth if slot.depth else interval / cost)
            for other in workload.loads:
                if other is not load:
                    workload.speeds[other.device].missed += (
                        interval * (1 + slot.renewals) / (len(workload.loads) - 1)
                    )
        elif slot.overtaken and load.oldest is slot:
            speed.measure(max(2 * interval / cost, speed.seconds))
        if finished or load.oldest is slot:
            load.since = now
        load.remove(slot)
        slot.ticket.slots.remove(slot)
        line.held[load] -= 1
        line.running -= 1
        if line.appetites:
            line.appetites[load].end(slot.began, now, finished)
        if workload.idempotent:
            line.unrepeated[load].pop(slot, None)
            _note_attempts(slot.ticket)
            if not line.running:
                del workload.repeatable[line]

    def renew(self, slot: Slot) -> Slot | None:
        """Give a finished job's place straight to the next job of its line, and return that slot.
        Choosing a device costs more than a brief job does. None if a choice is needed."""
        load, line, speed = slot.load, slot.line, slot.speed
        workload, tickets = line.workload, line.tickets
        if slot.renewals == _MOST_RENEWALS or not (speed.is_measured and speed.seconds < _BRIEF):
            return None
        # Each ticket of a map costs one, so the equality means that no other line is waiting.
        if (
            len(self._workloads) > 1
            or not _FEW_LEFT < len(tickets) == workload.cost
            or line.at_home
        ):
            return None
        if self._closed or load.device.lost or workload.idempotent or line.endless:
            return None
        ticket, _ = tickets.popitem(last=False)
        workload.cost -= 1.0
        load.since = perf_counter()
        del load.slots[slot]
        slot.ticket.slots.clear()
        renewed = Slot(load, line, ticket, load.since, slot.depth, slot.renewals + 1)
        load.slots[renewed] = None
        load.granted += 1
        ticket.slots.append(renewed)
        return renewed

    def close(self) -> None:
        self._closed = True
        self.dispatch()

    def dispatch(self) -> None:
        """Grant every slot that should be granted now. Workloads and their lines take turns."""
        now = perf_counter()
        while True:
            served = None
            workloads = list(self._workloads)
            if len(workloads) > 1:
                workloads.sort(key=_urgency, reverse=True)
            for workload in workloads:
                urgency = _urgency(workload)
                if served is not None and urgency < served:
                    break
                if self._serve(workload, now):
                    self._workloads.move_to_end(workload)
                    served = urgency
                elif not workload.waiting.priorities and not workload.repeatable:
                    del self._workloads[workload]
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

    def _serve(self, workload: Workload, now: float) -> bool:
        loads, roomy = [], []
        for each in workload.loads:
            if not each.device.lost:
                loads.append(each)
                if (taken := len(each.slots)) < workload.limit or taken < each.capacity:
                    roomy.append(each)
        if self._closed or not loads:
            self._refuse(workload)
            return False
        if not roomy:
            return False
        passes = 0
        for line in workload.waiting:
            if not (free := self._free_for(line, roomy, len(loads), now)):
                continue
            first = ticket = next(iter(line.tickets))
            load: DeviceLoad | None = free[0]
            if len(loads) > 1:
                ticket = next_ticket(line, free) if line.at_home else first
                load = choose(line, ticket, free, loads, now)
                if load is not None and ticket is first and line.at_home:
                    ticket = next_ticket(line, [load])
            if load is not None:
                line.passed = 0 if ticket is first else line.passed + 1
                workload.waiting.end_turn(line)
                self.leave(line, ticket)
                self._grant(load, line, ticket, now)
                return True
            self._recheck_soon()
            if (passes := passes + 1) == FEW:  # The others would reason as these did.
                break
        if workload.repeatable and len(loads) > 1:
            self._recheck_soon()
        for line in list(islice(workload.repeatable, FEW)):
            workload.repeatable.move_to_end(line)
            free = self._free_for(line, roomy, len(loads), now)
            if free and not line.tickets and (repeat := straggler(line, free, now)):
                self._grant(repeat[0], line, repeat[1], now)
                return True
        return False

    def _free_for(
        self, line: JobLine, roomy: list[DeviceLoad], choices: int, now: float
    ) -> list[DeviceLoad]:
        free = []
        for load in roomy:
            if may_have_more(line, load, choices):
                if not line.appetites or line.appetites[load].allows(now):
                    free.append(load)
                else:
                    self._recheck_soon()
        return free

    def _refuse(self, workload: Workload) -> None:
        for line in list(workload.waiting):
            if workload.idempotent and line.running and not self._closed:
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

    def _grant(self, load: DeviceLoad, line: JobLine, ticket: Ticket, now: float) -> None:
        slot = Slot(load, line, ticket, now, load.depth_with(line.workload, ticket.cost))
        slot.speed.missed = 0.0
        if not load.slots:
            load.since = now
        load.add(slot)
        ticket.slots.append(slot)
        line.held[load] += 1
        line.running += 1
        if line.appetites:
            line.appetites[load].begin(now)
        if line.workload.idempotent:
            line.workload.repeatable[line] = None
            _note_attempts(ticket)
        ticket.grant(slot)


def _urgency(workload: Workload) -> float:
    return workload.waiting.priorities[-1] if workload.waiting.priorities else -math.inf


def _note_attempts(ticket: Ticket) -> None:
    for slot in ticket.slots:
        unrepeated = slot.line.unrepeated.setdefault(slot.load, OrderedDict())
        if len(ticket.slots) == 1:
            unrepeated[slot] = None
        else:
            unrepeated.pop(slot, None)
