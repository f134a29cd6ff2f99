"""Writes and reads, on each of the routes that `routes.py` chooses from."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from time import perf_counter_ns
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from aiocl._commands import routes
from aiocl._commands.device_state import DeviceState
from aiocl._commands.routes import ON_THE_SPOT, OWN_QUEUE, RIDE, WAIT, Route, Routed, route_of
from aiocl._commands.staging import CopyThreads, DeviceEnd, End, Move, StagedCopy, Trouble
from aiocl._core.coherence import record_read
from aiocl._core.graph import Graph
from aiocl._core.limiter import Limiter
from aiocl._core.node import (
    WRITE,
    Command,
    Node,
    Use,
    cut_use,
)
from aiocl._core.planner import Planner, refuse_buffer
from aiocl._core.queued import Detour
from aiocl._core.storage import HostSource
from aiocl._core.timeline import Timeline
from aiocl._driver import api, gil, packing
from aiocl._driver.blocks import Block, Bytes
from aiocl._driver.packing import Unpacked
from aiocl._loop import Lock
from aiocl._memory.bounce import BouncePool, Piece
from aiocl._memory.lent import LentArrays
from aiocl._memory.pinned import is_pinned


@dataclass(frozen=True, slots=True)
class Host:
    """The host's end of every transfer."""

    graph: Graph
    lock: Lock
    bounces: BouncePool
    threads: CopyThreads
    lent: LentArrays
    # The last read into each dataset, while something refers to it.
    saves: WeakValueDictionary[Hashable, Node] = field(default_factory=WeakValueDictionary)


class Transfer(Routed):
    __slots__ = ("_flat", "_host")
    may_ride: ClassVar[bool] = True

    _host: Host
    _flat: Any  # Its bytes on the host, if one driver command can take them.

    def _route(self, ahead: list[Node], internal: bool) -> Route:
        return route_of(self, ahead, internal)

    def start(self, node: Node) -> bool | None:
        device = self.device
        if device is None or (node.gated and self._is_scattered(node)):
            self._use_threads(node)
            return None
        ahead = node.unfinished_before()
        route = self._route(ahead, node.internal)
        if route is RIDE:
            device.compute.offer(node, rides=True)
        elif route is WAIT:
            self._host.graph.wait_for(node, ahead)
        elif route is OWN_QUEUE and self.own_timeline is not None:
            self.own_timeline.offer(node)
        elif route is ON_THE_SPOT:
            try:
                self._copy_on_the_spot(node)
            except (api.Error, MemoryError) as error:
                device.refuse(node, api.code_of(error))
                return False
            return True
        else:
            self._use_threads(node)
        return None

    def _is_scattered(self, node: Node) -> bool:
        """Whether what it fetches is evicted, or in several blocks."""
        for place, lo, hi in self.origins():
            sources = place.memory.sources_of(self.uses[0][0], node, lo, hi)
            if [(a, b, type(where)) for _, a, b, where in sources] != [(lo, hi, Block)]:
                return True
        return False

    # One driver command.

    def submit(self, node: Node, timeline: Timeline) -> api.Event:
        device = self.device
        calls = gil if timeline.away and device.quirks.prompt_copies else api
        if not self.needs_bounce:
            event = self._enqueue(node, calls, timeline.queue, self._flat)
            node.cleanup = self._finish
        elif (piece := self._host.bounces.take(self.nbytes)) is None:
            raise Detour(self._do_without_a_bounce)
        else:
            try:
                event = self._enqueue(node, calls, timeline.queue, piece.bytes[: self.nbytes])
            except Exception:
                self._host.bounces.give(piece)
                raise
            node.cleanup = functools.partial(self._finish_bounce, piece)
        if timeline is device.compute:  # A rider does not count towards the limit.
            node.weight = 0
            timeline.count -= 1
        return event

    def _do_without_a_bounce(self, node: Node) -> None:
        if ahead := node.unfinished_before():
            self._host.graph.wait_for(node, ahead)
        else:
            self._use_threads(node)

    def _enqueue(self, node: Node, calls: Any, queue: api.Queue, flat: Bytes) -> api.Event:
        """`flat` is its own bytes, or a bounce buffer."""
        raise NotImplementedError

    def host_memory(self) -> object:
        return self._flat

    def _finish_bounce(self, piece: Piece, node: Node) -> None:
        if node.failure is None:
            if self.kind == "read":
                self._flat.data[:] = piece.view[: self.nbytes]
            self._count(node)
        elif self.device.lost:
            return
        self._host.bounces.give(piece)

    def _finish(self, node: Node) -> None:
        if node.failure is None:
            self._count(node)
            if isinstance(node.event, api.NannyEvent):
                # pyopencl's event keeps the array until it is waited for, which gives up the GIL.
                self._host.lock.afterwards.append(functools.partial(api.status_of, node.event))

    def _count(self, node: Node) -> None:
        raise NotImplementedError

    # On the spot.

    def _copy_on_the_spot(self, node: Node) -> None:
        start = perf_counter_ns()
        self._copy_in_place(node)
        node.times = start, perf_counter_ns()
        self._count(node)

    def _copy_in_place(self, node: Node) -> None:
        raise NotImplementedError

    # The copy threads.

    def _limiter(self) -> Limiter:
        return self.device.inbound

    def _stage(self, node: Node) -> StagedCopy:
        """What the threads are to copy. It takes device memory, and so may raise."""
        raise NotImplementedError

    def _use_threads(self, node: Node) -> None:
        self._limiter().offer(node, small=self.nbytes <= routes.SMALL)

    def begin(self, node: Node) -> None:
        device = self.device
        if device is not None and device.lost and self.needs():  # Evicted data can still be read.
            self._end(node, Trouble(device, api.DEVICE_NOT_AVAILABLE))
            return
        try:
            staged = self._stage(node)
        except (api.Error, MemoryError) as error:
            self._end(node, Trouble(device, error))
            return
        self._host.graph.submitted(node)
        node.times = perf_counter_ns(), 0
        staged.start(functools.partial(self._end, node), routes.INLINE)

    def _end(self, node: Node, trouble: Trouble | None, event: api.Event | None = None) -> None:
        graph = self._host.graph
        if trouble is None:
            assert node.times is not None
            node.times, node.event = (node.times[0], perf_counter_ns()), event
            self._count(node)
            graph.retire((node,))
        elif trouble.device is None or trouble.code is None:
            graph.fail_with(node, trouble.error)
        elif trouble.device.means_shortage(trouble.code):
            graph.take_back(node)  # Copying the same bytes again does no harm.
            trouble.device.refuse(node, trouble.code)
        else:
            trouble.device.fail(node, trouble.code)
        self._limiter().leave()


def moves_from(
    place: DeviceState | HostSource, node: Node, use: Use, target: End, origin: int
) -> list[Move]:
    """From a replica to a `target` that starts at the buffer's byte `origin`."""
    storage, start, end, _ = use
    if isinstance(place, HostSource):
        return [Move(place.bytes, start, target, start - origin, end - start)]
    moves = []
    for _, lo, hi, where in place.memory.sources_of(storage, node, start, end):
        if isinstance(where, Block):
            source = DeviceEnd(place, where, place.staging_queues["download"])
            moves.append(Move(source, lo - where.lo, target, lo - origin, hi - lo))
        else:
            moves.append(Move(where, 0, target, lo - origin, hi - lo))
    return moves


def target_end(device: DeviceState, node: Node, use: Use) -> DeviceEnd:
    block = device.memory.block_to_write(use[0], node, use[1])
    return DeviceEnd(device, block, device.staging_queues["upload"])


class Write(Transfer):
    """From `data` on the host. It is all or part of the user's `array`, if there is one."""

    __slots__ = ("_array", "_data")
    kind: ClassVar[str] = "write"

    def __init__(
        self,
        name: str,
        host: Host,
        device: DeviceState,
        use: Use,
        data: Bytes | Unpacked,
        array: NDArray[Any] | None = None,
    ) -> None:
        self.name = name
        self.device = device
        self.uses = (use,)
        self.nbytes = nbytes = use[2] - use[1]
        self._host = host
        self._data = data
        self._array = array
        if isinstance(data, Unpacked):
            self._flat = self.timeline = self.own_timeline = None
            self.needs_bounce = False
        else:
            self._flat, self.timeline, self.own_timeline = data, device.compute, device.upload
            self.pace = device.transfer_paces[nbytes.bit_length()]
            self.needs_bounce = device.quirks.stages and not is_pinned(data)

    def plan(self, node: Node, planner: Planner, after: list[Node], sources: list[Node]) -> None:
        """A driver may read the array as early as the enqueue, whatever the queue order. So a join
        stands between this and whatever fills the array."""
        planner.record(node, self.uses, after, sources)
        if self._array is not None:
            earlier: list[Node] = []
            writers: list[Node] = []
            node.loan = planner.graph.loans.read(node, self._array, earlier, writers)
            if earlier or writers:
                sources.append(planner.graph.join(earlier, writers))

    def needs(self) -> Sequence[Use]:
        return [(*self.uses[0][:3], WRITE)]

    def parts(self, nbytes: int) -> Iterator[Command]:
        start = self.uses[0][1]
        for use in cut_use(self.uses[0], nbytes):
            yield self._part(use, self._data[use[1] - start : use[2] - start])

    def _part(self, use: Use, data: Bytes | Unpacked) -> Command:
        return Write(self.name, self._host, self.device, use, data)

    def _enqueue(self, node: Node, calls: Any, queue: api.Queue, flat: Bytes) -> api.Event:
        storage, lo, _, _ = self.uses[0]
        block = self.device.memory.block_to_write(storage, node, lo)
        if self.needs_bounce:
            flat.data[:] = self._flat.data
        event: api.Event = calls.write(queue, block.mem, flat, lo - block.lo, None, False)
        return event

    def _copy_in_place(self, node: Node) -> None:
        storage, lo, hi, _ = self.uses[0]
        block: Any = self.device.memory.block_to_write(storage, node, lo)
        block.host.data[lo - block.lo : hi - block.lo] = self._flat.data

    def _stage(self, node: Node) -> StagedCopy:
        use = self.uses[0]
        target = target_end(self.device, node, use)
        move = Move(self._data, 0, target, use[1] - target.block.lo, self.nbytes)
        return StagedCopy(self._host.threads, [move])

    def _count(self, node: Node) -> None:
        self.device.counters.bytes_in += self.nbytes


class Read(Transfer):
    """Into a new `array`, whose bytes are `flat`. It takes each range from a place that has it."""

    __slots__ = ("_array", "_ranges")
    kind: ClassVar[str] = "read"

    _ranges: list[tuple[Any, int, int]]

    def __init__(
        self, name: str, host: Host, use: Use, array: NDArray[Any], flat: Bytes | None
    ) -> None:
        self.name = name
        self.uses = (use,)
        self.nbytes = use[2] - use[1]
        self.device = self.timeline = None  # type: ignore[assignment]
        self._host = host
        self._array = array
        self._flat = flat

    def locate(self) -> None:
        storage, lo, hi, _ = self.uses[0]
        segment = storage.whole
        if segment is not None and segment.replicas:
            self.at(segment.best_place())
        elif storage.released:
            refuse_buffer(self.name, "the buffer", storage)
        elif not (runs := storage.locate(lo, hi)):
            raise ValueError(
                "read: nothing has been written to this buffer. Write it first, replay the "
                "recording that writes it, or make it with rt.zeros()."
            )
        elif len(runs) == 1 and runs[0].hi - runs[0].lo == self.nbytes:
            self.at(runs[0].place)
        else:
            self._ranges = [(run.place, run.lo, run.hi) for run in runs]
            self._use_threads_of(next((run.place for run in runs if not run.place.is_host), None))

    def at(self, place: Any) -> Read:
        """All its bytes are there."""
        _, lo, hi, _ = self.uses[0]
        self._ranges = [(place, lo, hi)]
        if place.is_host or self._flat is None:
            self._use_threads_of(None if place.is_host else place)
        else:
            self.device, self.timeline, self.own_timeline = place, place.compute, place.download
            self.pace = place.transfer_paces[self.nbytes.bit_length()]
            self.needs_bounce = place.quirks.stages and not is_pinned(self._flat)
        return self

    def _use_threads_of(self, device: Any) -> None:
        self.device, self.timeline, self.own_timeline, self.needs_bounce = device, None, None, False

    def plan(self, node: Node, planner: Planner, after: list[Node], sources: list[Node]) -> None:
        storage = self.uses[0][0]
        for place, lo, hi in self._ranges:
            sources += storage.writers(place, lo, hi)
        record_read(node, self.uses[0])

    def needs(self) -> Sequence[Use]:
        return ()

    def hold(self, node: Node) -> None:
        """It needs no memory."""

    def origins(self) -> Sequence[tuple[DeviceState, int, int]]:
        return [each for each in self._ranges if not each[0].is_host]

    def _enqueue(self, node: Node, calls: Any, queue: api.Queue, flat: Bytes) -> api.Event:
        storage, lo, _, _ = self.uses[0]
        block = self.device.memory.block_of(storage, node, lo)
        event: api.Event = calls.read(queue, block.mem, flat, lo - block.lo, None, False)
        return event

    def _copy_in_place(self, node: Node) -> None:
        storage, lo, hi, _ = self.uses[0]
        block: Any = self.device.memory.block_of(storage, node, lo)
        self._flat.data[:] = block.host.data[lo - block.lo : hi - block.lo]

    def _limiter(self) -> Limiter:
        return self._host.threads.on_host if self.device is None else self.device.outbound

    def _stage(self, node: Node) -> StagedCopy:
        storage, start, _, mode = self.uses[0]
        flat, last = self._flat, None
        if flat is None:
            packed, flat = packing.packed_like(self._array)
            last = functools.partial(np.copyto, self._array, packed, casting="equiv")
        moves = []
        for place, lo, hi in self._ranges:
            moves += moves_from(place, node, (storage, lo, hi, mode), flat, start)
        return StagedCopy(self._host.threads, moves, last=last)

    def _count(self, node: Node) -> None:
        storage = self.uses[0][0]
        for place, lo, hi in self._ranges:
            if not place.is_host:
                sent = place.memory.bytes_sent(storage, node, lo, hi) if node.gated else hi - lo
                place.counters.bytes_out += sent


class ReadInto(Read):
    """Into the user's array, which other commands may use too."""

    __slots__ = ()

    def plan(self, node: Node, planner: Planner, after: list[Node], sources: list[Node]) -> None:
        # A buffer that the array was lent to may have pending uses that are yet to read it.
        for source in self._host.lent.within(self._array):
            after += source.borrowers_work()
        super().plan(node, planner, after, sources)
        node.loan = planner.graph.loans.write(node, self._array, after)

    def submit(self, node: Node, timeline: Timeline) -> api.Event:
        # A read through a bounce buffer fills its array only as it retires, after any queue order.
        commands = (earlier.command for earlier in node.after)
        if not self.needs_bounce and any(isinstance(c, Read) and c.needs_bounce for c in commands):
            raise Detour(lambda node: self._host.graph.wait_for(node, node.unfinished_before()))
        return super().submit(node, timeline)
