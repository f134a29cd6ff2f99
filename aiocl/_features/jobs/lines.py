"""Where jobs wait and where they run. Only the balancer changes these."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

from aiocl._errors import Error
from aiocl._features.jobs.appetite import Appetite
from aiocl._features.jobs.protocols import Device
from aiocl._features.speed import Speed

PER_DEVICE = 3  # One job uploading, one computing and one downloading.
FEW = 8  # The most slots or lines that one decision looks at.


class Terms(NamedTuple):
    """What the caller has asked for its jobs."""

    devices: tuple[Device, ...]
    per_device: int | None
    idempotent: bool = False
    priority: int = 0


class Ticket:
    """One job's place in a line. Its callbacks are called in the balancer's turn."""

    __slots__ = ("cost", "distances", "grant", "refuse", "settled", "slots")

    def __init__(
        self,
        cost: float,
        grant: Callable[[Slot], None],
        refuse: Callable[[Error], None],
        distances: dict[Device, float] | None,
    ) -> None:
        self.cost = cost
        self.distances = distances  # Seconds to bring its buffers, if devices have any of them.
        self.grant = grant
        self.refuse = refuse
        self.slots: list[Slot] = []
        self.settled = False  # It has its result, or nobody wants one.

    @property
    def homes(self) -> list[Device]:
        if not self.distances:
            return []
        least, most = min(self.distances.values()), max(self.distances.values())
        return [device for device, seconds in self.distances.items() if seconds == least < most]


class Slot:
    """One attempt at a job on one device."""

    __slots__ = (
        "began",
        "depth",
        "line",
        "load",
        "overtaken",
        "renewals",
        "serial",
        "speed",
        "ticket",
    )

    def __init__(
        self,
        load: DeviceLoad,
        line: JobLine,
        ticket: Ticket,
        now: float,
        depth: float,
        renewals: int = 0,
    ) -> None:
        self.load = load
        self.line = line
        self.ticket = ticket
        self.speed = line.workload.speeds[load.device]
        self.began = now
        self.serial = load.granted
        self.depth = depth  # See `DeviceLoad.depth_with`.
        self.renewals = renewals  # How many before it have had its place without a decision.
        self.overtaken = False  # Another attempt has finished the job.

    @property
    def device(self) -> Device:
        return self.load.device


class DeviceLoad:
    """A device's slots, oldest first."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.slots: OrderedDict[Slot, None] = OrderedDict()
        self.since = 0.0  # When the device began the oldest of its jobs.
        self.granted = 0
        # It holds as many jobs as the most generous line on it allows, so that none starves.
        self.capacity = 0
        self._workloads: dict[Workload, int] = {}  # How many slots each has,
        self._costs: dict[Workload, float] = {}  # and what they cost together.

    @property
    def oldest(self) -> Slot:
        return next(iter(self.slots))

    def depth_with(self, workload: Workload, cost: float) -> float:
        """The cost of its jobs with a new one, by which that job's time is to be divided. Zero if
        some are of another workload."""
        mine = self._costs.get(workload, 0.0)
        return 0.0 if len(self._costs) > bool(mine) else mine + cost

    def note_order(self, finished: Slot) -> None:
        """Jobs that are granted together may run in any order, and their depths follow that."""
        cost = finished.ticket.cost
        for other in islice(self.slots, FEW):
            if other is finished or not finished.depth:
                return
            if other.began == finished.began and other.depth:
                other.depth += cost
                finished.depth = max(finished.depth - other.ticket.cost, cost)

    def add(self, slot: Slot) -> None:
        workload = slot.line.workload
        self.slots[slot] = None
        self.granted += 1
        self.capacity = max(self.capacity, workload.limit)
        self._workloads[workload] = self._workloads.get(workload, 0) + 1
        self._costs[workload] = self._costs.get(workload, 0.0) + slot.ticket.cost

    def remove(self, slot: Slot) -> None:
        workload = slot.line.workload
        del self.slots[slot]
        self._workloads[workload] -= 1
        self._costs[workload] -= slot.ticket.cost
        if not self._workloads[workload]:
            del self._workloads[workload], self._costs[workload]
            self.capacity = max((other.limit for other in self._workloads), default=0)

    def backlog(self, now: float, until: Slot | None = None) -> float:
        """Seconds until its jobs are through. An overdue one will take as long again."""
        if not self.slots:
            return 0.0
        oldest = self.oldest
        first, rest = oldest.speed.seconds * oldest.ticket.cost, 0.0
        if until is not None and until in (front := list(islice(self.slots, FEW))):
            ahead = front[1 : front.index(until) + 1]
            rest = sum(slot.speed.seconds * slot.ticket.cost for slot in ahead)
        else:
            for workload, cost in self._costs.items():
                rest += workload.speeds[self.device].seconds * cost
            rest = max(rest - first, 0.0)
            if until is not None:  # Its place is estimated from the order of the grants.
                rest *= (until.serial - oldest.serial) / (self.granted - 1 - oldest.serial)
        return abs(first - (now - self.since)) + rest


class Workload:
    """The lines that are alike: one kind of job, on the same terms but for priority."""

    def __init__(
        self,
        loads: list[DeviceLoad],
        speeds: dict[Device, Speed],
        per_device: int | None,
        idempotent: bool,
    ) -> None:
        self.loads = loads
        self.speeds = speeds
        self.per_device = per_device
        self.limit = per_device or PER_DEVICE
        self.idempotent = idempotent
        self.cost = 0.0  # Of all their tickets.
        self.waiting = Turns()  # The lines that have tickets.
        self.singles: list[int] = []  # The priority of each ticket of an endless line, rising.
        # Those that run idempotent jobs, in the order of their turns.
        self.repeatable: OrderedDict[JobLine, None] = OrderedDict()


class Turns:
    """Lines by falling priority. Those of one priority take turns."""

    def __init__(self) -> None:
        self.priorities: list[int] = []  # Rising.
        self._lines: dict[int, OrderedDict[JobLine, None]] = {}

    def __iter__(self) -> Iterator[JobLine]:
        for priority in reversed(self.priorities):
            yield from self._lines[priority]

    def add(self, line: JobLine) -> None:
        if line.priority not in self._lines:
            self._lines[line.priority] = OrderedDict()
            insort(self.priorities, line.priority)
        self._lines[line.priority][line] = None

    def remove(self, line: JobLine) -> None:
        del self._lines[line.priority][line]
        if not self._lines[line.priority]:
            del self._lines[line.priority]
            del self.priorities[bisect_left(self.priorities, line.priority)]

    def end_turn(self, line: JobLine) -> None:
        self._lines[line.priority].move_to_end(line)


class JobLine:
    def __init__(self, workload: Workload, priority: int) -> None:
        self.workload = workload
        self.priority = priority
        self.tickets: OrderedDict[Ticket, None] = OrderedDict()
        # Its tickets whose buffers one device has more of than the others do.
        self.at_home: dict[Device, OrderedDict[Ticket, None]] = {}
        self.passed = 0  # How many of those have gone before its first ticket.
        self.to_come: Callable[[], float] = lambda: 0.0  # Jobs that have no ticket yet.
        self.running = 0
        self.held = dict.fromkeys(workload.loads, 0)  # Its slots on each device.
        # Its idempotent jobs that have not been repeated, oldest first.
        self.unrepeated: dict[DeviceLoad, OrderedDict[Slot, None]] = {}
        self.appetites: dict[DeviceLoad, Appetite] | None = None  # If memory is to limit its jobs.
        self.endless = False  # Jobs keep arriving, as in a service.
