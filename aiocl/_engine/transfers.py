"""Writes, reads and migrations, and the choice of route for each.

A transfer is dispatched when all its prerequisites are complete, never merely submitted:
NVIDIA copies a small host array at the enqueue, whatever the queue order says. Then:

- One driver command, in the upload or download lane, if the driver does it well: pinned
  or small arrays on a GPU, any array on an idle CPU device, a copy in a shared context.
- A copy on the spot, if it is small and both ends are host memory. That includes a busy
  CPU device, whose driver would not get round to the command until its kernel ends.
- Otherwise the copy threads, piece by piece.

`shortcuts` takes the commonest small ones before they get here.
"""

from __future__ import annotations

from collections.abc import Sequence
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from aiocl._driver import api
from aiocl._driver.blocks import Bytes
from aiocl._engine import staging
from aiocl._engine.lane import Command, Lane
from aiocl._engine.node import Node, Use
from aiocl._engine.pinned import LANDING, is_pinned
from aiocl._engine.staging import End, Haul, Move
from aiocl._engine.storage import HostSource, Storage
from aiocl._engine.unit import Unit
from aiocl._plan.ranges import HELD, SUBMITTED

if TYPE_CHECKING:
    from aiocl._engine.belt import Belt
    from aiocl._engine.core import Engine
    from aiocl._engine.graph import Graph

ON_THE_SPOT = 64 << 10
STAGE_FROM = 1 << 20
_FEW_PENDING = 8

Part = tuple[Unit | HostSource, int, int]  # Where a range of the buffer comes from.


class Transfer(Command):
    __slots__ = ("belt", "engine")

    engine: Engine
    belt: Belt | None

    def haul(self) -> Haul:
        """What the threads are to copy. It takes device memory, and so may raise."""
        raise NotImplementedError

    def _use_lane(self, lane: Lane) -> None:
        self.pace = lane.transfer_pace
        self.earlier_events = None
        lane.offer(self)

    def _use_threads(self, belt: Belt | None, nbytes: int) -> None:
        self.belt = belt
        if belt is None:
            self.begin()
        else:
            belt.offer(self, small=nbytes <= STAGE_FROM)

    def begin(self) -> None:
        unit = self.unit
        try:
            haul = None if unit is not None and unit.lost else self.haul()
        except (api.Error, MemoryError) as error:
            self._end(staging.Trouble(unit, error))
            return
        if haul is None or (unit := haul.lost_unit()) is not None:
            self._end(staging.Trouble(unit, api.DEVICE_NOT_AVAILABLE))
            return
        self.state = SUBMITTED
        self.times = perf_counter_ns(), 0
        haul.start(self._end, ON_THE_SPOT)

    def _end(self, trouble: staging.Trouble | None, event: api.Event | None = None) -> None:
        graph = self.engine.graph
        belt = self.belt
        if trouble is None:
            assert self.times is not None
            self.times = self.times[0], perf_counter_ns()
            self.event = event
            graph.retire(self)
        elif trouble.unit is None or trouble.code is None:
            graph.fail_with(self, trouble.error)
        elif trouble.code in api.OUT_OF_MEMORY:
            self.state = HELD  # Copying the same bytes again does no harm.
            trouble.unit.refuse(self, trouble.code)
        else:
            trouble.unit.fail(self, trouble.code)
        if belt is not None:
            belt.leave()


def driver_is_free(unit: Unit, lane: Lane) -> bool:
    """Whether a CPU device's driver would start a command at once, and has little else coming."""
    busy = unit.compute.inflight or lane.inflight or unit.calls.running
    return not busy and unit.engine.graph.pending <= _FEW_PENDING


def _suits_driver(unit: Unit, lane: Lane, storage: Storage, array: NDArray[Any]) -> bool:
    if unit.quirks.in_place:
        block = storage.blocks.get(unit)
        return driver_is_free(unit, lane) or (block is not None and block.host is None)
    return not unit.quirks.stages or array.nbytes <= STAGE_FROM or is_pinned(array)


def _end_on(place: Unit | HostSource, storage: Storage, lane: str) -> End:
    if isinstance(place, HostSource):
        return place.bytes
    block = place.memory.block_of(storage)
    if lane == "upload":
        block.image_is_current = False
    return staging.DeviceEnd(place, block, place.haul_queues[lane])


class Write(Transfer):
    __slots__ = ("array", "flat", "started")

    kind = "write"
    unit: Unit

    def __init__(self, unit: Unit, use: Use, array: NDArray[Any]) -> None:
        Node.__init__(self, "write", unit, (use,))
        self.engine = unit.engine
        self.array: Any = array
        self.flat = staging.as_bytes(array)
        self.started: api.Event | None = None  # By `write_at_once`, which it outlasted.

    def dispatch(self, graph: Graph) -> None:
        unit = self.unit
        storage, lo, hi, _ = self.uses[0]
        flat = self.flat
        if flat is not None and _suits_driver(unit, unit.upload, storage, flat):
            self._use_lane(unit.upload)
        elif flat is not None and hi - lo <= ON_THE_SPOT and (block := _in_place(unit, storage)):
            start = perf_counter_ns()
            block.host[lo:hi] = flat
            block.image_is_current = False
            self.times = start, perf_counter_ns()
            graph.retire(self)
        else:
            self._use_threads(unit.inbound, hi - lo)

    def submit(self, queue: api.Queue) -> api.Event:
        storage, lo, _, _ = self.uses[0]
        block = self.unit.memory.block_of(storage)
        block.image_is_current = False
        return self.started or api.write(queue, block.mem, self.flat, lo, None, False)

    def haul(self) -> Haul:
        storage, lo, hi, _ = self.uses[0]
        target = _end_on(self.unit, storage, "upload")
        if self.flat is not None:
            return Haul(self.engine, [Move(self.flat, 0, target, lo, hi - lo)])
        packed, flat = staging.packed_like(self.array)
        return Haul(self.engine, [Move(flat, 0, target, lo, hi - lo)], first=(packed, self.array))

    def let_go(self) -> None:
        if self.failure is None:
            self.unit.bytes_in += self.array.nbytes
            if self.event is not None:
                api.status_of(self.event)  # Makes the event let go of the array.
        self.array = self.flat = None


def _in_place(unit: Unit, storage: Storage) -> Any:
    """The storage's block, if it is there already and is plain host memory."""
    block = storage.blocks.get(unit)
    return block if block is not None and block.host is not None and not unit.lost else None


class Read(Transfer):
    __slots__ = ("array", "flat", "landing", "parts")

    kind = "read"

    def __init__(self, engine: Engine, use: Use, array: NDArray[Any]) -> None:
        Node.__init__(self, "read", None, (use,))
        self.engine = engine
        self.array: Any = array
        self.flat = staging.as_bytes(array)
        self.parts: Sequence[Part] = ()
        self.landing: Bytes | None = None

    def dispatch(self, graph: Graph) -> None:
        unit, flat = self.unit, self.flat
        storage, lo, hi, _ = self.uses[0]
        if unit is not None and flat is not None and self.parts[0] == (unit, lo, hi):
            if _suits_driver(unit, unit.download, storage, flat):
                self._use_lane(unit.download)
                return
            if hi - lo <= ON_THE_SPOT and (block := _in_place(unit, storage)):
                start = perf_counter_ns()
                flat[:] = block.host[lo:hi]
                self.times = start, perf_counter_ns()
                graph.retire(self)
                return
        self._use_threads(unit.outbound if unit else None, hi - lo)

    def submit(self, queue: api.Queue) -> api.Event:
        unit = self.unit
        assert unit is not None
        storage, lo, hi, _ = self.uses[0]
        memory = storage.blocks[unit].mem
        if not unit.landings or hi - lo > LANDING:
            return api.read(queue, memory, self.flat, lo, None, False)
        event = api.read(queue, memory, unit.landings[-1][: hi - lo], lo, None, False)
        self.landing = unit.landings.pop()
        return event

    def storages_on(self, unit: Unit) -> list[Storage]:
        return [self.uses[0][0] for place, _, _ in self.parts if place is unit]

    def haul(self) -> Haul:
        storage, start, _, _ = self.uses[0]
        flat, last = self.flat, None
        if flat is None:
            packed, flat = staging.packed_like(self.array)
            last = self.array, packed
        moves = [
            Move(_end_on(place, storage, "download"), lo, flat, lo - start, hi - lo)
            for place, lo, hi in self.parts
        ]
        return Haul(self.engine, moves, last=last)

    def let_go(self) -> None:
        unit, flat, landing = self.unit, self.flat, self.landing
        if self.failure is None:
            for place, lo, hi in self.parts:
                if type(place) is Unit:
                    place.bytes_out += hi - lo
            if landing is not None and flat is not None:
                flat[:] = landing[: len(flat)]
            if self.event is not None:
                api.status_of(self.event)  # Makes the event let go of the array.
        if landing is not None and unit is not None and not unit.lost:
            unit.landings.append(landing)
        self.array = self.flat = self.landing = None
        self.parts = ()


class Migration(Transfer):
    """Brings a range to a device, from another or from a source on the host."""

    __slots__ = ("cause", "origin", "size")

    kind = "migration"
    unit: Unit

    def __init__(self, unit: Unit, use: Use, origin: Unit | HostSource, cause: Node) -> None:
        Node.__init__(
            self, "upload" if isinstance(origin, HostSource) else "migration", unit, (use,)
        )
        self.engine = unit.engine
        self.internal = True
        self.origin: Any = origin
        self.size = use[2] - use[1]
        self.cause = cause.name

    def dispatch(self, graph: Graph) -> None:
        unit, origin = self.unit, self.origin
        storage, lo, hi, _ = self.uses[0]
        if isinstance(origin, HostSource):
            assert origin.bytes is not None
            by_driver = _suits_driver(unit, unit.upload, storage, origin.bytes[lo:hi])
        else:
            # A device that is not in place may cache memory that aiocl writes by itself.
            alike = origin.quirks.in_place == unit.quirks.in_place
            by_driver = origin.site is unit.site and alike and not origin.lost
            if unit.quirks.in_place:
                by_driver &= driver_is_free(unit, unit.upload)
            else:  # Two devices may not use one OpenCL buffer at once, even in different rows.
                by_driver &= hi - lo == storage.nbytes
        if by_driver:
            self._use_lane(unit.upload)
        else:
            self._use_threads(unit.inbound, hi - lo)

    def submit(self, queue: api.Queue) -> api.Event:
        storage, lo, hi, _ = self.uses[0]
        block = self.unit.memory.block_of(storage)
        block.image_is_current = False
        if isinstance(self.origin, Unit):
            return api.copy(queue, storage.blocks[self.origin].mem, block.mem, hi - lo, lo, lo)
        return api.write(queue, block.mem, self.origin.bytes[lo:hi], lo, None, False)

    def storages_on(self, unit: Unit) -> list[Storage]:
        return [self.uses[0][0]] if unit in (self.unit, self.origin) else []

    def haul(self) -> Haul:
        storage, lo, hi, _ = self.uses[0]
        source = _end_on(self.origin, storage, "download")
        target = _end_on(self.unit, storage, "upload")
        return Haul(self.engine, [Move(source, lo, target, lo, hi - lo)])

    def let_go(self) -> None:
        if self.failure is None:
            self.unit.bytes_in += self.size
            if isinstance(self.origin, Unit):
                self.origin.bytes_out += self.size
                self.engine.counters.migrations += 1
                self.engine.counters.migrated_bytes += self.size
            elif self.event is not None:
                api.status_of(self.event)  # Makes the event let go of the array.
        self.origin = None


class Pack(Transfer):
    """Makes the C-ordered, native copy of a lent array that is neither."""

    __slots__ = ("arrays",)

    def __init__(self, engine: Engine, packed: NDArray[Any], array: NDArray[Any]) -> None:
        Node.__init__(self, "packing an array", None)
        self.engine = engine
        self.internal = True
        self.arrays: Any = packed, array

    def dispatch(self, graph: Graph) -> None:
        self._use_threads(None, 0)

    def haul(self) -> Haul:
        return Haul(self.engine, [], first=self.arrays)

    def let_go(self) -> None:
        self.arrays = None
