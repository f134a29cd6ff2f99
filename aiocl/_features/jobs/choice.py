"""Which device a job should get. `balancer.py` states the rule."""

from __future__ import annotations

import math
from itertools import islice

from aiocl._features.jobs.lines import FEW, DeviceLoad, JobLine, Ticket
from aiocl._features.speed import LEAST_HELP, TINY

RECHECK_SECONDS = 0.02  # A job becomes a straggler by the clock alone, so look this often.
_FIRST_JOB_DISCOUNT = 0.5  # The rest of a first job's time may be compilation.
_TIE = 0.25  # Jobs' times are too uncertain to move data for a smaller gain than this part.
_MOST_PASSED = 64
_REPEAT_MARGIN = 1.5  # Repeat a job only if that is expected to be this much sooner.


def may_have_more(line: JobLine, load: DeviceLoad, choices: int) -> bool:
    # Until it is timed, a device might be hundreds of times slower than the rest.
    workload = line.workload
    on_trial = (
        workload.per_device is None and choices > 1 and not workload.speeds[load.device].is_measured
    )
    return line.held[load] < (1 if on_trial else workload.limit)


def next_ticket(line: JobLine, free: list[DeviceLoad]) -> Ticket:
    """The first, unless that would have to move and a later one would not."""
    first = next(iter(line.tickets))
    homes = first.homes
    if homes and line.passed < _MOST_PASSED and not any(load.device in homes for load in free):
        for load in free:
            if tickets := line.at_home.get(load.device):
                return next(iter(tickets))
    return first


def _needs_timing(line: JobLine, load: DeviceLoad, cost: float, needs_a_move: bool) -> bool:
    speed = line.workload.speeds[load.device]
    if needs_a_move:
        return not load.slots and speed.can_afford(speed.seconds * cost)
    if not speed.samples:
        return not load.slots or line.workload.per_device is not None
    if load.slots:
        return False
    # The end of a map is no time for a second trial, but a service's line is always short.
    second = speed.samples == 1 and (line.endless or line.workload.idempotent)
    return second or speed.deserves_another_trial(speed.seconds * cost)


def _seconds_each(line: JobLine, load: DeviceLoad, now: float) -> float:
    """The time to expect for one unit of this line's cost."""
    speed = line.workload.speeds[load.device]
    seconds = speed.seconds
    if not speed.samples:
        seconds = min((s.seconds for s in line.workload.speeds.values() if s.samples), default=0.0)
    if load.slots and load.oldest.speed is speed:  # If that is overdue, it has slowed down.
        seconds = max(seconds, (now - load.since) / load.oldest.ticket.cost)
    return max(seconds, TINY)


def choose(
    line: JobLine, ticket: Ticket, free: list[DeviceLoad], loads: list[DeviceLoad], now: float
) -> DeviceLoad | None:
    cost, homes = ticket.cost, ticket.homes
    # No data is moved for the sake of a first trial while the device that has it is free.
    stays = bool(homes) and any(load.device in homes for load in free)
    if trials := [
        load for load in free if _needs_timing(line, load, cost, stays and load.device not in homes)
    ]:
        return min(
            trials, key=lambda load: (len(load.slots), line.workload.speeds[load.device].samples)
        )
    each, backlog, finish = {}, {}, {}
    for load in loads:
        each[load], backlog[load] = _seconds_each(line, load, now), load.backlog(now)
        finish[load] = backlog[load] + cost * each[load]
        if homes and ticket.distances and load.device not in homes:
            finish[load] += ticket.distances[load.device] + _TIE * cost * each[load]
    urgent = line.priority > line.workload.waiting.priorities[0]  # It does not wait for the others.
    work = (len(line.tickets) * cost if urgent else line.workload.cost) + line.to_come()
    for load in sorted(free, key=finish.__getitem__) if len(free) > 1 else free:
        jobs, rate, soonest = work, 0.0, math.inf
        for other in loads:
            if other is not load:
                jobs += backlog[other] / each[other]
                rate += 1 / each[other]
                soonest = min(soonest, finish[other])
        mine, speed = finish[load], line.workload.speeds[load.device]
        if speed.samples == 1:
            # What the others spent on their first job, such as a build, it spent too.
            warm_up = max(other.warm_up for other in line.workload.speeds.values())
            mine = backlog[load] + cost * max(each[load] - warm_up, 0) * _FIRST_JOB_DISCOUNT
        helps = not speed.is_measured or 1 / each[load] >= LEAST_HELP * rate
        # The soonest of idle devices always passes, so a line never stalls.
        if mine <= soonest or (helps and mine <= jobs / rate):
            return load
    return None


def straggler(
    line: JobLine, free: list[DeviceLoad], now: float
) -> tuple[DeviceLoad, Ticket] | None:
    """The running job that would gain most from a second attempt, and where."""
    best, gain = None, 0.0
    newest = [slot for slots in line.unrepeated.values() for slot in islice(reversed(slots), FEW)]
    for load in free:
        speed = line.workload.speeds[load.device]
        if not speed.samples and load.slots:
            continue
        for slot in newest:
            if slot.load is load or slot.ticket.settled:
                continue
            theirs = slot.load.backlog(now, slot)
            mine = load.backlog(now) + slot.ticket.cost * speed.seconds
            if not speed.samples:
                mine = RECHECK_SECONDS  # Worth a trial, unless the job is about to end.
            elif not slot.speed.samples:
                theirs = math.inf
            if theirs - _REPEAT_MARGIN * mine > gain:
                best, gain = (load, slot.ticket), theirs - _REPEAT_MARGIN * mine
    return best
