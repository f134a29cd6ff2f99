"""`rt.auto`: the device that is expected to finish a launch first.

A launch can start when the device's backlog is through, and when its data has been written and
has arrived. Ends that are close together are a tie, which goes to where the data is. So with a long
backlog, data stays put until the devices are clearly out of balance.

One launch may not pay for moving its data to a faster device, though a series would. So the data
goes there once staying has cost twice the move.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import prod
from time import perf_counter

from aiocl._commands.entry import Entry
from aiocl._commands.launch import Launch
from aiocl._core.node import WRITE, Command, Node
from aiocl._features.placing import trials
from aiocl._features.placing.costs import (
    HAND_OVER,
    Costs,
    Holders,
    holders_of,
    rough_backlog,
    rough_backlog_after,
)
from aiocl._features.speed import LEAST_HELP, Speed

_TIE = 1.15
_NEGLIGIBLE = HAND_OVER / 2  # No device can be faster by enough to matter.
_SHORT_WAIT = 1e-3


class Offer:
    """What one device would make of a launch. Times are in seconds from now."""

    __slots__ = ("end", "entry", "lacks", "move", "run", "speed", "wait")

    def __init__(self, entry: Entry, speed: Speed, items: int, holders: list[Holders]) -> None:
        self.entry = entry
        self.speed = speed
        self.run = speed.seconds * items
        written = read = 0
        for replicas, nbytes, mode in holders:
            if entry.device not in replicas:
                if mode & WRITE:
                    written += nbytes
                else:
                    read += nbytes
        self.lacks = written, read
        self.wait = self.move = self.end = 0.0


class Placed(Launch):
    """A launch whose device the runtime has chosen."""

    __slots__ = ("choice",)

    def __init__(self, launch: Launch, entry: Entry, choice: Choice) -> None:
        fields = launch.sizes, launch.uses, launch.values, launch.views
        Launch.__init__(self, launch.name, launch.build, entry, *fields)
        self.choice = choice

    def details(self) -> dict[str, object]:
        return self.choice.details()


class Choice:
    """Why a launch is where it is."""

    __slots__ = ("_offers", "_why")

    def __init__(self, why: str, offers: list[Offer]) -> None:
        self._why = why
        self._offers = offers

    def details(self) -> dict[str, object]:
        details: dict[str, object] = {"why": self._why}
        for offer in self._offers:
            wait, move, run = (f"{1e3 * s:,.4g}" for s in (offer.wait, offer.move, offer.run))
            name = f"expected on {offer.entry.device.index}"
            details[name] = f"wait {wait} + move {move} + run {run} ms"
        return details


_STAYS = Choice("it has the data, and the launch is brief", [])


def is_brief(entry: Entry, writers: Iterable[Node]) -> bool:
    """Whether a kernel has not become slow on a device, and that has little to do beyond the work
    of its data's `writers`."""
    device = entry.device
    if entry.seconds >= _SHORT_WAIT or device.lost:
        return False
    timeline, serial = device.compute, device.graph.serial
    return rough_backlog(timeline) < _SHORT_WAIT or any(
        rough_backlog_after(timeline, writer, serial) < _SHORT_WAIT for writer in writers
    )


def stay(costs: Costs, launch: Launch, entries: Sequence[Entry]) -> Launch | None:
    """Under the lock. Comparing the devices takes longer than a brief launch does, and is not
    needed if one of them has all the data and little else to do."""
    items = prod(launch.sizes[0])
    for entry in entries:
        speed, device, has_some = costs.known_speed(entry, items), entry.device, False
        if speed is None or not speed.is_measured or speed.seconds * items > _NEGLIGIBLE:
            continue
        for storage, lo, hi, _ in launch.uses:
            segment = storage.whole or storage.containing(lo, hi)
            if segment is None or (segment.replicas and device not in segment.replicas):
                break
            has_some = has_some or bool(segment.replicas)
        else:
            if has_some and _waits_little(costs, launch, entry) and launch.suits(entry, ()):
                if costs.engine.graph.observers:  # A trace shows the reason.
                    return Placed(launch, entry, _STAYS)
                return launch if entry is launch.entry else launch.with_sizes(entry, launch.sizes)
    return None


def _waits_little(costs: Costs, launch: Launch, entry: Entry) -> bool:
    now, device = perf_counter(), entry.device
    if not costs.is_awake:
        writers = (replicas[device] for replicas, _, _ in holders_of(launch.uses))
        is_stuck = device.compute.inflight and device.compute.running_for(now) > _SHORT_WAIT
        return not is_stuck and is_brief(entry, writers)
    if (wait := costs.backlog(device, now)) > _SHORT_WAIT:
        wait -= _TIE * costs.ready_in(holders_of(launch.uses), now)
    return wait <= _SHORT_WAIT


def place(costs: Costs, launch: Launch, entries: Sequence[Entry], priority: int | None) -> Launch:
    """Under the lock. Returns the launch for one of `entries`."""
    now, items, holders = perf_counter(), prod(launch.sizes[0]), holders_of(launch.uses)
    speeds, ready = costs.speeds(launch, entries), costs.ready_in(holders, now)
    offers, shares = [], []
    sharing = trials.who_shares(entries, speeds, items)
    for index, entry in enumerate(entries):
        offer = Offer(entry, speeds[index], items, holders)
        if offer.lacks != (0, 0):
            offer.move = costs.fetch_time(holders, entry.device)
        offer.wait = max(ready, costs.backlog(entry.device, now, priority))
        offer.end = offer.wait + offer.move + offer.run
        offers.append(offer)
        if sharing[index] or _has_the_output(offer, holders):
            shares.append(offer)
    most = min(offer.move + offer.run for offer in shares) / LEAST_HELP + _NEGLIGIBLE
    chosen, why = _best([offer for offer in shares if offer.move + offer.run <= most])
    for offer in offers:
        if offer is not chosen and (reason := _reason_to_prefer(offer, chosen)):
            chosen, why = offer, reason
            break
    for speed in speeds:
        speed.missed += chosen.run
    chosen.speed.missed = 0.0
    placed = Placed(launch, chosen.entry, Choice(why, offers))
    costs.expect(placed, now + chosen.end)
    return placed


def for_good(
    costs: Costs, launch: Launch, entries: Sequence[Entry], before: Sequence[Command]
) -> Launch:
    """Under the lock. A recorded launch stays with the step `before` it, whose data no map shows
    yet. The first goes where it runs fastest, since a trial or a backlog would not last."""
    able = [entry for entry in entries if launch.suits(entry, launch.uses)]
    for entry in able:
        if before and before[0].device is entry.device:
            return launch.with_sizes(entry, launch.sizes)
    if not able:
        return launch
    costs.wake()
    items, holders = prod(launch.sizes[0]), holders_of(launch.uses)
    speeds = costs.speeds(launch, able)
    offers = [Offer(entry, speeds[index], items, holders) for index, entry in enumerate(able)]
    for offer in offers:
        offer.end = offer.run
    return launch.with_sizes(_best(offers)[0].entry, launch.sizes)


def _reason_to_prefer(offer: Offer, best: Offer) -> str:
    """Why a device should get this launch, though another would end it first."""
    speed = offer.speed
    if offer.wait > best.wait + best.run or not (best.speed.samples or best.speed.pending):
        return ""
    if speed.is_measured and _is_faster(offer, best):
        lost = speed.missed * (1 - offer.run / best.run)
        return "it is faster, and worth moving the data" if lost > 2 * offer.move else ""
    if offer.run > trials.CHEAP * best.run:
        cheap = offer.end + trials.COMPILING < best.end
    elif offer.lacks <= best.lacks or trials.CHEAP * offer.run < best.run:
        cheap = offer.end <= best.end + trials.CHEAP * best.run + HAND_OVER
    else:
        cheap = _TIE * offer.end + HAND_OVER < best.end
    due = trials.is_due(speed, best.speed, offer.run + 2 * offer.move, cheap)
    return "a trial, to learn its speed" if due else ""


def _is_faster(offer: Offer, other: Offer) -> bool:
    return trials.SLOWER * offer.run + _NEGLIGIBLE < other.run


def _has_the_output(offer: Offer, holders: list[Holders]) -> bool:
    """Keeping such a device to trials would move its data away for nothing."""
    return not offer.lacks[0] and any(mode & WRITE for _, _, mode in holders)


def _best(offers: list[Offer]) -> tuple[Offer, str]:
    soonest = offers[0]
    for offer in offers:
        if offer.end < soonest.end:
            soonest = offer
    best, tie = soonest, _TIE * soonest.end + HAND_OVER
    for offer in offers:
        if offer.end <= tie and offer.lacks < best.lacks and not _is_faster(soonest, offer):
            best = offer
    if best is not soonest:
        return best, "it has the data, and should end about as soon as any"
    return best, "it should end first" if best.speed.is_measured else "it is guessed to end first"
