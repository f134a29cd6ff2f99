"""Small transfers that need no wait, made during the call.

A job is an upload, a launch and a read, and the driver takes a few microseconds for each. So where
`routes.quick_route` has a transfer ride behind its kernel, or done on the spot, it needs no command
and no graph. Each method returns None if the transfer needs a command after all.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from time import perf_counter
from typing import Any

from aiocl._commands import routes
from aiocl._commands.compute import FirstZeros
from aiocl._commands.device_state import DeviceState
from aiocl._commands.migrations import Upload
from aiocl._commands.routes import ON_THE_SPOT, quick_route
from aiocl._commands.transfers import Host, Read, Write
from aiocl._core.node import NOTHING, READ, RETIRED, WRITE, Command, Node
from aiocl._core.pace import Pace
from aiocl._core.planner import Planner
from aiocl._core.queued import Prepared
from aiocl._core.storage import HostSource, Storage
from aiocl._driver import api, gil
from aiocl._driver.blocks import Bytes
from aiocl._driver.packing import Unpacked
from aiocl._memory.pinned import is_pinned

_FIRST_GUESS = 10e-6
# A range of a buffer, the array or source on the host, and the bounce buffer if there is one.
Call = tuple[Storage, int, int, Any, Any]


class _Ride(Prepared):
    """For all of one device's small reads, writes or uploads, which share one pace."""

    __slots__ = ("command_for", "migrates")
    may_ride = True

    def __init__(
        self, name: str, device: DeviceState, command_for: Callable[[Call], Command]
    ) -> None:
        super().__init__(name, device)
        self.timeline, self.pace = device.compute, Pace(_FIRST_GUESS)
        self.migrates = name == "upload"
        self.command_for = command_for  # type: ignore[assignment, method-assign]


class Riders:
    """For one device. Only the planner calls `upload`; the others take the lock themselves."""

    def __init__(self, device: DeviceState, host: Host, planner: Planner) -> None:
        self._device = device
        self._timeline = device.compute
        self._memory = device.memory
        self._host = host
        self._planner = planner
        self._reading = _Ride("read", device, self._as_read)
        self._writing = _Ride("write", device, self._as_write)
        self._uploading = _Ride("upload", device, self._as_upload)

    def read(self, storage: Storage, lo: int, hi: int, flat: Bytes) -> Node | None:
        """Into a new array."""
        planner, timeline, device = self._planner, self._timeline, self._device
        may_follow = planner.begin()
        try:
            segment: Any = storage.whole
            if not may_follow or storage.read_lane is not timeline or not segment.replicas:
                return None
            writer, block = segment.replicas[device], storage.blocks.get(self._memory)
            route = quick_route(device, hi - lo, [] if writer.state == RETIRED else [writer], block)
            if route is None or block is None:
                return None
            if route is ON_THE_SPOT:
                flat.data[:] = block.host.data[lo:hi]  # type: ignore[union-attr]
                device.counters.bytes_out += hi - lo
                return self._done(self._reading)
            calls, piece, into = (
                gil if timeline.away and device.quirks.prompt_copies else api,
                None,
                flat,
            )
            if device.quirks.stages:
                if (piece := self._host.bounces.take(hi - lo)) is None:
                    return None
                into = piece.bytes[: hi - lo]
            call, now = (storage, lo, hi, flat, piece), perf_counter()
            try:
                event = calls.read(timeline.queue, block.mem, into, lo, None, False)
            except Exception as error:
                return self._refused(self._reading, call, error)
            node = timeline.push(self._reading, call, event, now, self._end_read)
            storage.stamp(node, lo, hi, READ)
            return node
        finally:
            planner.lock.leave()

    def write(self, storage: Storage, flat: Bytes) -> Node | None:
        """All of a buffer. The array is copied during the call, and so needs no loan."""
        planner, timeline, prepared = self._planner, self._timeline, self._writing
        may_follow = planner.begin()
        try:
            if not may_follow or planner.graph.loans.writes:
                return None
            if timeline.count and self._device.quirks.stages:
                timeline.poll(True)  # The kernels that would keep it from riding may have ended.
            if storage.write_lane is not timeline and not planner.opens(prepared, storage, WRITE):
                return None
            if (ahead := storage.pending_uses()) is None:
                return None
            node = self._send(prepared, storage, 0, storage.nbytes, flat, flat, ahead)
            if node is not None and not node.watched:
                storage.whole.replicas = {self._device: node}  # type: ignore[union-attr]
                storage.open_lanes()
            return node
        finally:
            planner.lock.leave()

    def upload(self, storage: Storage, lo: int, hi: int, source: HostSource) -> Node | None:
        """Of data that is only on the host, for a command that is to follow it."""
        data = source.bytes
        if data is None:
            return self._planner.submit_helper(FirstZeros(self._device, (storage, lo, hi, READ)))
        if source.may_be_taken is not None and self._memory.can_share(storage, source):
            return self._share(storage, source, hi - lo)
        if type(data) is not Unpacked:
            flat: Any = data if hi - lo == storage.nbytes else data[lo:hi]
            return self._send(self._uploading, storage, lo, hi, flat, source, None)
        return None

    def _share(self, storage: Storage, source: HostSource, nbytes: int) -> Node | None:
        try:
            self._memory.share(storage, source)
        except api.Error:
            return None  # The graph will meet it again, and knows what to do.
        self._device.counters.bytes_in += nbytes
        return self._done(self._uploading)

    def _send(
        self,
        prepared: _Ride,
        storage: Storage,
        lo: int,
        hi: int,
        flat: Bytes,
        origin: Any,
        ahead: Any,
    ) -> Node | None:
        device, timeline, nbytes = self._device, self._timeline, hi - lo
        block = storage.blocks.get(self._memory)
        route, piece = quick_route(device, nbytes, ahead, block), None
        if route is None:
            return None
        # A driver may read a snapshot at any time, but the user's array only under a loan.
        if route is not ON_THE_SPOT and not (
            ahead is None and nbytes > routes.INLINE and is_pinned(flat)
        ):
            if not device.quirks.stages or (piece := self._host.bounces.take(nbytes)) is None:
                return None
            piece.view[:nbytes] = flat.data
            flat = piece.bytes[:nbytes]
        call, now = (storage, lo, hi, origin, piece), perf_counter()
        try:
            block = block or self._memory.block_of(storage)
            block.image_is_current = False
            if route is ON_THE_SPOT:
                block.host.data[lo:hi] = flat.data  # type: ignore[union-attr]
                device.counters.bytes_in += nbytes
                return self._done(prepared)
            calls = gil if timeline.away and device.quirks.prompt_copies else api
            event = calls.write(timeline.queue, block.mem, flat, lo, None, False)
        except Exception as error:
            return self._refused(prepared, call, error)
        return timeline.push(prepared, call, event, now, self._end_write)

    def _done(self, prepared: _Ride) -> Node:
        node = self._planner.graph.new_node(prepared)
        node.state, node.command = RETIRED, NOTHING
        return node

    def _refused(self, prepared: _Ride, call: Call, error: Exception) -> Node:
        if call[4] is not None:
            self._host.bounces.give(call[4])
        return self._planner.refused(prepared.command_for(call), error)

    def _end_read(self, node: Node) -> None:
        storage, lo, hi, flat, piece = node.call
        if node.failure is None:
            self._device.counters.bytes_out += hi - lo
            if piece is not None:
                flat.data[:] = piece.view[: hi - lo]
            elif storage.reader is node and node.scope is None:
                storage.forget_reader()  # pyopencl's event keeps the array alive, so drop the node.
            else:  # The event lets go of the array at a wait, which gives up the GIL.
                self._host.lock.afterwards.append(functools.partial(api.status_of, node.event))
        if piece is not None and not self._device.lost:
            self._host.bounces.give(piece)

    def _end_write(self, node: Node) -> None:
        _, lo, hi, _, piece = node.call
        if node.failure is None:
            self._device.counters.bytes_in += hi - lo
            if piece is None:
                self._host.lock.afterwards.append(functools.partial(api.status_of, node.event))
        if piece is not None and not self._device.lost:
            self._host.bounces.give(piece)

    # The commands that they stand for, if the graph must take them over.

    def _as_read(self, call: Call) -> Command:
        storage, lo, hi, flat, _ = call
        return Read("read", self._host, (storage, lo, hi, READ), flat, flat).at(self._device)

    def _as_write(self, call: Call) -> Command:
        storage, lo, hi, flat, _ = call
        return Write("write", self._host, self._device, (storage, lo, hi, WRITE), flat, flat)

    def _as_upload(self, call: Call) -> Command:
        storage, lo, hi, source, _ = call
        use, data = (storage, lo, hi, READ), source.bytes[lo:hi]
        return Upload("upload", self._host, self._device, use, data, "", source)
