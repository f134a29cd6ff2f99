"""Short cuts for the small transfers of a request: write, launch, read.

Going from lane to lane costs several times what a small copy does. So a small write is over
before the call returns, which lets the launch go straight to the driver, and a small read
follows its kernel in the compute lane. Each short cut declines when in doubt, and the
transfer then takes its usual route.
"""

from __future__ import annotations

from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiocl._driver import api
from aiocl._engine.completion import yield_core
from aiocl._engine.lane import Command, Lane
from aiocl._engine.node import Node
from aiocl._engine.pinned import LANDING
from aiocl._engine.storage import Storage
from aiocl._engine.transfers import ON_THE_SPOT, Write, driver_is_free
from aiocl._engine.unit import Unit
from aiocl._plan.ranges import READ, RETIRED, SUBMITTED, WRITE

Shape = tuple[int, ...]

_PATIENCE = 25e-6  # About what tracking the write would cost instead.
_QUICK_DEPTH = 8  # A kernel with a window this deep has lately taken half a millisecond at most.


def write_at_once(unit: Unit, storage: Storage, array: NDArray[Any]) -> Node | None:
    """Write a small, whole buffer that is on `unit` and that nothing is using."""
    segment, block, engine = storage.whole, storage.blocks[unit], unit.engine
    graph = engine.graph
    if segment is None or storage.nbytes > ON_THE_SPOT or not array.flags.c_contiguous:
        return None
    if graph.loans.writes or graph.observers or engine.profile or unit.lost:
        return None
    for step in (*segment.replicas.values(), *segment.readers.values()):
        if step.state != RETIRED:
            return None
    node = Node("write", unit)
    if block.host is not None:
        if driver_is_free(unit, unit.upload):
            return None
        block.host.data[: storage.nbytes] = array.tobytes()
    else:
        lane = unit.upload
        if lane.inflight or lane.ready or not lane.limit or graph.runnable:
            return None
        try:
            event = api.write(lane.queue, block.mem, array, 0, None, False)
        except api.Error:
            return None  # The usual route asks again, and knows what to do with a refusal.
        if not _succeeds_soon(lane.queue, event):
            write = Write(unit, (storage, 0, storage.nbytes, WRITE), array)
            write.started = event
            engine.planner.enqueue(write, ())
            return write
        node.event = event
    block.image_is_current = False
    unit.bytes_in += storage.nbytes
    node.state = RETIRED
    segment.replicas = {unit: node}
    segment.readers.clear()
    return node


def _succeeds_soon(queue: api.Queue, event: api.Event) -> bool:
    try:
        api.flush(queue)
        deadline = perf_counter() + _PATIENCE
        while (status := api.query(event, api.STATUS)) > 0 and perf_counter() < deadline:
            yield_core()
        if not status:
            api.wait(event)
    except api.Error:  # The lane's poll meets it again, and handles it.
        return False
    return not status


def read_behind(storage: Storage, shape: Shape, dtype: np.dtype[Any]) -> FollowingRead | None:
    """Read a small, whole buffer right behind the kernel that writes it, in the same queue.

    The read then waits for nothing that it would not wait for anyway. But it cannot be
    withdrawn, so the kernel must be a quick one.
    """
    segment = storage.whole
    if segment is None or len(segment.replicas) != 1 or storage.nbytes > LANDING:
        return None
    (source,) = segment.replicas.values()
    lane = source.lane
    if lane is None or source.state != SUBMITTED or not lane.limit:
        return None
    last, unit, graph = lane.inflight[-1], lane.unit, lane.graph
    if last is not source or last.pace.depth < _QUICK_DEPTH or graph.observers:
        return None
    if unit.quirks.stages and not unit.landings:
        return None
    node = FollowingRead(lane, storage, shape, dtype)
    node.sources = (source,)
    segment.readers[node] = node
    graph.enter(node)
    lane.submit(node)
    return node


class FollowingRead(Command):
    __slots__ = ("array", "landing", "result")

    kind = "read"
    unit: Unit

    def __init__(self, lane: Lane, storage: Storage, shape: Shape, dtype: np.dtype[Any]) -> None:
        unit = lane.unit
        Node.__init__(self, "read", unit, ((storage, 0, storage.nbytes, READ),))
        self.lane = lane
        self.pace = lane.transfer_pace
        self.earlier_events = None
        self.landing = unit.landings.pop() if unit.landings else None
        self.array: Any = np.ndarray(shape, dtype, self.landing)
        self.result: list[NDArray[Any]] = []  # Shared with the Op, which alone keeps it afterwards.

    def submit(self, queue: api.Queue) -> api.Event:
        return api.read(queue, self.uses[0][0].blocks[self.unit].mem, self.array, 0, None, False)

    def let_go(self) -> None:
        unit, array, landing = self.unit, self.array, self.landing
        if self.failure is None:
            unit.bytes_out += array.nbytes
            if self.event is not None:
                api.status_of(self.event)  # Makes the event let go of the array.
            self.result.append(array if landing is None else array.copy())
        if landing is not None and not unit.lost:
            unit.landings.append(landing)
        self.array = self.landing = None
        self.result = []
