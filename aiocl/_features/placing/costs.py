"""What work is expected to cost, for `rt.auto`, split launches and jobs.

While those ask, it observes the graph, and the queues record their commands' times, which leave out
compilation and however late the host was in looking. That costs every command, so it goes back to
sleep when some commands in a row have not needed it. It keeps what it has learnt.

- A kernel has a `Speed` on each device for each doubling of its number of work-items. A band counts
  as of its whole launch's size, so its rate is corrected as its share changes.
- A copy has one for each origin, target device and doubling of its size.
- A device is *measured* after two launches. Until then its speed is guessed from the others',
  by how many work-items it can run at once.

Everything here runs under the engine's lock.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any
from weakref import WeakKeyDictionary

from aiocl._commands.device_state import DeviceState
from aiocl._commands.entry import Entry
from aiocl._commands.launch import Launch
from aiocl._commands.transfers import Transfer
from aiocl._commands.work import device_of
from aiocl._core.node import FEW, HELD, SUBMITTED, WRITE, Node, Use
from aiocl._core.pace import UNKNOWN, times_of
from aiocl._core.queued import Queued, command_of
from aiocl._core.storage import Storage
from aiocl._core.timeline import Timeline
from aiocl._features.placing.band import Band
from aiocl._features.speed import Speed
from aiocl._runtime.engine import Engine

HAND_OVER = 100e-6  # For the host to see one device finish and to start another.
_PATIENCE = 32
# First guesses.
_LAUNCH, _PER_ITEM = 20e-6, 100e-9
_COPY, _PER_BYTE = 20e-6, 0.2e-9
# A brief command is timed only now and then, since asking for its times costs a fifth of it.
_BRIEF, _ALWAYS_TIMED, _TIMED_EVERY = 200e-6, 5, 16

Holders = tuple[dict[Any, Node], int, int]  # The replicas of some bytes, their number, and a mode.


class Backlog:
    """The launches that one device has pending."""

    __slots__ = ("ended", "entered", "priorities", "seconds")

    def __init__(self) -> None:
        self.seconds = 0.0
        self.entered = self.ended = 0
        self.priorities: dict[int, int] = {}  # How many have each, apart from zero.


def rough_backlog(timeline: Timeline) -> float:
    """In seconds, taking the nodes in line to be like the first and the last of them. A line alone
    says little: going to sleep changes the queues, and that makes one."""
    if not (line := timeline.line):
        return timeline.load
    ends = line[0][2].command, line[-1][2].command
    each = max(command.pace.seconds if isinstance(command, Queued) else 0.0 for command in ends)
    return timeline.load + len(line) * each


def rough_backlog_after(timeline: Timeline, writer: Node, serial: int) -> float:
    """The part of it that comes after a node, for whose data a launch must wait anyway."""
    inflight, line, whole = timeline.inflight, timeline.line, rough_backlog(timeline)
    if writer.state == HELD and writer.command.timeline is timeline and line:
        return (serial - writer.serial) * (whole - timeline.load) / len(line)
    if writer.state == SUBMITTED and writer in inflight:
        earlier = inflight[: inflight.index(writer) + 1]
        return whole - sum(command_of(node).pace.seconds for node in earlier)
    return whole


class Costs:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.is_awake = False
        self._devices = engine.devices
        self._backlogs: dict[DeviceState, Backlog] = {}
        # Of each pending launch: its speed, work-items, number on its device, priority and end.
        self._launches: dict[Node, tuple[Speed, int, int, int, float]] = {}
        self._speeds: WeakKeyDictionary[Entry, dict[int, Speed]] = WeakKeyDictionary()
        self._copies: dict[tuple[DeviceState | None, DeviceState, int], Speed] = {}
        self._expected = 0, 0.0  # The id of the last launch placed, and when it should end.
        self._patience = 0  # Commands until it sleeps.

    def wake(self) -> None:
        graph = self.engine.graph
        if not self.is_awake:
            self.is_awake, self._patience = True, 1 << 62
            self._backlogs = {device: Backlog() for device in self._devices}
            for node in graph.unfinished():
                graph.track(node)
                self.added(node)
            self.engine.observe(self, True)
        # Waking again would cost a look at each pending launch.
        self._patience = _PATIENCE + graph.pending

    def _sleep(self) -> None:
        for speed, items, *_ in self._launches.values():
            speed.pending -= items
        self._launches.clear()
        self.is_awake = False
        self.engine.observe(self, False)

    def expect(self, launch: Launch, end: float) -> None:
        self._expected = id(launch), end

    # Learning.

    def added(self, node: Node) -> None:
        launch = node.command
        self._patience -= not launch.migrates
        if self._patience < 0:
            self._sleep()
        elif isinstance(launch, Launch):
            items, backlog = prod(launch.sizes[0]), self._backlogs[launch.device]
            size_class = (launch.whole_items if isinstance(launch, Band) else items).bit_length()
            speed = self._speed_of(launch.entry, size_class, items)
            speed.pending += items
            backlog.seconds += speed.seconds * items
            backlog.entered += 1
            if node.priority:
                backlog.priorities[node.priority] = backlog.priorities.get(node.priority, 0) + 1
            due = self._expected[1] if self._expected[0] == id(launch) else 0.0
            self._launches[node] = speed, items, backlog.entered, node.priority, due

    def concluded(self, node: Node) -> None:
        if (found := self._launches.pop(node, None)) is None:
            command = node.command
            if isinstance(command, Transfer) and command.kind != "read":
                speed = self._copy_speed(command.origin, command.device, command.nbytes)
                if (seconds := _time_of(node, speed, command.nbytes)) is not None:
                    speed.measure(seconds / command.nbytes)
            return
        speed, items, _, priority, _ = found
        backlog = self._backlogs[device_of(node)]
        speed.pending -= items
        backlog.ended += 1
        if priority and (count := backlog.priorities.pop(priority)) > 1:
            backlog.priorities[priority] = count - 1
        busy = backlog.ended < backlog.entered
        backlog.seconds = backlog.seconds - speed.seconds * items if busy else 0.0
        if (seconds := _time_of(node, speed, items)) is not None:
            before = speed.seconds
            speed.measure(seconds / items)
            backlog.seconds += (speed.seconds - before) * speed.pending

    # Kernels.

    def speeds(self, launch: Launch, entries: Sequence[Entry]) -> list[Speed]:
        """Of this launch's kernel and size, on each of these devices."""
        items = prod(launch.sizes[0])
        speeds = [self._speed_of(entry, items.bit_length(), items) for entry in entries]
        for speed in speeds:
            if not speed.is_measured:
                self._guess(speeds, [entry.device for entry in entries], items)
                break
        return speeds

    def known_speed(self, entry: Entry, items: int) -> Speed | None:
        return self._speeds[entry].get(items.bit_length()) if entry in self._speeds else None

    def _speed_of(self, entry: Entry, size_class: int, items: int) -> Speed:
        speeds = self._speeds.get(entry) or self._speeds.setdefault(entry, {})
        if (speed := speeds.get(size_class)) is None:
            speed = speeds[size_class] = Speed()
            if len(speeds) == 1 and entry.seconds != UNKNOWN:  # It ran while costs were asleep.
                speed.guess(entry.seconds / items)
            else:
                speed.guess(_LAUNCH / items + _PER_ITEM / min(entry.device.lanes, items))
        return speed

    def _guess(self, speeds: list[Speed], devices: list[DeviceState], items: int) -> None:
        widths = [min(device.lanes, items) for device in devices]
        most = max(min(speed.samples, 2) for speed in speeds)
        work = min(s.seconds * w for s, w in zip(speeds, widths, strict=True) if s.samples >= most)
        for speed, device, width in zip(speeds, devices, widths, strict=True):
            if not speed.is_measured:
                before = speed.seconds
                speed.guess(work / width)
                self._backlogs[device].seconds += (speed.seconds - before) * speed.pending

    # Waiting.

    def backlog(self, device: DeviceState, now: float, priority: int | None = None) -> float:
        """Until the device has ended its launches, or those that go before one of `priority`."""
        timeline = device.compute
        if not self.is_awake:  # All that is known is whether it has much to do.
            running = timeline.running_for(now) if timeline.inflight else 0.0
            return max(rough_backlog(timeline), running)
        backlog = self._backlogs[device]
        seconds = backlog.seconds
        if priority is not None and seconds and len(backlog.priorities) <= FEW:
            count = backlog.entered - backlog.ended
            counts = backlog.priorities | {0: count - sum(backlog.priorities.values())}
            ahead = sum(number for other, number in counts.items() if other >= priority)
            seconds = min(max(seconds * ahead / count, timeline.load), seconds)
        # What has run for longer than that will take as long again.
        return max(seconds, timeline.running_for(now)) if timeline.inflight else seconds

    def ready_in(self, holders: list[Holders], now: float) -> float:
        """Until the launches that write this data have ended."""
        longest = 0.0
        for replicas, _, _ in holders:
            for writer in replicas.values():
                if (found := self._launches.get(writer)) is not None:
                    device = device_of(writer)
                    backlog = self._backlogs[device]
                    share = (found[2] - backlog.ended) / (backlog.entered - backlog.ended)
                    longest = max(longest, share * self.backlog(device, now), found[4] - now)
                break
        return longest

    # Moving data.

    def distances(self, uses: Sequence[Use]) -> list[float] | None:
        """How long each device would take to get this data, if any has some of it."""
        holders = holders_of(uses)
        if not any(type(place) is DeviceState for who, _, _ in holders for place in who):
            return None
        self.wake()
        return [self.fetch_time(holders, device) for device in self._devices]

    def fetch_time(self, holders: list[Holders], device: DeviceState) -> float:
        seconds = 0.0
        for replicas, nbytes, mode in holders:
            if device not in replicas and mode != WRITE:
                seconds += self.copy_time(next(iter(replicas)), device, nbytes)
        return seconds

    def copy_time(self, origin: object, device: DeviceState, nbytes: int) -> float:
        if type(origin) is DeviceState:
            return HAND_OVER + nbytes * self._copy_speed(origin, device, nbytes).seconds
        return nbytes * self._copy_speed(None, device, nbytes).seconds

    def _copy_speed(self, origin: DeviceState | None, device: DeviceState, nbytes: int) -> Speed:
        key = origin, device, nbytes.bit_length()
        if (speed := self._copies.get(key)) is None:
            speed = self._copies[key] = Speed()
            speed.guess(_COPY / nbytes + _PER_BYTE)
        return speed


def holders_of(uses: Sequence[Use]) -> list[Holders]:
    """Who has the data. Of a range that is in many pieces, a sample is looked at."""
    found = []
    storage: Storage
    for storage, lo, hi, mode in uses:
        if (segment := storage.whole or storage.containing(lo, hi)) is not None:
            if segment.replicas:
                found.append((segment.replicas, hi - lo, mode))
        elif storage.count(lo, hi) <= FEW:
            for segment in storage.overlapping(lo, hi):
                if segment.replicas:
                    nbytes = min(hi, segment.hi) - max(lo, segment.lo)
                    found.append((segment.replicas, nbytes, mode))
        else:
            step = -(-(hi - lo) // FEW)
            sample = holders_of([(storage, at, at + 1, mode) for at in range(lo, hi, step)])
            found += [(replicas, step, mode) for replicas, _, _ in sample]
    return found


def _time_of(node: Node, speed: Speed, units: int) -> float | None:
    if node.failure is not None:
        return None
    if speed.samples >= _ALWAYS_TIMED and speed.seconds * units < _BRIEF:
        speed.untimed += 1
        if speed.untimed % _TIMED_EVERY:
            return None
    if node.times is not None and node.times[0] != node.times[1]:
        return (node.times[1] - node.times[0]) * 1e-9
    times = times_of(node)
    return (times[3] - times[2]) * 1e-9 if times else None
