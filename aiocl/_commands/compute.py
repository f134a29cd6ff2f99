"""Fills and copies within a device, and the commands that do no work of their own.

Fills go onto the compute timeline because a GPU runs them as kernels: in another queue they would
wait for the running kernel, and hold up the transfers behind them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import ClassVar

from aiocl._commands.device_state import DeviceState
from aiocl._commands.work import Work, device_of
from aiocl._core.coherence import record_eviction
from aiocl._core.node import WRITE, Command, Node, Use, cut_use
from aiocl._core.planner import Planner
from aiocl._core.storage import ZEROS, HostSource
from aiocl._core.timeline import Timeline
from aiocl._driver import api, fills
from aiocl._driver.blocks import Bytes


class Computed(Work):
    """A command of the compute timeline."""

    __slots__ = ()

    timeline: Timeline

    def start(self, node: Node) -> None:
        self.timeline.offer(node)

    def may_be_drawn(self) -> bool:
        """Whether it can be submitted to the device's call timeline instead."""
        return True


class Sized(Computed):
    """A command whose time goes by the size of its first use."""

    __slots__ = ()

    def __init__(self, name: str, device: DeviceState, uses: Sequence[Use]) -> None:
        super().__init__(name, device, uses)
        self.timeline = device.compute
        self.pace = device.fill_paces[(uses[0][2] - uses[0][1]).bit_length() if uses else 0]


class Fill(Sized):
    __slots__ = ("_pattern", "_seed")
    kind: ClassVar[str] = "fill"

    def __init__(self, device: DeviceState, use: Use, pattern: bytes = b"\0") -> None:
        super().__init__("fill", device, (use,))
        self._pattern = pattern[:1] if pattern == pattern[:1] * len(pattern) else pattern
        self._seed: Bytes | None = None

    def needs(self) -> Sequence[Use]:
        return [(*self.uses[0][:3], WRITE)]

    def parts(self, nbytes: int) -> Iterator[Command]:
        for use in cut_use(self.uses[0], nbytes):
            yield type(self)(self.device, use, self._pattern)

    def submit(self, node: Node, timeline: Timeline) -> api.Event:
        storage, lo, hi, _ = self.uses[0]
        block = self.device.memory.block_to_write(storage, node, lo)
        lo, hi, pattern = lo - block.lo, hi - block.lo, self._pattern
        if hi >= fills.REACH or lo % len(pattern):
            return self._grow(node, timeline, block.mem, lo, hi)
        if len(pattern) == 1:
            pattern = fills.widened(pattern, lo, hi)
        return api.fill(timeline.queue, block.mem, pattern, lo, hi - lo)

    def _grow(
        self, node: Node, timeline: Timeline, memory: api.Memory, lo: int, hi: int
    ) -> api.Event:
        if self._seed is None:  # Once, since the driver may still read it for an earlier round.
            self._seed = fills.seed_of(self._pattern, hi - lo)
        events: list[api.Event] = []
        try:
            fills.grow(timeline.queue, memory, self._seed, lo, hi, events)
        except api.Error as error:
            if not events:
                raise
            fail_midway(node, error, events)
        timeline.note_several(node, events[:-1], len(events))
        return events[-1]


class FirstZeros(Fill):
    """It brings a device the zeros that a buffer began with."""

    __slots__ = ()
    migrates = True

    def host_source(self) -> HostSource:
        return ZEROS


class Copy(Sized):
    """`uses` is the source, then the target."""

    __slots__ = ()
    kind: ClassVar[str] = "copy"

    def parts(self, nbytes: int) -> Iterator[Command]:
        for uses in zip(*(cut_use(use, nbytes) for use in self.uses), strict=True):
            yield Copy(self.name, self.device, uses)

    def submit(self, node: Node, timeline: Timeline) -> api.Event:
        (source, lo, hi, _), (target, at, _, _) = self.uses
        memory, queue = self.device.memory, timeline.queue
        origin, block = memory.block_of(source, node, lo), memory.block_to_write(target, node, at)
        return api.copy(queue, origin.mem, block.mem, hi - lo, lo - origin.lo, at - block.lo)


class Marker(Sized):
    __slots__ = ()

    def submit(self, node: Node, timeline: Timeline) -> api.Event:
        return api.marker(timeline.queue)


class Idle(Command):
    """A launch, fill or copy that has nothing to do."""

    __slots__ = ()


class Prefetch(Work):
    """Its migrations do the work, unless the data is evicted. What cannot fit is left alone."""

    __slots__ = ()

    def hold(self, node: Node) -> None:
        """It claims nothing."""

    def parts(self, nbytes: int) -> Iterator[Command]:
        return iter(())


class Evict(Command):
    """`buffer.evict()`. The pager does the work."""

    __slots__ = ()

    def plan(self, node: Node, planner: Planner, after: list[Node], sources: list[Node]) -> None:
        planner.graph.gate.take(self.uses)
        record_eviction(node, self.uses[0], after, planner.graph.join)


def fail_midway(node: Node, error: api.Error, events: list[api.Event]) -> None:
    """The driver has some of the node's commands, so it can be neither retried nor failed yet."""
    device = device_of(node)
    device.graph.doom_with(node, device.error(node.name, api.code_of(error)))
    events.append(events[-1])  # With earlier events, the timeline takes a closer look.
