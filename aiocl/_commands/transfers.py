"""Writes, reads and migrations, on each of the routes that `routes.py` chooses from."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from time import perf_counter_ns
from typing import Any, ClassVar

from numpy.typing import NDArray

from aiocl._commands import routes
from aiocl._commands.device import DeviceState
from aiocl._commands.routes import ON_THE_SPOT, RIDE, STREAM, WAIT, Routed, route_of
from aiocl._commands.staging import CopyThreads, DeviceEnd, End, Move, StagedCopy, Trouble
from aiocl._core.graph import Graph
from aiocl._core.limiter import Limiter
from aiocl._core.node import NO_QUEUE, RETIRED, WRITE, Command, Node, Use, cut_use
from aiocl._core.timeline import Stream
from aiocl._driver import api, gil, layout
from aiocl._driver.blocks import Block, Bytes
from aiocl._driver.layout import Unpacked
from aiocl._loop import Lock
from aiocl._memory.bounce import BouncePool, Piece
from aiocl._memory.pinned import is_pinned
from aiocl._memory.storage import HostSource


@dataclass(frozen=True, slots=True)
class Means:
    """What every transfer may need, with or without a device."""

    graph: Graph
    lock: Lock
    bounces: BouncePool
    threads: CopyThreads


class Transfer(Routed):
    __slots__ = ("_flat", "_means")

    may_ride: ClassVar[bool] = True

    def __init__(
        self,
        name: str,
        means: Means,
        device: DeviceState | None,
        use: Use,
        stream: Stream | None,
        flat: Bytes | None,
    ) -> None:
        """`stream` is None if one driver command cannot do it. `flat` is its end on the host."""
        self.name = name
        self.device = device
        self.uses = (use,)
        self.nbytes = nbytes = use[2] - use[1]
        self.stream = stream
        self.origin = None
        self._means = means
        self._flat: Any = flat
        self.queue, self.needs_bounce = NO_QUEUE, False
        if stream is not None and device is not None:
            self.pace = device.transfer_paces[nbytes.bit_length()]
            if flat is not None:
                self.queue = device.compute
                self.needs_bounce = device.quirks.stages and not is_pinned(flat)

    def start(self, node: Node) -> bool | None:
        device: DeviceState | None = self.device
        if device is None or (self._means.graph.gate is not None and self._is_scattered(node)):
            self._use_threads(node)
            return None
        queued = unfinished_before(node)
        in_place = device.quirks.in_place
        if in_place and (block := self.uses[0][0].blocks.get(device.memory)) is not None:
            in_place = block.host is not None  # An adopted buffer is the driver's own.
        route = route_of(self, device, node, queued, in_place)
        if route is RIDE:
            device.compute.offer(node, self)
        elif route is WAIT:
            self._means.graph.wait_for(node, queued)
        elif route is STREAM and self.stream is not None:
            self.stream.offer(node, self)
        elif route is ON_THE_SPOT:
            return self._copy_on_the_spot(node)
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

    def submit(self, node: Node, stream: Stream) -> api.Event | None:
        keep_gil = stream.away and self.device.quirks.prompt_copies
        calls: Any = gil if keep_gil else api
        if not self.needs_bounce:
            if self._overtakes_a_bounce(node):
                self._means.graph.wait_for(node, unfinished_before(node))
                return None
            event = self._enqueue(node, calls, stream.queue, None)
            node.cleanup = self._finish
            return event
        bounces = self._means.bounces
        piece = bounces.take(self.nbytes)
        if piece is None:
            if queued := unfinished_before(node):
                self._means.graph.wait_for(node, queued)
            else:
                self._use_threads(node)
            return None
        try:
            event = self._enqueue(node, calls, stream.queue, piece)
        except Exception:
            bounces.give(piece)
            raise
        node.cleanup = functools.partial(self._finish_bounce, piece)
        return event

    def _enqueue(self, node: Node, calls: Any, queue: api.Queue, piece: Piece | None) -> api.Event:
        raise NotImplementedError

    def host_memory(self) -> object:
        return self._flat

    def _overtakes_a_bounce(self, node: Node) -> bool:
        return False

    def _finish_bounce(self, piece: Piece, node: Node) -> None:
        if node.failure is None:
            if self.kind == "read":
                self._flat.data[:] = piece.view[: self.nbytes]
            self._count(node)
        if node.failure is None or not self.device.lost:
            self._means.bounces.give(piece)

    def _finish(self, node: Node) -> None:
        if node.failure is None:
            self._count(node)
            if isinstance(node.event, api.NannyEvent):
                # pyopencl's event keeps the array until it is waited for, which gives up the GIL.
                self._means.lock.outside(functools.partial(api.status_of, node.event))

    def _count(self, node: Node) -> None:
        raise NotImplementedError

    # On the spot.

    def _copy_on_the_spot(self, node: Node) -> bool:
        start = perf_counter_ns()
        try:
            self._copy_in_place(node)
        except (api.Error, MemoryError) as error:
            self.device.refuse(node, api.code_of(error))
            return False
        node.times = start, perf_counter_ns()
        self._count(node)
        return True

    def _copy_in_place(self, node: Node) -> None:
        raise NotImplementedError

    # The copy threads.

    def _limiter(self) -> Limiter:
        limiter: Limiter = self.device.inbound
        return limiter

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
        self._means.graph.submitted(node)
        node.times = perf_counter_ns(), 0
        staged.start(functools.partial(self._end, node), routes.INLINE)

    def _end(self, node: Node, trouble: Trouble | None, event: api.Event | None = None) -> None:
        graph = self._means.graph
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


def unfinished_before(node: Node) -> list[Node]:
    found = []
    for earlier in node.sources + node.after:
        if earlier.state != RETIRED:
            found.append(earlier)
    return found


def _moves_from(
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


def _target_end(device: DeviceState, node: Node, use: Use) -> DeviceEnd:
    block = device.memory.block_to_write(use[0], node, use[1])
    return DeviceEnd(device, block, device.staging_queues["upload"])


class Write(Transfer):
    """From the user's array, or from a copy on the host that the Op called `cause` needs."""

    __slots__ = ("_cause", "_data", "_source")

    kind: ClassVar[str] = "write"

    def __init__(
        self,
        name: str,
        means: Means,
        device: DeviceState,
        use: Use,
        data: Bytes | Unpacked,
        cause: str = "",
        source: HostSource | None = None,
    ) -> None:
        if isinstance(data, Unpacked):
            Transfer.__init__(self, name, means, device, use, None, None)
        else:
            Transfer.__init__(self, name, means, device, use, device.upload, data)
        self._data = data
        self._cause = cause
        self._source = source

    def details(self) -> dict[str, object]:
        return super().details() | ({"cause": self._cause} if self._cause else {})

    def needs(self) -> Sequence[Use]:
        return [(*self.uses[0][:3], WRITE)]

    def host_source(self) -> HostSource | None:
        return self._source

    def parts(self, nbytes: int) -> Iterator[Command]:
        start = self.uses[0][1]
        for use in cut_use(self.uses[0], nbytes):
            data = self._data[use[1] - start : use[2] - start]
            yield Write(self.name, self._means, self.device, use, data, self._cause, self._source)

    def start(self, node: Node) -> bool | None:
        source = self._source
        if source is None or self.nbytes <= routes.INLINE:
            return Transfer.start(self, node)
        try:
            if not self.device.memory.uses_in_place(self.uses[0][0], source):
                return Transfer.start(self, node)
        except api.Error as error:
            self.device.refuse(node, api.code_of(error))
            return False
        node.times = perf_counter_ns(), perf_counter_ns()
        self._count(node)
        return True

    def _enqueue(self, node: Node, calls: Any, queue: api.Queue, piece: Piece | None) -> api.Event:
        storage, lo, _, _ = self.uses[0]
        device: DeviceState = self.device
        host, block = self._flat, device.memory.block_to_write(storage, node, lo)
        if piece is not None:
            piece.view[: self.nbytes] = host.data
            host = piece.bytes[: self.nbytes]
        event: api.Event = calls.write(queue, block.mem, host, lo - block.lo, None, False)
        return event

    def _copy_in_place(self, node: Node) -> None:
        storage, lo, hi, _ = self.uses[0]
        device: DeviceState = self.device
        block: Any = device.memory.block_to_write(storage, node, lo)
        block.host.data[lo - block.lo : hi - block.lo] = self._flat.data

    def _stage(self, node: Node) -> StagedCopy:
        use = self.uses[0]
        target = _target_end(self.device, node, use)
        move = Move(self._data, 0, target, use[1] - target.block.lo, self.nbytes)
        return StagedCopy(self._means.threads, [move])

    def _count(self, node: Node) -> None:
        device: DeviceState = self.device
        device.counters.bytes_in += self.nbytes


class Arrival(Write):
    """The second half of a small migration, whose first half is a Read. Each half can ride
    beside its device's kernels, so a halo needs no copy thread."""

    __slots__ = ("_origin",)

    kind: ClassVar[str] = "migration"

    def __init__(
        self,
        means: Means,
        device: DeviceState,
        use: Use,
        data: Bytes,
        cause: str,
        origin: DeviceState,
    ) -> None:
        Write.__init__(self, "migration", means, device, use, data, cause)
        self._origin = origin

    def details(self) -> dict[str, object]:
        return super().details() | _named(self._origin)

    def _count(self, node: Node) -> None:
        _count_migration(self.device, self.nbytes)


def _named(origin: DeviceState) -> dict[str, object]:
    return {"from": f"{origin.index}: {origin.name}"}


def _count_migration(device: DeviceState, nbytes: int) -> None:
    device.counters.bytes_in += nbytes
    device.counters.migrations += 1
    device.counters.migrated_bytes += nbytes


class Read(Transfer):
    """Takes each of its `ranges` from the place that has it."""

    __slots__ = ("_array", "_ranges")

    kind: ClassVar[str] = "read"

    def __init__(
        self,
        name: str,
        means: Means,
        use: Use,
        ranges: list[tuple[Any, int, int]],
        array: NDArray[Any],
        flat: Bytes | None,
    ) -> None:
        device = stream = None
        for place, lo, hi in ranges:
            if type(place) is DeviceState:
                device = place
                if flat is not None and hi - lo == use[2] - use[1]:
                    stream = device.download
                break
        Transfer.__init__(self, name, means, device, use, stream, flat)
        self._array = array
        self._ranges = ranges

    def origins(self) -> Sequence[tuple[Any, int, int]]:
        return [each for each in self._ranges if type(each[0]) is DeviceState]

    def _overtakes_a_bounce(self, node: Node) -> bool:
        """An earlier read fills its array only as it retires, so queue order does not cover it."""
        return bool(node.after) and any(
            type(earlier.command) is Read and earlier.command.needs_bounce for earlier in node.after
        )

    def _enqueue(self, node: Node, calls: Any, queue: api.Queue, piece: Piece | None) -> api.Event:
        storage, lo, _, _ = self.uses[0]
        host = self._flat if piece is None else piece.bytes[: self.nbytes]
        device: DeviceState = self.device
        block = device.memory.block_of(storage, node, lo)
        event: api.Event = calls.read(queue, block.mem, host, lo - block.lo, None, False)
        return event

    def _copy_in_place(self, node: Node) -> None:
        storage, lo, hi, _ = self.uses[0]
        block = self.device.memory.block_of(storage, node, lo)
        self._flat.data[:] = block.host.data[lo - block.lo : hi - block.lo]

    def _limiter(self) -> Limiter:
        return self._means.threads.on_host if self.device is None else self.device.outbound

    def _stage(self, node: Node) -> StagedCopy:
        storage, start, _, mode = self.uses[0]
        flat, last = self._flat, None
        if flat is None:
            packed, flat = layout.packed_like(self._array)
            last = self._array, packed
        moves = []
        for place, lo, hi in self._ranges:
            moves += _moves_from(place, node, (storage, lo, hi, mode), flat, start)
        return StagedCopy(self._means.threads, moves, last=last)

    def _count(self, node: Node) -> None:
        for place, lo, hi in self._ranges:
            if type(place) is DeviceState:
                place.counters.bytes_out += place.memory.bytes_sent(self.uses[0][0], node, lo, hi)


class Migration(Transfer):
    """Brings a range from one device to another, because the Op called `cause` needs it."""

    __slots__ = ("_cause", "_origin")

    kind: ClassVar[str] = "migration"

    def __init__(
        self, means: Means, device: DeviceState, use: Use, origin: DeviceState, cause: str
    ) -> None:
        stream = device.upload if routes.is_one_copy(origin, device, use) else None
        Transfer.__init__(self, "migration", means, device, use, stream, None)
        self.origin = self._origin = origin
        self._cause = cause

    def needs(self) -> Sequence[Use]:
        return [(*self.uses[0][:3], WRITE)]

    def origins(self) -> Sequence[tuple[Any, int, int]]:
        return [(self._origin, self.uses[0][1], self.uses[0][2])]

    def parts(self, nbytes: int) -> Iterator[Command]:
        for use in cut_use(self.uses[0], nbytes):
            yield Migration(self._means, self.device, use, self._origin, self._cause)

    def details(self) -> dict[str, object]:
        return super().details() | {"cause": self._cause} | _named(self._origin)

    def _enqueue(self, node: Node, calls: Any, queue: api.Queue, piece: Piece | None) -> api.Event:
        storage, lo, hi, _ = self.uses[0]
        source = self._origin.memory.block_of(storage, node, lo)
        target = self.device.memory.block_to_write(storage, node, lo)
        return api.copy(queue, source.mem, target.mem, hi - lo, lo - source.lo, lo - target.lo)

    def start(self, node: Node) -> bool | None:
        storage, lo, hi, _ = self.uses[0]
        if not self._origin.memory.sources_of(storage, node, lo, hi):
            return True  # Every writer of its rows has failed, and their readers know.
        return super().start(node)

    def _stage(self, node: Node) -> StagedCopy:
        target = _target_end(self.device, node, self.uses[0])
        moves = _moves_from(self._origin, node, self.uses[0], target, target.block.lo)
        return StagedCopy(self._means.threads, moves)

    def _count(self, node: Node) -> None:
        storage, lo, hi, _ = self.uses[0]
        _count_migration(self.device, self.nbytes)
        self._origin.counters.bytes_out += self._origin.memory.bytes_sent(storage, node, lo, hi)
