"""Which device a job should get. `balancer.py` states the rule."""

from __future__ import annotations

import math
from itertools import islice

from aiocl._features.jobs.lines import FEW, Line, Seat, Ticket
from aiocl._features.speed import LEAST_HELP, TINY

RECHECK_SECONDS = 0.02  # A job becomes a straggler by the clock alone, so look this often.
_FIRST_JOB_DISCOUNT = 0.5  # The rest of a first job's time may be compilation.
_TIE = 0.25  # Jobs' times are too uncertain to move data for a smaller gain than this part.
_MOST_PASSED = 64
_REPEAT_MARGIN = 1.5  # Repeat a job only if that is expected to be this much sooner.


def may_have_more(line: Line, seat: Seat, choices: int) -> bool:
    # Until it is timed, a device might be hundreds of times slower than the rest.
    hall = line.hall
    on_trial = hall.per_device is None and choices > 1 and not hall.speeds[seat.device].is_measured
    return line.held[seat] < (1 if on_trial else hall.limit)


def next_ticket(line: Line, free: list[Seat]) -> Ticket:
    """The first, unless that would have to move and a later one would not."""
    first = next(iter(line.tickets))
    homes = first.homes
    if homes and line.passed < _MOST_PASSED and not any(seat.device in homes for seat in free):
        for seat in free:
            if tickets := line.at_home.get(seat.device):
                return next(iter(tickets))
    return first


def _needs_timing(line: Line, seat: Seat, cost: float, needs_a_move: bool) -> bool:
    speed = line.hall.speeds[seat.device]
    if needs_a_move:
        return not seat.slots and speed.can_afford(speed.seconds * cost)
    if not speed.samples:
        return not seat.slots or line.hall.per_device is not None
    if seat.slots:
        return False
    # The end of a map is no time for a second trial, but a service's line is always short.
    second = speed.samples == 1 and (line.endless or line.hall.idempotent)
    return second or speed.can_afford(speed.seconds * cost)


def _seconds_each(line: Line, seat: Seat, now: float) -> float:
    """The time to expect for one unit of this line's cost."""
    speed = line.hall.speeds[seat.device]
    seconds = speed.seconds
    if not speed.samples:
        seconds = min((s.seconds for s in line.hall.speeds.values() if s.samples), default=0.0)
    if seat.slots and seat.oldest.speed is speed:  # If that is overdue, it has slowed down.
        seconds = max(seconds, (now - seat.since) / seat.oldest.ticket.cost)
    return max(seconds, TINY)


def choose(
    line: Line, ticket: Ticket, free: list[Seat], seats: list[Seat], now: float
) -> Seat | None:
    cost, homes = ticket.cost, ticket.homes
    # No data is moved for the sake of a first trial while the device that has it is free.
    stays = bool(homes) and any(seat.device in homes for seat in free)
    if trials := [
        seat for seat in free if _needs_timing(line, seat, cost, stays and seat.device not in homes)
    ]:
        return min(
            trials, key=lambda seat: (len(seat.slots), line.hall.speeds[seat.device].samples)
        )
    each, backlog, finish = {}, {}, {}
    for seat in seats:
        each[seat], backlog[seat] = _seconds_each(line, seat, now), seat.backlog(now)
        finish[seat] = backlog[seat] + cost * each[seat]
        if homes and ticket.distances and seat.device not in homes:
            finish[seat] += ticket.distances[seat.device] + _TIE * cost * each[seat]
    urgent = line.priority > line.hall.waiting.priorities[0]  # It does not wait for the others.
    work = (len(line.tickets) * cost if urgent else line.hall.cost) + line.to_come()
    for seat in sorted(free, key=finish.__getitem__) if len(free) > 1 else free:
        jobs, rate, soonest = work, 0.0, math.inf
        for other in seats:
            if other is not seat:
                jobs += backlog[other] / each[other]
                rate += 1 / each[other]
                soonest = min(soonest, finish[other])
        mine, speed = finish[seat], line.hall.speeds[seat.device]
        if speed.samples == 1:
            # What the others spent on their first job, such as a build, it spent too.
            warm_up = max(other.warm_up for other in line.hall.speeds.values())
            mine = backlog[seat] + cost * max(each[seat] - warm_up, 0) * _FIRST_JOB_DISCOUNT
        helps = not speed.is_measured or 1 / each[seat] >= LEAST_HELP * rate
        # The soonest of idle devices always passes, so a line never stalls.
        if mine <= soonest or (helps and mine <= jobs / rate):
            return seat
    return None


def straggler(line: Line, free: list[Seat], now: float) -> tuple[Seat, Ticket] | None:
    """The running job that would gain most from a second attempt, and where."""
    best, gain = None, 0.0
    newest = [slot for slots in line.unrepeated.values() for slot in islice(reversed(slots), FEW)]
    for seat in free:
        speed = line.hall.speeds[seat.device]
        if not speed.samples and seat.slots:
            continue
        for slot in newest:
            if slot.seat is seat or slot.ticket.settled:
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
